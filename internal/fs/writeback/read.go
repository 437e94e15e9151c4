package writeback

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// location says where the bytes of a version are: the first in the bucket, and the others in the queue.
type location struct {
	remote   bucket.Ref // without a name if the queue has them all
	segments []segment
}

// remoteEnd returns where the bytes that are in the bucket end.
func (l location) remoteEnd() int64 {
	if len(l.segments) > 0 {
		return l.segments[0].Off
	}
	return math.MaxInt64
}

// locate requires q.mu.
func (q *Queue) locate(r bucket.Ref) (location, error) {
	s := q.names.find(r.Name)
	c := s.shown()
	switch {
	case (c == nil || c.state == done) && !r.VersionID.Provisional():
		return location{remote: r}, nil
	case !s.present() || c.VersionID != r.VersionID:
		return location{}, fmt.Errorf("%q: %w", r.Name, bucket.ErrNotFound)
	}
	return q.contentOf(s, s.before(math.MaxInt64)), nil
}

// contentOf follows the changes that lead to what c leaves in s. If c is nil, that is what the bucket has. It requires q.mu.
func (q *Queue) contentOf(s *slot, c *change) (l location) {
	defer func() { slices.Reverse(l.segments) }()
	for ; c != nil; c = s.before(c.Seq) {
		for _, part := range slices.Backward(c.Segments) {
			l.segments = append(l.segments, part)
		}
		switch {
		case c.Op == put && c.From == "":
			return l
		case c.Op != patch:
			s = q.names.find(c.From)
		}
	}
	l.remote = bucket.Ref{Name: s.key, VersionID: s.stored}
	return l
}

// Read implements bucket.Reader.
func (v view) Read(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	d := &download{view: v, ctx: ctx, left: r}
	err := d.open()
	if err != nil {
		return nil, err
	}
	return d, nil
}

// download reads a range from wherever it is, and follows it when a change that lands takes it from there.
type download struct {
	view
	ctx   context.Context
	left  bucket.Range
	from  bucket.Ref // of body, if that is the bucket's
	body  io.Reader  // nil between two parts
	end   int64      // of body
	close func()
}

// open starts on the part in which the next byte lies.
func (d *download) open() error {
	for {
		q := d.q
		q.mu.Lock()
		where, err := q.locate(bucket.Ref{Name: d.left.Name, VersionID: d.left.VersionID})
		inQueue := err == nil && d.left.Offset >= where.remoteEnd()
		if inQueue {
			q.files.hold(where.segments)
		}
		q.mu.Unlock()
		switch {
		case err != nil:
			return err
		case inQueue:
			d.openLocal(where.segments)
			return nil
		case where.remote.Name == "":
			return fmt.Errorf("%q has no byte %d: %w", d.left.Name, d.left.Offset, bucket.ErrInvalid)
		}
		err = d.openRemote(where)
		if err == nil || !d.hasMoved(err) {
			return err
		}
	}
}

func (d *download) openLocal(segments []segment) {
	content := &localContent{files: &d.q.files, segments: segments}
	d.from, d.end = bucket.Ref{}, d.left.Offset+d.left.Length
	d.body = io.NewSectionReader(content, d.left.Offset, d.left.Length)
	d.close = func() {
		content.close()
		d.q.releaseSegments(segments)
	}
}

func (d *download) openRemote(where location) error {
	d.from, d.end = where.remote, min(d.left.Offset+d.left.Length, where.remoteEnd())
	body, err := d.reader.Read(d.ctx, bucket.Range{
		Name: d.from.Name, VersionID: d.from.VersionID, Offset: d.left.Offset, Length: d.end - d.left.Offset, ToEnd: d.left.ToEnd && len(where.segments) == 0,
	})
	if err == nil {
		d.body, d.close = body, func() { _ = body.Close() }
	}
	return err
}

// hasMoved reports whether a failure came from a change of this queue, after which the bytes are elsewhere.
func (d *download) hasMoved(failure error) bool {
	if !errors.Is(failure, bucket.ErrNotFound) || d.from.Name == "" {
		return false
	}
	q := d.q
	q.mu.Lock()
	defer q.mu.Unlock()
	if s := q.names.find(d.from.Name); s != nil && len(s.changes) > 0 {
		first := s.changes[0]
		_ = q.await(d.ctx, func() bool { return first.state != sending })
	}
	now, err := q.locate(bucket.Ref{Name: d.left.Name, VersionID: d.left.VersionID})
	return err == nil && now.remote != d.from
}

func (d *download) Read(p []byte) (n int, err error) {
	for n == 0 && err == nil && len(p) > 0 {
		if d.left.Length == 0 {
			return 0, io.EOF
		}
		if d.body == nil {
			err = d.open()
			continue
		}
		n, err = d.body.Read(p)
		d.left.Offset += int64(n)
		d.left.Length -= int64(n)
		if d.left.Offset == d.end || err != nil && d.hasMoved(err) {
			err = d.Close()
		} else if errors.Is(err, io.EOF) {
			err = io.ErrUnexpectedEOF
		}
	}
	return n, err
}

func (d *download) Close() error {
	if d.body != nil {
		d.body = nil
		d.close()
	}
	return nil
}
