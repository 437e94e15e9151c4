package upload

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// minAppend is the size from which adding to an object is cheaper than sending it again. It is gcsfuse's.
const minAppend = 2 << 20

// File tells a Writer where its file is now, since a rename may come at any time.
type File interface {
	// Stored is the object that the next commit replaces. A new file has no version, and an unlinked one no name.
	Stored() bucket.Stored
	// ReadStored may serve bytes from a cache. Nothing has checked them yet.
	ReadStored(ctx context.Context, p []byte, off int64) error
	// StoredWasDamaged says that what ReadStored gave was wrong.
	StoredWasDamaged()
}

// Writer is the content of one file that is being changed. It is safe for concurrent use.
type Writer struct {
	spooler *Spooler
	bucket  bucket.Bucket
	file    File

	// These can be read without the lock.
	state        atomic.Int32
	size, mtime  atomic.Int64
	neverStored  atomic.Bool
	growingSince atomic.Int64 // the time of the first write, or -1 once any has not been at the end
	onDisk       atomic.Pointer[onDisk]
	blank        atomic.Pointer[Handover]
	leavingSpool atomic.Bool // a call under way may make the file depend on bytes outside the spool
	// presumed says that an object was once taken for this file's by its size and checksum, which another
	// client can forge. The spool may then differ from the bucket, and must not enter the cache.
	presumed  atomic.Bool
	nameFixed atomic.Bool  // in the state streamOnly: the upload cannot be committed under another name
	moving    sync.RWMutex // read-locked by renames, and locked to enter the state streamOnly

	lock    *semaphore.Weighted // guards the rest, and is held across requests
	failure error               // in the states failed and closed
	attrs   attributes
	spool   *spool
	// Bytes before spooledFrom are only in the stored object. Those before appendAt are unchanged,
	// and a commit adds to them. Once the file has changed, spooledFrom is at most appendAt, except in a partial copy.
	spooledFrom, appendAt int64
	freed                 spans // the bytes that are only in the stream
	sums                  *sums // of the bytes from appendAt on
	rewritten             bool  // the program has changed bytes that could be sent only once, so streaming would be wasted
	stream                *stream
	origin                *origin // or nil
	tail                  tail
	streamedHead          []byte // the file's first bytes, for when the spool has freed them

	exclusive   bool // another client's file of this name is a conflict even if it has the same bytes
	plainOnly   bool
	unconfirmed *bucket.Write // the last commit, if it may have landed although it failed
}

// onDisk is what a rescue can keep.
type onDisk struct {
	spool     *spool // or nil
	from      int64  // the first offset that it holds
	startLost bool   // some bytes before that are only in the stream, or in another file
	committed bool   // the bucket has all of it
}

// Edit returns a Writer that starts from the object o, whose file has mtime.
func (s *Spooler) Edit(b bucket.Bucket, file File, o *bucket.Object, mtime int64) *Writer {
	w := &Writer{spooler: s, bucket: b, file: file, lock: semaphore.NewWeighted(1), spooledFrom: o.Size, plainOnly: !b.Capabilities().Copy}
	w.attrs.observe(o)
	w.size.Store(o.Size)
	w.mtime.Store(mtime)
	w.sendFrom(w.appendOffset(o.Version))
	w.publishOnDisk()
	return w
}

// Create returns the Writer of a new file, which is dirty at once.
func (s *Spooler) Create(b bucket.Bucket, file File, metadata map[string]string, exclusive bool) *Writer {
	w := s.Edit(b, file, &bucket.Object{}, format.Nanos(s.opts.Now()))
	w.attrs.edit(bucket.Patch{Set: metadata})
	w.exclusive = exclusive
	w.neverStored.Store(true)
	w.apply(changed)
	w.publishBlank()
	return w
}

// appendOffset returns how much of a stored object a commit would add to instead of sending it again.
func (w *Writer) appendOffset(v bucket.Version) int64 {
	if v.Appendable && w.spooler.opts.TakeOver || v.Size >= minAppend && v.HasCRC32C() && !w.plainOnly {
		return v.Size
	}
	return 0
}

// sendFrom forgets what has been sent and summed, and has the next commit send the bytes from appendAt on.
func (w *Writer) sendFrom(appendAt int64) {
	w.abortStream()
	w.appendAt, w.freed, w.sums, w.rewritten = appendAt, nil, newSums(appendAt, w.Size()), false
}

// Size never waits.
func (w *Writer) Size() int64 { return w.size.Load() }

