package content

import (
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

// leaseTime is how long a download keeps other processes from its blocks. It is less than maxClaimWait,
// so that they take over from one that is throttled or stalled, and can store what they fetch.
const leaseTime = 2 * time.Second

// lease is the part of a claim whose blocks have not arrived yet.
type lease struct {
	claim *diskcache.Claim
	timer *time.Timer

	mu        sync.Mutex
	next, end int64
}

func newLease(claim *diskcache.Claim, first int64) *lease {
	l := &lease{claim: claim, next: first, end: first + claim.Count}
	l.timer = time.AfterFunc(leaseTime, l.release)
	return l
}

// takeNext returns the claim on the next block, or nil if the lease has ended.
func (l *lease) takeNext() *diskcache.Claim {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.next == l.end {
		return nil
	}
	l.next++
	return l.claim
}

func (l *lease) release() {
	l.mu.Lock()
	first, count := l.next, l.end-l.next
	l.next = l.end
	l.mu.Unlock()
	l.claim.Release(first, count)
}

func (l *lease) close() {
	l.timer.Stop()
	l.release()
}
