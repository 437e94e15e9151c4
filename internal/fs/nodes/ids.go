package nodes

import "sync/atomic"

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

// slots finds a node by its ID without a lock. Changes require Table.mu.
type slots struct {
	pages atomic.Pointer[[]*page]
	free  []uint32
	last  uint32 // This is the highest slot that has been used.
	made  ID
	count int
}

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

func (s *slots) newID() ID {
	var slot uint32
	if last := len(s.free) - 1; last >= 0 {
		slot, s.free = s.free[last], s.free[:last]
	} else {
		s.last++
		slot = s.last
	}
	s.made++
	return (s.made-1)<<slotBits | ID(slot)
}

func (s *slots) add(n *Node) {
	slot := n.id.slot()
	for int(slot/pageSlots) >= len(s.all()) {
		s.pages.Store(new(append(s.all(), new(page))))
	}
	s.all()[slot/pageSlots][slot%pageSlots].Store(n)
	s.count++
}

func (s *slots) remove(n *Node) {
	slot := n.id.slot()
	s.all()[slot/pageSlots][slot%pageSlots].Store(nil)
	s.free = append(s.free, slot)
	s.count--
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
	s.made = max(s.made, made)
	s.each(func(n *Node) { s.last = n.id.slot() })
	for slot := s.last; slot > 0; slot-- {
		if s.all()[slot/pageSlots][slot%pageSlots].Load() == nil {
			s.free = append(s.free, slot)
		}
	}
}
