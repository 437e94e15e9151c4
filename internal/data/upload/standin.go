package upload

import (
	"context"
	"fmt"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// Keep makes the temporary object temp, with the content of one that is about to lose its name.
type Keep func(r *Remote, ctx context.Context, s Stored, content Content, temp string) (*bucket.Object, error)

// Content reads an object, perhaps from a cache.
type Content interface {
	ReadAt(ctx context.Context, p []byte, off int64) error
}

// SetAside is a Keep for an object that is to be deleted, and may be gone when it returns.
func (r *Remote) SetAside(ctx context.Context, s Stored, content Content, temp string) (*bucket.Object, error) {
	if !r.Zonal {
		return r.Duplicate(ctx, s, content, temp)
	}
	r.mark(ctx, temp)
	return r.noted(r.Move(ctx, bucket.Move{Name: s.Name, Version: s.Version, To: temp}))
}

// Duplicate is a Keep that leaves the object alone. Only in a zonal bucket do the bytes leave the service.
func (r *Remote) Duplicate(ctx context.Context, s Stored, content Content, temp string) (*bucket.Object, error) {
	live, err := r.Stat(ctx, s.Name)
	if err != nil {
		return nil, err
	}
	r.mark(ctx, temp)
	target := bucket.Target{Name: temp, Attrs: tempAttrs(live.Attrs)}
	if r.Zonal {
		return r.noted(r.uploadCopy(ctx, s, content, target))
	}
	return r.noted(r.Compose(ctx, target, []bucket.Source{{Name: s.Name, Generation: s.Generation}}, s.Content()))
}

// Resuming returns keep for a call that an earlier server may have begun. It takes that one's object if it is whole.
func (keep Keep) Resuming() Keep {
	return func(r *Remote, ctx context.Context, s Stored, content Content, temp string) (*bucket.Object, error) {
		r.InheritCopy(bucket.Source{Name: temp})
		kept, err := r.Stat(ctx, temp)
		if err == nil && kept.Size < s.Size {
			err = r.Delete(ctx, bucket.Source{Name: temp, Generation: kept.Generation, Disposable: true})
		} else if err == nil {
			kept.Version = s.Becomes(kept.Version)
			return r.noted(kept, nil)
		}
		if bucket.Unless(err, bucket.ErrNotFound) != nil {
			return nil, err
		}
		return keep(r, ctx, s, content, temp)
	}
}

func (r *Remote) noted(temp *bucket.Object, err error) (*bucket.Object, error) {
	if err == nil {
		r.keepTemp(bucket.Source{Name: temp.Name, Generation: temp.Generation})
	}
	return temp, err
}

func (r *Remote) uploadCopy(ctx context.Context, s Stored, content Content, target bucket.Target) (*bucket.Object, error) {
	target.Metadata = stamped(target.Name, time.Now()).Metadata
	ending := bucket.Finalize
	if s.Unfinalized { // so that what is cached of it fits the copy
		ending = bucket.Leave
	}
	v, err := r.Append(target, bucket.Version{}).Flush(ctx, contentReader{ctx, content}, s.Size, ending)
	if err == nil && s.HasCRC32C && !v.Holds(s.Content()) {
		err = fmt.Errorf("the copy of %q: %w", s.Name, bucket.ErrChecksum)
	}
	if err != nil { // a sweep removes what there is of it
		return nil, err
	}
	return &bucket.Object{Name: target.Name, Version: v}, nil
}

type contentReader struct {
	ctx     context.Context
	content Content
}

func (c contentReader) ReadAt(p []byte, off int64) (int, error) {
	err := c.content.ReadAt(c.ctx, p, off)
	if err != nil {
		return 0, err
	}
	return len(p), nil
}
