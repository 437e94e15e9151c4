package upload

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"mime"
	"net/http"
	"path"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/checksum"
	"github.com/cistern-fs/cistern/internal/format"
)

// sendAttempts covers an upload that was damaged on its way, and one whose session or parts were lost.
const sendAttempts = 3

// Commit makes the file's content its object's, and calls publish before any other call goes on.
// The file must not be renamed meanwhile. After bucket.ErrPrecondition no commit can succeed.
func (w *Writer) Commit(ctx context.Context, publish func(*bucket.Object)) error {
	if err := w.enter(ctx); err != nil {
		return err
	}
	defer w.leave()
	to := w.file.Stored()
	if !w.Dirty() || to.Name == "" {
		return nil
	}
	o, err := w.send(ctx, to)
	if errors.Is(err, bucket.ErrNotFound) {
		err = fmt.Errorf("%w: %w", bucket.ErrPrecondition, err)
	}
	if err != nil {
		w.rescue(to.Name, err)
		if !w.Movable() {
			w.end(err)
		}
		return err
	}
	publish(o)
	if w.spool != nil {
		w.spool.saved()
	}
	if w.dropped > w.base {
		w.unspooled = w.dropped
	}
	w.attrs = o.Attrs
	w.rebase(o.Size, o.HasCRC32C)
	w.dirty.Store(false)
	return nil
}

func (w *Writer) send(ctx context.Context, to Stored) (o *bucket.Object, err error) {
	// A copy, since after a failure the program may go on writing where its run ended.
	whole := w.run
	if err := whole.catchUp(w.spool, w.Size()); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrSpool, err)
	}
	content := bucket.Content{Size: w.Size(), CRC32C: whole.sum}
	if w.base > 0 {
		content.CRC32C = checksum.Join(to.CRC32C, whole.sum, w.Size()-w.base)
	}
	target := w.target(to)
	s, err := w.takeStream(ctx, to)
	for range sendAttempts {
		if s == nil && !w.Movable() {
			return nil, fmt.Errorf("%w: %w", errStreamedAway, err)
		}
		if s == nil {
			s = w.newSender(to, content.Size)
		}
		o, err = s.finish(ctx, target, content)
		s.discard(ctx)
		if s = nil; err == nil {
			return w.correct(ctx, o, target.Metadata), nil
		}
		if !errors.Is(err, bucket.ErrChecksum) && !errors.Is(err, bucket.ErrNotFound) {
			break
		}
	}
	return nil, err
}

// takeStream returns the stream's sender, or else why it is of no use.
func (w *Writer) takeStream(ctx context.Context, to Stored) (sender, error) {
	s := w.stream
	if s == nil || s.to != to {
		w.abortStream()
		return nil, errors.New("the file was renamed")
	}
	w.stream = nil
	if err := s.halt(); err != nil {
		s.sender.discard(ctx)
		return nil, err
	}
	return s.sender, nil
}

func (w *Writer) target(to Stored) bucket.Target {
	t := bucket.Target{Name: to.Name, IfGeneration: to.Generation, Attrs: w.attrs}
	t.Metadata = map[string]string{}
	maps.Copy(t.Metadata, w.attrs.Metadata)
	t.Metadata[format.KeyMtime] = format.MtimeText(w.Mtime())
	if t.ContentType == "" {
		t.ContentType = mime.TypeByExtension(path.Ext(to.Name))
	}
	if t.ContentType == "" {
		head := make([]byte, min(512, w.Size())) // all that DetectContentType looks at
		if len(head) > 0 {
			_, _ = w.spool.ReadAt(head, 0)
		}
		t.ContentType = http.DetectContentType(head)
	}
	return t
}

// correct gives a streamed object the metadata that it gained after its upload began. The bytes
// are safe by now, and a role may allow creating but not updating, so a failure is only logged.
func (w *Writer) correct(ctx context.Context, o *bucket.Object, want map[string]string) *bucket.Object {
	if maps.Equal(o.Metadata, want) {
		return o
	}
	patch := bucket.Patch{Source: bucket.Source{Name: o.Name, Generation: o.Generation}, Set: want}
	for key := range o.Metadata {
		if _, wanted := want[key]; !wanted {
			patch.Remove = append(patch.Remove, key)
		}
	}
	patched, err := w.remote.Patch(ctx, patch)
	if err != nil {
		w.spooler.opts.Log.Warn("the file is stored, with the time and attributes that it had when its upload began",
			"bucket", w.remote.Name, "object", o.Name, "error", err)
		return o
	}
	return patched
}

// Annotate changes the metadata that the next commit writes, and returns all of it. It changes
// nothing and returns false if there is nothing to commit.
func (w *Writer) Annotate(ctx context.Context, p bucket.Patch) (metadata map[string]string, dirty bool, err error) {
	if err := w.enter(ctx); err != nil {
		return nil, false, err
	}
	defer w.leave()
	if !w.Dirty() {
		return nil, false, nil
	}
	if _, ok := p.Set[format.KeyMtime]; ok {
		w.mtime.Store(format.Mtime(&bucket.Object{Attrs: bucket.Attrs{Metadata: p.Set}}))
	}
	metadata = map[string]string{}
	maps.Copy(metadata, w.attrs.Metadata)
	maps.Copy(metadata, p.Set)
	for _, key := range p.Remove {
		delete(metadata, key)
	}
	w.attrs.Metadata = metadata
	return metadata, true, nil
}

// Patched tells the writer that its object's attributes were changed in the bucket.
func (w *Writer) Patched(attrs bucket.Attrs) {
	if w.enter(context.Background()) == nil {
		w.attrs = attrs
		w.leave()
	}
}

// Rescue keeps uncommitted content on disk, and logs where.
func (w *Writer) Rescue(reason error) {
	if w.enter(context.Background()) != nil {
		return
	}
	defer w.leave()
	if name := w.file.Stored().Name; name != "" && w.Dirty() {
		w.rescue(name, reason)
	}
}

func (w *Writer) rescue(object string, reason error) {
	log := w.spooler.opts.Log.With("bucket", w.remote.Name, "object", object, "error", reason)
	if w.spool == nil {
		log.Error("an empty file was not stored")
		return
	}
	kept, err := w.spool.rescue(object)
	missing := w.unspooled
	if w.dropped > w.base {
		missing = w.dropped
	}
	switch {
	case kept == "":
		log.Error("the file was not stored, and no copy could be kept", "cause", err)
	case missing > 0:
		log.Error("the file was not stored; its end is kept on disk, at its own offset", "kept", kept, "offset", missing)
	default:
		log.Error("the file was not stored; its content is kept on disk", "kept", kept)
	}
}
