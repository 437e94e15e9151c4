package diskcache

import (
	"encoding/binary"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

const (
	maxHistories = 1 << 20
	// readsPerVisit allows for a prefetch, an open and a read that each report the same bytes.
	readsPerVisit = 4
	// cyclingShare is the recent share of hits that shows the job is still on the cached data set.
	cyclingShare = 0.02
	// The weight of one visit in that share grows with the entry's part of the cache, within these.
	leastWeight = 1.0 / 16
	mostWeight  = 1.0 / 4
)

// epochPolicy decides whether a miss may evict. Shuffled passes over a data set get the most from a
// cache that keeps any fixed part of it, so a file that was seen before is turned away. It is let in
// only if the oldest entry has sat out a whole pass, or if the job has moved on to files never seen.
//
// A pass makes one visit to each file, however many accesses that takes. A visit ends when a whole
// cache's worth of other bytes has gone by, or when the file has been read over and over.
type epochPolicy struct {
	mu       sync.Mutex
	seen     *simplelru.LRU[uint64, history]
	capacity int64
	traffic  int64 // bytes accessed so far
	hitShare float64
}

type history struct {
	traffic int64    // the policy's, at the latest access
	bytes   int64    // accessed in this visit
	starts  [3]int64 // when this visit and the two before it began, or 0
}

func newEpochPolicy(capacity int64) *epochPolicy {
	seen, _ := simplelru.NewLRU[uint64, history](maxHistories, nil) // it fails only for a size below 1
	return &epochPolicy{seen: seen, capacity: capacity}
}

func (p *epochPolicy) resize(capacity int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.capacity = capacity
}

// record notes an access to some bytes of n. It does nothing under LRU, where p is nil.
func (p *epochPolicy) record(n name, bytes int64, hit bool) {
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.access(n, bytes, hit)
}

// replaces records a miss, and reports whether n should push out an entry last used at oldestUse.
func (p *epochPolicy) replaces(n name, bytes, oldestUse int64) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	h := p.access(n, bytes, false)
	if h.starts[1] == 0 {
		return p.hitShare < cyclingShare
	}
	// A whole pass lies between any file's visit before last and this one.
	return oldestUse < h.starts[2]
}

func (p *epochPolicy) access(n name, bytes int64, hit bool) history {
	key := binary.LittleEndian.Uint64(n.id[8:])
	h, known := p.seen.Peek(key)
	if !known || p.traffic-h.traffic > p.capacity || h.bytes >= readsPerVisit*n.size {
		h = history{starts: [3]int64{time.Now().UnixNano(), h.starts[0], h.starts[1]}}
		weight := min(max(2*float64(n.size)/float64(p.capacity+1), leastWeight), mostWeight)
		p.hitShare *= 1 - weight
		if hit {
			p.hitShare += weight
		}
	}
	p.traffic += bytes
	h.traffic, h.bytes = p.traffic, h.bytes+bytes
	p.seen.Add(key, h)
	return h
}
