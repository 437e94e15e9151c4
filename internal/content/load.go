package content

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/diskcache"
)

const (
	// loadPasses bounds how often a load goes back for blocks that a stalled disk, or another process
	// that held them, made it skip.
	loadPasses = 4
	// reloadAfter keeps a file that the cache will not hold from being loaded at every read.
	reloadAfter = time.Second
	// A load's requests are long enough to hide latency, and short enough that a reader behind them
	// finds its blocks arriving in order.
	minLoadBlocks     = (2 << 20) / blockSize
	usualLoadBlocks   = (8 << 20) / blockSize
	longLoadsOverFile = 256
)

// ErrNotCached means that the disk cache could not take an object. The others are among its causes.
var (
	ErrNotCached = errors.New("not cached")
	ErrNoRoom    = diskcache.ErrNoRoom
	ErrBusy      = diskcache.ErrBusy
)

// loadState is guarded by the file's lock.
type loadState struct {
	loading  int
	loadedAt time.Time
	loadErr  error // of any request or write since the last load began
	gaps     bool
	held     bool // another process kept blocks for too long
}

func (f *file) refuseLoad(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if errors.Is(err, diskcache.ErrBusy) {
		f.held = true
	} else if err != nil {
		f.loadErr = fmt.Errorf("%w: %w", ErrNotCached, err)
	}
}

// loadIfAskedFor starts the whole-file load that a read at off calls for. It requires f.mu.
func (f *file) loadIfAskedFor(off int64) {
	if !f.fits || f.Small() || off > 0 && !f.store.opts.LoadOnRangeRead || f.loading > 0 || time.Since(f.loadedAt) < reloadAfter {
		return
	}
	f.beginLoad()
	f.users.Add(1)
	f.store.spawn(func() {
		defer f.close()
		_ = f.load(f.ctx, func(int64) {})
	})
}

func (f *file) beginLoad() {
	if f.loading++; f.loading == 1 {
		f.loadErr = nil
	}
}

// Load returns once the whole object is in the disk cache. It runs behind reads and read-ahead,
// and passes progress, from any goroutine, byte counts that add up to the object's size.
func (o *Object) Load(ctx context.Context, progress func(bytes int64)) error {
	if o.Size == 0 {
		return nil
	}
	if !o.cacheable {
		return ErrNotCached
	}
	if err := o.prove(ctx); err != nil {
		return err
	}
	if o.Small() && o.Cached() == o.Size {
		o.Touch()
		progress(o.Size)
		return nil
	}
	f := o.Source.store.open(o)
	defer f.close()
	if !f.fits {
		return fmt.Errorf("%w: %w", ErrNotCached, diskcache.ErrNoRoom)
	}
	f.mu.Lock()
	f.beginLoad()
	f.mu.Unlock()
	defer o.Touch()
	return f.load(ctx, progress)
}

