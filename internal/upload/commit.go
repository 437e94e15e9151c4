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

// attempt is what a commit tried to store.
type attempt struct {
	bucket.Target
	bucket.Content
}

// Commit makes the file's content its object's. It passes publish each generation that it finds to be
// its own, and whether that holds all the changes, before any other call goes on. The file must not
// be renamed meanwhile. After bucket.ErrPrecondition no commit can succeed.
func (w *Writer) Commit(ctx context.Context, publish func(o *bucket.Object, current bool)) error {
	if err := w.enter(ctx); err != nil {
		return err
	}
	defer w.leave()
	name := w.file.Stored().Name
	if !w.Dirty() || name == "" {
		return nil
	}
	o, err := w.store(ctx, publish)
	if errors.Is(err, bucket.ErrNotFound) {
		err = fmt.Errorf("%w: %w", bucket.ErrPrecondition, err)
	}
	if err != nil {
		w.rescue(name, err)
		if !w.Movable() {
			w.end(err)
		}
		return err
	}
	publish(o, true)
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

func (w *Writer) store(ctx context.Context, publish func(*bucket.Object, bool)) (*bucket.Object, error) {
	if err := w.settle(ctx, publish); err != nil {
		return nil, err
	}
	o, err := w.send(ctx)
	// The parts may not be of the object's storage class, or this role may not make them.
	if refused := errors.Is(err, bucket.ErrInvalid) || errors.Is(err, bucket.ErrPermission); !refused || !errors.Is(err, errComposing) || !w.Movable() {
		return o, err
	}
	if w.sendWhole(ctx) != nil {
		return nil, err
	}
	w.noCompose = true
	return w.send(ctx)
}

// settle finds out whether an earlier commit has landed, so that this one does not take it for another client's.
func (w *Writer) settle(ctx context.Context, publish func(*bucket.Object, bool)) error {
	tried, to := w.unsure, w.file.Stored()
	if tried == nil || tried.Name != to.Name || !w.Movable() {
		return nil
	}
	o, err := w.remote.Stat(ctx, to.Name)
	if err != nil && !errors.Is(err, bucket.ErrNotFound) {
		return err
	}
	if err != nil || o.Generation == tried.IfGeneration || o.Size != tried.Size || o.CRC32C != tried.CRC32C {
		return nil
	}
	if o.Generation != to.Generation {
		publish(o, false)
	}
	return w.sendWhole(ctx)
}

// sendWhole makes the next commit independent of the stored object.
func (w *Writer) sendWhole(ctx context.Context) error {
	if w.spool == nil {
		return nil
	}
	if err := w.fetch(ctx, w.unspooled, w.spool.write); err != nil {
		_ = w.spool.punch(0, w.unspooled)
		return err
	}
	w.abortStream()
	w.unspooled = 0
	w.rebase(0, false)
	return nil
}

func (w *Writer) send(ctx context.Context) (o *bucket.Object, err error) {
	// A copy, since after a failure the program may go on writing where its run ended.
	to, whole := w.file.Stored(), w.run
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
			w.unsure = nil
			return w.correct(ctx, o, target.Metadata), nil
		}
		if !errors.Is(err, bucket.ErrChecksum) && !errors.Is(err, bucket.ErrNotFound) {
			break
		}
	}
	if errors.Is(err, bucket.ErrUnavailable) {
		w.unsure = &attempt{target, content}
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