// Mtime never waits.
func (w *Writer) Mtime() int64 { return w.mtime.Load() }

// NeverStored reports, without waiting, whether the file has yet to be committed for the first time.
// If it has been renamed over another, the object that it is to replace holds none of its bytes.
func (w *Writer) NeverStored() bool { return w.neverStored.Load() }

// GrowingFor returns, without waiting, how long the file has been written at its end. It returns 0 if it has been changed elsewhere.
func (w *Writer) GrowingFor() time.Duration {
	since := w.growingSince.Load()
	if since <= 0 {
		return 0
	}
	return max(time.Duration(format.Nanos(w.spooler.opts.Now())-since), 1)
}

// NotePresumed follows a rename whose result is a bucket.Object.Presumed.
func (w *Writer) NotePresumed() { w.presumed.Store(true) }

// SelfContained reports, without waiting, whether the file can be read without its stored object.
func (w *Writer) SelfContained() bool { return w.onDisk.Load().from == 0 }

// enter takes the lock of a writer that is still usable.
func (w *Writer) enter(ctx context.Context) error {
	free := w.lock.TryAcquire(1) // asking a caller's context for its channel has a cost
	if !free {
		err := w.lock.Acquire(ctx, 1)
		if err != nil {
			return err
		}
	}
	failure := w.failure
	if failure != nil {
		w.lock.Release(1)
	}
	return failure
}

func (w *Writer) leave() {
	w.dropOriginIfUnused()
	w.publishOnDisk()
	w.publishBlank()
	w.leavingSpool.Store(false)
	w.lock.Release(1)
}

func (w *Writer) publishOnDisk() {
	now := onDisk{spool: w.spool, from: w.spooledFrom, startLost: w.origin != nil, committed: !w.Dirty()}
	if len(w.freed) > 0 {
		now.from, now.startLost = w.freed.end(), true
	}
	w.setOnDisk(now)
}

// setOnDisk also corrects the record of a rescued file, which is the spool file under a second name.
func (w *Writer) setOnDisk(now onDisk) {
	if before := w.onDisk.Load(); before != nil && *before == now {
		return
	}
	w.onDisk.Store(new(now))
	if now.spool != nil {
		w.updateRecord(now.spool)
	}
}

// WriteAt writes all of p. After ErrNoSpace or ErrSpool, the changes since the last commit are gone.
func (w *Writer) WriteAt(ctx context.Context, p []byte, off int64) error {
	end := off + int64(len(p))
	if off < 0 || end > bucket.MaxObjectBytes || end < 0 {
		return ErrTooLarge
	}
	if len(p) == 0 {
		return nil
	}
	err := w.enter(ctx)
	if err != nil {
		return err
	}
	defer w.leave()
	written := span{off, end}
	err = w.prepareChange(ctx, written, w.Size())
	if err != nil {
		return err
	}
	err = w.spoolBytes(ctx, p, off)
	if err != nil {
		return err
	}
	w.size.Store(max(w.Size(), end))
	err = w.sums.catchUp(off, w.spool)
	if err != nil {
		return w.failOnDisk(err)
	}
	filled := w.sums.add(p, off)
	err = w.abortStreamIfSpoiled(off)
	if err == nil && filled {
		w.advanceStream(ctx, written)
	}
	return err
}

// Truncate sets the size.
func (w *Writer) Truncate(ctx context.Context, size int64) error {
	if size < 0 || size > bucket.MaxObjectBytes {
		return ErrTooLarge
	}
	err := w.enter(ctx)
	if err != nil {
		return err
	}
	defer w.leave()
	before := w.Size()
	err = w.prepareChange(ctx, span{min(size, before), max(size, before)}, size)
	if err == nil && size > 0 {
		err = w.openSpool()
	}
	if err != nil {
		return err
	}
	if w.stream != nil {
		w.stream.resize(size)
	}
	if w.spool != nil {
		err = w.spool.resize(size)
	}
	if err != nil {
		return w.failOnDisk(err)
	}
	w.size.Store(size)
	if size >= before {
		return nil
	}
	w.sums.shrink(size)
	return w.abortStreamIfSpoiled(size)
}

