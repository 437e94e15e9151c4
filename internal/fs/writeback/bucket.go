package writeback

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

var _ bucket.Bucket = (*Queue)(nil)

// Name implements bucket.Bucket.
func (q *Queue) Name() string { return q.remote.Name() }

// Capabilities implements bucket.Bucket.
func (q *Queue) Capabilities() bucket.Capabilities { return q.remote.Capabilities() }

// Temps implements bucket.Bucket.
func (q *Queue) Temps() *bucket.Temps { return q.remote.Temps() }

// Append implements bucket.Bucket. A bucket that can append is never given a queue.
func (q *Queue) Append(t bucket.Target, from bucket.Version) bucket.Appender {
	return q.remote.Append(t, from)
}

// CheckCreate implements bucket.Bucket.
func (q *Queue) CheckCreate(ctx context.Context, name string) error {
	return q.remote.CheckCreate(ctx, name)
}

// bypasses reports whether a change goes straight to the bucket, as one to a temporary object does, unless that is only in the queue.
func bypasses(r bucket.Ref) bool {
	temporary := bucket.IsTemp(r.Name) || strings.Contains("/"+r.Name, "/"+bucket.TempDir)
	return temporary && !r.VersionID.Provisional()
}

// change runs queue with q.mu held, once the queue has room for one more change.
func (q *Queue) change(ctx context.Context, queue func() error) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.waiting >= q.capacity {
		err := q.awaitProgress(ctx, func() bool { return q.waiting < q.capacity })
		if err != nil {
			return fmt.Errorf("%w: %s", ErrFull, err.Error())
		}
	}
	return queue()
}

// Delete implements bucket.Bucket.
func (q *Queue) Delete(ctx context.Context, r bucket.Ref) error {
	if bypasses(r) {
		return q.remote.Delete(ctx, r)
	}
	return q.change(ctx, func() error {
		if bucket.IsTemp(r.Name) && !q.names.find(r.Name).present() {
			return bucket.ErrNotFound
		}
		stored, err := q.check(r.Name, r.VersionID)
		if err != nil {
			return err
		}
		return q.queueRemoval(&record{Op: remove, Name: r.Name, Replaces: stored})
	})
}

// Move implements bucket.Bucket. The object keeps its version until the move is stored.
func (q *Queue) Move(ctx context.Context, m bucket.Move) (moved *bucket.Object, err error) {
	ref := bucket.Ref{Name: m.Name, VersionID: m.VersionID}
	if bypasses(ref) {
		return q.remote.Move(ctx, m)
	}
	source, err := q.describe(ctx, ref)
	if err != nil {
		return nil, err
	}
	if !format.HasMtime(source) { // the caller then stores the time that the object had
		source.Updated = time.Now()
	}
	err = q.change(ctx, func() error {
		r, err := q.queueMove(m, source)
		if err == nil {
			moved = r.object()
		}
		return err
	})
	return moved, err
}

// Patch implements bucket.Bucket.
func (q *Queue) Patch(ctx context.Context, p bucket.Patch) (*bucket.Object, error) {
	if bypasses(p.Ref) {
		return q.remote.Patch(ctx, p)
	}
	o, err := q.describe(ctx, p.Ref)
	if err != nil || bucket.IsTemp(p.Name) { // nobody sees the attributes of a copy in the queue
		return o, err
	}
	err = q.change(ctx, func() error { return q.queuePatch(p, o) })
	if err != nil {
		return nil, err
	}
	o.AttrsID = 0
	return o, nil
}

// recentObject is what this queue has last sent under a name.
type recentObject struct {
	sent    time.Time // zero unless its content was
	version bucket.Version
	attrs   json.RawMessage // nil while it is being sent
}

// describe returns a version with its attributes. It sends no request for one that this queue has lately stored.
func (q *Queue) describe(ctx context.Context, r bucket.Ref) (*bucket.Object, error) {
	q.mu.Lock()
	overlaid := q.names.find(r.Name).shown() != nil
	q.mu.Unlock()
	if known, _ := q.recent.Peek(r.Name); !overlaid && known.attrs != nil && known.version.VersionID == r.VersionID {
		return &bucket.Object{Name: r.Name, Version: known.version, Attrs: decodeAttrs(known.attrs)}, nil
	}
	o, err := q.Stat(ctx, r.Name)
	if err == nil && o.VersionID != r.VersionID {
		return nil, fmt.Errorf("%q: %w", r.Name, bucket.ErrPrecondition)
	}
	return o, err
}

// Copy implements bucket.Bucket. The copy of content that the queue has stays in the queue, and is never sent.
func (q *Queue) Copy(ctx context.Context, from bucket.Stored, content io.ReaderAt, to string) (*bucket.Object, error) {
	copied, err := q.copyLocally(from, to)
	if copied != nil || err != nil {
		return copied, err
	}
	err = q.Sync(ctx, from.Name)
	if err != nil {
		return nil, err
	}
	if from.VersionID.Provisional() { // the caller has taken the copy for a local one
		q.Temps().Mark(ctx, to)
	}
	q.mu.Lock()
	from.VersionID, err = q.check(from.Name, from.VersionID)
	q.mu.Unlock()
	if err != nil {
		return nil, err
	}
	return q.remote.Copy(ctx, from, content, to)
}

// copyLocally returns nil if the bucket has some of the content.
func (q *Queue) copyLocally(from bucket.Stored, to string) (*bucket.Object, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	where, err := q.locate(bucket.Ref{Name: from.Name, VersionID: from.VersionID})
	if err != nil || where.remote.Name != "" {
		return nil, err
	}
	r := &record{Op: put, Name: to, Segments: where.segments}
	r.setVersion(from.Version)
	r.VersionID = newProvisionalID()
	err = (&plan{q: q}).commit(r)
	if err != nil {
		return nil, err
	}
	return r.object(), nil
}

// CreateFolder implements bucket.Bucket. A folder that turns out to exist is no failure.
func (q *Queue) CreateFolder(ctx context.Context, name string) error {
	return q.change(ctx, func() error {
		if s := q.names.find(name + folderMark); s.present() && s.shown().pending() {
			return fmt.Errorf("%q: %w", name, bucket.ErrExists)
		}
		return (&plan{q: q}).commit(&record{Op: makeFolder, Kind: creation, Name: name})
	})
}

// DeleteFolder implements bucket.Bucket. The caller has found the folder to be empty.
func (q *Queue) DeleteFolder(ctx context.Context, name string) error {
	if bypasses(bucket.Ref{Name: name}) {
		return q.remote.DeleteFolder(ctx, name)
	}
	return q.change(ctx, func() error { return q.queueRemoval(&record{Op: removeFolder, Name: name}) })
}

// RenameFolder implements bucket.Bucket. It waits for every earlier change, and then for the bucket, which keeps it one step.
func (q *Queue) RenameFolder(ctx context.Context, from, to string) error {
	err := q.Sync(ctx, "")
	if err == nil {
		err = q.remote.RenameFolder(ctx, from, to)
	}
	q.forgetStored(from)
	q.forgetStored(to)
	return err
}

// forgetStored follows a change that has gone past the queue, to a name or to all under a directory.
func (q *Queue) forgetStored(path string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, s := range q.slotsAt(path) {
		s.final = nil
		q.names.dropIfEmpty(s)
	}
}
