package writeback

import (
	"cmp"
	"container/heap"
	"container/list"
	"slices"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// kind says which changes may travel together. Its values are part of the format.
type kind string

const (
	creation  kind = "new"
	overwrite kind = "overwrite"
	renaming  kind = "rename"
	removal   kind = "removal"
	// alone is for a large file, and for a copy of another.
	alone kind = "alone"
	// anyKind is for an edit of attributes, which waits only for the changes to its own name.
	anyKind kind = "any"
)

const (
	// quietTime is how long the last changes wait for another that they could be folded into.
	quietTime = time.Second
	// Changes that are made within one batchTime leave together, and so share their syncs of the log.
	batchTime = 200 * time.Millisecond
	// A file that keeps changing is sent after the interval, and a second more for each of these bytes.
	bytesPerSecondWaited = 8 << 20
)

// run is consecutive changes of one kind. They are sent together, once all earlier runs have been stored.
// Only changes of the last run are folded, since a later run relies on their being stored first.
type run struct {
	number  int64
	kind    kind
	size    int // its changes that have not been stored
	queued  byDue
	since   int64 // the time of its oldest change
	element *list.Element
}

// takes reports whether a change may join the run. r may be nil.
func (r *run) takes(c *record) bool {
	switch {
	case r == nil:
		return false
	case c.Kind == anyKind:
		return true
	}
	return c.Kind != alone && !c.isMarker() && (r.kind == c.Kind || r.kind == anyKind)
}

// isMarker reports whether the change writes an empty file, which by its presence may say that others are complete.
func (r *record) isMarker() bool {
	if r.Op != put || r.Size > 0 || r.isDir() {
		return false
	}
	_, isLink := format.Symlink(r.object())
	return !isLink
}

// kindOf takes whether the mount has shown something under the put's name.
func kindOf(put *record, replaces bool) kind {
	switch {
	case put.Size-put.BaseSize >= bucket.PartSize, put.From != "" && put.From != put.Name:
		return alone
	case replaces:
		return overwrite
	}
	return creation
}

// byDue is a heap of the changes of a run that are in the state queued.
type byDue []*change

func (h byDue) Len() int { return len(h) }

func (h byDue) Less(i, j int) bool {
	return cmp.Or(h[i].due.Compare(h[j].due), cmp.Compare(h[i].Seq, h[j].Seq)) < 0
}

func (h byDue) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].place, h[j].place = i, j
}

func (h *byDue) Push(item any) {
	c := item.(*change)
	c.place, *h = len(*h), append(*h, c)
}

func (h *byDue) Pop() any {
	last := len(*h) - 1
	c := (*h)[last]
	(*h)[last] = nil
	*h = (*h)[:last]
	return c
}

// The methods below require q.mu.

func runAt(e *list.Element) *run {
	if e == nil {
		return nil
	}
	return e.Value.(*run)
}

func (q *Queue) firstRun() *run { return runAt(q.runs.Front()) }

// enterRun puts a new change in the run that its record names.
func (q *Queue) enterRun(c *change) {
	r := runAt(q.runs.Back())
	if r == nil || r.number != c.Run {
		r = &run{number: c.Run, kind: anyKind, since: c.Time}
		r.element = q.runs.PushBack(r)
	}
	if c.Kind != anyKind {
		r.kind = c.Kind
	}
	r.size++
	q.waiting++
	c.run, c.due = r, q.dueTime(c)
	q.requeue(c)
}

func (q *Queue) requeue(c *change) {
	c.state = queued
	heap.Push(&c.run.queued, c)
}

// leaveRun takes a pending change out of its run, and lets those that it has blocked go on.
func (q *Queue) leaveRun(c *change) {
	r := c.run
	switch c.state {
	case queued:
		heap.Remove(&r.queued, c.place)
	case failed:
		q.failed = slices.DeleteFunc(q.failed, func(other *change) bool { return other == c })
	case sending:
		q.sending--
	default:
	}
	for _, next := range c.behind {
		if next.state == blocked {
			q.requeue(next)
		}
	}
	c.run, c.behind = nil, nil
	q.waiting--
	r.size--
	if r.size == 0 {
		q.runs.Remove(r.element)
	}
}

// dueTime is when a change of the last run is sent, unless something hurries it.
func (q *Queue) dueTime(c *change) time.Time {
	longest := q.opts.Interval + time.Duration((c.Size-c.BaseSize)/bytesPerSecondWaited)*time.Second
	due := time.Now().Add(quietTime - time.Since(q.opened)%batchTime)
	if latest := time.Unix(0, c.Time).Add(longest); latest.Before(due) {
		due = latest
	}
	if c.Op != put || q.recent == nil {
		return due
	}
	if last, _ := q.recent.Peek(c.Name); last.sent.Add(q.opts.Interval).After(due) {
		return last.sent.Add(q.opts.Interval)
	}
	return due
}

// hurry makes a change due at once.
func (q *Queue) hurry(c *change) {
	c.due = time.Time{}
	if c.state == queued {
		heap.Fix(&c.run.queued, c.place)
	}
}

// blocker returns an earlier change that must be stored before c, or nil: one to the same name or, if c
// removes a directory, to a name in it.
func (q *Queue) blocker(c *change) *change {
	for _, key := range c.keys() {
		if s := q.names.find(key); s.changes[0] != c {
			return s.changes[s.indexOf(c.Seq)-1]
		}
	}
	if c.Kind != removal || !c.isDir() {
		return nil
	}
	var last *change
	// From the end, since the first names are likely to be sent first.
	q.names.tree.DescendLessOrEqual(&slot{key: format.AfterDir(c.Name)}, func(s *slot) bool {
		if strings.HasPrefix(s.key, c.Name) && len(s.changes) > 0 && s.changes[0].Seq < c.Seq && s.changes[0].pending() {
			last = s.changes[0]
		}
		return last == nil && s.key > c.Name
	})
	return last
}

// takeDue returns the next change to send. If there is none, it returns when one will be due, or the zero time.
func (q *Queue) takeDue() (_ *change, next time.Time) {
	r := q.firstRun()
	for r != nil && len(r.queued) > 0 {
		c := r.queued[0]
		if q.runs.Len() == 1 && c.due.After(time.Now()) {
			return nil, c.due
		}
		heap.Pop(&r.queued)
		first := q.blocker(c)
		if first == nil {
			c.state, c.sealed = sending, true
			q.sending++
			return c, time.Time{}
		}
		c.state, first.behind = blocked, append(first.behind, c)
		q.hurry(first)
	}
	return nil, time.Time{}
}
