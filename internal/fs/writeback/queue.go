// Package writeback is a bucket that takes changes at once, and sends them to the real one in the background.
//
// A change is done once it is in a log on the local disk. The bucket's answers are laid over with the changes that
// wait, so the layers above see them, and know nothing else of the queue. docs/write-back.md states the order in
// which changes are sent, and describes the files.
//
// A written object has a provisional version until it is stored. The Observer is then told of the real one.
//
// Locks: Queue.mu and changeLog.syncing are never held together, nor across a request or a call of the Observer.
package writeback

import (
	"cmp"
	"container/list"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"path/filepath"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/streams"
)

const (
	// maxChanges, or less where memory is short, may wait. Each takes about changeBytes, with the collector's share.
	maxChanges  = 1 << 18
	changeBytes = 1 << 10
	// The changes that are under way at once: at first, and at most.
	initialRequests = 64
	maxRequests     = 256
	initialParts    = 16
	publishers      = 4
	// keptObjects is how many stored objects are remembered, so that their rename or edit needs no request.
	keptObjects = 1 << 14
	// usualInterval is the least time between two uploads of one name, unless the user has chosen another.
	usualInterval = 5 * time.Second
)

// Errors of a Queue, besides the bucket's.
var (
	ErrFull      = errors.New("the write-back queue is full")
	ErrNotStored = errors.New("a change could not be stored")
	errClosed    = errors.New("the write-back queue is closed")
)

// Observer follows what becomes of changes.
type Observer interface {
	// Stored says that the version from of a name has become o. It must call show with all changes to that name
	// kept out. From then on the queue shows o, unless show reports false, which means that the name has changed again.
	Stored(ctx context.Context, from bucket.VersionID, o *bucket.Object, show func() bool)
	// Dropped says that a name is back to what the bucket has, since a change to it will never be sent.
	Dropped(name string)
}

// Options configures a Queue.
type Options struct {
	TempDir string
	Place   Place
	// Inherit is the Name of the queue of the mount's last server, or "" for a new mount.
	Inherit string
	// Supervisor is the process that outlives this one and will have another take the queue over, or 0.
	Supervisor int
	// Interval is the least time between two uploads of one name; 0 is the default.
	Interval time.Duration
	// Memory bounds the changes that wait, and Sockets the requests under way. 0 is no limit.
	Memory  int64
	Sockets int
	// PartsPerFile is upload.Options.Streams.
	PartsPerFile int
	Log          *slog.Logger
	// Fail, if set, is asked before each change to the disk, and its error replaces that call.
	Fail func(call string) error
}

// Queue is a bucket.Bucket. It is safe for concurrent use.
type Queue struct {
	view
	opts            Options
	remote          bucket.Bucket
	dir             *queueDir
	requests, parts *streams.Limiter
	recent          *lru.Cache[string, recentObject]
	observer        Observer
	capacity        int // changes
	opened          time.Time

	ctx   context.Context
	stop  context.CancelFunc
	tasks sync.WaitGroup

	mu          sync.Mutex
	changed     chan struct{} // closed when any change has moved on; nil while nobody waits
	signals     int64
	log         *changeLog
	files       dataFiles
	names       overlay
	runs        list.List // of *run, oldest first
	bySeq       map[int64]*change
	lastSeq     int64
	waiting     int // changes that have not been stored
	sending     int
	unpublished []*change
	failed      []*change
	notices     []Failure // of changes that have been given up, until a flush has reported them
	outages     int       // requests that gave up
	lastOutage  error
	totals      Totals
}

// Open takes up a queue that an earlier mount of the same place has left, or else makes a new one. It sends nothing before Start.
func Open(ctx context.Context, remote bucket.Bucket, opts Options) (*Queue, error) {
	dir, err := claimDir(ctx, opts)
	if err != nil {
		return nil, fmt.Errorf("cannot keep a write-back queue in --temp-dir: %w", err)
	}
	return open(ctx, remote, dir, opts)
}

