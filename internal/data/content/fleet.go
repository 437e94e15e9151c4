package content

import (
	"context"
	"io"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// Fleet is a cache of the bucket that machines share. What it serves proves no right to the bucket.
type Fleet interface {
	// Read goes to the bucket for whatever the fleet does not deliver.
	Read(ctx context.Context, r bucket.Range, v bucket.Version) io.ReadCloser
	// Fill puts an object in the fleet, and not on this machine.
	Fill(ctx context.Context, name string, v bucket.Version, progress func(bytes int64)) error
	// Reject makes later reads of a version that arrived damaged go to the bucket.
	Reject(name string, v bucket.Version)
}

func (o *Object) openRange(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	if o.Bucket.Fleet == nil || o.VersionID.Provisional() {
		return o.Bucket.Read(ctx, r)
	}
	return o.Bucket.Fleet.Read(ctx, r, o.Version), nil
}

// FillFleet returns once the Bucket's Fleet has the object. It passes progress byte counts, as Load does.
func (o *Object) FillFleet(ctx context.Context, progress func(bytes int64)) error {
	o, err := o.WithChecksum(ctx)
	if err != nil {
		return err
	}
	return o.Bucket.Fleet.Fill(ctx, o.Name, o.Version, progress)
}

func (o *Object) distrustFleet() {
	if o.Bucket.Fleet != nil {
		o.Bucket.Fleet.Reject(o.Name, o.Version)
	}
}
