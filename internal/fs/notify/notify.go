// Package notify is the one queue of what the kernel must be told to drop from its caches.
//
// The kernel makes a notice wait for operations that are under way, so an operation cannot deliver one itself. The queue merges
// repeats, and delivers each node's notices in a lane of their own, so that a blocked notice delays no other node's.
//
// Locks: Queue.mu, which is held across no call. Post may be called with any lock held.
package notify

import (
	"context"
	"sync"
	"time"
)

const (
	// maxNames bounds the queued notices of names. Each node has at most one notice of each other kind.
	maxNames   = 1 << 16
	maxWorkers = 64
	// drainTimeout is how long Drain waits for a notice that the kernel is blocking.
	drainTimeout = time.Second
)

// Kind is what a notice drops.
type Kind uint8

// These are the kinds of notice.
const (
	// FileName makes the kernel look Name up again in the directory Node. It is for absent names too.
	FileName Kind = iota
	// DirName does the same for a directory, which must stay usable as a working directory.
	DirName
	Attributes
	// Content drops attributes, and a file's pages from Offset on or a directory's listing.
	Content
	// LastByte stores Byte at Offset in the kernel's cache, which extends the file to that size.
	LastByte
)

// Notice is one message to the kernel.
type Notice struct {
	Kind   Kind
	Node   uint64
	Name   string
	Offset int64
	Byte   byte
	// Urgent marks a notice that the kernel never blocks, and that an operation is waiting for. It does not wait for
	// a free worker, since every worker may be blocked by such an operation.
	Urgent bool
}

func (n Notice) isName() bool { return n.Kind == FileName || n.Kind == DirName }

// Ticket follows the notices of one Post.
type Ticket struct {
	left int // Queue.mu guards it.
	done chan struct{}
}

// Done is closed when the kernel has acted on all of the notices.
func (t *Ticket) Done() <-chan struct{} { return t.done }

// Wait waits for Done, or for the end of ctx.
func (t *Ticket) Wait(ctx context.Context) error {
	select {
	case <-t.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Await waits for Done, but only up to a timeout, since the kernel may be waiting for the caller.
func (t *Ticket) Await(timeout time.Duration) { Await(t.done, timeout) }

// Await waits up to a timeout for done to be closed.
func Await(done <-chan struct{}, timeout time.Duration) {
	select {
	case <-done:
	case <-time.After(timeout):
	}
}

func (t *Ticket) finishOne() {
	t.left--
	if t.left == 0 {
		close(t.done)
	}
}

// laneKey keeps a directory's names, which wait for its lock, apart from its attributes, which do not.
type laneKey struct {
	node          uint64
	names, urgent bool
}

type lane map[Notice][]*Ticket

// Queue is safe for concurrent use.
type Queue struct {
	deliver  func(Notice)
	allNames func() []Notice

	mu       sync.Mutex
	lanes    map[laneKey]lane // It holds the lanes that are ready or being served.
	ready    []laneKey
	names    int
	overflow []*Ticket // These posts had notices left out because the queue was full.
	workers  int
	idle     chan struct{} // It is closed when workers falls to 0.
}

// New returns a Queue that passes notices to deliver. When it has had to leave some out, it delivers
// those of allNames instead, which must cover every name that the kernel holds.
func New(deliver func(Notice), allNames func() []Notice) *Queue {
	return &Queue{deliver: deliver, allNames: allNames, lanes: map[laneKey]lane{}}
}

// Post queues notices, and never waits.
func (q *Queue) Post(notices ...Notice) *Ticket {
	q.mu.Lock()
	defer q.mu.Unlock()
	t := &Ticket{left: 1, done: make(chan struct{})}
	defer t.finishOne()
	overflowed := false
	for _, n := range notices {
		queued := q.add(n, t)
		overflowed = overflowed || !queued
	}
	if overflowed {
		t.left++
		q.overflow = append(q.overflow, t)
	}
	for range min(len(q.ready)+len(q.overflow), maxWorkers-q.workers) {
		if q.workers == 0 {
			q.idle = make(chan struct{})
		}
		q.workers++
		go q.work()
	}
	return t
}

func (q *Queue) add(n Notice, t *Ticket) (queued bool) {
	key := laneKey{n.Node, n.isName(), n.Urgent}
	l := q.lanes[key]
	if n.isName() && l[n] == nil {
		if q.names == maxNames {
			return false
		}
		q.names++
	}
	if l == nil {
		l = lane{}
		q.lanes[key] = l
		q.schedule(key)
	}
	t.left++
	l[n] = append(l[n], t)
	return true
}

func (q *Queue) schedule(key laneKey) {
	if !key.urgent {
		q.ready = append(q.ready, key)
		return
	}
	go func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.serveLane(key)
	}()
}

func (q *Queue) work() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.ready) > 0 || q.overflow != nil {
		if len(q.ready) > 0 {
			key := q.ready[0]
			q.ready = q.ready[1:]
			q.serveLane(key)
		} else {
			q.serveOverflow()
		}
	}
	q.workers--
	if q.workers == 0 {
		close(q.idle)
	}
}

// serveLane and serveOverflow require Queue.mu, and give it up while they deliver.

func (q *Queue) serveLane(key laneKey) {
	for l := q.lanes[key]; len(l) > 0; {
		for n, tickets := range l {
			// A repeat that comes from here on is about a later change, so it must be sent again.
			delete(l, n)
			if n.isName() {
				q.names--
			}
			q.mu.Unlock()
			q.deliver(n)
			q.mu.Lock()
			finish(tickets)
		}
	}
	delete(q.lanes, key)
}

func (q *Queue) serveOverflow() {
	tickets := q.overflow
	q.overflow = nil
	q.mu.Unlock()
	for _, n := range q.allNames() {
		q.deliver(n)
	}
	q.mu.Lock()
	finish(tickets)
}

func finish(tickets []*Ticket) {
	for _, t := range tickets {
		t.finishOne()
	}
}

// Drain waits up to drainTimeout for the notices that have been posted.
func (q *Queue) Drain() {
	q.mu.Lock()
	idle := q.idle
	q.mu.Unlock()
	if idle != nil {
		Await(idle, drainTimeout)
	}
}