// load follows a beginLoad.
func (f *file) load(ctx context.Context, progress func(int64)) (err error) {
	for range loadPasses {
		if err = f.loadPass(ctx, progress); err != nil {
			break
		}
		f.sealIfComplete()
		f.mu.Lock()
		if err = f.await(ctx, func() bool { return f.settled() && !f.sealing.Load() }); err == nil {
			err = f.loadErr
		}
		gaps, held := f.gaps, f.held
		f.gaps, f.held = false, false
		f.mu.Unlock()
		if err != nil || !gaps && !held {
			break
		}
		progress, err = func(int64) {}, fmt.Errorf("%w: the cache disk is too slow", ErrNotCached)
		if held { // the pause is here, and not in a request, so that no reader shares it
			err = fmt.Errorf("%w: %w", ErrNotCached, diskcache.ErrBusy)
			if gax.Sleep(ctx, claimPatience) != nil {
				break
			}
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.loading--
	f.loadedAt = time.Now()
	return err
}

func (f *file) loadPass(ctx context.Context, progress func(int64)) error {
	var requests sync.WaitGroup
	total := f.blockCount()
	bytes := func(first, end int64) int64 { return min(end*blockSize, f.Size) - min(first*blockSize, f.Size) }
	for next := int64(0); next < total; {
		if err := f.awaitTurn(ctx); err != nil {
			return err
		}
		f.mu.Lock()
		from := next
		for next < total && !f.missing(next) {
			next++
		}
		first := next
		for next < min(first+f.loadRequestBlocks(), total) && f.missing(next) {
			next++
		}
		covered := bytes(from, next)
		if first == next || f.Small() && len(f.blocks) > 0 {
			f.mu.Unlock()
			f.store.releaseSlots(background)
			progress(covered)
			continue
		}
		requests.Add(1)
		f.launch(&request{file: f, priority: background, pending: f.plan(first, next), done: func() {
			progress(covered)
			requests.Done()
		}})
		f.mu.Unlock()
	}
	f.mu.Lock()
	err := f.await(ctx, func() bool { return f.requests == 0 })
	f.mu.Unlock()
	if err == nil {
		requests.Wait()
	}
	return err
}

// awaitTurn returns with the slots of a background request, once the file and the disk have room for one.
func (f *file) awaitTurn(ctx context.Context) error {
	s := f.store
	for s.behind.fullFor() > stallLimit/2 && ctx.Err() == nil {
		time.Sleep(reclaimInterval)
	}
	f.mu.Lock()
	err := f.await(ctx, func() bool { return f.requests < s.opts.DownloadsPerFile })
	if err == nil {
		err = f.loadErr
	}
	f.mu.Unlock()
	if err == nil {
		err = s.backgroundSlots.Acquire(ctx, 1)
	}
	if err != nil {
		return err
	}
	if err := s.slots.Acquire(ctx, 1); err != nil {
		s.backgroundSlots.Release(1)
		return err
	}
	return nil
}

func (f *file) loadRequestBlocks() int64 {
	total, downloads := f.blockCount(), int64(f.store.opts.DownloadsPerFile)
	switch {
	case f.Small():
		return total
	case downloads == 1:
		return f.maxRequestBlocks()
	}
	return min(max(total/downloads, minLoadBlocks), max(usualLoadBlocks, total/longLoadsOverFile), f.maxRequestBlocks())
}

// Ingest copies local, which holds exactly o's content, to the disk cache in the background, and
// serves reads from it meanwhile. It closes local.
func (o *Object) Ingest(local *os.File) {
	s := o.Source.store
	if !o.cacheable {
		_ = local.Close()
		return
	}
	f := s.open(o)
	if !f.fits {
		f.close()
		_ = local.Close()
		return
	}
	f.mu.Lock()
	f.local = local
	f.beginLoad()
	f.mu.Unlock()
	ingest := func() {
		defer f.close()
		_ = f.load(f.ctx, func(int64) {})
		if local := f.takeLocal(); local != nil {
			_ = local.Close()
		}
	}
	if !s.spawn(ingest) {
		ingest()
	}
}

func (f *file) takeLocal() (local *os.File) {
	f.mu.Lock()
	defer f.mu.Unlock()
	local, f.local = f.local, nil
	return local
}

// MovedTo carries what is cached of o over to the same content under another name or generation.
func (o *Object) MovedTo(to *Object) {
	local := o.retire()
	switch {
	case o.cacheable && to.cacheable:
		o.disk().Move(o.key, to.key)
	case o.cacheable:
		o.disk().Remove(o.key)
	}
	if local != nil {
		to.Ingest(local)
	}
}

// Deleted frees what is held of a generation that this mount has deleted or replaced.
func (o *Object) Deleted() {
	if local := o.retire(); local != nil {
		_ = local.Close()
	}
	if o.cacheable {
		o.disk().Remove(o.key)
	}
}

// retire ends o's requests, lets its blocks reach the disk, and returns its local copy if it has one.
func (o *Object) retire() *os.File {
	f := o.Source.store.files.take(o)
	if f == nil {
		return nil
	}
	local := f.takeLocal()
	f.cancel(bucket.ErrNotFound)
	ctx, cancel := context.WithTimeout(context.Background(), stallLimit)
	defer cancel()
	f.mu.Lock()
	_ = f.await(ctx, f.settled)
	f.retired = true
	f.mu.Unlock()
	f.expire(-1)
	return local
}
