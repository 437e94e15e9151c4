package csi

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/control"
)

// listPatience is how long a pod's start waits to hear that its paths exist, and that its pins fit.
const listPatience = 20 * time.Second

// startWarming returns once the downloads have begun, or have been refused.
func (d *driver) startWarming(ctx context.Context, v volume, r *record) error {
	client := r.client()
	if len(r.Warm)+len(r.Pin) == 0 || client == nil {
		return nil
	}
	d.setWarming(v, true)
	ctx, cancel := context.WithTimeout(ctx, listPatience)
	defer cancel()
	for attribute, request := range map[string]control.WarmRequest{"pin": {Paths: r.Pin, Pin: true}, "warm": {Paths: r.Warm}} {
		if len(request.Paths) == 0 {
			continue
		}
		select {
		case err := <-d.warm(client, v, r.String(), request):
			if err != nil {
				return fmt.Errorf("the volume attribute %s: %w", attribute, err)
			}
		case <-ctx.Done():
		}
	}
	return nil
}

// warm runs in the background. Its channel gives nil once there is something to load, or else the outcome.
func (d *driver) warm(client *control.Client, v volume, name string, request control.WarmRequest) <-chan error {
	begun := make(chan error, 2)
	go func() {
		listed := sync.OnceFunc(func() { begun <- nil })
		err := client.Warm(d.ctx, request, func(p control.Progress) {
			if p.Warning != "" {
				d.log.Warn(p.Warning, "volume", name)
			}
			if p.Listed && p.Files > 0 {
				listed()
			}
		})
		begun <- err
		switch {
		case err == nil:
			d.log.Info("warmed", "volume", name, "paths", request.Paths, "pinned", request.Pin)
		case errors.Is(err, control.ErrEnded): // if another server follows, so does another try
			d.setWarming(v, false)
		case d.ctx.Err() == nil:
			d.log.Error("the volume was not warmed in full", "volume", name, "error", err)
		}
	}()
	return begun
}

func (d *driver) setWarming(v volume, begun bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if begun {
		d.warming[v.dir] = true
	} else {
		delete(d.warming, v.dir)
	}
}

func (d *driver) hasBegunWarming(v volume) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.warming[v.dir]
}

// unpin lets a volume's files be evicted. A pin does not know who made it, so the other volumes make theirs again.
func (d *driver) unpin(ctx context.Context, v volume, r *record) {
	if len(r.Pin) == 0 {
		return
	}
	client := r.client()
	err := errors.New("its mount has died")
	if client != nil {
		err = client.Unpin(ctx, control.PathsRequest{Paths: r.Pin}, func(control.Progress) {})
	}
	if err != nil && r.State == published {
		d.log.Warn("the volume's pins stay until another volume with the same pins ends", "volume", r.String(), "error", err)
	}
	r.Pin = nil
	_ = v.save(r)
	for other, theirs := range d.volumes {
		if len(theirs.Pin) == 0 {
			continue
		}
		if client := theirs.client(); client != nil {
			d.warm(client, other, theirs.String(), control.WarmRequest{Paths: theirs.Pin, Pin: true})
		}
	}
}
