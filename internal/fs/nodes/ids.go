package nodes

import (
	"sync"
	"sync/atomic"
)

// ID names a node for as long as the kernel holds it, and is never given to another. Its low bits
// are a slot, which is used again, and its high bits count the nodes that were made before it.
type ID uint64

// RootID is fixed by the FUSE protocol.
const RootID ID = 1

const (
	slotBits  = 28
	pageSlots = 4096
)

func (id ID) slot() uint32 { return uint32(id & (1<<slotBits - 1)) }

type page [pageSlots]atomic.Pointer[Node]

// slots finds a node by its ID. It is safe for concurrent use, and takes a lock only to add a page.
type slots struct {
	pages   atomic.Pointer[[]*page]
	growing sync.Mutex
	_       [64]byte // Every request reads pages, so that is kept out of the cache line that new nodes change.
	free    atomic.Pointer[freeSlot]
	last    atomic.Uint32 // This is the highest slot that has been used.
	made    atomic.Uint64
	count   atomic.Int64
}

// freeSlot is an item of a stack. No item is pushed twice, so a swap cannot mistake a changed stack for the same one.
type freeSlot struct {
	slot uint32
	next *freeSlot
}

func (s *slots) len() int { return int(s.count.Load()) }

func (s *slots) madeSoFar() ID { return ID(s.made.Load()) }

func (s *slots) all() []*page {
	if pages := s.pages.Load(); pages != nil {
		return *pages
	}
	return nil
}

func (s *slots) get(id ID) *Node {
	pages := s.all()
	if int(id.slot()/pageSlots) >= len(pages) {
		return nil
	}
	n := pages[id.slot()/pageSlots][id.slot()%pageSlots].Load()
	if n == nil || n.id != id {
		return nil
	}
	return n
}

func (s *slots) newID() ID { return ID(s.made.Add(1)-1)<<slotBits | ID(s.takeSlot()) }

func (s *slots) takeSlot() uint32 {
	for {
		top := s.free.Load()
		if top == nil {
			return s.last.Add(1)
		}
		taken := s.free.CompareAndSwap(top, top.next)
		if taken {
			return top.slot
		}
	}
}

// recycle lets a new node take an empty slot.
func (s *slots) recycle(slot uint32) {
	top := &freeSlot{slot: slot}
	for pushed := false; !pushed; {
		top.next = s.free.Load()
		pushed = s.free.CompareAndSwap(top.next, top)
	}
}

func (s *slots) add(n *Node) {
	slot := n.id.slot()
	if int(slot/pageSlots) >= len(s.all()) {
		s.growTo(slot)
	}
	s.all()[slot/pageSlots][slot%pageSlots].Store(n)
	s.count.Add(1)
}

func (s *slots) growTo(slot uint32) {
	s.growing.Lock()
	defer s.growing.Unlock()
	for int(slot/pageSlots) >= len(s.all()) {
		s.pages.Store(new(append(s.all(), new(page))))
	}
}

func (s *slots) remove(n *Node) {
	slot := n.id.slot()
	s.all()[slot/pageSlots][slot%pageSlots].Store(nil)
	s.count.Add(-1)
}

func (s *slots) each(visit func(*Node)) {
	for _, p := range s.all() {
		for i := range p {
			if n := p[i].Load(); n != nil {
				visit(n)
			}
		}
	}
}

// resume rebuilds the free list after an earlier server's nodes have been added. That server had made this many nodes.
func (s *slots) resume(made ID) {
	s.made.Store(uint64(max(s.madeSoFar(), made)))
	s.each(func(n *Node) { s.last.Store(n.id.slot()) })
	for slot := s.last.Load(); slot > 0; slot-- {
		if s.all()[slot/pageSlots][slot%pageSlots].Load() == nil {
			s.recycle(slot)
		}
	}
}
