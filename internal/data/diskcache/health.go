package diskcache

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// callDeadline is how long a call may take before the disk is left out. It outlasts ledgerTimeout.
	callDeadline = 3 * time.Second
	// probeGap is the least time between probes of a disk that works.
	probeGap   = 100 * time.Millisecond
	probeBytes = 4096
)

// ErrOut means that the disk is being left out, because it hangs or fails.
var ErrOut = errors.New("the cache disk is out of use")

// Condition is how the disk has behaved lately.
type Condition string

// The conditions, from best to worst.
const (
	Working    Condition = "working"
	NotWriting Condition = "hangs on writes"
	Hanging    Condition = "hangs"
	Failing    Condition = "fails"
)

// health is what keeps the disk out. A call that has hung ends that by returning, and a failure by a probe that succeeds.
type health struct {
	hungReads, hungChanges atomic.Int64
	failed                 atomic.Bool
	probedAt               atomic.Int64

	mu     sync.Mutex
	logged Condition
}

// Condition does not go to the disk.
func (c *Cache) Condition() Condition {
	switch h := &c.health; {
	case h.failed.Load():
		return Failing
	case h.hungReads.Load() > 0:
		return Hanging
	case h.hungChanges.Load() > 0:
		return NotWriting
	}
	return Working
}

// Err returns ErrOut while nothing can be stored, and otherwise nil.
func (c *Cache) Err() error {
	if c.Condition() != Working {
		return ErrOut
	}
	return nil
}

// Readable reports whether what is cached is being served.
func (c *Cache) Readable() bool {
	condition := c.Condition()
	return condition == Working || condition == NotWriting
}

func (c *Cache) logCondition() {
	h := &c.health
	h.mu.Lock()
	defer h.mu.Unlock()
	switch now := c.Condition(); {
	case now == h.logged:
	case now == Working:
		c.opts.Log.Info("the cache disk works again, and is back in use", "dir", c.opts.Dir)
		c.requestScan() // a disk that has failed may have lost writes, to entries or to the ledger
	case h.logged == Working:
		c.opts.Log.Warn("the cache disk "+string(now)+"; it is left out, and reads go on from the bucket", "dir", c.opts.Dir)
	}
	h.logged = c.Condition()
}

// Read returns the result of a call that reads the disk, unless the disk is out or the call hangs.
// The result of one that returns late goes to undo, if that is set.
func Read[T any](c *Cache, call func() T, undo func(T)) (result T, answered bool) {
	if !c.Readable() {
		return result, false
	}
	return guard(c, &c.health.hungReads, call, undo)
}

// Change is Read for a call that may change the disk.
func Change[T any](c *Cache, call func() T, undo func(T)) (result T, answered bool) {
	if c.Condition() != Working {
		return result, false
	}
	return guard(c, &c.health.hungChanges, call, undo)
}

// Write is Change for a call that has no result, and may as well not happen.
func (c *Cache) Write(call func()) {
	Change(c, func() struct{} {
		call()
		return struct{}{}
	}, nil)
}

func guard[T any](c *Cache, hung *atomic.Int64, call func() T, undo func(T)) (result T, answered bool) {
	results := make(chan T, 1)
	go func() { results <- call() }()
	deadline := time.NewTimer(callDeadline)
	defer deadline.Stop()
	select {
	case result = <-results:
		return result, true
	case <-deadline.C:
	}
	c.countHung(hung, 1)
	go func() {
		late := <-results
		if undo != nil {
			undo(late)
		}
		c.countHung(hung, -1)
	}()
	return result, false
}

// WatchChange is for a caller that can wait for as long as a change takes. It calls returned afterwards.
func (c *Cache) WatchChange() (returned func()) {
	deadline := time.AfterFunc(callDeadline, func() { c.countHung(&c.health.hungChanges, 1) })
	return func() {
		inTime := deadline.Stop()
		if !inTime {
			c.countHung(&c.health.hungChanges, -1)
		}
	}
}

func (c *Cache) countHung(hung *atomic.Int64, n int64) {
	hung.Add(n)
	c.logCondition()
}

// deviceWorks reports whether the device gives data, as of a moment ago. The kernel reads a file in
// passthrough unseen, and the page cache hides a failure for a while, so only a direct read can tell.
func (c *Cache) deviceWorks(n name) bool {
	h := &c.health
	if now := time.Now().UnixNano(); now-h.probedAt.Load() > int64(probeGap) {
		h.probedAt.Store(now)
		err := c.inShard(n.shard(), func(dir int) error { return readDirectly(dir, n.String()) })
		c.noteReadError(err)
		return !errors.Is(err, unix.EIO)
	}
	return !h.failed.Load()
}

// noteReadError leaves the disk out if it gives no data at all, as opposed to none of one file.
func (c *Cache) noteReadError(err error) {
	if errors.Is(err, unix.EIO) {
		c.probe()
	}
}

func (c *Cache) probe() {
	err := c.call("probe", func() error {
		return withFd(c.home.Load().dir, func(dir int) error { return readDirectly(dir, ledgerName) })
	})
	c.health.failed.Store(errors.Is(err, unix.EIO))
	c.logCondition()
}

// readDirectly reads the start of a file from the device.
func readDirectly(dir int, name string) error {
	fd, err := unix.Openat(dir, name, unix.O_RDONLY|unix.O_DIRECT|unix.O_NONBLOCK|unix.O_NOFOLLOW|unix.O_NOATIME|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	aligned, err := unix.Mmap(-1, 0, probeBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	_, err = unix.Pread(fd, aligned, 0)
	return errors.Join(err, unix.Munmap(aligned))
}
