package upload

import (
	"context"
	"errors"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// settleTimeout bounds Settle, on which no byte depends.
const settleTimeout = 10 * time.Second

// tail is a writer's hold on its appendable object. The writer's lock guards it.
type tail struct {
	appender bucket.Appender // or nil
	of       bucket.Ref
	// Appends leave the time in the metadata alone, since each patch would double the cost of an fsync.
	mtimePending bool
	written      bool // by this writer
}

// appenderFor keeps one appender for as long as the file keeps its object. It requires the writer's lock.
func (w *Writer) appenderFor(to bucket.Stored) bucket.Appender {
	if ref := (bucket.Ref{Name: to.Name, VersionID: to.VersionID}); w.tail.of != ref {
		w.tail.drop()
		w.tail.appender, w.tail.of = w.bucket.Append(bucket.Target{Name: to.Name, Attrs: w.attrs.stored}, to.Version), ref
	}
	return w.tail.appender
}

func (t *tail) drop() {
	if t.appender != nil {
		t.appender.Abort()
	}
	t.appender, t.of = nil, bucket.Ref{}
}

// extension adds to an appendable object in place. Others see the bytes as they arrive, so it is never a stream's bucket.Upload.
type extension struct {
	*Writer
	to bucket.Stored
}

func (extension) Begin(context.Context) (bucket.Manner, error) {
	return bucket.Manner{}, errors.ErrUnsupported
}

func (extension) Send(context.Context, bucket.Part) error { return errors.ErrUnsupported }

// GuardsAttrs is true unless finish is followed by a patch, which must start from the latest attributes.
func (e extension) GuardsAttrs(int64) bool { return !e.attrs.edited() }

func (e extension) Commit(ctx context.Context, t bucket.Target, c bucket.Content) (*bucket.Object, error) {
	v, err := e.appenderFor(e.to).Flush(ctx, e.spool, c.Size, bucket.KeepOpen)
	if err != nil {
		return nil, err
	}
	e.tail.mtimePending = !e.attrs.edited()
	return &bucket.Object{Name: t.Name, Version: v, AttrsID: e.attrs.attrsID, Updated: e.spooler.opts.Now(), Attrs: e.SentAs(t).Attrs}, nil
}

func (e extension) SentAs(t bucket.Target) bucket.Target {
	t.IfAttrs = 0
	if e.attrs.edited() {
		t.Attrs = e.attrs.stored
	}
	return t
}

func (extension) Close(context.Context) {}

// Finalizes reports whether Settle may give the file's object a new version.
func (w *Writer) Finalizes() bool {
	return w.spooler.opts.Finalize && !w.Dirty() && w.file.Stored().Appendable
}

// Settle follows the last commit of a file. If that left an appendable object, it stores the file's
// time and lets the object go, or finalizes it. The bytes are safe by now, so a failure is only logged.
func (w *Writer) Settle(ctx context.Context, publish Publish) {
	err := w.enter(ctx)
	if err != nil {
		return
	}
	defer w.leave()
	to := w.file.Stored()
	if !w.tail.written || w.Dirty() || to.Name == "" || !to.Appendable {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	err = w.settle(ctx, to, publish)
	if err != nil {
		w.spooler.opts.Log.Warn("the file is stored, but its time was not updated or it was not finalized", "bucket", w.bucket.Name(), "object", to.Name, "error", err)
	}
}

func (w *Writer) settle(ctx context.Context, to bucket.Stored, publish Publish) (err error) {
	if w.spooler.opts.Finalize {
		to.Version, err = w.appenderFor(to).Flush(ctx, nil, to.Size, bucket.Finalize)
	} else if held := w.tail; held.appender != nil && held.of.VersionID == to.VersionID {
		w.tail.appender = nil
		w.spooler.CleanUp(func(ctx context.Context) { _, _ = held.appender.Flush(ctx, nil, to.Size, bucket.Leave) })
	}
	if err != nil {
		return err
	}
	if !to.Appendable { // at once, since its readers need the new version whatever fails below
		finalized := &bucket.Object{Name: to.Name, Version: to.Version, Attrs: w.attrs.stored, Updated: time.Unix(0, w.Mtime())}
		publish(finalized, true)
	}
	if !w.tail.mtimePending {
		return nil
	}
	patch := bucket.Patch{Ref: bucket.Ref{Name: to.Name, VersionID: to.VersionID}, Set: map[string]string{format.KeyMtime: format.MtimeText(w.Mtime())}}
	o, err := w.bucket.Patch(ctx, patch)
	if err != nil {
		return err
	}
	o.Version = to.Becomes(o.Version)
	publish(o, true)
	return nil
}
