package fusefs

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/kernel/proc"
	"github.com/cistern-fs/cistern/internal/observe/waits"
)

const (
	// watchPoll is how often a waiting call is checked once its thread has had a signal, or its deadline has
	// passed. The kernel reports only the first signal, so a fatal one that follows must be looked for.
	watchPoll = 100 * time.Millisecond
	// The kernel repeats a failed lookup or read within repeatWindow. The repeat's deadline is divided by repeatDivisor.
	repeatWindow  = 100 * time.Millisecond
	repeatDivisor = 32
	// reportPeriod is how often the wait of a call that has not ended is added to the statistics.
	reportPeriod = time.Second
	// maxThreads bounds what is remembered about threads. A thread's process is forgotten after threadLife, since IDs are reused.
	maxThreads = 1 << 14
	threadLife = 5 * time.Second
)

// request is what the kernel has asked for.
type request struct {
	op        op
	unique    uint64
	node      *nodes.Node
	thread    proc.Thread
	start     time.Time
	interrupt <-chan struct{}
	cause     waits.Cause // of the wait, which the handler may correct
}

// call is a request that is being served, and is its context. That ends when the calling thread is being killed,
// or an outage has lasted past the deadline. A signal that the thread handles does not end it.
// Watching for these has a cost, so it starts only when something waits on Done.
type call struct {
	request
	fs     *fileSystem
	traced context.Context // has the call's span, or is nil

	mu            sync.Mutex
	reportedUntil time.Time
	reporter      *time.Timer
	watched       context.Context
	cancel        context.CancelCauseFunc
}

var calls = sync.Pool{New: func() any { return new(call) }}

// release reuses a call only if nothing has waited on it, since otherwise something may still refer to it.
func (c *call) release() {
	c.mu.Lock()
	reporter, cancel := c.reporter, c.cancel
	c.reporter = nil
	c.mu.Unlock()
	if cancel != nil {
		cancel(nil)
	}
	if reporter != nil {
		reporter.Stop()
	} else if c.traced == nil {
		calls.Put(c)
	}
}

func (c *call) current() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watched == nil {
		return context.Background()
	}
	return c.watched
}

func (c *call) Deadline() (time.Time, bool) { return time.Time{}, false }
func (c *call) Err() error                  { return c.current().Err() }

func (c *call) Value(key any) any {
	value := c.current().Value(key)
	if value == nil && c.traced != nil {
		return c.traced.Value(key)
	}
	return value
}

func (c *call) Done() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watched == nil {
		c.watched, c.cancel = context.WithCancelCause(context.Background())
		c.startReports()
		go func() { c.cancel(c.watch()) }()
	}
	return c.watched.Done()
}

// watch returns why the call is to stop waiting.
func (c *call) watch() error {
	failed, found := c.fs.timeouts.Peek(attempt{c.thread, c.node.ID()}) // Get would lock the cache exclusively
	repeat := found && c.op.repeatable() && c.start.Sub(failed) < repeatWindow
	timeout := c.fs.opts.Deadline
	if repeat {
		timeout /= repeatDivisor
	}
	var check <-chan time.Time
	if timeout > 0 {
		check = time.After(timeout - time.Since(c.start))
	}
	for interrupt := c.interrupt; ; check = time.After(watchPoll) {
		select {
		case <-c.watched.Done():
			return nil
		case <-interrupt:
			interrupt = nil
		case <-check:
		}
		if interrupt == nil && (c.thread.BeingKilled() || !c.fs.connected()) {
			return context.Canceled
		}
		since, failing := c.fs.opts.Outage()
		overdue := timeout > 0 && time.Since(c.start) >= timeout
		if overdue && (repeat || failing && time.Since(since) >= timeout) {
			return fmt.Errorf("%w: no answer within --retry-deadline", bucket.ErrUnavailable)
		}
	}
}

// attempt identifies a request and the kernel's repeats of it.
type attempt struct {
	thread proc.Thread
	node   nodes.ID
}

// explain replaces a cancellation with its cause, and remembers a timeout in case the kernel repeats the request.
func (c *call) explain(err error) error {
	if errors.Is(err, context.Canceled) && c.Err() != nil {
		err = context.Cause(c.current())
	}
	if c.op.repeatable() && errors.Is(err, bucket.ErrUnavailable) {
		c.fs.timeouts.Add(attempt{c.thread, c.node.ID()}, time.Now())
	}
	return err
}

// process returns the calling process. It is quicker if likely is right.
func (c *call) process(likely openfile.Process) openfile.Process {
	return openfile.Process(c.thread.Process(proc.Thread(likely)))
}

// showWait makes a wait that does not use Done show in the statistics while it lasts.
func (c *call) showWait() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.startReports()
}

// startReports requires c.mu. The reports go on until release.
func (c *call) startReports() {
	if c.reporter != nil {
		return
	}
	c.reporter = time.AfterFunc(reportPeriod, func() {
		c.reportWait(c.op.cause(), time.Now())
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.reporter != nil {
			c.reporter.Reset(reportPeriod)
		}
	})
}

// seenThread is the process that a thread belonged to at some time.
type seenThread struct {
	process waits.Process
	at      time.Time
}

// reportWait adds the time since the call's last report, or since its start, to the statistics.
func (c *call) reportWait(cause waits.Cause, now time.Time) {
	c.mu.Lock()
	start := c.reportedUntil
	c.reportedUntil = now
	c.mu.Unlock()
	if now.Sub(start) < waits.Least {
		return
	}
	seen, known := c.fs.threads.Peek(c.thread)
	if !known || now.Sub(seen.at) > threadLife {
		id := c.thread.Process(0)
		seen = seenThread{waits.Process{ID: uint32(id), Command: id.Command()}, now}
		c.fs.threads.Add(c.thread, seen)
	}
	c.fs.opts.Waits.Add(waits.Wait{Cause: cause, Start: start, End: now, By: seen.process, Dir: c.fs.ns.DirURL(c.node)})
}
