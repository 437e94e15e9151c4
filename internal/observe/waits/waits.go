// Package waits adds up the time that callers wait for a mount: on what, who, and where.
//
// Locks: Recorder.mu, which is held across no call.
package waits

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"
)

const (
	// Least is the shortest wait that is worth recording. A hit in memory takes less.
	Least = 200 * time.Microsecond
	// The rankings cover between one period and two.
	period = 30 * time.Second
	// maxRanked bounds the processes and directories of one period, and shown those of a report.
	maxRanked = 1 << 14
	shown     = 10
	maxSpans  = 1 << 13
)

// Cause is what a caller waits on.
type Cause uint8

// The causes.
const (
	Bucket Cause = iota
	CacheDisk
	Uploads
	causes
)

// Process is a caller.
type Process struct {
	ID      uint32 // 0 for all that cannot be seen
	Command string
}

// Wait is all or part of one call.
type Wait struct {
	Cause      Cause
	Start, End time.Time
	By         Process
	Dir        string
}

// Recorder is safe for concurrent use. Its zero value is empty.
type Recorder struct {
	mu           sync.Mutex
	anything     coverage
	byCause      [causes]coverage
	newer, older ranking
	newerSince   time.Time
}

type ranking struct {
	processes map[Process]time.Duration
	dirs      map[string]time.Duration
}

// coverage is the time during which at least one caller was waiting.
type coverage struct {
	total  time.Duration
	recent []span // apart, and in order
}

type span struct{ start, end time.Time }

// add takes spans in about the order of their ends.
func (c *coverage) add(s span) {
	for last := len(c.recent) - 1; last >= 0 && !c.recent[last].end.Before(s.start); last-- {
		other := c.recent[last]
		c.total -= other.end.Sub(other.start)
		c.recent = c.recent[:last]
		if other.start.Before(s.start) {
			s.start = other.start
		}
		if other.end.After(s.end) {
			s.end = other.end
		}
	}
	if len(c.recent) == maxSpans {
		c.recent = slices.Delete(c.recent, 0, maxSpans/2)
	}
	c.total += s.end.Sub(s.start)
	c.recent = append(c.recent, s)
}

// Add takes a wait as it ends. A long one is added in parts, so that it shows while it lasts.
func (r *Recorder) Add(w Wait) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.anything.add(span{w.Start, w.End})
	r.byCause[w.Cause].add(span{w.Start, w.End})
	r.turnOver(w.End)
	charge(r.newer.processes, w.By, w.End.Sub(w.Start))
	charge(r.newer.dirs, w.Dir, w.End.Sub(w.Start))
}

func charge[K comparable](waits map[K]time.Duration, key K, took time.Duration) {
	if len(waits) < maxRanked || waits[key] != 0 {
		waits[key] += took
	}
}

// turnOver requires r.mu.
func (r *Recorder) turnOver(now time.Time) {
	age := now.Sub(r.newerSince)
	if age < period {
		return
	}
	r.older = r.newer
	if age >= 2*period {
		r.older = ranking{}
	}
	r.newer, r.newerSince = ranking{map[Process]time.Duration{}, map[string]time.Duration{}}, now
}

// Ranked is the sum of the recent waits of a process, or in a directory. Those of threads add up.
type Ranked[K comparable] struct {
	Key    K
	Waited time.Duration
}

// Report says for how long at least one caller has waited, and who has waited most in the last minute or so.
type Report struct {
	Anything  time.Duration
	ByCause   [causes]time.Duration
	Processes []Ranked[Process]
	Dirs      []Ranked[string]
}

// Report returns what has been added so far.
func (r *Recorder) Report() Report {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.turnOver(time.Now())
	report := Report{Anything: r.anything.total, Processes: rank(r.older.processes, r.newer.processes), Dirs: rank(r.older.dirs, r.newer.dirs)}
	for cause := range causes {
		report.ByCause[cause] = r.byCause[cause].total
	}
	return report
}

func rank[K comparable](older, newer map[K]time.Duration) (ranked []Ranked[K]) {
	sums := map[K]time.Duration{}
	maps.Copy(sums, older)
	for key, took := range newer {
		sums[key] += took
	}
	for key, took := range sums {
		ranked = append(ranked, Ranked[K]{key, took})
	}
	slices.SortFunc(ranked, func(a, b Ranked[K]) int { return cmp.Compare(b.Waited, a.Waited) })
	return ranked[:min(len(ranked), shown)]
}
