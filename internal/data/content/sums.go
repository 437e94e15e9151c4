package content

import (
	"sync"
	"sync/atomic"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

const (
	groupBlocks = 32
	// What a blockSums and each of its groups take in memory, with their places in maps.
	sumsBytes  = 400
	groupBytes = 180
)

// verdict is what is known of the blocks in a blockSums.
type verdict uint32

const (
	unverified verdict = iota
	verified           // together they have the object's checksum
	wrong              // they do not, or one has come with two checksums
)

// blockSums is the checksum of each block of a large object that this process has come by, from the bucket or the
// disk cache. Ranges carry no checksum, so damage in transit shows only when all of them are added up.
type blockSums struct {
	size    int64
	crc     uint32 // the object's
	verdict atomic.Uint32

	mu      sync.Mutex
	groups  map[int64]*sumGroup
	total   uint32 // what the summed blocks contribute to crc
	summed  int64  // blocks
	sealed  int64  // blocks that have been read from a sealed entry, and are not summed
	exposed bool   // a reader has had a summed block while that was unverified
}

// sumGroup is adjacent blocks, with a bit for each in the masks.
type sumGroup struct {
	summed, sealed uint32
	crcs           [groupBlocks]uint32
}

func newBlockSums(o *Object) *blockSums { return &blockSums{size: o.Size, crc: o.Checksum} }

func (s *blockSums) is(v verdict) bool { return verdict(s.verdict.Load()) == v }

func (s *blockSums) blocks() int64 { return (s.size + blockSize - 1) / blockSize }

// locate requires mu.
func (s *blockSums) locate(index int64) (g *sumGroup, bit uint32) {
	g = s.groups[index/groupBlocks]
	if g == nil {
		if s.groups == nil {
			s.groups = map[int64]*sumGroup{}
		}
		g = new(sumGroup)
		s.groups[index/groupBlocks] = g
	}
	return g, 1 << (index % groupBlocks)
}

// add reports whether a block agrees with all that is known.
func (s *blockSums) add(index int64, crc uint32) (agrees bool) {
	share := checksum.Shift(crc, max(s.size-(index+1)*blockSize, 0))
	s.mu.Lock()
	defer s.mu.Unlock()
	g, bit := s.locate(index)
	if g.summed&bit != 0 {
		agrees = g.crcs[index%groupBlocks] == crc
		if !agrees && s.is(unverified) {
			s.verdict.Store(uint32(wrong))
		}
		return agrees
	}
	if g.sealed&bit != 0 {
		g.sealed &^= bit
		s.sealed--
	}
	g.summed |= bit
	g.crcs[index%groupBlocks] = crc
	s.total ^= share
	s.summed++
	switch {
	case s.summed < s.blocks() || s.is(wrong):
	case s.total == s.crc:
		s.verdict.Store(uint32(verified))
	default:
		s.verdict.Store(uint32(wrong))
	}
	return !s.is(wrong)
}

// serve records that a reader is about to get some blocks. Any that are not summed are from a sealed entry, which is
// right. It reports whether readers could now have all of the file, some of it unverified, with no block left to show damage.
func (s *blockSums) serve(first, last int64) (mustVerify bool) {
	if s.is(verified) {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for index := first; index <= last; index++ {
		g, bit := s.locate(index)
		switch {
		case g.summed&bit != 0:
			s.exposed = true
		case g.sealed&bit == 0:
			g.sealed |= bit
			s.sealed++
		}
	}
	if s.sealed == s.blocks() { // the next pass starts afresh
		s.groups, s.sealed = nil, 0
	}
	return s.exposed && s.sealed > 0 && s.summed+s.sealed == s.blocks()
}

// absorb adds all that old knows, and reports whether that agrees.
func (s *blockSums) absorb(old *blockSums) (agrees bool) {
	old.mu.Lock()
	defer old.mu.Unlock()
	s.mu.Lock()
	s.exposed = s.exposed || old.exposed && !old.is(verified)
	s.mu.Unlock()
	agrees = true
	for group, g := range old.groups {
		for i, crc := range g.crcs {
			index := group*groupBlocks + int64(i)
			switch bit := uint32(1) << i; {
			case g.summed&bit != 0:
				agrees = s.add(index, crc) && agrees
			case g.sealed&bit != 0:
				s.serve(index, index)
			}
		}
	}
	return agrees
}

func (s *blockSums) has(index int64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	g, bit := s.locate(index)
	return g.summed&bit != 0
}

// suspect reports whether a reader may have had a wrong byte.
func (s *blockSums) suspect() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.exposed && !s.is(verified)
}

// footprint is 0 if there is nothing to remember.
func (s *blockSums) footprint() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.groups) == 0 {
		return 0
	}
	return sumsBytes + int64(len(s.groups))*groupBytes
}
