// Package upload holds the changes to a file until they are committed to its object.
//
// Every byte written goes to a spool file. A sequential run is also sent from there while the
// program still writes, but the object changes only in Commit, in one step, under a generation
// precondition and a checksum. Content that the bucket refuses is kept on disk.
package upload

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/checksum"
	"github.com/cistern-fs/cistern/internal/format"
)

// minAppend is the size from which adding to an object is cheaper than sending it again. It is gcsfuse's.
const minAppend = 2 << 20

// Errors of a Writer, besides the bucket's.
var (
	ErrTooLarge = errors.New("larger than an object can be")
	ErrNoSpace  = errors.New("no room in --temp-dir")
	ErrSpool    = errors.New("cannot use --temp-dir")
	ErrTooMany  = fmt.Errorf("%w for more files at once; raise the limit on open files", ErrSpool)
	// ErrClosed comes from a call that lost a race with Close.
	ErrClosed = errors.New("the writer is closed")

	errStreamedAway = fmt.Errorf("%w to keep the start of a file, which has been streamed", ErrNoSpace)
)

// Options configures a Spooler.
type Options struct {
	TempDir   string
	Streaming bool
	Parallel  int // streams of a composite upload; below 2, large files go in one
	Log       *slog.Logger
	Now       func() time.Time
	// Fail, if set, is asked before each change to the disk, and its error replaces that call.
	Fail func(call string) error
}

// Spooler makes the writers of one mount.
type Spooler struct {
	opts Options
	// descriptors leaves half of the process's to the sockets that commits need.
	descriptors *semaphore.Weighted
}

// New touches nothing on disk.
func New(opts Options) *Spooler {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	return &Spooler{opts: opts, descriptors: semaphore.NewWeighted(int64(limit.Cur / 2))}
}

// Stored is the object that a file's next commit replaces. A new file has generation 0, and an
// unlinked one no name.
type Stored struct {
	Name             string
	Generation, Size int64
	CRC32C           uint32
	HasCRC32C        bool
}

// File tells a Writer where its file is now, since a rename may come at any time.
type File interface {
	Stored() Stored
	ReadStored(ctx context.Context, p []byte, off int64) error
}

// Writer is the content of one file that is being changed. It is safe for concurrent use.
type Writer struct {
	spooler *Spooler
	remote  *Remote
	file    File

	size, mtime    atomic.Int64
	dirty, leaning atomic.Bool
	partial        atomic.Bool  // some of the content is only in the stored object
	moving         sync.RWMutex // read-locked by renames, and locked to start leaning on the stream

	lock  *semaphore.Weighted // guards the rest, and is held across requests
	attrs bucket.Attrs
	spool *spool
	// Bytes before unspooled are only in the stored object. Those before base are unchanged, and a
	// commit adds to them. Once the file has changed, unspooled is at most base.
	unspooled, base int64
	run             run
	stream          *stream
	dropped         int64 // bytes from base up to here are only in the stream
	broken          error
	noCompose       bool     // the service has refused to
	unsure          *attempt // the last commit, if it may have landed although it failed
}

// NewWriter starts from the stored object, which has attrs and mtime. One for a new file is dirty at once.
func (s *Spooler) NewWriter(remote *Remote, file File, from Stored, attrs bucket.Attrs, mtime int64) *Writer {
	w := &Writer{spooler: s, remote: remote, file: file, lock: semaphore.NewWeighted(1), attrs: attrs, unspooled: from.Size}
	w.size.Store(from.Size)
	w.mtime.Store(mtime)
	w.partial.Store(from.Size > 0)
	w.dirty.Store(from.Generation == 0)
	w.rebase(from.Size, from.HasCRC32C)
	return w
}

func (w *Writer) rebase(size int64, hasCRC bool) {
	if w.base = 0; size >= minAppend && hasCRC && !w.noCompose {
		w.base = size
	}
	w.run, w.dropped = run{end: w.base}, w.base
	w.leaning.Store(false)
}

// Size never waits.
func (w *Writer) Size() int64 { return w.size.Load() }

// Mtime never waits.
func (w *Writer) Mtime() int64 { return w.mtime.Load() }

// Dirty reports, without waiting, whether there is anything to commit.
func (w *Writer) Dirty() bool { return w.dirty.Load() }

// Movable reports, without waiting, whether the file can still be committed under another name.
func (w *Writer) Movable() bool { return !w.leaning.Load() }

// KeepMovable reports whether the file is movable, and if so keeps it so until release is called.
func (w *Writer) KeepMovable() (release func(), movable bool) {
	if w.moving.RLock(); !w.Movable() {
		w.moving.RUnlock()
		return nil, false
	}
	return w.moving.RUnlock, true
}

// SelfContained reports, without waiting, whether the file can be read without its stored object.
func (w *Writer) SelfContained() bool { return !w.partial.Load() }

// enter takes the lock of a writer that is still usable.
func (w *Writer) enter(ctx context.Context) error {
	if !w.lock.TryAcquire(1) {
		if err := w.lock.Acquire(ctx, 1); err != nil {
			return err
		}
	}
	if err := w.broken; err != nil {
		w.leave()
		return err
	}
	return nil
}

func (w *Writer) leave() {
	w.partial.Store(w.unspooled > 0)
	w.lock.Release(1)
}

