package writeback

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// entry is one line of the log. It takes effect whole or not at all, in the order of its fields.
type entry struct {
	Drop   []int64    `json:"drop,omitempty"`
	Add    *record    `json:"add,omitempty"`
	Amend  *amendment `json:"amend,omitempty"`
	Landed *landing   `json:"landed,omitempty"`
}

// amendment replaces those fields of a record that it has.
type amendment struct {
	Seq     int64           `json:"seq"`
	Attrs   json.RawMessage `json:"attrs,omitempty"`
	Edit    *edit           `json:"edit,omitempty"`
	Rescued string          `json:"rescued,omitempty"`
}

// landing says that the bucket has a change, and under which version.
type landing struct {
	Seq       int64            `json:"seq"`
	VersionID bucket.VersionID `json:"version,omitempty"`
	Presumed  bool             `json:"presumed,omitempty"`
}

// The methods below require q.mu.

// commit makes an entry take effect, if the log takes it.
func (q *Queue) commit(e *entry) error {
	if q.log == nil {
		return errClosed
	}
	err := q.call("queue-log", func() error { return q.log.append(e) })
	if err != nil {
		return diskError(err)
	}
	q.apply(e)
	q.compactIfDue()
	return nil
}

// note is commit for what has happened whether the log takes it or not. A full disk must not keep the queue from draining.
func (q *Queue) note(e *entry) {
	err := q.commit(e)
	if err == nil || q.log == nil {
		return
	}
	q.apply(e)
	q.log.incomplete = true
	q.compactIfDue()
}

// apply is all that changes the queue's content, so that the log leads to the same state.
func (q *Queue) apply(e *entry) {
	defer q.signal()
	if e.Add != nil {
		q.files.hold(e.Add.Segments) // first, since it may share them with the changes that it replaces
	}
	for _, seq := range e.Drop {
		if c := q.bySeq[seq]; c != nil {
			q.drop(c)
		}
	}
	if e.Add != nil {
		q.add(&change{record: *e.Add})
	}
	if a := e.Amend; a != nil && q.bySeq[a.Seq] != nil {
		q.bySeq[a.Seq].amend(a)
	}
	if l := e.Landed; l != nil && q.bySeq[l.Seq] != nil {
		q.land(q.bySeq[l.Seq], l)
	}
}

func (c *change) amend(a *amendment) {
	if a.Attrs != nil {
		c.Attrs = a.Attrs
	}
	c.Edit, c.Rescued = cmp.Or(a.Edit, c.Edit), cmp.Or(a.Rescued, c.Rescued)
}

func (q *Queue) add(c *change) {
	q.bySeq[c.Seq], q.lastSeq = c, max(q.lastSeq, c.Seq)
	q.names.add(c, c.key(), c.Replaces)
	if c.From != "" && c.From != c.Name {
		q.names.add(c, c.From, c.FromVersion)
	}
	if c.Run == 0 {
		c.state = local
		return
	}
	q.enterRun(c)
}

// drop ends a change that is not to be sent, or one that has landed and whose version the mount now shows.
func (q *Queue) drop(c *change) {
	if c.state == landed {
		q.finish(c)
		return
	}
	if c.pending() {
		q.leaveRun(c)
	}
	c.state = dropped
	delete(q.bySeq, c.Seq)
	q.files.release(c.Segments)
	for _, key := range c.keys() {
		s := q.names.find(key)
		s.remove(c)
		q.names.dropIfEmpty(s)
	}
}

func (q *Queue) land(c *change, l *landing) {
	q.leaveRun(c)
	q.files.release(c.Segments)
	c.state, c.Segments = landed, nil
	for _, key := range c.keys() {
		s := q.names.find(key)
		s.remove(c)
		if c.alters(key) {
			s.final, s.stored = c, 0
		}
		if c.leaves(key) {
			s.stored = l.VersionID
		}
		q.names.dropIfEmpty(s)
	}
	if c.result == nil { // the log is being read
		c.result = c.object()
		c.result.VersionID, c.result.Presumed = l.VersionID, l.Presumed
	}
	if c.leaves(c.key()) && l.VersionID != c.VersionID {
		q.unpublished = append(q.unpublished, c)
		return
	}
	q.finish(c)
}

func (q *Queue) finish(c *change) {
	c.state, c.VersionID, c.result = done, c.result.VersionID, nil
	delete(q.bySeq, c.Seq)
	q.names.retire(c)
}

func diskError(err error) error {
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return fmt.Errorf("%w: %w", ErrFull, err)
	}
	// The cause is not wrapped, since its number would be taken for the bucket's answer.
	return fmt.Errorf("cannot write the write-back queue: %s", err.Error())
}
