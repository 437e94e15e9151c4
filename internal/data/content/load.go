package content

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

const (
	// loadPasses bounds how often a load goes back for blocks that it had to skip.
	loadPasses = 4
	// reloadAfter keeps a file that the cache will not hold from being loaded at every read.
	reloadAfter = time.Second
	// A load's requests are long enough to hide latency, and short enough that a reader behind them
	// finds its blocks arriving in order.
	minLoadBlocks     = (2 << 20) / blockSize
	usualLoadBlocks   = (8 << 20) / blockSize
	longLoadsOverFile = 256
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
	allRequested bool // by the load that is running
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
	return o.loadUntil(ctx, func(*loader) bool { return false })
}

// LoadAhead is LoadForOpen for an open that is to come. It returns once the last request has been
// sent, so that the next object's can follow without a gap.
func (o *Object) LoadAhead(ctx context.Context) {
	o.loadUntil(ctx, func(l *loader) bool { return l.allRequested })
}

func (o *Object) loadUntil(ctx context.Context, enough func(*loader) bool) (holdable bool) {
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
	f.writer.awaited.Store(true)
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	stalled := time.AfterFunc(loadStall, giveUp)
	defer stalled.Stop()
	f.mu.Lock()
	defer f.mu.Unlock()
	if !entry.CanHold() {
		f.load.start(false)
	}
	_ = f.await(ctx, func() bool {
		stalled.Reset(loadStall) // a request or a write has just ended
		return entry.CanHold() || f.load.running == 0 || enough(&f.load)
	})
	return entry.CanHold()
}

// begin requires the file's lock.
func (l *loader) begin() {
	l.running++
	if l.running == 1 {
		l.err, l.allRequested = nil, false
	}
}

// run loads the file, going back for skipped blocks. The caller has called begin.
func (l *loader) run(ctx context.Context, progress func(int64)) (err error) {
	l.file.store.loading.Add(1)
	defer l.file.store.loading.Add(-1)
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

// pass requests every missing block once, and waits until the disk has them.
func (l *loader) pass(ctx context.Context, progress func(int64)) (obstacle, error) {
	f := l.file
	var requests sync.WaitGroup
	for next := int64(0); next < f.blockCount(); {
		err := l.acquireSlots(ctx)
		if err != nil {
			return noObstacle, err
		}
		next = l.requestFrom(ctx, next, &requests, progress)
	}
	f.mu.Lock()
	l.allRequested = true
	f.signal()
	err := f.await(ctx, func() bool { return f.requests == 0 })
	f.mu.Unlock()
	if err != nil {
		return noObstacle, err
	}
	requests.Wait()
	f.writer.sealIfComplete()
	f.mu.Lock()
	defer f.mu.Unlock()
	err = f.await(ctx, func() bool { return f.settled() && !f.writer.sealing.Load() })
	met := l.obstacle
	l.obstacle = noObstacle
	return met, cmp.Or(err, l.err)
}

// requestFrom requests the first run of missing blocks at or after from, and returns the block after
// it. It takes over the slots that acquireSlots took.
func (l *loader) requestFrom(ctx context.Context, from int64, requests *sync.WaitGroup, progress func(int64)) (next int64) {
	f := l.file
	f.mu.Lock()
	first := from
	for first < f.blockCount() && !f.missing(first) {
		first++
	}
	next = first
	for next < min(first+l.requestBlocks(), f.blockCount()) && f.missing(next) {
		next++
	}
	covered := min(next*blockSize, f.Size) - from*blockSize
	if first == next || f.Small() && len(f.blocks.byIndex) > 0 {
		f.mu.Unlock()
		f.store.releaseSlots(background)
		progress(covered)
		return next
	}
	requests.Add(1)
	r := &request{file: f, priority: background, loading: ctx, pending: f.blocks.plan(first, next), done: func() {
		progress(covered)
		requests.Done()
	}}
	r.start()
	f.mu.Unlock()
	return next
}

// acquireSlots returns with the slots of a background request, once the file and the disk have room for one.
func (l *loader) acquireSlots(ctx context.Context) error {
	f, s := l.file, l.file.store
	for s.behind.fullFor() > stallLimit/2 && ctx.Err() == nil && f.disk().Err() == nil {
		time.Sleep(reclaimInterval)
	}
	l.noteDiskError(f.disk().Err())
	f.mu.Lock()
	err := f.await(ctx, func() bool { return f.requests < s.opts.DownloadsPerFile })
	err = cmp.Or(err, l.err, ctx.Err())
	f.mu.Unlock()
	if err == nil {
		err = s.backgroundSlots.Acquire(ctx, 1)
	}
	if err != nil {
		return err
	}
	err = s.slots.Acquire(ctx, 1)
	if err != nil {
		s.backgroundSlots.Release(1)
	}
	return err
}

func (l *loader) requestBlocks() int64 {
	f := l.file
	total, downloads := f.blockCount(), int64(f.store.opts.DownloadsPerFile)
	switch {
	case f.Small():
		return total
	case downloads == 1:
		return f.store.maxRequestBlocks()
	}
	// When many files are being loaded, each has few downloads.
	downloads = max(min(downloads, f.store.opts.MaxDownloads/max(f.store.loading.Load(), 1)), 1)
	return min(max(total/downloads, minLoadBlocks), max(usualLoadBlocks, total/longLoadsOverFile), f.store.maxRequestBlocks())
}