// WriteAt writes all of p. After ErrNoSpace or ErrSpool, the changes since the last commit are gone.
func (w *Writer) WriteAt(ctx context.Context, p []byte, off int64) error {
	end := off + int64(len(p))
	if off < 0 || end > bucket.MaxObjectBytes || end < 0 {
		return ErrTooLarge
	}
	if err := w.enter(ctx); err != nil {
		return err
	}
	defer w.leave()
	if err := w.change(ctx, off, w.Size()); err != nil {
		return err
	}
	if err := w.spoolBytes(ctx, p, off); err != nil {
		return err
	}
	// A short file that is appended to becomes one run, so that it can be streamed.
	if w.run.end == 0 && off == w.Size() && off < minAppend {
		if err := w.run.catchUp(w.spool, off); err != nil {
			return w.fail(err)
		}
	}
	w.size.Store(max(w.Size(), end))
	if off == w.run.end {
		w.run.add(p)
		w.advanceStream(ctx, off)
	}
	return nil
}

// Truncate sets the size.
func (w *Writer) Truncate(ctx context.Context, size int64) error {
	if size < 0 || size > bucket.MaxObjectBytes {
		return ErrTooLarge
	}
	if err := w.enter(ctx); err != nil {
		return err
	}
	defer w.leave()
	if err := w.change(ctx, min(size, w.Size()), size); err != nil {
		return err
	}
	if size > 0 || w.spool != nil {
		if err := w.openSpool(); err != nil {
			return err
		}
		if err := w.spool.resize(size); err != nil {
			return w.fail(err)
		}
	}
	w.size.Store(size)
	return nil
}

// change prepares for a change at off to a file of which the first keep bytes still matter.
func (w *Writer) change(ctx context.Context, off, keep int64) error {
	if w.dropped > w.base && off < w.run.end && keep > 0 {
		return w.fail(errStreamedAway)
	}
	base := w.base
	if off < base {
		base = 0
	}
	if w.unspooled > base {
		toSpool := func(p []byte, off int64) error { return w.spoolBytes(ctx, p, off) }
		if err := w.fetch(ctx, min(w.unspooled, keep), toSpool); err != nil {
			return err
		}
		w.unspooled = 0
	}
	if off < w.run.end {
		w.abortStream()
		w.rebase(base, true)
		w.run.rewritten = keep > 0
	}
	w.mtime.Store(format.Nanos(w.spooler.opts.Now()))
	w.dirty.Store(true)
	return nil
}

// fetch passes the stored object's first n bytes to write.
func (w *Writer) fetch(ctx context.Context, n int64, write func(p []byte, off int64) error) error {
	buf, sum := make([]byte, min(n, copyBytes)), uint32(0)
	for off := int64(0); off < n; off += copyBytes {
		p := buf[:min(n-off, copyBytes)]
		if err := w.file.ReadStored(ctx, p, off); err != nil {
			return err
		}
		if err := write(p, off); err != nil {
			return err
		}
		sum = checksum.Extend(sum, p)
	}
	// The commit would give damaged bytes a checksum that fits them.
	if stored := w.file.Stored(); n == stored.Size && stored.HasCRC32C && sum != stored.CRC32C {
		return fmt.Errorf("downloading %q to change it: %w", stored.Name, bucket.ErrChecksum)
	}
	return nil
}

func (w *Writer) openSpool() error {
	if w.spool != nil {
		return nil
	}
	spool, err := w.spooler.newSpool()
	if err != nil {
		return w.fail(err)
	}
	w.spool = spool
	return nil
}

func (w *Writer) spoolBytes(ctx context.Context, p []byte, off int64) error {
	if err := w.openSpool(); err != nil {
		return err
	}
	for {
		err := w.spool.write(p, off)
		if err == nil {
			return nil
		}
		if !isFull(err) || off < w.run.end || !w.makeRoom(ctx) {
			return w.fail(err)
		}
	}
}

// fail gives the changes up, since some are missing, and frees their space.
func (w *Writer) fail(err error) error {
	switch {
	case errors.Is(err, ErrNoSpace), errors.Is(err, ErrSpool):
	case isFull(err):
		err = fmt.Errorf("%w: %w", ErrNoSpace, err)
	default:
		err = fmt.Errorf("%w: %w", ErrSpool, err)
	}
	w.dirty.Store(true)
	w.end(err)
	return err
}

func (w *Writer) end(reason error) {
	w.abortStream()
	if w.spool != nil {
		_ = w.spool.surrender().Close()
	}
	w.spool, w.broken = nil, reason
}

// ReadAt returns fewer bytes than asked for only at the end of the file.
func (w *Writer) ReadAt(ctx context.Context, p []byte, off int64) (int, error) {
	if err := w.enter(ctx); err != nil {
		return 0, err
	}
	defer w.leave()
	p = p[:max(min(int64(len(p)), w.Size()-off), 0)]
	if w.dropped > w.base && off < w.dropped && off+int64(len(p)) > w.base {
		return 0, errStreamedAway
	}
	stored := min(max(w.unspooled-off, 0), int64(len(p)))
	if stored > 0 {
		if err := w.file.ReadStored(ctx, p[:stored], off); err != nil {
			return 0, err
		}
	}
	if rest := p[stored:]; len(rest) > 0 {
		if _, err := w.spool.ReadAt(rest, off+stored); err != nil {
			return 0, fmt.Errorf("%w: %w", ErrSpool, err)
		}
	}
	return len(p), nil
}

// Close passes cache a file with the whole content, if that is committed and at hand, and cache
// closes it. Changes that are not committed are dropped, unless a failed Commit or Rescue kept them.
func (w *Writer) Close(cache func(*os.File)) {
	if w.enter(context.Background()) != nil {
		return
	}
	defer w.leave()
	if w.spool != nil && !w.Dirty() && w.unspooled == 0 {
		cache(w.spool.surrender())
		w.spool = nil
	}
	w.end(ErrClosed)
}
