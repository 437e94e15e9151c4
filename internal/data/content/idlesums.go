package content

import (
	"math"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

// maxIdleSums bounds the bytes of idleSums. It is enough for 180 GiB of large files, or for 14,000 small ones.
const maxIdleSums = 8 << 20

// idleSums keeps the blockSums of files that have left the table. A reader may only have paused, and the
// kernel may keep pages, so the rest of a file can be asked for at any later time.
type idleSums struct {
	mu    sync.Mutex
	files *simplelru.LRU[diskcache.Key, idleFile]
	bytes int64
}

type idleFile struct {
	object *Object
	sums   *blockSums
	bytes  int64
}

func newIdleSums() *idleSums {
	s := new(idleSums)
	// It fails only for a size below 1.
	s.files, _ = simplelru.NewLRU(math.MaxInt, func(_ diskcache.Key, f idleFile) { s.bytes -= f.bytes })
	return s
}

// put ignores sums that are nil, or of no use.
func (s *idleSums) put(o *Object, sums *blockSums) {
	if sums == nil || sums.is(wrong) {
		return
	}
	f := idleFile{o, sums, sums.footprint()}
	if f.bytes == 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.files.Remove(o.key)
	s.files.Add(o.key, f)
	s.bytes += f.bytes
}

// take returns nil if it has none.
func (s *idleSums) take(o *Object) *blockSums {
	s.mu.Lock()
	defer s.mu.Unlock()
	f, _ := s.files.Peek(o.key)
	s.files.Remove(o.key)
	return f.sums
}

// trim forgets the oldest files beyond limit bytes, and returns those of which readers have had unverified blocks.
func (s *idleSums) trim(limit int64) (unverified []*Object) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.bytes > limit && s.files.Len() > 1 {
		_, f, _ := s.files.RemoveOldest()
		if f.sums.suspect() {
			unverified = append(unverified, f.object)
		}
	}
	return unverified
}
