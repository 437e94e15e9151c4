package gcsclient

import (
	"context"
	"errors"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const zonalLocation = "zone"

// version drops the checksum of an unfinalized object, which may be that of fewer bytes. Other
// buckets may leave the time of finalization out, so only a zonal one is believed about it.
func (p *place) version(generation, size int64, crc checksum, finalized bool) bucket.Version {
	v := bucket.Version{VersionID: bucket.VersionID(generation), Size: size}
	switch {
	case !finalized && p.zonal.Load():
		v.Appendable = true
	case crc.known:
		v.Checksum, v.ChecksumKind = crc.sum, bucket.CRC32C
	default: // as in a listing of objects under a customer-managed key
		v.ChecksumKind = bucket.Withheld
	}
	return v
}

// measurer can find the end of a generation by reading its last byte.
type measurer interface {
	stat(ctx context.Context, name string) (*bucket.Object, error)
	measure(ctx context.Context, name string, generation bucket.VersionID) (size int64, err error)
}

// statAndMeasure corrects the size of an unfinalized object, which may lag behind what a reader can get.
func (p *place) statAndMeasure(ctx context.Context, via measurer, name string) (*bucket.Object, error) {
	if checkName(name) != nil {
		return nil, p.describe("stat", name, bucket.ErrNotFound)
	}
	o, err := via.stat(ctx, name)
	if err != nil || !o.Appendable {
		return o, p.failed(ctx, "stat", name, err)
	}
	size, err := via.measure(ctx, name, o.VersionID)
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
