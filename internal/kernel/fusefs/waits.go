package fusefs

import (
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/observe/waits"
)

const (
	// waitPart is how often a call that goes on waiting is recorded.
	waitPart = time.Second
	// A thread's process is remembered for a moment, since its number can be used again.
	keptThreads = 1024
	threadLife  = 5 * time.Second
)

type seenThread struct {
	process waits.Process
	at      time.Time
}

// cause is what a request of this kind waits on, unless it finds out otherwise.
func (o op) cause() waits.Cause {
	if o == opWrite || o == opSync || o == opFlush {
		return waits.Uploads
	}
	return waits.Bucket
}

// noteWait records the time since the call began, or since this was last called for it.
func (c *caller) noteWait(n *nodes.Node, cause waits.Cause, now time.Time) {
	c.mu.Lock()
	start := c.notedUntil
	c.notedUntil = now
	c.mu.Unlock()
	if now.Sub(start) >= waits.Least {
		c.fs.opts.Waits.Add(waits.Wait{Cause: cause, Start: start, End: now, By: c.waiter(now), Dir: c.fs.ns.DirURL(n)})
	}
}

func (c *caller) waiter(now time.Time) waits.Process {
	seen, known := c.fs.threads.Get(c.thread)
	if !known || now.Sub(seen.at) > threadLife {
		id := uint32(c.process(0))
		seen = seenThread{waits.Process{ID: id, Command: commandOf(id)}, now}
		c.fs.threads.Add(c.thread, seen)
	}
	return seen.process
}

// showWait is for a call whose wait does not go through its context. The caller calls stop at its end.
func (c call) showWait() (stop func()) {
	done := make(chan struct{})
	var showing sync.WaitGroup
	showing.Go(func() {
		parts := time.NewTicker(waitPart)
		defer parts.Stop()
		for {
			select {
			case <-done:
				return
			case <-parts.C:
				c.noteWait(c.node, c.cause, time.Now())
			}
		}
	})
	return func() {
		close(done)
		showing.Wait()
	}
}
