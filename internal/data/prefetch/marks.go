package prefetch

import "sync/atomic"

// mark says why a file was downloaded, until it is used.
type mark uint32

const (
	unknown mark = iota
	demanded
	prefetched
	used
)

const (
	markSlots = 1 << 20
	markMask  = 3
)

// marks holds the marks of files by a hash, in 4 MiB and without a lock, since every read asks for one.
// A file may take another's slot. That file is then unknown, and only fails to earn its credit.
type marks struct {
	// A slot has a mark in its lowest bits, and the top of the hash in the others. The first change allocates them.
	slots atomic.Pointer[[markSlots]atomic.Uint32]
}

func slotValue(hash uint64, m mark) uint32 { return uint32(hash>>32)&^markMask | uint32(m) }

func markIn(value uint32, hash uint64) mark {
	if value&^markMask != slotValue(hash, unknown) {
		return unknown
	}
	return mark(value & markMask)
}

func (m *marks) slot(hash uint64) *atomic.Uint32 {
	if m.slots.Load() == nil {
		m.slots.CompareAndSwap(nil, new([markSlots]atomic.Uint32))
	}
	return &m.slots.Load()[hash%markSlots]
}

func (m *marks) get(hash uint64) mark {
	if m.slots.Load() == nil {
		return unknown
	}
	return markIn(m.slot(hash).Load(), hash)
}

func (m *marks) set(hash uint64, to mark) { m.slot(hash).Store(slotValue(hash, to)) }

// change sets a mark only if it is from, and reports whether it did.
func (m *marks) change(hash uint64, from, to mark) bool {
	if m.get(hash) != from {
		return false
	}
	slot := m.slot(hash)
	old := slot.Load()
	return markIn(old, hash) == from && slot.CompareAndSwap(old, slotValue(hash, to))
}
