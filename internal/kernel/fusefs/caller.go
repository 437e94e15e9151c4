package fusefs

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/observe/waits"
)

const (
	// watchPoll is how often a waiting caller is looked at once it has had a signal, or its deadline has
	// passed. The kernel reports only the first signal, so a fatal one that follows must be looked for.
	watchPoll = 100 * time.Millisecond
	// The kernel repeats a failed lookup or read at once. Such a repeat gets only this share of the deadline.
	repeatFollows = 100 * time.Millisecond
	repeatDivisor = 32
)

// request is what a caller is waiting for.
type request struct {
	thread     uint32 // 0 if it has no ID here
	node       uint64
	start      time.Time
	repeatable bool
	cause      waits.Cause // as far as is known at the start
}

// caller is a context that ends when the thread behind a request is being killed, or has waited out an
// outage. A signal that the thread handles must not fail its call. Watching has a cost, so it starts
// only if someone waits.
type caller struct {
	request
	fs         *fileSystem
	interrupt  <-chan struct{}
	foundCause waits.Cause     // of the wait, as the handler has found it
	traced     context.Context // holds the call's span, or is nil

	mu         sync.Mutex
	notedUntil time.Time
	watched    context.Context
	cancel     context.CancelCauseFunc
}

var callers = sync.Pool{New: func() any { return new(caller) }}

func newCaller(fs *fileSystem, interrupt <-chan struct{}, r request) *caller {
	c := callers.Get().(*caller)
	c.request, c.fs, c.interrupt = r, fs, interrupt
	c.foundCause, c.notedUntil = r.cause, r.start
	return c
}

// release reuses only a caller that nobody has waited on, since nobody can have kept it.
func (c *caller) release() {
	switch {
	case c.current() != context.Background():
		c.cancel(nil)
	case c.traced == nil:
		callers.Put(c)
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

func (c *caller) Value(key any) any {
	value := c.current().Value(key)
	if value == nil && c.traced != nil {
		return c.traced.Value(key)
	}
	return value
}

func (c *caller) Done() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watched == nil {
		c.watched, c.cancel = context.WithCancelCause(context.Background())
		go func() { c.cancel(c.watch()) }()
	}
	return c.watched.Done()
}

// watch returns why the caller is to stop waiting.
func (c *caller) watch() error {
	repeat := c.repeatable && c.fs.outages.justMet(c.request)
	patience := c.fs.opts.Deadline
	if repeat {
		patience /= repeatDivisor
	}
	look := time.NewTimer(patience - time.Since(c.start))
	defer look.Stop()
	if patience == 0 {
		look.Stop()
	}
	parts := time.NewTicker(waitPart)
	defer parts.Stop()
	for interrupt := c.interrupt; ; {
		select {
		case <-c.watched.Done():
			return nil
		case <-parts.C:
			if n := c.fs.node(c.node); n != nil {
				c.noteWait(n, c.cause, time.Now())
			}
			continue
		case <-interrupt:
			interrupt = nil
		case <-look.C:
		}
		if interrupt == nil && (beingKilled(c.thread) || !c.fs.connected()) {
			return context.Canceled
		}
		since, failing := c.fs.opts.Outage()
		overdue := patience > 0 && time.Since(c.start) >= patience
		if overdue && (repeat || failing && time.Since(since) >= patience) {
			return fmt.Errorf("%w: no answer within --retry-deadline", bucket.ErrUnavailable)
		}
		look.Reset(watchPoll)
	}
}

// explain returns the error of a request, with the cause if that ended its wait.
func (c *caller) explain(err error) error {
	if errors.Is(err, context.Canceled) && c.Err() != nil {
		err = context.Cause(c.current())
	}
	if c.repeatable && errors.Is(err, bucket.ErrUnavailable) {
		c.fs.outages.note(c.request)
	}
	return err
}

// outages remembers which threads have just waited out an outage, and for which node.
type outages struct {
	mu     sync.Mutex
	failed map[[2]uint64]time.Time
}

func (r request) key() [2]uint64 { return [2]uint64{uint64(r.thread), r.node} }

func (o *outages) note(r request) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.failed == nil {
		o.failed = map[[2]uint64]time.Time{}
	}
	maps.DeleteFunc(o.failed, func(_ [2]uint64, at time.Time) bool { return time.Since(at) > time.Second })
	o.failed[r.key()] = time.Now()
}

func (o *outages) justMet(r request) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	at, noted := o.failed[r.key()]
	return noted && r.start.Sub(at) < repeatFollows
}
