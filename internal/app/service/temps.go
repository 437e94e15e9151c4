package service

import (
	"context"
	"log/slog"
	"time"

	"github.com/googleapis/gax-go/v2"
	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	firstSweep     = time.Minute
	sweepInterval  = time.Hour
	removalsAtOnce = 64
)

// RemoveAbandonedTemps sweeps up the temporary objects that crashed mounts have left in b, until ctx ends.
// The function that it returns does the same for one that a listing has shown.
func RemoveAbandonedTemps(ctx context.Context, b bucket.Bucket, now func() time.Time, log *slog.Logger) (onListed func(*bucket.Object)) {
	go func() {
		for pause := firstSweep; gax.Sleep(ctx, pause) == nil; pause = sweepInterval {
			if err := b.Temps().Sweep(ctx, now()); err != nil {
				log.Debug("temporary objects were not swept", "bucket", b.Name(), "error", err)
			}
		}
	}()
	var removals errgroup.Group
	removals.SetLimit(removalsAtOnce)
	return func(o *bucket.Object) {
		if name := o.Name; b.Temps().IsAbandoned(o, now()) {
			removals.TryGo(func() error { // a later listing shows those that are skipped
				b.Temps().Remove(ctx, name)
				return nil
			})
		}
	}
}
