package content

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/streams"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

const (
	// loadPasses bounds how often a load goes back for blocks that it had to skip.
	loadPasses = 4
	// reloadAfter keeps a file that the cache will not hold from being loaded at every read.
	reloadAfter = time.Second
	// peekTime is how long a load that can be stopped waits to see whether the file is closed at once.
	peekTime = 100 * time.Millisecond
	// loadStall is how long an open waits for a load that makes no progress.
	loadStall = 2 * time.Second
)

// ErrNotCached means that the disk cache could not take an object. The others are among its causes.
var (
	ErrNotCached = errors.New("not cached")
	ErrNoRoom    = diskcache.ErrNoRoom
	ErrBusy      = diskcache.ErrBusy
)

// obstacle is why a pass of a load has skipped blocks.
type obstacle uint8

const (
	noObstacle obstacle = iota
	slowDisk
	otherProcess // another process has held its claim on them for too long
)

// loader brings all of one file into the disk cache. The file's lock guards it.
type loader struct {
	file         *file
	running      int
	priority     streams.Priority
	requeue      context.CancelFunc // ends a wait for a slot, which then begins again with the present priority
	allRequested bool               // by the load that is running
	endedAt      time.Time
	err          error // of any request or write since the last load began
	obstacle     obstacle
	stop         context.CancelFunc // ends the load that a read began; nil if none is running
	local        Local              // the same bytes, while they are on their way into the cache
	ingest       ingestStage
}

func noProgress(int64) {}

// Load returns once the whole object is in the disk cache. It runs behind reads and read-ahead,
// and passes progress, from any goroutine, byte counts that add up to the object's size.
func (o *Object) Load(ctx context.Context, progress func(bytes int64)) error {
	err := o.loadOnce(ctx, progress)
	if errors.Is(err, bucket.ErrChecksum) && o.Bucket.Fleet != nil { // this time the fleet is bypassed
		return o.loadOnce(ctx, noProgress)
	}
	return err
}

func (o *Object) loadOnce(ctx context.Context, progress func(bytes int64)) error {
	if o.Size == 0 {
		return nil
	}
	if !o.cacheable {
		return ErrNotCached
	}
	o, err := o.WithChecksum(ctx)
	if err != nil {
		return err
	}
	defer o.Touch()
	if o.Small() && o.cachedUnder(o.key) == o.Size {
		progress(o.Size)
		return o.CheckDirectory(ctx)
	}
	f := o.Bucket.store.open(o)
	defer f.close()
	if !f.fits() {
		return fmt.Errorf("%w: %w", ErrNotCached, cmp.Or(o.disk().Err(), diskcache.ErrNoRoom))
	}
	f.mu.Lock()
	f.sealer.syncWanted = true
	f.signal()
	f.load.begin()
	f.mu.Unlock()
	err = f.load.run(ctx, progress)
	if f.check.damaged() {
		return f.check.awaitDrop(ctx)
	}
	if err != nil {
		return err
	}
	return f.checkAccess(ctx)
}

// noteDiskError records why a claim or a write failed. It ignores nil.
func (l *loader) noteDiskError(err error) {
	if err == nil {
		return
	}
	l.file.mu.Lock()
	defer l.file.mu.Unlock()
	switch {
	case errors.Is(err, diskcache.ErrBusy):
		l.obstacle = otherProcess
	default:
		l.err = fmt.Errorf("%w: %w", ErrNotCached, err)
	}
}

// startForRead starts a whole-file load if a read at off should cause one. It requires the file's lock.
func (l *loader) startForRead(off int64) {
	f := l.file
	if f.Small() || off > 0 && !f.store.opts.LoadOnRangeRead || time.Since(l.endedAt) < reloadAfter {
		return
	}
	l.start(f.store.opts.StoppableLoads)
	l.hurry()
}

// hurry puts a running load before those that nobody is waiting for. It requires the file's lock.
func (l *loader) hurry() {
	if l.running == 0 || l.priority == streams.Urgent {
		return
	}
	l.priority = streams.Urgent
	if l.requeue != nil {
		l.requeue()
	}
}

