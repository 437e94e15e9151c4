// Package streams finds out how many transfers should run at once, by measuring.
//
// While transfers have to wait for a slot, the limit is raised. It stays raised if the throughput has grown, and
// otherwise goes back for a while. A service that throttles halves it.
//
// Locks: Limiter.mu, which is held across no call.
package streams

import (
	"context"
	"slices"
	"sync"
	"time"
)

const (
	// worthwhile is the growth of the throughput that justifies a higher limit.
	worthwhile = 1.2
	// unhindered is the share of its former rate that a transfer keeps if the added ones do not compete with it.
	unhindered = 0.8
	// restRounds is how many rounds pass before a limit that gained nothing is tried again.
	restRounds = 16
	// minSamples is the fewest transfers by which a round is judged.
	minSamples = 4
)

// Limiter hands out slots in the order in which they were asked for. It is safe for concurrent use.
type Limiter struct {
	most int

	mu      sync.Mutex
	limit   int
	running int
	waiting []chan *round
	round   *round
	before  level // the level that the present limit is on trial against; zero if it is not
	rest    int   // rounds
}

// round is the transfers that began under one limit.
type round struct {
	saturated bool // one had to wait, so the limit was in use
	samples   int
	rates     float64 // their sum, in bytes a second
}

// level is a limit, and the mean rate of a transfer under it.
type level struct {
	limit int
	rate  float64
}

func (l level) throughput() float64 { return float64(l.limit) * l.rate }

// NewLimiter starts at initial, and never passes most.
func NewLimiter(initial, most int) *Limiter {
	return &Limiter{most: most, limit: min(initial, most), round: new(round)}
}

// Limit returns the present limit.
func (l *Limiter) Limit() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.limit
}

// Slot is the right to run one transfer. It ends with Release.
type Slot struct {
	limiter *Limiter
	round   *round
	start   time.Time
}

// Acquire waits for a slot.
func (l *Limiter) Acquire(ctx context.Context) (Slot, error) {
	admitted := make(chan *round, 1)
	l.mu.Lock()
	l.waiting = append(l.waiting, admitted)
	l.admit()
	l.mu.Unlock()
	select {
	case r := <-admitted:
		return Slot{l, r, time.Now()}, nil
	case <-ctx.Done():
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if place := slices.Index(l.waiting, admitted); place >= 0 {
		l.waiting = slices.Delete(l.waiting, place, place+1)
	} else {
		l.running--
	}
	l.admit()
	return Slot{}, context.Cause(ctx)
}

// Release takes the bytes that the transfer has moved, or 0 if it says nothing about the network.
func (s Slot) Release(bytes int64) {
	l, took := s.limiter, time.Since(s.start)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.running--
	if s.round == l.round && bytes > 0 && took > 0 {
		l.addSample(float64(bytes) / took.Seconds())
	}
	l.admit()
}

// Throttled says that the service has turned the transfer's request away. That counts once in a round.
func (s Slot) Throttled() {
	l := s.limiter
	l.mu.Lock()
	defer l.mu.Unlock()
	if s.round == l.round {
		l.settleAt(max(l.limit/2, 1))
	}
}

// The methods below require l.mu.

func (l *Limiter) admit() {
	for len(l.waiting) > 0 && l.running < l.limit {
		l.waiting[0] <- l.round
		l.waiting = l.waiting[1:]
		l.running++
	}
	if len(l.waiting) > 0 {
		l.round.saturated = true
	}
}

func (l *Limiter) addSample(rate float64) {
	r := l.round
	r.samples++
	r.rates += rate
	if r.samples < min(max(l.limit/2, minSamples), l.limit) {
		return
	}
	l.round = new(round)
	if r.saturated {
		l.judge(level{l.limit, r.rates / float64(r.samples)})
	}
}

func (l *Limiter) judge(now level) {
	switch onTrial := l.before.limit > 0; {
	case onTrial && now.throughput() < worthwhile*l.before.throughput():
		l.settleAt(l.before.limit)
	case onTrial && now.rate >= unhindered*l.before.rate:
		l.raise(now, 4)
	case l.rest > 0:
		l.rest--
	default:
		l.raise(now, 2)
	}
}

func (l *Limiter) raise(from level, factor int) {
	l.limit, l.before = min(from.limit*factor, l.most), from
}

func (l *Limiter) settleAt(limit int) {
	l.limit, l.before, l.rest, l.round = limit, level{}, restRounds, new(round)
}