// prepareChange comes before a change to a file of which the first keep bytes still matter.
func (w *Writer) prepareChange(ctx context.Context, change span, keep int64) error {
	appendAt := w.appendAt
	if change.off < appendAt {
		appendAt = 0
	}
	restart := appendAt != w.appendAt || keep == 0 && w.Size() > 0
	if keep > 0 && (w.freed.overlaps(change) || restart && !w.spoolHasAll()) {
		return w.failOnDisk(errStreamedAway)
	}
	if w.spooledFrom > appendAt {
		err := w.spoolStored(ctx, min(w.spooledFrom, keep), func(p []byte, off int64) error { return w.spoolBytes(ctx, p, off) })
		if err != nil {
			return err
		}
		w.spooledFrom = 0
	}
	if restart {
		w.sendFrom(appendAt)
		w.apply(restarted)
	}
	w.mtime.Store(format.Nanos(w.spooler.opts.Now()))
	switch {
	case keep == 0 && change.end <= w.Size(): // it is being emptied
		w.growingSince.Store(0)
	case change.off != w.Size() || keep != w.Size():
		w.growingSince.Store(-1)
	default:
		w.growingSince.CompareAndSwap(0, w.Mtime())
	}
	w.apply(changed)
	return nil
}

func (w *Writer) openSpool() error {
	if w.spool != nil {
		return nil
	}
	spool, err := w.spooler.newSpool()
	if err != nil {
		return w.failOnDisk(err)
	}
	w.spool = spool
	return nil
}

func (w *Writer) spoolBytes(ctx context.Context, p []byte, off int64) error {
	err := w.openSpool()
	if err != nil {
		return err
	}
	for {
		err = w.spool.write(p, off)
		if err == nil {
			return nil
		}
		if isFull(err) && w.spooler.backlogBytes() > 0 && w.spooler.opts.Backlog.AwaitRoom(ctx) {
			continue
		}
		written := span{off, off + int64(len(p))}
		if !isFull(err) || off < w.spooledFrom || w.spooler.backlogBytes() > 0 { // a stream would wait for the same changes
			return w.failOnDisk(err)
		}
		freed := w.freeSpool(ctx, written)
		if !freed || w.freed.overlaps(written) {
			return w.failOnDisk(err)
		}
	}
}

// failOnDisk gives the changes up, since some are missing, and frees their space.
func (w *Writer) failOnDisk(err error) error {
	switch {
	case errors.Is(err, ErrNoSpace), errors.Is(err, ErrSpool):
	case isFull(err):
		err = fmt.Errorf("%w: %w", ErrNoSpace, err)
	default:
		err = fmt.Errorf("%w: %w", ErrSpool, err)
	}
	w.end(lost, err)
	return err
}

// end enters the state failed or closed.
func (w *Writer) end(how event, reason error) {
	w.abortStream()
	w.tail.drop()
	w.apply(how)
	if w.spool != nil {
		_ = w.spool.detach().Close()
	}
	w.spool, w.failure = nil, reason
}

// ReadAt returns fewer bytes than asked for only at the end of the file.
func (w *Writer) ReadAt(ctx context.Context, p []byte, off int64) (int, error) {
	err := w.enter(ctx)
	if err != nil {
		return 0, err
	}
	defer w.leave()
	p = p[:max(min(int64(len(p)), w.Size()-off), 0)]
	if w.freed.overlaps(span{off, off + int64(len(p))}) {
		return 0, errStreamedAway
	}
	stored := min(max(w.spooledFrom-off, 0), int64(len(p)))
	if stored > 0 {
		err = w.base().ReadStored(ctx, p[:stored], off)
	}
	if err != nil {
		return 0, err
	}
	if rest := p[stored:]; len(rest) > 0 {
		_, err = w.spool.ReadAt(rest, off+stored)
	}
	if err != nil {
		return 0, fmt.Errorf("%w: %w", ErrSpool, err)
	}
	return len(p), nil
}

// SpoolStored copies the stored bytes of a file that has lost its name to the spool, so that their object can be removed.
func (w *Writer) SpoolStored(ctx context.Context) error {
	err := w.enter(ctx)
	if err != nil {
		return err
	}
	defer w.leave()
	if w.spool == nil {
		w.spool, err = w.spooler.newSpool()
	}
	if err != nil {
		return err
	}
	return w.spoolAll(ctx)
}

// Close returns a file with the whole content, for the caller to close, if that is committed and at
// hand. Changes that are not committed are dropped, unless a failed Commit or Rescue kept them.
func (w *Writer) Close() (content *Spooled) {
	err := w.enter(context.Background())
	if err != nil {
		return nil
	}
	defer w.leave()
	if w.spool != nil && !w.Dirty() && w.spooledFrom == 0 && !w.presumed.Load() {
		content = w.spool.detach()
		w.spool = nil
	}
	w.end(ended, ErrClosed)
	return content
}
