package csi

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/app/control"
)

// listTimeout is how long a pod's start waits to hear that its paths exist, and that its pins fit.
const listTimeout = 20 * time.Second

// releaseTimeout is how long a mount that does not answer can hold up the start of others.
const releaseTimeout = 5 * time.Second

// startWarming returns once the downloads have begun, or have been refused.
func (d *driver) startWarming(ctx context.Context, v volume, r *record) error {
	d.warming.Store(v, true)
	d.releasePins(ctx, r)
	client := r.client()
	if len(r.Warm)+len(r.Pin) == 0 || client == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	for attribute, request := range map[string]control.WarmRequest{"pin": {Paths: r.Pin, Pin: true, PinOwner: v.id()}, "warm": {Paths: r.Warm}} {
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
			d.warming.Delete(v)
		case d.ctx.Err() == nil:
			d.log.Error("the volume was not warmed in full", "volume", name, "error", err)
		}
	}()
	return begun
}

// pinOwners includes the volumes whose record cannot be read, since they may have pins.
func (d *driver) pinOwners() (owners []string, err error) {
	entries, err := os.ReadDir(d.volumesDir())
	for _, e := range entries {
		if r, err := d.volumeNamed(e.Name()).readRecord(); err != nil || r != nil && len(r.Pin) > 0 {
			owners = append(owners, e.Name())
		}
	}
	return owners, err
}

// releasePins removes, through the mount of r, the pins of every volume that is gone, however it went.
func (d *driver) releasePins(ctx context.Context, r *record) {
	client := r.client()
	if client == nil {
		return
	}
	d.releasing.Lock()
	defer d.releasing.Unlock()
	ctx, cancel := context.WithTimeout(ctx, releaseTimeout)
	defer cancel()
	owners, err := d.pinOwners()
	if err == nil {
		err = client.KeepPins(ctx, control.OwnersRequest{Owners: owners})
	}
	if err != nil {
		d.log.Warn("the pins of volumes that are gone stay until the next one starts", "error", err)
	}
}
