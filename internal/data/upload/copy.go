package upload

import (
	"cmp"
	"context"
	"errors"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const standardClass = "STANDARD"

// Origin is another file of the same bucket, which a Writer holds a copy of by reference.
type Origin interface {
	File
	// Close is called once the Writer has no more need of it.
	Close()
}

// origin stands in for the stored object, as the place of the bytes before Writer.spooledFrom.
type origin struct {
	Origin
	version     bucket.Version
	contentType string
}

// Stored follows a rename, and never leads to other bytes.
func (o *origin) Stored() bucket.Stored {
	now := o.Origin.Stored()
	if !now.Holds(o.version.Content()) {
		now.Version = o.version
	}
	return now
}

// base returns where the bytes before spooledFrom are. It requires the writer's lock.
func (w *Writer) base() File {
	if w.origin != nil {
		return w.origin
	}
	return w.file
}

// CopyFrom puts length bytes of another file at the same offset in this one, without moving them: if all
// of it is copied so, the commit is a copy within the bucket. It gives errors.ErrUnsupported unless the
// bytes start this file, or go on where the last such call ended. It calls open if it needs the other file.
func (w *Writer) CopyFrom(ctx context.Context, from bucket.Stored, off, length int64, open func() (Origin, error)) error {
	err := w.enter(ctx)
	if err != nil {
		return err
	}
	defer w.leave()
	switch {
	case off != w.Size() || off+length > from.Size || from.Size < minAppend || !from.HasCRC32C() || w.plainOnly:
		return errors.ErrUnsupported
	case w.origin == nil && off == 0:
		err = w.startCopy(ctx, from, open)
	case w.origin == nil || w.spooledFrom != off || w.origin.Stored() != from:
		return errors.ErrUnsupported
	}
	if err != nil {
		return err
	}
	end := off + length
	err = w.spool.resize(end)
	if err != nil {
		return w.failOnDisk(err)
	}
	w.size.Store(end)
	w.spooledFrom = end
	if end == from.Size {
		w.sendFrom(end)
	}
	return nil
}

func (w *Writer) startCopy(ctx context.Context, from bucket.Stored, open func() (Origin, error)) error {
	live, err := w.bucket.Stat(ctx, from.Name)
	// A copy has the storage class of its source.
	if err != nil || live.VersionID != from.VersionID || live.StorageClass != cmp.Or(w.attrs.stored.StorageClass, standardClass) {
		return errors.ErrUnsupported
	}
	if !w.mayLeaveSpool() {
		return errors.ErrUnsupported
	}
	err = w.prepareChange(ctx, span{}, 0)
	if err == nil {
		err = w.openSpool()
	}
	if err != nil {
		return err
	}
	opened, err := open()
	if err != nil {
		return errors.ErrUnsupported
	}
	w.origin = &origin{Origin: opened, version: from.Version, contentType: live.ContentType}
	return nil
}

// FetchCopy takes in the bytes that the file has by reference, since their origin is about to change.
func (w *Writer) FetchCopy(ctx context.Context) {
	err := w.enter(ctx)
	if err != nil {
		return
	}
	defer w.leave()
	if w.origin != nil && w.spoolHasAll() {
		_ = w.spoolAll(ctx) // if it fails, so does the commit
	}
}

// dropOriginIfUnused requires the writer's lock.
func (w *Writer) dropOriginIfUnused() {
	if o := w.origin; o != nil && (w.spooledFrom == 0 || !w.Dirty() || w.failure != nil) {
		w.origin = nil
		w.spooler.CleanUp(func(context.Context) { o.Close() }) // that may wait for the other file's lock
	}
}
