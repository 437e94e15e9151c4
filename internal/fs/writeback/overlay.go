package writeback

import (
	"cmp"
	"iter"
	"math"
	"slices"
	"sort"
	"strings"

	"github.com/google/btree"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const treeDegree = 32

// slot is a name that has changes, or has just had some.
type slot struct {
	key     string
	stored  bucket.VersionID // what the bucket has under it, which is the precondition of its next change
	changes []*change        // those that have not been stored, oldest first
	final   *change          // the last that has, for as long as an answer from the bucket could be older
}

// before returns the latest change before seq that alters the name, or nil.
func (s *slot) before(seq int64) *change {
	for i := s.indexOf(seq) - 1; i >= 0; i-- {
		if s.changes[i].alters(s.key) {
			return s.changes[i]
		}
	}
	return nil
}

func (s *slot) indexOf(seq int64) int {
	return sort.Search(len(s.changes), func(i int) bool { return s.changes[i].Seq >= seq })
}

// shown returns the change that decides what the name stands for, or nil if the bucket does. s may be nil.
func (s *slot) shown() *change {
	if s == nil {
		return nil
	}
	return cmp.Or(s.before(math.MaxInt64), s.final)
}

// present reports whether a change has left something under the name.
func (s *slot) present() bool {
	c := s.shown()
	return c != nil && c.leaves(s.key)
}

// hides reports whether a change has left nothing under the name.
func (s *slot) hides() bool { return s.shown() != nil && !s.present() }

func (s *slot) remove(c *change) {
	if s.changes[0] == c { // the usual case, which must not move the others
		s.changes[0] = nil
		s.changes = s.changes[1:]
		return
	}
	i := s.indexOf(c.Seq)
	s.changes = slices.Delete(s.changes, i, i+1)
}

// overlay holds the slots in the order of their names. It requires Queue.mu.
type overlay struct {
	tree *btree.BTreeG[*slot]
	// A listing that was sent before a change landed does not show it. So a slot keeps its final change until all
	// requests that were under way then have ended. clock counts the retirements.
	clock    int64
	requests map[int64]int // by the clock at their start
	retired  []retirement
}

type retirement struct {
	slot  *slot
	final *change
	at    int64
}

func newOverlay() overlay {
	return overlay{tree: btree.NewG(treeDegree, func(a, b *slot) bool { return a.key < b.key }), requests: map[int64]int{}}
}

// find returns nil if the key has no slot.
func (o *overlay) find(key string) *slot {
	s, _ := o.tree.Get(&slot{key: key})
	return s
}

// add files a change under one of its keys. stored counts only if the key has no earlier change.
func (o *overlay) add(c *change, key string, stored bucket.VersionID) {
	s := o.find(key)
	if s == nil {
		s = &slot{key: key}
		o.tree.ReplaceOrInsert(s)
	}
	if len(s.changes) == 0 {
		s.stored = stored
	}
	s.changes = append(s.changes, c)
}

func (o *overlay) dropIfEmpty(s *slot) {
	if len(s.changes) == 0 && s.final == nil && o.find(s.key) == s {
		o.tree.Delete(s)
	}
}

// under yields the slots whose keys start with prefix, from a key on.
func (o *overlay) under(prefix, from string) iter.Seq[*slot] {
	return func(yield func(*slot) bool) {
		o.tree.AscendGreaterOrEqual(&slot{key: max(prefix, from)}, func(s *slot) bool { return strings.HasPrefix(s.key, prefix) && yield(s) })
	}
}

// anyUnder reports whether matches is true of a slot whose key starts with prefix.
func (o *overlay) anyUnder(prefix string, matches func(*slot) bool) bool {
	for s := range o.under(prefix, "") {
		if matches(s) {
			return true
		}
	}
	return false
}

// retire follows a change that is done.
func (o *overlay) retire(c *change) {
	o.clock++
	for _, key := range c.keys() {
		if s := o.find(key); s != nil && s.final == c {
			o.retired = append(o.retired, retirement{s, c, o.clock})
		}
	}
	o.reap()
}

// beginRequest returns what endRequest takes.
func (o *overlay) beginRequest() int64 {
	o.requests[o.clock]++
	return o.clock
}

func (o *overlay) endRequest(began int64) {
	o.requests[began]--
	if o.requests[began] == 0 {
		delete(o.requests, began)
		o.reap()
	}
}

func (o *overlay) reap() {
	oldest := o.clock
	for began := range o.requests {
		oldest = min(oldest, began)
	}
	for len(o.retired) > 0 && o.retired[0].at <= oldest {
		r := o.retired[0]
		o.retired[0] = retirement{}
		o.retired = o.retired[1:]
		if r.slot.final == r.final {
			r.slot.final = nil
			o.dropIfEmpty(r.slot)
		}
	}
}
