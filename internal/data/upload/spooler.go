// Package upload holds the changes to a file until they are committed to its object.
//
// Every byte written goes to a spool file. A large file is also sent from there, in parts, while the
// program still writes, but the object changes only in Commit, in one step, under a version
// precondition and a checksum. Only an append to an appendable object shows in parts. Content that the
// bucket refuses is kept on disk.
//
// Locks, in order: Writer.lock, which is held across requests; Writer.moving, which a rename holds
// across its own; then spool.mu and rescuedSpace.counting, or stream.mu and sums.mu, which are held across none. A Writer calls its File
// with the first two held, so whoever has called KeepMovable must not wait for that Writer.
package upload

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/streams"
	"github.com/cistern-fs/cistern/internal/data/privatedir"
	"github.com/cistern-fs/cistern/internal/data/rescue"
)

// Errors of a Writer, besides the bucket's.
var (
	ErrTooLarge = errors.New("larger than an object can be")
	ErrNoSpace  = errors.New("no room in --temp-dir")
	ErrSpool    = errors.New("cannot use --temp-dir")
	ErrTooMany  = fmt.Errorf("%w for more files at once; raise the limit on open files", ErrSpool)
	// ErrClosed comes from a call that lost a race with Close.
	ErrClosed = errors.New("the writer is closed")

	errStreamedAway = fmt.Errorf("%w to keep all of the file, and the service does not give back a part before the commit", ErrNoSpace)
)

// The parts of all files that are under way at once: at first, and at most.
const (
	initialStreams = 16
	maxStreams     = 256
)

// Options configures a Spooler.
type Options struct {
	TempDir  string
	MaxBytes int64 // of all spool files and rescued files together
	MaxFiles int64
	// MinFreePercent of the disk stays free.
	MinFreePercent int64
	Streaming      bool
	// Streams is the most parts of one file that are under way at once. With 0 or 1 it is not sent in parts, and -1 is no limit.
	Streams int
	// In a bucket that can append, TakeOver lets a commit add to an appendable object, and Finalize is for Settle.
	TakeOver, Finalize bool
	// Endpoint, if set, gives that of a bucket for the records of rescued files.
	Endpoint func(bucket string) string
	// Backlog is nil unless commits go to write-back queues.
	Backlog Backlog
	Log     *slog.Logger
	Now     func() time.Time
	// Fail, if set, is asked before each change to the disk, and its error replaces that call.
	Fail func(call string) error
}

// Spooler makes the writers of one mount.
type Spooler struct {
	opts        Options
	files       *semaphore.Weighted
	limiter     *streams.Limiter
	largeFrom   int64
	bytes       atomic.Int64 // in spool files
	handingOver atomic.Bool  // see ExpectHandover
	rescued     *rescuedSpace
	firstNames  sync.Map // of the writers in the state streamOnly whose uploads have bucket.Manner.ViaFirstName

	ctx      context.Context // of streams and clean-ups
	stop     context.CancelFunc
	cleaning sync.WaitGroup
}

// New touches nothing on disk.
func New(opts Options) *Spooler {
	s := &Spooler{opts: opts, files: semaphore.NewWeighted(opts.MaxFiles), rescued: &rescuedSpace{dir: rescue.Dir(opts.TempDir), now: opts.Now}}
	s.limiter, s.largeFrom = streams.NewLimiter(initialStreams, maxStreams), bucket.PartsFrom
	if opts.Backlog != nil { // only a file that the disk cannot hold is sent while it is written
		s.largeFrom = math.MaxInt64
	}
	if opts.Streams < 0 {
		s.opts.Streams = maxStreams
	}
	s.ctx, s.stop = context.WithCancel(context.Background())
	return s
}

// Prepare checks that files can be spooled, and rescues those of mounts that have died.
func (s *Spooler) Prepare() error {
	dir, err := privatedir.Open(s.opts.TempDir, spoolDir)
	if err != nil {
		return err
	}
	defer dir.Close()
	files, err := s.rescued.dir.Recover(rescue.OrphanAge)
	for _, f := range files {
		s.opts.Log.Error("a crash left a file that was not stored, and may be incomplete; its content is kept on disk",
			"bucket", f.Bucket, "object", f.Object, "kept", f.Path)
	}
	if err != nil {
		s.opts.Log.Warn("some files that a crash left are not rescued yet", "error", err)
	}
	s.rescued.count()
	return nil
}

// Bytes returns the disk space that the spool files take.
func (s *Spooler) Bytes() int64 { return s.bytes.Load() }

// CleanUp runs a removal of leftovers in the bucket, and returns a function that waits a moment for it.
// No data depends on it, so it must not hold anyone up in an outage.
func (s *Spooler) CleanUp(remove func(context.Context)) (wait func()) {
	done := make(chan struct{})
	s.cleaning.Go(func() {
		defer close(done)
		remove(s.ctx)
	})
	return func() {
		select {
		case <-done:
		case <-time.After(bucket.CleanUpTimeout):
		}
	}
}

// Close follows the end of every Writer. It gives clean-ups a moment, and then ends them.
func (s *Spooler) Close() {
	deadline := time.AfterFunc(bucket.CleanUpTimeout, s.stop)
	defer deadline.Stop()
	s.cleaning.Wait()
	s.stop()
}

// call runs one change to the disk.
func (s *Spooler) call(label string, change func() error) error {
	if s.opts.Fail != nil {
		err := s.opts.Fail(label)
		if err != nil {
			return err
		}
	}
	return change()
}