// start begins a load in the background, unless one is running. It requires the file's lock.
func (l *loader) start(stoppable bool) {
	f := l.file
	if l.running > 0 || !f.fits() || f.check.damaged() {
		return
	}
	l.begin()
	f.users.Add(1)
	ctx, stop := context.WithCancel(f.ctx)
	if stoppable {
		l.stop = stop
	}
	f.store.spawn(func() {
		defer f.close()
		defer stop()
		if stoppable {
			_ = gax.Sleep(ctx, peekTime)
		}
		_ = l.run(ctx, noProgress)
	})
}

// StopLoad ends the load that a read began, if Options.StoppableLoads is set. What has arrived stays cached.
func (o *Object) StopLoad() {
	if !o.cacheable || o.Small() {
		return
	}
	f := o.Bucket.store.open(o)
	defer f.close()
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.load.stop != nil {
		f.load.stop()
	}
}

// LoadForOpen loads a large object in the background. It returns once Hold would work, or the load has
// ended or stalled, and reports which.
func (o *Object) LoadForOpen(ctx context.Context) (holdable bool) {
	return o.loadUntil(ctx, streams.Urgent, func(*file) bool { return false })
}

// LoadAhead is LoadForOpen for an open that is to come. It returns once this object can use no more of the
// network: its last request has been sent, or its writes are behind. The next object's requests can then follow.
func (o *Object) LoadAhead(ctx context.Context) {
	o.loadUntil(ctx, streams.Normal, func(f *file) bool { return f.load.allRequested || f.writer.isBehind() })
}

func (o *Object) loadUntil(ctx context.Context, p streams.Priority, enough func(*file) bool) (holdable bool) {
	o, err := o.WithChecksum(ctx) // Hold checks the right to read, which a download will have shown
	if err != nil || !o.cacheable || o.Small() {
		return false
	}
	f := o.Bucket.store.open(o)
	defer f.close()
	entry := f.entry.Load()
	if entry == nil || o.Appendable || o.disk().Err() != nil {
		return false
	}
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	stalled := time.AfterFunc(loadStall, giveUp)
	defer stalled.Stop()
	f.mu.Lock()
	defer f.mu.Unlock()
	f.sealer.holdWanted = true
	f.signal()
	if !entry.CanHold() {
		f.load.start(false)
	}
	if p == streams.Urgent {
		f.load.hurry()
	}
	_ = f.await(ctx, func() bool {
		stalled.Reset(loadStall) // a request or a write has just ended
		return entry.CanHold() || f.load.running == 0 || enough(f)
	})
	return entry.CanHold()
}

// begin requires the file's lock.
func (l *loader) begin() {
	l.running++
	if l.running == 1 {
		l.err, l.allRequested, l.priority = nil, false, streams.Normal
	}
}

// run loads the file, going back for skipped blocks. The caller has called begin.
func (l *loader) run(ctx context.Context, progress func(int64)) (err error) {
	// A load that may be stopped would leave room allocated that holds nothing.
	if entry := l.file.entry.Load(); entry != nil && !l.file.store.opts.StoppableLoads {
		entry.Preallocate(true)
		defer entry.Preallocate(false)
	}
	for pass := range loadPasses {
		var met obstacle
		met, err = l.pass(ctx, progress)
		if err != nil || met == noObstacle {
			break
		}
		progress, err = noProgress, fmt.Errorf("%w: the cache disk is too slow", ErrNotCached)
		if met == otherProcess {
			err = fmt.Errorf("%w: %w", ErrNotCached, diskcache.ErrBusy)
			before := l.file.Cached()
			_ = gax.Sleep(ctx, maxClaimWait) // the pause is here, and not in a request, so that no reader shares it
			if stuck := before < l.file.Size && l.file.Cached() == before; stuck && pass == loadPasses-2 && ctx.Err() == nil {
				l.startAfresh()
			}
		}
	}
	l.file.mu.Lock()
	defer l.file.mu.Unlock()
	l.running--
	l.endedAt, l.stop = time.Now(), nil
	if ctx.Err() != nil { // the next read is to start it again
		l.endedAt = time.Time{}
	}
	l.file.signal()
	return err
}

// startAfresh takes a file over from a process that is stopped, and so cannot end its lease. Its claims are locks on the entry, so that has to go.
func (l *loader) startAfresh() {
	f := l.file
	f.disk().Write(func() { f.disk().Remove(f.key) })
	f.mu.Lock()
	defer f.mu.Unlock()
	f.writer.ignoreClaimsUntil = time.Time{}
}
