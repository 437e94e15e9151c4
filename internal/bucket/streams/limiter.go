// Package streams finds out how many transfers should run at once, by measuring.
//
// While transfers have to wait for a slot, the limit is raised, for as long as each keeps its rate. Once they hinder
// each other, it stays for a while at the number that would give the same throughput unhindered. More would only
// fill socket buffers, whose data then costs twice the processor time. A service that throttles halves the limit.
//
// Locks: Limiter.mu, which is held across no call.
package streams

import (
	"context"
	"math"
	"runtime"
	"slices"
	"sort"
	"sync"
	"time"
)

const (
	// idleThroughput is the bytes a second for each core below which a machine is far from busy.
	idleThroughput = 256 << 20
	// unhindered is the share of its former rate that a transfer keeps if the added ones do not compete with it.
	unhindered = 0.8
	// restRounds is the most rounds that pass before a higher limit is tried again. The first rests are shorter,
	// since one trial can be misled by a moment's load.
	restRounds = 16
	// minSamples is the fewest transfers by which a round is judged.
	minSamples = 4
	// minSampleTime is the least time after which a transfer that is still running shows its rate.
	minSampleTime = 50 * time.Millisecond
)

// Limiter hands out slots by priority, and then in the order in which they were asked for. It is safe for concurrent use.
type Limiter struct {
	most int

	mu      sync.Mutex
	limit   int
	running int
	waiting []waiter // the urgent ones first
	rate    float64  // of one transfer, in the last round
	round   *round
	before  level // the level that the present limit is on trial against; zero if it is not
	rest    int   // rounds
	misses  int   // trials in a row that have found a limit too high
}

type waiter struct {
	priority Priority
	admitted chan *round
}

// Priority says which transfer gets the next slot.
type Priority uint8

// The priorities.
const (
	Normal Priority = iota
	Urgent          // somebody is waiting for it
)

// round is the transfers that began under one limit.
type round struct {
	saturated bool // one had to wait, so the limit was in use
	samples   int
	bytes     int64
	took      time.Duration // the sum of the samples' times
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

// Rate returns the bytes a second that one transfer has lately moved, or 0 if none has been measured.
func (l *Limiter) Rate() float64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.rate
}

// Slot is the right to run one transfer. It ends with Release. Only Throttled may be called from several goroutines.
type Slot struct {
	limiter    *Limiter
	round      *round
	start      time.Time
	bytes      int64
	sampleTime time.Duration // after the start; 0 until bytes have moved
	sampled    bool
}

// Acquire waits for a slot.
func (l *Limiter) Acquire(ctx context.Context, p Priority) (*Slot, error) {
	w := waiter{p, make(chan *round, 1)}
	l.mu.Lock()
	place := sort.Search(len(l.waiting), func(i int) bool { return l.waiting[i].priority < p })
	l.waiting = slices.Insert(l.waiting, place, w)
	l.admit()
	l.mu.Unlock()
	select {
	case r := <-w.admitted:
		return &Slot{limiter: l, round: r, start: time.Now()}, nil
	case <-ctx.Done():
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if place := slices.Index(l.waiting, w); place >= 0 {
		l.waiting = slices.Delete(l.waiting, place, place+1)
	} else {
		l.running--
	}
	l.admit()
	return nil, context.Cause(ctx)
}

// Moved adds bytes that have crossed the network. A transfer that tells of them as they move is measured once it has
// moved them for as long as it waited for the first, so that the limit can rise before a long transfer ends.
func (s *Slot) Moved(bytes int64) {
	if s.sampled {
		return
	}
	s.bytes += bytes
	took := time.Since(s.start)
	if s.sampleTime == 0 {
		s.sampleTime = max(2*took, minSampleTime)
	}
	if took < s.sampleTime {
		return
	}
	s.limiter.mu.Lock()
	defer s.limiter.mu.Unlock()
	s.sample()
	s.limiter.admit()
}

// Release ends the transfer. One that has moved nothing says nothing about the network.
func (s *Slot) Release() {
	l := s.limiter
	l.mu.Lock()
	defer l.mu.Unlock()
	l.running--
	s.sample()
	l.admit()
}

// sample requires the limiter's lock.
func (s *Slot) sample() {
	took := time.Since(s.start)
	if !s.sampled && s.round == s.limiter.round && s.bytes > 0 && took > 0 {
		s.limiter.addSample(s.bytes, took)
	}
	s.sampled = true
}

// Throttled says that the service has turned the transfer's request away. That counts once in a round.
func (s *Slot) Throttled() {
	l := s.limiter
	l.mu.Lock()
	defer l.mu.Unlock()
	if s.round == l.round {
		l.settleAt(max(l.limit/2, 1), restRounds)
	}
}

// The methods below require l.mu.

func (l *Limiter) admit() {
	for len(l.waiting) > 0 && l.running < l.limit {
		l.waiting[0].admitted <- l.round
		l.waiting = l.waiting[1:]
		l.running++
	}
	if len(l.waiting) > 0 {
		l.round.saturated = true
	}
}

func (l *Limiter) addSample(bytes int64, took time.Duration) {
	r := l.round
	r.samples++
	r.bytes += bytes
	r.took += took
	if r.samples < min(max(l.limit/2, minSamples), l.limit) {
		return
	}
	l.round, l.rate = new(round), float64(r.bytes)/r.took.Seconds()
	if r.saturated {
		l.judge(level{l.limit, l.rate})
	}
}

func (l *Limiter) judge(now level) {
	switch onTrial := l.before.limit > 0; {
	case onTrial && now.rate < unhindered*l.before.rate:
		enough := int(math.Ceil(now.throughput() / l.before.rate))
		l.settleAt(max(enough, l.before.limit/2), min(l.misses*l.misses, restRounds))
		l.misses++
	case l.rest > 0:
		l.rest--
	case (onTrial || l.misses == 0) && now.throughput() < idleThroughput*float64(runtime.GOMAXPROCS(0)):
		l.misses = 0
		l.raise(now, 4)
	default:
		l.raise(now, 2)
	}
}

func (l *Limiter) raise(from level, factor int) {
	l.limit, l.before = min(from.limit*factor, l.most), from
}

func (l *Limiter) settleAt(limit, rest int) {
	l.limit, l.before, l.rest, l.round = limit, level{}, rest, new(round)
}
