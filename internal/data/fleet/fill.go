package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	fillsAtOnce  = 64
	fillAttempts = 4
)

// ErrNotTaken means that the bucket has an object, and no node would store it.
var ErrNotTaken = errors.New("the fleet cache did not take it")

// Fill returns once the nodes hold all of an object, and brings hardly any of it to this machine.
// It passes progress, from any goroutine, byte counts that add up to the object's size.
func (b *Bucket) Fill(ctx context.Context, name string, v bucket.Version, progress func(bytes int64)) error {
	o, f := b.object(name, v), b.fleet
	if !f.takes(&o) {
		progress(o.Size)
		return nil
	}
	slices, running := errgroup.WithContext(ctx)
	for offset := int64(0); offset < o.Size; offset += SliceSize {
		err := f.filling.Acquire(running, 1)
		if err != nil {
			break
		}
		slices.Go(func() error {
			defer f.filling.Release(1)
			defer progress(o.sliceEnd(offset) - offset)
			return b.fillSlice(running, &o, offset)
		})
	}
	return cmp.Or(slices.Wait(), ctx.Err())
}

func (b *Bucket) fillSlice(ctx context.Context, o *object, offset int64) (err error) {
	for range fillAttempts {
		err = b.fleet.touch(ctx, o, offset, false)
		if err == nil || ctx.Err() != nil {
			return err
		}
		if errors.Is(err, errUnserved) {
			break
		}
		// The bucket says whether the object is gone, renews a token, and waits out an outage.
		body, originErr := b.origin.Read(ctx, bucket.Range{Name: o.name, VersionID: o.VersionID, Offset: offset, Length: 1})
		if originErr != nil {
			return originErr
		}
		_ = body.Close()
	}
	return fmt.Errorf("%w: %w", ErrNotTaken, err)
}

// touch reads the last byte of a slice, which a node sends once it has the rest.
func (f *Fleet) touch(ctx context.Context, o *object, offset int64, refresh bool) error {
	n := f.owner(o, offset)
	if n == nil {
		return errors.New("no node is up")
	}
	d, err := n.download(ctx, span{object: o, offset: o.sliceEnd(offset) - 1, length: 1}, refresh)
	if err != nil {
		return err
	}
	defer d.Close()
	_, err = io.ReadFull(d, make([]byte, 1))
	return err
}

// Reject is told of an object that did not match its checksum. From then on it is read from the bucket.
// Nothing says which slice was wrong, so the nodes are asked to download them all again, for other machines' sake.
func (b *Bucket) Reject(name string, v bucket.Version) {
	o, f := b.object(name, v), b.fleet
	known, _ := f.rejected.ContainsOrAdd(o, struct{}{})
	if known {
		return
	}
	f.opts.Log.Warn("bypassing the fleet cache for an object that arrived damaged", "bucket", b.name, "object", name)
	select {
	case f.repairs <- o:
	default:
	}
}

func (f *Fleet) repairRejected() {
	for {
		select {
		case <-f.ctx.Done():
			return
		case o := <-f.repairs:
			for offset := int64(0); offset < o.Size && f.ctx.Err() == nil; offset += SliceSize {
				_ = f.touch(f.ctx, &o, offset, true) // a node refuses if another machine has just asked
			}
		}
	}
}
