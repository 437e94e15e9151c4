package content

import "time"

// maxPartlyRead bounds the blocks that one file's random readers may keep in memory.
const maxPartlyRead = (16 << 20) / blockSize

// retention says why a block stays in memory while it has no refs. One that does counts against Store.kept.
type retention uint8

const (
	notKept    retention = iota
	keptAhead            // for a reader that has not asked yet
	partlyRead           // for a reader that may want the rest
)

// block is on its way, or in memory. The file's lock guards it until ready is closed; then data and
// err are fixed for as long as it has refs.
type block struct {
	index int64
	ready chan struct{}
	data  []byte
	err   error

	refs    int // readers, its request, and its write to the disk cache
	kept    retention
	keptAt  time.Time
	stored  bool // it is in the disk cache, or on its way there
	unasked bool // it was downloaded before any reader asked for it
	served  int64
}

// hasReader and isWanted are for a pending block, whose refs are its request's and its readers'.

func (b *block) hasReader() bool { return b.refs > 1 }

func (b *block) isWanted() bool { return b.hasReader() || b.kept != notKept }

// blockSet is the blocks of one file that are in memory or on their way. It requires the file's lock.
type blockSet struct {
	store      *Store
	byIndex    map[int64]*block
	partlyRead int
	retired    bool // the file has left the table, where nothing would expire its blocks
}

func (s *blockSet) at(index int64) *block { return s.byIndex[index] }

// plan adds blocks for a request, which has a ref to each.
func (s *blockSet) plan(first, end int64) []*block {
	blocks := make([]*block, 0, end-first)
	for i := first; i < end; i++ {
		b := &block{index: i, ready: make(chan struct{}), refs: 1}
		s.byIndex[i] = b
		blocks = append(blocks, b)
	}
	return blocks
}

// presence reports whether any of the blocks is here or on its way, and whether all are here.
func (s *blockSet) presence(first, last int64) (some, all bool) {
	all = true
	for i := first; i <= last; i++ {
		b := s.byIndex[i]
		some, all = some || b != nil, all && b != nil && b.data != nil
	}
	return some, all
}

// keep reports whether b is kept, which memory may not allow.
func (s *blockSet) keep(b *block, why retention) bool {
	if b.kept != notKept || s.retired {
		return b.kept != notKept
	}
	if why == partlyRead && s.partlyRead >= maxPartlyRead {
		s.dropOldestPartlyRead()
	}
	allowed := s.store.kept.take(1)
	if !allowed {
		return false
	}
	b.kept, b.keptAt = why, time.Now()
	if why == partlyRead {
		s.partlyRead++
	}
	return true
}

func (s *blockSet) unkeep(b *block) {
	if b.kept != notKept {
		s.store.kept.give(1)
	}
	if b.kept == partlyRead {
		s.partlyRead--
	}
	b.kept = notKept
}

func (s *blockSet) release(b *block) {
	b.refs--
	s.freeIfUnwanted(b)
}

func (s *blockSet) freeIfUnwanted(b *block) {
	if b.refs > 0 || b.kept != notKept {
		return
	}
	s.hide(b)
	if b.data != nil {
		s.store.pool.put(buffer(b.data[:blockSize]))
		b.data = nil
	}
}

// hide keeps later readers from finding b.
func (s *blockSet) hide(b *block) {
	s.unkeep(b)
	if s.byIndex[b.index] == b {
		delete(s.byIndex, b.index)
	}
}

func (s *blockSet) hideAll() {
	for _, b := range s.byIndex {
		s.hide(b)
		s.freeIfUnwanted(b)
	}
}

// serve releases a block of which a reader has taken n bytes, and reports whether all of it has been read.
func (s *blockSet) serve(b *block, n int64) (usedUp bool) {
	b.served += n
	usedUp = b.served >= int64(len(b.data))
	if usedUp {
		s.unkeep(b)
	} else if !b.stored && s.byIndex[b.index] == b {
		s.keep(b, partlyRead)
	}
	s.release(b)
	return usedUp
}

func (s *blockSet) dropOldestPartlyRead() {
	var oldest *block
	for _, b := range s.byIndex {
		if b.kept == partlyRead && (oldest == nil || b.keptAt.Before(oldest.keptAt)) {
			oldest = b
		}
	}
	s.unkeep(oldest)
	s.freeIfUnwanted(oldest)
}

func (s *blockSet) dropKept(unwanted func(*block) bool) {
	for _, b := range s.byIndex {
		if b.kept != notKept && unwanted(b) {
			s.unkeep(b)
			s.freeIfUnwanted(b)
		}
	}
}

func everyBlock(*block) bool { return true }
