package openfile

import (
	"context"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
)

// Keep makes the temporary object temp, with the content of one that is about to lose its name.
type Keep func(ctx context.Context, b bucket.Bucket, o *content.Object, temp string) (*bucket.Object, error)

// SetAside is a Keep for an object that is about to be deleted. It may move the object instead of copying it.
func SetAside(ctx context.Context, b bucket.Bucket, o *content.Object, temp string) (*bucket.Object, error) {
	if can := b.Capabilities(); can.Copy || !can.AtomicMove {
		return Duplicate(ctx, b, o, temp)
	}
	b.Temps().Mark(ctx, temp)
	kept, err := b.Move(ctx, bucket.Move{Name: o.Name, Version: o.Version, To: temp})
	return adopt(b, kept, err)
}

// Duplicate is a Keep that leaves the object alone.
func Duplicate(ctx context.Context, b bucket.Bucket, o *content.Object, temp string) (*bucket.Object, error) {
	if !o.VersionID.Provisional() { // The copy of such a version stays in the write-back queue.
		b.Temps().Mark(ctx, temp)
	}
	kept, err := b.Copy(ctx, bucket.Stored{Name: o.Name, Version: o.Version}, contentReader{ctx, o}, temp)
	return adopt(b, kept, err)
}

// Resuming adapts keep to a call that an earlier server may have begun. It uses that server's copy if it is complete.
func (keep Keep) Resuming() Keep {
	return func(ctx context.Context, b bucket.Bucket, o *content.Object, temp string) (*bucket.Object, error) {
		b.Temps().Inherit(bucket.Ref{Name: temp})
		kept, err := b.Stat(ctx, temp)
		if err == nil && kept.Size < o.Size {
			err = b.Delete(ctx, bucket.Ref{Name: temp, VersionID: kept.VersionID, Disposable: true})
		} else if err == nil {
			kept.Version = o.Becomes(kept.Version)
			return adopt(b, kept, nil)
		}
		if bucket.Unless(err, bucket.ErrNotFound) != nil {
			return nil, err
		}
		return keep(ctx, b, o, temp)
	}
}

func adopt(b bucket.Bucket, kept *bucket.Object, err error) (*bucket.Object, error) {
	if err == nil {
		b.Temps().Add(kept.Ref())
	}
	return kept, err
}

type contentReader struct {
	ctx    context.Context
	object *content.Object
}

func (c contentReader) ReadAt(p []byte, off int64) (int, error) {
	err := c.object.ReadAt(c.ctx, p, off)
	if err != nil {
		return 0, err
	}
	return len(p), nil
}
