package writeback

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/streams"
	"github.com/cistern-fs/cistern/internal/data/rescue"
)

const (
	// outagePause follows a request that has given up. The request's own attempts have paused for longer.
	outagePause = time.Second
	// retryInterval is how often a change that has failed is tried again, since a right may be granted at any time.
	retryInterval = time.Minute
)

// dispatch starts each change when it is due.
func (q *Queue) dispatch() {
	for {
		c := q.awaitDue()
		if c == nil {
			return
		}
		slot, err := q.requests.Acquire(q.ctx, streams.Normal)
		if err != nil {
			return
		}
		q.tasks.Go(func() {
			defer slot.Release()
			stored := q.send(bucket.OnThrottled(q.ctx, slot.Throttled), c)
			if stored && c.Kind != alone {
				slot.Moved(1) // the limiter counts changes, whose time is mostly latency
			}
		})
	}
}

// awaitDue returns nil once the queue is closed.
func (q *Queue) awaitDue() *change {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.ctx.Err() == nil {
		c, next := q.takeDue()
		if c != nil {
			return c
		}
		q.awaitSignal(next)
	}
	return nil
}

// attempt is one change on its way, with the preconditions that the changes before it have left.
type attempt struct {
	record
	q      *Queue
	ctx    context.Context
	repeat bool // an earlier attempt may have landed
}

// send stores a change, however long the bucket is away, unless it is refused.
func (q *Queue) send(ctx context.Context, c *change) (stored bool) {
	for ctx.Err() == nil {
		o, err := q.begin(ctx, c).run()
		switch {
		case err == nil:
			q.stored(c, o)
			return true
		case ctx.Err() != nil:
		case errors.Is(err, bucket.ErrUnavailable):
			q.noteOutage(err)
			_ = gax.Sleep(ctx, outagePause)
		default:
			q.fail(c, err)
			return false
		}
	}
	return false
}

// begin syncs the log first. After a power loss the bucket is then never ahead of the log by more than the changes
// under way, whose repeats find their own results.
func (q *Queue) begin(ctx context.Context, c *change) *attempt {
	q.mu.Lock()
	a := &attempt{record: c.record, q: q, ctx: ctx, repeat: c.tried}
	a.Replaces, a.FromVersion = q.storedAs(c.key()), q.storedAs(c.From)
	c.tried = true
	log, upTo := q.log, q.log.written
	if c.Op == put {
		q.recent.Add(c.Name, recentObject{sent: time.Now()})
	}
	q.mu.Unlock()
	log.syncUpTo(upTo)
	return a
}

func (q *Queue) noteOutage(err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.lastOutage == nil {
		q.opts.Log.Warn("the bucket does not take changes; they wait in the queue", "bucket", q.Name(), "changes", q.waiting, "error", err)
	}
	q.outages++
	q.lastOutage = err
	q.signal()
}

// stored takes the object that the change has left, or nil.
func (q *Queue) stored(c *change, o *bucket.Object) {
	q.mu.Lock()
	defer q.mu.Unlock()
	c.result, c.cause = cmp.Or(o, &bucket.Object{}), nil
	if o != nil {
		last, _ := q.recent.Peek(c.Name)
		q.recent.Add(c.Name, recentObject{sent: last.sent, version: o.Version, attrs: encodeAttrs(o.Attrs)})
	} else {
		q.recent.Remove(c.Name)
	}
	if c.Op == move {
		q.recent.Remove(c.From)
	}
	if c.Rescued != "" {
		_ = rescue.Dir(q.opts.TempDir).Drop(c.Rescued) // the user may have dealt with it
	}
	q.totals.Stored++
	q.lastOutage = nil
	q.note(&entry{Landed: &landing{Seq: c.Seq, VersionID: c.result.VersionID, Presumed: c.result.Presumed}})
}

func (a *attempt) run() (*bucket.Object, error) {
	remote := a.q.remote
	switch a.Op {
	case put:
		return a.put()
	case move:
		return a.move()
	case patch:
		return remote.Patch(a.ctx, a.Edit.patch(bucket.Ref{Name: a.Name, VersionID: a.Replaces}, decodeAttrs(a.Attrs)))
	case remove:
		return nil, a.remove()
	case makeFolder:
		return nil, bucket.Unless(remote.CreateFolder(a.ctx, a.Name), bucket.ErrExists)
	case removeFolder:
		return nil, bucket.Unless(remote.DeleteFolder(a.ctx, a.Name), bucket.ErrNotFound)
	}
	return nil, fmt.Errorf("this release does not know the change %q", a.Op)
}

func (a *attempt) move() (*bucket.Object, error) {
	m := bucket.Move{Name: a.From, Version: a.version(), To: a.Name, IfVersion: a.Replaces}
	m.VersionID = a.FromVersion
	o, err := a.q.remote.Move(a.ctx, m)
	if a.repeat && bucket.IsAny(err, bucket.ErrNotFound, bucket.ErrPrecondition) {
		return m.FindResult(a.ctx, a.q.remote.Stat, err)
	}
	return o, err
}

// remove takes any version of a placeholder, which holds nothing.
func (a *attempt) remove() error {
	remote := a.q.remote
	if a.Replaces == 0 {
		return nil
	}
	err := remote.Delete(a.ctx, bucket.Ref{Name: a.Name, VersionID: a.Replaces})
	if a.isDir() && errors.Is(err, bucket.ErrPrecondition) {
		var live *bucket.Object
		live, err = remote.Stat(a.ctx, a.Name)
		if err == nil && live.Size == 0 {
			err = remote.Delete(a.ctx, live.Ref())
		}
	}
	return bucket.Unless(err, bucket.ErrNotFound)
}

// publish has the mount show the real versions of the changes that have landed.
func (q *Queue) publish() {
	for {
		q.mu.Lock()
		err := q.await(q.ctx, func() bool { return len(q.unpublished) > 0 })
		if err != nil || q.ctx.Err() != nil {
			q.mu.Unlock()
			return
		}
		c := q.unpublished[0]
		q.unpublished[0] = nil
		q.unpublished = q.unpublished[1:]
		from, result, wanted := c.VersionID, c.result, c.state == landed && q.names.find(c.Name).shown() == c
		givenUp := c.cause != nil
		q.mu.Unlock()
		if wanted {
			q.observer.Stored(q.ctx, from, result, func() bool { return q.show(c) })
		}
		if givenUp {
			q.observer.Dropped(result.Name)
		}
		q.mu.Lock()
		if q.ctx.Err() == nil || c.state == done {
			q.note(&entry{Drop: []int64{c.Seq}})
		}
		q.mu.Unlock()
	}
}

// show leaves the change in the log, until the Observer has recorded the new version for the mount's next server.
func (q *Queue) show(c *change) (current bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	current = q.names.find(c.Name).shown() == c
	if current {
		q.finish(c)
	}
	return current
}

func (q *Queue) retryFailed() {
	for gax.Sleep(q.ctx, retryInterval) == nil {
		q.mu.Lock()
		q.retry()
		q.mu.Unlock()
	}
}
