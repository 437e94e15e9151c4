package writeback

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// maxCopied is the most bytes that are copied into the queue if their file could be linked there.
const maxCopied = 1 << 20

// Linker is upload data that lies in a file of its own.
type Linker interface {
	// Link gives the file another name, under which the bytes before end will never change.
	Link(path string, end int64) error
}

// upload puts content in the queue. After Begin it goes straight to the bucket instead, as that of a file must which the disk cannot hold.
type upload struct {
	q      *Queue
	spec   bucket.UploadSpec
	direct bucket.Upload // nil before Begin
}

// NewUpload implements bucket.Bucket.
func (q *Queue) NewUpload(spec bucket.UploadSpec) bucket.Upload { return &upload{q: q, spec: spec} }

// Begin waits until the mount shows no provisional version, which the bucket would not know.
func (u *upload) Begin(ctx context.Context) (bucket.Manner, error) {
	err := u.q.Settle(ctx)
	if err != nil {
		return bucket.Manner{}, err
	}
	if u.direct == nil {
		u.direct = u.q.remote.NewUpload(u.spec)
	}
	return u.direct.Begin(ctx)
}

func (u *upload) Send(ctx context.Context, p bucket.Part) error { return u.direct.Send(ctx, p) }

func (u *upload) GuardsAttrs(size int64) bool { return u.direct == nil || u.direct.GuardsAttrs(size) }

func (u *upload) SentAs(t bucket.Target) bucket.Target {
	if u.direct != nil {
		return u.direct.SentAs(t)
	}
	return t
}

func (u *upload) Close(ctx context.Context) {
	if u.direct != nil {
		u.direct.Close(ctx)
	}
}

func (u *upload) Commit(ctx context.Context, t bucket.Target, c bucket.Content) (*bucket.Object, error) {
	if u.direct != nil {
		return u.commitDirectly(ctx, t, c)
	}
	q := u.q
	r := &record{Op: put, Name: t.Name, IfAttrs: t.IfAttrs, Attrs: encodeAttrs(t.Attrs)}
	r.setVersion(bucket.Version{VersionID: newProvisionalID(), Size: c.Size, Checksum: c.CRC32C, ChecksumKind: bucket.CRC32C})
	var base bucket.Stored
	if u.spec.Base != nil {
		base = u.spec.Base()
		r.From, r.BaseSize, r.BaseChecksum = base.Name, base.Size, base.Checksum
	}
	if r.BaseSize < r.Size {
		kept, err := q.keep(r, u.spec.Data)
		if err != nil {
			return nil, diskError(err)
		}
		r.Segments = []segment{kept}
		defer q.releaseSegments(r.Segments)
	}
	err := q.change(ctx, func() (err error) {
		if u.spec.Base != nil {
			r.FromVersion, err = q.check(base.Name, base.VersionID)
		}
		if u.spec.Base != nil && (err != nil || base.Name == "" || bucket.IsTemp(base.Name)) { // a temporary object may be gone before the put is sent
			return fmt.Errorf("%w: the start of %q has changed", bucket.ErrTryPlain, t.Name)
		}
		return q.queuePut(r, t.IfVersion)
	})
	if err != nil {
		return nil, err
	}
	return r.object(), nil
}

// commitDirectly keeps the order by waiting for every earlier change.
func (u *upload) commitDirectly(ctx context.Context, t bucket.Target, c bucket.Content) (*bucket.Object, error) {
	q := u.q
	err := q.Sync(ctx, "")
	if err != nil {
		return nil, err
	}
	q.mu.Lock()
	t.IfVersion, err = q.checkTarget(t.Name, t.IfVersion)
	q.mu.Unlock()
	if err != nil {
		return nil, err
	}
	o, err := u.direct.Commit(ctx, t, c)
	if err == nil {
		q.forgetStored(t.Name)
	}
	return o, err
}

// keep puts the bytes that a record adds to its base in a data file. The caller releases the result.
func (q *Queue) keep(r *record, data io.ReaderAt) (segment, error) {
	linker, linkable := data.(Linker)
	link := linkable && r.Size-r.BaseSize > maxCopied
	q.mu.Lock()
	s := q.placeFor(r, link)
	q.mu.Unlock()

	path := q.files.path(s.File)
	err := q.call("queue-data", func() error {
		if link {
			return linker.Link(path, s.End)
		}
		return copyInto(path, s, data)
	})
	if err != nil {
		q.releaseSegments([]segment{s})
	}
	return s, err
}

// placeFor requires q.mu.
func (q *Queue) placeFor(r *record, link bool) segment {
	if r.BaseSize == 0 && r.Size <= maxCopied {
		return q.files.reservePacked(r.Size)
	}
	var after []segment
	if earlier := (&plan{q: q}).foldable(r.Name); earlier != nil && r.From == r.Name && !link {
		after = earlier.Segments // a log that is reopened for each line must not take a file for each
	}
	return q.files.reserve(after, r.BaseSize, r.Size, link)
}

func (q *Queue) releaseSegments(segments []segment) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.files.release(segments)
}

func copyInto(path string, s segment, data io.ReaderAt) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|unix.O_NONBLOCK, 0o600)
	if err != nil {
		return err
	}
	_, err = io.CopyN(io.NewOffsetWriter(file, s.Shift+s.Off), io.NewSectionReader(data, s.Off, s.length()), s.length())
	return errors.Join(err, file.Close())
}
