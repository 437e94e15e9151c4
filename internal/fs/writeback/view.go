package writeback

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// view is a bucket as it will be once the queue has been sent.
type view struct {
	q      *Queue
	reader bucket.Reader
}

// Over returns the view of another reader of the queue's bucket.
func (q *Queue) Over(reader bucket.Reader) bucket.Reader { return view{q, reader} }

// Following returns a reader of what the bucket has. Its downloads find an object whose rename waits under the new name.
func (q *Queue) Following(reader bucket.Reader) bucket.Reader {
	return following{reader, view{q, reader}}
}

type following struct {
	bucket.Reader
	view view
}

func (f following) Read(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	if r.VersionID.Provisional() {
		return nil, fmt.Errorf("%q: %w", r.Name, bucket.ErrNotFound)
	}
	return f.view.Read(ctx, r)
}

// watch comes before a request whose answer will be laid over. It returns what ends that.
func (q *Queue) watch() (end func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	began := q.names.beginRequest()
	return func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.names.endRequest(began)
	}
}

// overlaid returns the record that decides what has a key, which is nil for nothing. known is false if the bucket decides.
func (q *Queue) overlaid(key string) (r *record, known bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	s := q.names.find(key)
	c := s.shown()
	if c == nil {
		return nil, false
	}
	if !c.leaves(key) {
		return nil, true
	}
	return new(c.record), true
}

// Stat implements bucket.Reader.
func (v view) Stat(ctx context.Context, name string) (*bucket.Object, error) {
	defer v.q.watch()()
	r, known := v.q.overlaid(name)
	if !known {
		o, err := v.reader.Stat(ctx, name)
		r, known = v.q.overlaid(name)
		if !known {
			return o, err
		}
	}
	if r == nil {
		return nil, fmt.Errorf("%q: %w", name, bucket.ErrNotFound)
	}
	return r.object(), nil
}

// StatFolder implements bucket.Reader.
func (v view) StatFolder(ctx context.Context, name string) (created time.Time, err error) {
	defer v.q.watch()()
	r, known := v.q.overlaid(name + folderMark)
	if !known {
		created, err = v.reader.StatFolder(ctx, name)
		r, known = v.q.overlaid(name + folderMark)
	}
	switch {
	case !known:
		return created, err
	case r == nil:
		return time.Time{}, fmt.Errorf("%q: %w", name, bucket.ErrNotFound)
	}
	return time.Unix(0, r.Time), nil
}
