package namespace

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// stuckAfter is how long the actors may wait for nothing that the scheduler holds.
const stuckAfter = 5 * time.Minute

// scheduler holds every request before its effect and before its reply, and every actor between two
// calls, and lets one go on at a time. A seed fixes its choices, but not the order in which the
// goroutines that one step wakes take locks, so a failure may need a few runs to come again.
type scheduler struct {
	seed      uint64
	faultRate float64
	bucket    *buckettest.Bucket

	mu      sync.Mutex // guards the rest
	waiting []*step
	counts  map[string]uint64
	trace   []string
	running int
}

type step struct {
	name string
	gate chan struct{}
	next *step // waits once this one has gone
}

func newStep(name string) *step { return &step{name: name, gate: make(chan struct{})} }

// random returns numbers that follow from the seed and a name.
func (s *scheduler) random(name string) *rand.Rand {
	sum := fnv.New64()
	sum.Write([]byte(name))
	return rand.New(rand.NewPCG(s.seed, sum.Sum64()))
}

func (s *scheduler) note(format string, args ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.trace = append(s.trace, time.Now().Format("04:05.000 ")+fmt.Sprintf(format, args...))
}

func (s *scheduler) history() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return strings.Join(s.trace, "\n")
}

func isTemporary(name string) bool {
	return strings.HasPrefix(name, bucket.TempDir) || bucket.IsTemp(name)
}

// fate is the bucket's rule.
func (s *scheduler) fate(r buckettest.Request) (fate buckettest.Fate) {
	name := fmt.Sprintf("  %s %s", r.Method, r.Name)
	if isTemporary(r.Name) { // such names are random
		name = fmt.Sprintf("  %s %s", r.Method, bucket.TempDir)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts[name]++
	name = fmt.Sprintf("%s #%d", name, s.counts[name])
	switch draw := s.random(name).Float64() / s.faultRate; {
	case draw < 0.4:
		fate.Err, name = bucket.ErrUnavailable, name+" (fails)"
	case draw < 0.8:
		fate.LoseReply, name = true, name+" (reply lost)"
	case draw < 1 && r.Method == buckettest.Put:
		fate.FlipByte, name = true, name+" (damaged)"
	}
	effect := newStep(name)
	effect.next = newStep(name + " replies")
	fate.HoldBefore, fate.HoldAfter = effect.gate, effect.next.gate
	s.waiting = append(s.waiting, effect)
	return fate
}

// yield waits for an actor's next turn.
func (s *scheduler) yield(actor string) {
	turn := newStep(actor)
	s.mu.Lock()
	s.waiting = append(s.waiting, turn)
	s.mu.Unlock()
	<-turn.gate
}

func (s *scheduler) addRunning(n int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running += n
	return s.running
}

// take returns the step that goes next, or nil.
func (s *scheduler) take(random *rand.Rand) *step {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.waiting) == 0 {
		return nil
	}
	slices.SortFunc(s.waiting, func(a, b *step) int { return cmp.Compare(a.name, b.name) })
	// The higher of two draws lets some steps be overtaken many times.
	i := random.IntN(len(s.waiting))
	if s.seed%2 == 0 {
		i = max(i, random.IntN(len(s.waiting)))
	}
	taken := s.waiting[i]
	s.waiting = slices.Delete(s.waiting, i, i+1)
	if taken.next != nil {
		s.waiting = append(s.waiting, taken.next)
	}
	return taken
}

// run returns when the actors have ended and no request is left, or false if they are stuck.
func (s *scheduler) run(actors map[string]func()) (ended bool) {
	s.counts = map[string]uint64{}
	s.bucket.SetRule(s.fate)
	defer s.bucket.SetRule(nil)
	s.addRunning(len(actors))
	for _, name := range slices.Sorted(maps.Keys(actors)) {
		go func() {
			defer s.addRunning(-1)
			s.yield(name)
			actors[name]()
		}()
	}
	random := s.random("schedule")
	for lastStep := time.Now(); time.Since(lastStep) < stuckAfter; {
		time.Sleep(time.Duration(1+random.IntN(1000)) * time.Microsecond)
		synctest.Wait()
		next := s.take(random)
		switch {
		case next != nil:
			s.note("%s", next.name)
			lastStep = time.Now()
			close(next.gate)
		case s.addRunning(0) == 0:
			return true
		default:
			time.Sleep(time.Since(lastStep) / 2)
		}
	}
	return false
}
