// Package diskcache keeps immutable content on disk, shared between processes and bounded in size.
//
// It uses only files and open-file-description locks, and never waits for a lock without a deadline.
// Whatever is damaged or missing is a miss. A call to the disk itself can hang, so callers that must
// not wait go through Read and Change (health.go).
//
// Locks, in order: extents.mu or entry.mu, handles.mu, handle.mu; and victims.evictMu, victims.mu or pins.mu. The ledger's
// come after any of them: first its lock on an entry or a shard (account.go), then ledger.mu. handles.mu may be
// taken under an entry's lock.
//
// docs/cache-format.md describes the files.
package diskcache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Errors of a claim or a seal. Any other error means that the cache cannot take the data now.
var (
	ErrBusy    = errors.New("another process is writing this entry")
	ErrCorrupt = errors.New("the entry does not match its object's checksum")
	ErrNoRoom  = errors.New("no room in the cache")

	errIncomplete = errors.New("the entry has gaps")
	errGone       = errors.New("the entry was removed or sealed")
)

const (
	defaultMaxFiles = 4096
	tidyInterval    = 500 * time.Millisecond
	// warningGap is how long the cache must work before its next failure is worth a new warning.
	warningGap = time.Minute
)

// Options configures a Cache.
type Options struct {
	Dir   string
	Limit int64 // math.MaxInt64 takes what the disk has, less a floor
	Epoch bool  // keep a stable share of a data set that does not fit, instead of plain LRU
	// MinFreePercent of the disk's bytes and inodes stays free, besides the floor.
	MinFreePercent int64
	// MaxFiles bounds the descriptors that stay open; 0 is the default.
	MaxFiles int
	Log      *slog.Logger
	// Fail, if set, is asked before each change to the disk and each listing of a shard, and its error replaces that call.
	Fail func(call string) error
}

// Cache is one process's view of a cache directory.
type Cache struct {
	opts        Options
	home        atomic.Pointer[home]
	homeMu      sync.Mutex // serialises reopening
	victims     victims
	recency     recency
	handles     handles
	epoch       *epochPolicy // nil for LRU
	health      health
	pins        pins
	repair      repair
	smallClaims atomic.Int64
	lastStats   atomic.Pointer[Stats]
	identity    atomic.Pointer[string] // the last that was noted

	evictions, evictedBytes, refusals, damaged atomic.Int64
	lastFailure                                atomic.Int64
	writing                                    atomic.Int64 // bytes

	ctx    context.Context
	stop   context.CancelFunc
	rescan chan struct{}
	tasks  sync.WaitGroup
}

// Open returns at once, however much is cached: the directory is checked in the background.
func Open(opts Options) (*Cache, error) {
	c, err := attach(opts)
	if err != nil {
		return nil, err
	}
	c.requestScan()
	c.tasks.Go(c.tidy)
	c.tasks.Go(c.keepRepaired)
	return c, nil
}

func attach(opts Options) (*Cache, error) {
	h, err := openHome(opts.Dir)
	if err != nil {
		return nil, fmt.Errorf("cannot use the cache directory: %w", err)
	}
	if opts.Log == nil {
		opts.Log = slog.New(slog.DiscardHandler)
	}
	opts.MaxFiles = cmp.Or(opts.MaxFiles, defaultMaxFiles)
	c := &Cache{opts: opts, rescan: make(chan struct{}, 1)}
	c.health.logged, c.handles.limit = Working, min(max(opts.MaxFiles/2, 1), maxHandles)
	c.lastStats.Store(new(Stats))
	c.ctx, c.stop = context.WithCancel(context.Background())
	c.home.Store(h)
	if opts.Epoch {
		_, capacity := c.space()
		c.epoch = newEpochPolicy(capacity)
	}
	return c, nil
}

// Close writes recency and closes every descriptor, unless the disk hangs.
func (c *Cache) Close() {
	c.stop()
	finish := func() struct{} {
		c.tasks.Wait()
		c.writeRecency()
		c.handles.closeIf(func(*handle) bool { return true })
		c.home.Load().close()
		return struct{}{}
	}
	guard(c, &c.health.hungChanges, finish, nil)
}

// Local reports whether the cache is on a file system of this machine.
func (c *Cache) Local() bool { return c.home.Load().fsType != unix.NFS_SUPER_MAGIC }

// InMemory reports whether the cache is on tmpfs.
func (c *Cache) InMemory() bool { return c.home.Load().fsType == unix.TMPFS_MAGIC }

// Stacked reports whether the cache's file system lies on another, as a container's root does.
func (c *Cache) Stacked() bool { return c.home.Load().fsType == unix.OVERLAYFS_SUPER_MAGIC }

// Stats is the state of the whole cache, and this process's share of its history.
type Stats struct {
	Used, Capacity          int64
	Evictions, EvictedBytes int64
	Refusals                int64 // writes that found no room or were not admitted
	Damaged                 int64
	RepairFailures          int64 // scans and counts that could not read a shard or update the ledger
	Pinned                  Pinned
	Condition               Condition
}

// Stats never waits for another process. While the disk is out, it gives the last known space.
func (c *Cache) Stats() Stats {
	Read(c, func() (s Stats) {
		s.Used, s.Capacity = c.space()
		s.Pinned = c.currentPins().Pinned
		c.lastStats.Store(&s)
		return s
	}, nil)
	s := *c.lastStats.Load()
	s.Evictions, s.EvictedBytes, s.Refusals, s.Damaged = c.evictions.Load(), c.evictedBytes.Load(), c.refusals.Load(), c.damaged.Load()
	s.RepairFailures, s.Condition = c.repair.failures.Load(), c.Condition()
	return s
}

func (c *Cache) tidy() {
	ticker := time.NewTicker(tidyInterval)
	defer ticker.Stop()
	for {
		select {
		case <-c.ctx.Done():
			return
		case <-ticker.C:
			if c.Condition() == Failing {
				c.probe()
			}
			c.handles.closeIf((*handle).expendable)
			c.writeRecencyIfDue()
		}
	}
}

// call runs one call to the disk that a test may fail.
func (c *Cache) call(label string, change func() error) error {
	if c.opts.Fail != nil {
		if err := c.opts.Fail(label); err != nil {
			return err
		}
	}
	return change()
}

// report passes err on, with one warning for each spell of failures.
func (c *Cache) report(err error) error {
	switch {
	case err == nil, errors.Is(err, ErrBusy), errors.Is(err, ErrCorrupt), errors.Is(err, errGone), errors.Is(err, errIncomplete):
	case errors.Is(err, ErrNoRoom):
		c.refusals.Add(1)
	default:
		c.noteReadError(err)
		now := time.Now().UnixNano()
		if now-c.lastFailure.Swap(now) > int64(warningGap) {
			c.opts.Log.Warn("the file cache cannot be written; reads go on from the bucket", "dir", c.opts.Dir, "error", err)
		}
	}
	return err
}
