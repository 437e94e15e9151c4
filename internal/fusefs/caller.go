package fusefs

import (
	"context"
	"errors"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/namespace"
)

const (
	// The kernel reports only a caller's first signal, so a fatal one that follows must be looked for.
	killPoll = 100 * time.Millisecond
	// unseenGrace is how long an interrupted caller waits on, if its signals cannot be seen from here.
	unseenGrace = 5 * time.Second
)

// caller is a context that ends when the thread behind a request is being killed. A signal that the
// thread handles must not fail its call. Watching has a cost, so it starts only if someone waits.
type caller struct {
	interrupt <-chan struct{}
	thread    uint32

	mu      sync.Mutex
	watched context.Context
	cancel  context.CancelFunc
}

var callers = sync.Pool{New: func() any { return new(caller) }}

func newCaller(interrupt <-chan struct{}, thread uint32) *caller {
	c := callers.Get().(*caller)
	c.interrupt, c.thread = interrupt, thread
	return c
}

// release reuses only a caller that nobody has waited on, since nobody can have kept it.
func (c *caller) release() {
	if c.current() == context.Background() {
		callers.Put(c)
	} else {
		c.cancel()
	}
}

func (c *caller) current() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watched == nil {
		return context.Background()
	}
	return c.watched
}

func (c *caller) Deadline() (time.Time, bool) { return time.Time{}, false }
func (c *caller) Err() error                  { return c.current().Err() }
func (c *caller) Value(key any) any           { return c.current().Value(key) }

func (c *caller) Done() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watched == nil {
		c.watched, c.cancel = context.WithCancel(context.Background())
		go c.watch()
	}
	return c.watched.Done()
}

func (c *caller) watch() {
	defer c.cancel()
	select {
	case <-c.watched.Done():
		return
	case <-c.interrupt:
	}
	for since := time.Now(); ; {
		pending, err := strconv.ParseUint(statusField(c.thread, "SigPnd"), 16, 64)
		// Whatever signal ends a process, each of its threads gets SIGKILL.
		if err == nil && pending&(1<<(unix.SIGKILL-1)) != 0 || err != nil && time.Since(since) > unseenGrace {
			return
		}
		select {
		case <-c.watched.Done():
			return
		case <-time.After(killPoll):
		}
	}
}

// statusField returns "" if the thread cannot be seen.
func statusField(thread uint32, name string) string {
	status, _ := os.ReadFile("/proc/" + strconv.FormatUint(uint64(thread), 10) + "/status")
	_, rest, _ := strings.Cut(string(status), "\n"+name+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	return value
}

// thread returns 0 for a caller that has no ID here.
func (fs *fileSystem) thread(h *fuse.InHeader) uint32 {
	if fs.foreignPIDs {
		return 0
	}
	return h.Pid
}

// process returns the process of the calling thread. It is quicker if that is likely.
func (c *caller) process(likely namespace.Process) namespace.Process {
	if c.thread == 0 || c.thread == uint32(likely) {
		return namespace.Process(c.thread)
	}
	for _, candidate := range [...]namespace.Process{likely, namespace.Process(c.thread)} {
		// Signal 0 sends nothing. It only fails with ESRCH unless the thread is that process's.
		if err := unix.Tgkill(int(candidate), int(c.thread), 0); err == nil || errors.Is(err, unix.EPERM) {
			return candidate
		}
	}
	id, _ := strconv.ParseUint(statusField(c.thread, "Tgid"), 10, 32)
	return namespace.Process(id)
}
