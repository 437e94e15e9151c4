package openfile

import (
	"context"
	"errors"
	"maps"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
)

// Copy copies up to length bytes of from to the same offset in to, within the bucket, and returns how many. If that is not
// possible it returns errors.ErrUnsupported, and the caller must read and write them.
func (t *Table) Copy(ctx context.Context, from, to *nodes.Node, off, length int64, by Process) (int64, error) {
	source := t.Nodes.View(from)
	length = min(length, source.Size-off)
	target := t.find(to)
	draft := target.draft
	if draft == nil || length <= 0 || source.Drafted || source.Volume != t.Nodes.View(to).Volume {
		return 0, errors.ErrUnsupported
	}
	_, _, err := t.Reader.Object(ctx, from) // This fetches the checksum if a listing left it out.
	if err != nil {
		return 0, errors.ErrUnsupported
	}
	o := &origin{storedFile: storedFile{t, from}}
	err = draft.CopyFrom(ctx, o.Stored(), off, length, func() (upload.Origin, error) { return o, o.open(draft) })
	t.noteChange(target.file, wrote, by) // A copy that fails may still have changed the draft.
	if err != nil {
		return 0, err
	}
	return length, nil
}

// origin keeps a file open for a copy of it, so that it stays readable even if it is removed.
type origin struct {
	storedFile
	handle Handle
}

func (o *origin) open(copied *upload.Writer) error {
	t := o.table
	locked := t.lock(o.node)
	defer t.unlock(locked)
	if f := t.fileOf(o.node); f != nil && f.writers > 0 {
		return ErrBusy
	}
	o.handle = t.ownHandle()
	f := t.register(o.handle, o.node, Access{}, Nobody)
	if f.copies == nil {
		f.copies = map[Handle]*upload.Writer{}
	}
	f.copies[o.handle] = copied
	return nil
}

func (o *origin) Stored() bucket.Stored {
	v := o.table.Nodes.View(o.node)
	return bucket.Stored{Name: v.Object().Name, Version: v.Version}
}

func (o *origin) Close() {
	t := o.table
	locked := t.lock(o.node)
	if f := t.fileOf(o.node); f != nil {
		delete(f.copies, o.handle)
	}
	t.unlock(locked)
	t.unregister(o.handle)
}

// detachCopies makes the uncommitted copies of f download its bytes, since a commit is about to replace its object.
func (t *Table) detachCopies(f *file) {
	locked := t.readLock(f.node)
	copies := maps.Clone(f.copies)
	locked.RUnlock()
	for _, copied := range copies {
		copied.FetchCopy(t.ctx)
	}
}
