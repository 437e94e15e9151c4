package gcsclient

import (
	"context"
	"errors"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const zonalLocation = "zone"

// version drops the checksum of an unfinalized object, which may be that of fewer bytes. Other
// buckets may leave the time of finalization out, so only a zonal one is believed about it.
func (p *place) version(stated bucket.Version, finalized bool) bucket.Version {
	if finalized || !p.zonal.Load() {
		return stated
	}
	return bucket.Version{Generation: stated.Generation, Size: stated.Size, Unfinalized: true}
}

// measurer can find the end of a generation by reading its last byte.
type measurer interface {
	stat(ctx context.Context, name string) (*bucket.Object, error)
	measure(ctx context.Context, name string, generation int64) (size int64, err error)
}

// statAndMeasure corrects the size of an unfinalized object, which may lag behind what a reader can get.
func (p *place) statAndMeasure(ctx context.Context, via measurer, name string) (*bucket.Object, error) {
	if checkName(name) != nil {
		return nil, p.describe("stat", name, bucket.ErrNotFound)
	}
	o, err := via.stat(ctx, name)
	if err != nil || !o.Unfinalized {
		return o, p.failed(ctx, "stat", name, err)
	}
	size, err := via.measure(ctx, name, o.Generation)
	err = classify(ctx, err)
	if errors.Is(err, bucket.ErrNotFound) { // that is true of the generation, but perhaps not of the name
		err = failf(bucket.ErrNotApplied, "the object changed while it was measured")
	}
	if err != nil {
		return nil, p.describe("stat", name, err)
	}
	o.Size = max(o.Size, size)
	return o, nil
}
