package csi

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"time"

	"github.com/googleapis/gax-go/v2"
)

const (
	maintenanceInterval = 30 * time.Second
	// upgradeTimeout leaves a volume that is busy with uploads for a later round.
	upgradeTimeout = 20 * time.Second
	// upgradeRetry is long, since each try pauses the volume's callers.
	upgradeRetry = 15 * time.Minute
)

// maintain takes over the volumes that an earlier run of the plugin has left, and looks after all.
func (d *driver) maintain(ctx context.Context) {
	for first := true; ctx.Err() == nil; first = false {
		d.sweep(ctx, first)
		maps.DeleteFunc(d.upgradeTried, func(_ volume, tried time.Time) bool { return time.Since(tried) >= upgradeRetry })
		for v := range d.volumes {
			d.maintainVolume(ctx, v)
		}
		_ = gax.Sleep(ctx, maintenanceInterval)
	}
}

func (d *driver) maintainVolume(ctx context.Context, v volume) {
	ctx, cancel := context.WithTimeout(ctx, upgradeTimeout)
	defer cancel()
	unlock, err := d.lock(ctx, v)
	if err != nil {
		return
	}
	defer unlock()
	r, err := v.readRecord()
	switch {
	case err != nil:
		d.log.Warn("the volume needs another try", "error", err)
		return
	case r == nil:
	case isAbandoned(r):
		err = d.remove(ctx, v, r.Target)
	case r.State == published:
		err = errors.Join(d.reportOOMKills(v, r), d.upgrade(ctx, v, r))
		if _, begun := d.warming.Load(v); !begun {
			err = errors.Join(err, d.startWarming(ctx, v, r))
		}
	}
	if err != nil && d.ctx.Err() == nil {
		d.log.Warn("the volume needs another try", "volume", r.String(), "error", err)
	}
}

// isAbandoned reports whether the target has been removed without a call to the plugin.
func isAbandoned(r *record) bool {
	_, mounted := mountAt(r.Target)
	if mounted {
		return false
	}
	_, err := os.Lstat(r.Target)
	return errors.Is(err, fs.ErrNotExist)
}

// upgrade hands a mount to the program that this plugin came with.
func (d *driver) upgrade(ctx context.Context, v volume, r *record) error {
	client := r.client()
	if r.Program == d.program.Digest || client == nil || !d.upgradeTried[v].IsZero() {
		return nil
	}
	d.upgradeTried[v] = time.Now()
	before, after, err := client.HandOver(ctx, d.program.Path())
	if err != nil {
		return err
	}
	d.log.Info("upgraded", "volume", r.String(), "from", before.Version, "to", after.Version)
	r.Program = d.program.Digest
	return v.writeRecord(r)
}
