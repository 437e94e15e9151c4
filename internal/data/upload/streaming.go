package upload

import (
	"context"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// The methods below require the writer's lock.

// extendsInPlace reports whether a commit adds to an appendable object, which others would see at once.
func (w *Writer) extendsInPlace() bool { return w.appendAt > 0 && w.bucket.Capabilities().Append }

func (w *Writer) isLarge() bool { return w.Size()-w.appendAt >= w.spooler.largeFrom }

func (w *Writer) newUpload(to bucket.Stored, parallel bool) bucket.Upload {
	if w.extendsInPlace() {
		return extension{w, to}
	}
	spec := bucket.UploadSpec{
		Target: w.target(to), Data: w.spool, Appendable: true,
		Parallel: parallel && !w.plainOnly && w.spooler.opts.Streams > 1,
	}
	if w.appendAt > 0 {
		spec.Base = w.base().Stored
	}
	return w.bucket.NewUpload(spec)
}

func (w *Writer) startStream(to bucket.Stored, at pace, parallel bool) {
	w.stream = &stream{
		to: to, upload: w.newUpload(to, parallel), spool: w.spool, sums: w.sums,
		limiter: w.spooler.limiter, width: max(w.spooler.opts.Streams, 1), pace: at, size: w.Size(),
	}
	w.stream.start(w.spooler.ctx)
}

// startStreamIfAllowed is for a file that is still being written.
func (w *Writer) startStreamIfAllowed() {
	to := w.file.Stored()
	if w.stream == nil && w.spooler.opts.Streaming && !w.rewritten && !w.extendsInPlace() && to.Name != "" {
		// A spool that cannot hold one part needs an upload that takes less at a time.
		w.startStream(to, following, w.sums.written() >= bucket.PartSize)
	}
}

// advanceStream follows a write that has filled a block.
func (w *Writer) advanceStream(ctx context.Context, written span) {
	w.abortStreamIfMisnamed()
	hasPart := w.sums.written() >= bucket.PartSize
	if hasPart && w.isLarge() {
		w.startStreamIfAllowed()
	}
	if w.stream != nil {
		w.stream.noteFilled(written, w.Size())
	}
	// With write-back, a file that is streamed cannot be queued, so that begins only when the spool is full.
	for freed := hasPart && (w.stream != nil || !w.spooler.writesBack()); freed && w.spool.room != roomy; {
		// Programs go back to their first part to patch a header.
		freed = w.freeSpool(ctx, span{0, 1})
	}
}

func (w *Writer) abortStream() {
	s := w.stream
	if s == nil {
		return
	}
	w.stream = nil
	s.stop()
	w.spooler.CleanUp(s.upload.Close)
}

// misnamed reports whether the stream cannot be committed as to.
func (s *stream) misnamed(to bucket.Stored) bool {
	return to.Name == "" || s.to != to && s.tiedToName()
}

func (w *Writer) abortStreamIfMisnamed() {
	if w.stream != nil && w.spoolHasAll() && w.stream.misnamed(w.file.Stored()) {
		w.abortStream()
	}
}

// abortStreamIfSpoiled follows a change at off. It fails if the stream had the only copy of some bytes.
func (w *Writer) abortStreamIfSpoiled(off int64) error {
	if w.stream == nil || !w.stream.spoiledBy(off) {
		return nil
	}
	if !w.spoolHasAll() {
		return w.failOnDisk(errStreamedAway)
	}
	w.abortStream()
	w.rewritten = true
	return nil
}

// freeSpool frees a part that the service holds, waiting for one if need be. It spares those that overlap keep.
func (w *Writer) freeSpool(ctx context.Context, keep span) (freed bool) {
	w.abortStreamIfMisnamed()
	w.startStreamIfAllowed()
	s := w.stream
	if s == nil || !w.mayLeaveSpool() {
		return false
	}
	held, found := s.takeHeld(ctx, func(sp span) bool { return s.manner.Parallel && sp.overlaps(keep) })
	if !found {
		return false
	}
	w.moving.Lock()
	if to := w.file.Stored(); w.spoolHasAll() && (s.misnamed(to) || s.manner.ViaFirstName && s.to.Name != to.Name) { // it has been renamed
		w.moving.Unlock()
		w.abortStream()
		return w.freeSpool(ctx, keep)
	}
	defer w.moving.Unlock()
	w.head() // which keeps a copy
	w.freed.add(held)
	w.nameFixed.Store(s.tiedToName())
	if s.manner.ViaFirstName {
		w.spooler.firstNames.Store(w, s.to.Name)
	}
	w.apply(spoolFreed)
	w.publishOnDisk() // first, so that no record of a rescued file ever lists bytes that are gone
	return w.spool.punch(held.off, held.end) == nil
}

// NeededNames maps the first names of files that have passed the spool, and were then renamed, to their present names.
// Each file can be committed only while no other has its first name.
func (s *Spooler) NeededNames(bucketName string) map[string]string {
	names := map[string]string{}
	for writer, value := range s.firstNames.Range {
		w, _ := writer.(*Writer)
		first, _ := value.(string)
		if now := w.file.Stored().Name; w.bucket.Name() == bucketName && now != first && now != "" {
			names[first] = now
		}
	}
	return names
}