func open(ctx context.Context, remote bucket.Bucket, dir *queueDir, opts Options) (*Queue, error) {
	opts.Interval = cmp.Or(opts.Interval, usualInterval)
	most := max(min(maxRequests, cmp.Or(opts.Sockets, math.MaxInt)/2), 1)
	if opts.PartsPerFile < 0 {
		opts.PartsPerFile = most
	}
	q := newQueue(dir, opts)
	q.capacity = int(max(min(cmp.Or(opts.Memory, math.MaxInt64)/changeBytes, maxChanges), 1))
	q.view, q.remote = view{q, remote}, remote
	q.requests, q.parts = streams.NewLimiter(initialRequests, most), streams.NewLimiter(initialParts, most)
	q.recent, _ = lru.New[string, recentObject](keptObjects) // it fails only for a size below 1
	q.ctx, q.stop = context.WithCancel(context.WithoutCancel(ctx))
	err := q.recover()
	if err != nil {
		dir.release()
		return nil, fmt.Errorf("cannot read the write-back queue %s: %w", dir.path, err)
	}
	remote.Temps().Bucket = q // some temporary objects exist only in the queue
	if q.waiting > 0 {
		opts.Log.Warn("resuming the changes that an earlier mount left", "bucket", opts.Place.Bucket, "changes", q.waiting, "queue", dir.path)
	}
	return q, nil
}

func newQueue(dir *queueDir, opts Options) *Queue {
	return &Queue{opts: opts, dir: dir, opened: time.Now(), files: newDataFiles(dir.dataPath()), names: newOverlay(), bySeq: map[int64]*change{}}
}

// QueueName is what Options.Inherit takes.
func (q *Queue) QueueName() string { return filepath.Base(q.dir.path) }

// Start begins to send.
func (q *Queue) Start(observer Observer) {
	q.observer = observer
	q.tasks.Go(q.dispatch)
	q.tasks.Go(q.retryFailed)
	for range publishers {
		q.tasks.Go(q.publish)
	}
}

// Close ends the requests under way, and leaves what has not been stored to the next mount or server.
func (q *Queue) Close() {
	q.stop()
	q.tasks.Wait()
	q.mu.Lock()
	log, empty := q.log, len(q.bySeq) == 0
	q.log = nil
	q.signal()
	q.mu.Unlock()
	if log == nil {
		return
	}
	log.close()
	if empty && !q.dir.handedOver {
		q.dir.remove()
	}
	q.dir.release()
}

// HandOver is Close for a server whose successor will inherit the queue.
func (q *Queue) HandOver() {
	q.dir.handedOver = true
	q.Close()
}

// Totals counts what has become of changes since the queue was opened.
type Totals struct{ Stored, Folded, Failed int64 }

// Status is the state of a queue.
type Status struct {
	Changes  int   // that have not been stored
	Bytes    int64 // on the disk
	Oldest   time.Time
	Held     int // changes that wait behind a failure
	Failures []Failure
	Totals   Totals
}

// Status never waits for a request.
func (q *Queue) Status() Status {
	q.mu.Lock()
	defer q.mu.Unlock()
	s := Status{Changes: q.waiting, Bytes: q.files.bytes.Load(), Held: q.held(), Failures: q.failures(""), Totals: q.totals}
	if first := q.firstRun(); first != nil {
		s.Oldest = time.Unix(0, first.since)
	}
	return s
}

// call runs one change to the disk.
func (q *Queue) call(label string, change func() error) error {
	if q.opts.Fail != nil {
		err := q.opts.Fail(label)
		if err != nil {
			return err
		}
	}
	return change()
}

// The methods below require q.mu.

func (q *Queue) signal() {
	q.signals++
	if q.changed != nil {
		close(q.changed)
		q.changed = nil
	}
}

// awaitSignal returns after the next signal, or at a time unless that is zero.
func (q *Queue) awaitSignal(until time.Time) {
	ctx, cancel := context.WithCancel(q.ctx)
	defer cancel()
	if !until.IsZero() {
		defer time.AfterFunc(time.Until(until), cancel).Stop()
	}
	seen := q.signals
	_ = q.await(ctx, func() bool { return q.signals > seen })
}

// await returns when done is true, or ctx or the queue has ended, with q.mu held again.
func (q *Queue) await(ctx context.Context, done func() bool) error {
	for !done() {
		if q.changed == nil {
			q.changed = make(chan struct{})
		}
		changed := q.changed
		q.mu.Unlock()
		var err error
		select {
		case <-changed:
		case <-ctx.Done():
			err = context.Cause(ctx)
		case <-q.ctx.Done():
			err = errClosed
		}
		q.mu.Lock()
		if err != nil {
			return err
		}
	}
	return nil
}
