package writeback

import (
	"fmt"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// plan is an entry in the making: a change, and the earlier ones that it makes needless. It requires Queue.mu.
type plan struct {
	q      *Queue
	folded []*change
}

// lastRun is the last that has changes besides the folded ones, or nil.
func (p *plan) lastRun() *run {
	for e := p.q.runs.Back(); e != nil; e = e.Prev() {
		left := runAt(e).size
		for _, c := range p.folded {
			if c.run == runAt(e) {
				left--
			}
		}
		if left > 0 {
			return runAt(e)
		}
	}
	return nil
}

// foldable returns the last change to a key, if that makes an object or a folder, has not left, and nothing relies on it.
func (p *plan) foldable(key string) *change {
	s := p.q.names.find(key)
	if s == nil || len(s.changes) == 0 {
		return nil
	}
	c := s.changes[len(s.changes)-1]
	makes := c.key() == key && (c.Op == put || c.Op == makeFolder)
	if makes && (c.state == local || !c.sealed && c.run == p.lastRun()) {
		return c
	}
	return nil
}

// fold drops c, which may be nil.
func (p *plan) fold(c *change) {
	if c != nil {
		p.folded = append(p.folded, c)
	}
}

// commit logs the plan with a new change, which may be nil. It fills in where that goes, and its time.
func (p *plan) commit(r *record) error {
	q, e := p.q, &entry{Add: r}
	for _, c := range p.folded {
		e.Drop = append(e.Drop, c.Seq)
	}
	if r != nil {
		p.place(r)
	}
	err := q.commit(e)
	if err == nil {
		q.totals.Folded += int64(len(p.folded))
	}
	return err
}

func (p *plan) place(r *record) {
	r.Seq, r.Time = p.q.lastSeq+1, time.Now().UnixNano()
	for _, c := range p.folded {
		r.Time = min(r.Time, c.Time)
	}
	switch last := p.lastRun(); {
	case bucket.IsTemp(r.Name):
		r.Run = 0
	case last.takes(r):
		r.Run = last.number
	default:
		r.Run = r.Seq
	}
}

// The methods below require q.mu.

// wasAbsent reports whether nothing had a change's name before it.
func (q *Queue) wasAbsent(c *change) bool {
	s := q.names.find(c.key())
	if earlier := s.before(c.Seq); earlier != nil {
		return !earlier.leaves(s.key)
	}
	return s.stored == 0
}

// check compares the version that a caller expects under a name with the one that the mount shows, and returns what the
// bucket has there. Without a change to the name, it takes the caller's word, which the bucket checks in the end.
func (q *Queue) check(name string, expected bucket.VersionID) (stored bucket.VersionID, err error) {
	s := q.names.find(name)
	c := s.shown()
	if c == nil || c.state == done {
		if expected.Provisional() {
			return 0, fmt.Errorf("%q: %w", name, bucket.ErrPrecondition)
		}
		return expected, nil
	}
	switch {
	case !s.present() && expected != 0:
		return 0, fmt.Errorf("%q: %w", name, bucket.ErrNotFound)
	case s.present() && c.VersionID != expected:
		return 0, fmt.Errorf("%q: %w", name, bucket.ErrPrecondition)
	}
	return s.stored, nil
}

// checkTarget is check for a name that is to be written.
func (q *Queue) checkTarget(name string, expected bucket.VersionID) (stored bucket.VersionID, err error) {
	stored, err = q.check(name, expected)
	if err != nil {
		return 0, fmt.Errorf("%q: %w", name, bucket.ErrPrecondition)
	}
	return stored, nil
}

// queuePut takes a record with its content.
func (q *Queue) queuePut(r *record, ifVersion bucket.VersionID) (err error) {
	r.Replaces, err = q.checkTarget(r.Name, ifVersion)
	if err != nil {
		return err
	}
	p := plan{q: q}
	earlier := p.foldable(r.Name)
	p.fold(earlier)
	if earlier != nil {
		r.IfAttrs = earlier.IfAttrs
	}
	if earlier != nil && r.From == r.Name { // it adds to the change that it replaces
		r.From, r.FromVersion, r.BaseSize, r.BaseChecksum = earlier.From, q.storedAs(earlier.From), earlier.BaseSize, earlier.BaseChecksum
		r.Segments = joinSegments(earlier.Segments, r.Segments)
	}
	r.Kind = kindOf(r, ifVersion != 0)
	return p.commit(r)
}

// storedAs returns what the bucket has under a name that has changes.
func (q *Queue) storedAs(name string) bucket.VersionID {
	if s := q.names.find(name); s != nil {
		return s.stored
	}
	return 0
}

// queueMove takes the attributes of the object that is moved.
func (q *Queue) queueMove(m bucket.Move, source *bucket.Object) (*record, error) {
	from, err := q.check(m.Name, m.VersionID)
	if err != nil {
		return nil, err
	}
	replaces, err := q.checkTarget(m.To, m.IfVersion)
	if err != nil {
		return nil, err
	}
	p := plan{q: q}
	r := &record{Op: move, Kind: renaming, Name: m.To, From: m.Name, FromVersion: from, Replaces: replaces, Attrs: encodeAttrs(source.Attrs)}
	r.setVersion(source.Version)
	if written := p.foldable(m.Name); written != nil && written.From == "" && q.wasAbsent(written) {
		p.fold(written)
		r = new(written.record)
		r.Name, r.Replaces, r.IfAttrs = m.To, replaces, 0
		r.Kind = kindOf(r, m.IfVersion != 0)
	}
	p.fold(p.foldable(m.To))
	return r, p.commit(r)
}

// queueRemoval takes a record of the op remove or removeFolder.
func (q *Queue) queueRemoval(r *record) error {
	p := plan{q: q}
	made := p.foldable(r.key())
	p.fold(made)
	if made != nil && q.wasAbsent(made) {
		return p.commit(nil)
	}
	r.Kind = removal
	return p.commit(r)
}

// queuePatch takes the object as it is before the patch, and changes that.
func (q *Queue) queuePatch(p bucket.Patch, o *bucket.Object) error {
	stored, err := q.check(p.Name, p.VersionID)
	if err != nil {
		return err
	}
	o.Attrs = p.Applied(o.Attrs)
	attrs := encodeAttrs(o.Attrs)
	// Attributes keep no order with other names, so they may join a change of any run.
	switch last := q.names.find(p.Name).shown(); {
	case last == nil || !last.pending() || last.sealed:
	case last.Op == put:
		return q.commit(&entry{Amend: &amendment{Seq: last.Seq, Attrs: attrs}})
	case last.Op == patch:
		return q.commit(&entry{Amend: &amendment{Seq: last.Seq, Attrs: attrs, Edit: last.Edit.with(p)}})
	}
	r := &record{Op: patch, Kind: anyKind, Name: p.Name, Replaces: stored, Attrs: attrs, Edit: new(edit).with(p)}
	r.setVersion(o.Version)
	return (&plan{q: q}).commit(r)
}
