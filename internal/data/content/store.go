// Package content serves the bytes of object versions from memory, the disk cache or the bucket.
//
// There is one read path. A miss starts a request, which publishes each block to its readers as it
// arrives and hands it to the disk cache behind them. Demand never waits for a download slot,
// read-ahead takes one only if it is free, and whole-file loads queue for as many as prove to be of use.
//
// Calls to the disk cache have a deadline, except its writes, which only their own queue waits for.
//
// Locks, in order: a tableShard, file.mu, and then one of pool.mu, waitingRoom.mu, Store.startMu and the lock on a
// diskcache.Object's segments. idleSums.mu and then blockSums.mu come last.
// None is held across a request, a call to the disk or OnDamage.
package content

import (
	"context"
	"log/slog"
	"regexp"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

const (
	blockSize  = diskcache.BlockSize
	maxWriters = 16
	// maxCloseWait bounds how long an unmount waits for downloaded data to reach the cache.
	maxCloseWait = 10 * time.Second
)

// Options configures a Store.
type Options struct {
	Disk             *diskcache.Cache // nil without a file cache
	Include, Exclude *regexp.Regexp   // on bucket/object; Exclude wins
	LoadOnRangeRead  bool
	StoppableLoads   bool  // Object.StopLoad will be called
	Memory           int64 // bytes of buffers
	MaxDownloads     int64
	DownloadsPerFile int   // 0 leaves that to the store
	MaxRequest       int64 // bytes
	Metrics          *metrics.Set
	Log              *slog.Logger
	// OnDamage is told of an object that did not match its checksum, and of which readers have had bytes. It reports
	// whether it has failed those readers for good. If not, the store fails every read of the object for a moment.
	OnDamage func(*Object) (readersFailed bool)
	// OnUnverified is told of an object of which readers may have had bytes that the store cannot verify.
	// Whoever has cached those must drop them.
	OnUnverified func(*Object)
	// OnMostlyRead, if set, is told once of a large object of which readers have taken more than half. It must not wait.
	OnMostlyRead func(*Object)
}

// Store holds the buffers and downloads of one mount.
type Store struct {
	opts     Options
	files    table
	pool     *pool
	idleSums *idleSums

	// Waiting readers hold at most half the pool and unwritten blocks a quarter, and whatever else
	// is in it can be dropped, so a request always gets its next buffer in the end.
	waiting waitingRoom
	behind  *writeBehind
	kept    budget // blocks held for a reader that has not asked yet

	diskReads *semaphore.Weighted // bytes of the reads that wait for the disk

	slots     slots
	sealSlots *semaphore.Weighted
	streams   atomic.Int64 // being read ahead of
	loading   atomic.Int64 // large files whose loads have requests to make or to finish

	hits, misses, hitBytes, downloaded atomic.Int64
	prefetched, prefetchUsed           atomic.Int64

	ctx      context.Context
	stop     context.CancelFunc
	startMu  sync.RWMutex // orders the start of a task with Close
	tasks    sync.WaitGroup
	flushing sync.WaitGroup // tasks that an unmount gives time to finish
}

// NewStore reserves address space for the buffers; memory is taken as they are used.
func NewStore(opts Options) (*Store, error) {
	blocks := opts.Memory / blockSize
	pool, err := newPool(blocks)
	if err != nil {
		return nil, err
	}
	s := &Store{
		opts: opts, pool: pool, idleSums: newIdleSums(),
		waiting:   waitingRoom{size: blocks / 2, free: blocks / 2},
		diskReads: semaphore.NewWeighted(max(opts.Memory/4, maxRead)),
		behind:    newWriteBehind(blocks / 4),
		slots:     newSlots(opts.MaxDownloads, blocks/4),
		sealSlots: semaphore.NewWeighted(4),
	}
	s.kept.limit = blocks * 5 / 8
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.tasks.Go(s.tidy)
	if opts.Disk != nil {
		s.behind.start(min(max(runtime.GOMAXPROCS(0), 2), maxWriters))
	}
	return s, nil
}

// Close ends all downloads and lets what has arrived reach the disk cache.
func (s *Store) Close() {
	s.startMu.Lock()
	s.stop()
	s.startMu.Unlock()
	maxWait := maxCloseWait
	if s.opts.Disk != nil && s.opts.Disk.Err() != nil {
		maxWait = 0
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		s.tasks.Wait()
		s.behind.close()
		s.flushing.Wait()
		s.files.each(func(f *file) { f.expire(-1) })
		s.pool.close()
	}()
	select {
	case <-done:
	case <-time.After(maxWait):
	}
}

// spawn runs task in the background, and reports false if the store is closed.
func (s *Store) spawn(task func()) bool {
	s.startMu.RLock()
	defer s.startMu.RUnlock()
	if s.ctx.Err() != nil {
		return false
	}
	s.tasks.Go(task)
	return true
}

func (s *Store) maxRequestBlocks() int64 { return max(s.opts.MaxRequest/blockSize, 1) }

func (s *Store) buffer(ctx context.Context) (buffer, error) {
	var one [1]buffer
	err := s.pool.get(ctx, one[:], s.reclaim)
	return one[0], err
}

// Stats counts the reads that reached the store. The kernel serves its own hits unseen.
type Stats struct {
	Hits, Misses                  int64
	HitBytes, DownloadedBytes     int64
	PrefetchedBytes, PrefetchUsed int64 // downloaded before being asked for, and then asked for
	BufferBytes, BufferLimit      int64
}

// Stats returns the counts since the mount began.
func (s *Store) Stats() Stats {
	used := s.prefetchUsed.Load() // first, so that it is never more than what was prefetched
	return Stats{
		Hits: s.hits.Load(), Misses: s.misses.Load(), HitBytes: s.hitBytes.Load(), DownloadedBytes: s.downloaded.Load(),
		PrefetchedBytes: s.prefetched.Load(), PrefetchUsed: used,
		BufferBytes: s.pool.inUse() * blockSize, BufferLimit: s.opts.Memory,
	}
}
