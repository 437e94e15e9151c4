package diskcache

import (
	"encoding/binary"
	"sync"
)

const (
	maxHistories = 1 << 20
	// sameVisit is the distance, in accesses, within which a repeat is the same file still being read.
	sameVisit = 16
	// cyclingShare is the recent share of hits that shows the job is still on the cached data set.
	cyclingShare  = 0.02
	hitShareDecay = 1.0 / 16
)

// epochPolicy decides whether a miss may evict. Shuffled passes over a data set get the most from a
// cache that keeps any fixed part of it, so a file that was seen before is turned away. It is let in
// only if the oldest entry has sat out a whole pass, or if the job has moved on to files never seen.
type epochPolicy struct {
	mu       sync.Mutex
	seen     map[uint64]history
	accesses int64
	hitShare float64
}

type history struct {
	access           int64 // the number of the latest access
	latest, previous int64 // the times of the last two visits
}

func newEpochPolicy() *epochPolicy { return &epochPolicy{seen: map[uint64]history{}} }

func (p *epochPolicy) hit(entry id, now int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.visit(entry, now, 1)
}

// miss reports whether entry should replace one that was last used at oldestUse.
func (p *epochPolicy) miss(entry id, now, oldestUse int64) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	past, known := p.visit(entry, now, 0)
	if !known {
		return p.hitShare < cyclingShare
	}
	// A whole pass lies between any file's visit before last and now.
	return oldestUse < past.previous
}

func (p *epochPolicy) visit(entry id, now int64, hit float64) (past history, known bool) {
	key := binary.LittleEndian.Uint64(entry[:])
	past, known = p.seen[key]
	if known && p.accesses-past.access < sameVisit {
		p.accesses++
		p.seen[key] = history{p.accesses, now, past.previous}
		return history{}, true
	}
	if !known && len(p.seen) >= maxHistories {
		for arbitrary := range p.seen {
			delete(p.seen, arbitrary)
			break
		}
	}
	p.accesses++
	p.hitShare += (hit - p.hitShare) * hitShareDecay
	p.seen[key] = history{p.accesses, now, past.latest}
	return past, known
}
