package diskcache

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
)

const (
	traceEntries  = 200 // that the cache holds
	traceFileSize = 4096
)

// job replays shuffled passes against a real cache.
type job struct {
	tb     testing.TB
	cache  *Cache
	random *rand.Rand
	// ahead, if set, is how many files before its use each one is prefetched.
	ahead int
}

func newJob(tb testing.TB, epoch bool) *job {
	limit := int64(traceEntries*(traceFileSize+entryOverhead) + 4*4096)
	return &job{tb: tb, cache: start(tb, Options{Dir: tb.TempDir(), Limit: limit, Epoch: epoch}), random: rand.New(rand.NewPCG(1, 2))}
}

func (j *job) fetch(it item) (hit bool) {
	if hits(j.tb, j.cache, it) == it.blocks() {
		return true
	}
	if err := store(j.cache, it); !errors.Is(err, ErrNoRoom) {
		check(j.tb, err)
	}
	return false
}

// pass returns the share of files that needed no download.
func (j *job) pass(set []item) float64 {
	j.random.Shuffle(len(set), func(a, b int) { set[a], set[b] = set[b], set[a] })
	found := 0
	for i, it := range set {
		if j.fetch(it) {
			found++
		}
		if j.ahead > 0 && i >= j.ahead {
			j.cache.Touch(set[i-j.ahead].Key)
			j.fetch(set[i-j.ahead])
		}
	}
	return float64(found) / float64(len(set))
}

// wantPasses makes passes that must each reach 90% of the best possible hit rate.
func (j *job) wantPasses(count int, set []item, best float64) {
	j.tb.Helper()
	for i := range count {
		if got := j.pass(set); got < 0.9*best {
			j.tb.Errorf("pass %d of %d hit %.3f of a possible %.3f", i+1, count, got, best)
		}
	}
}

func TestEpochKeepsAShareAndGivesWay(t *testing.T) {
	for _, tc := range []struct{ times, ahead int }{{2, 0}, {4, 0}, {2, 32}} {
		t.Run(fmt.Sprintf("%dx, prefetching %d", tc.times, tc.ahead), func(t *testing.T) {
			j, best := newJob(t, true), 1/float64(tc.times)
			j.ahead = tc.ahead
			first, second := series("a", tc.times*traceEntries, traceFileSize), series("b", tc.times*traceEntries, traceFileSize)
			j.pass(first)
			j.wantPasses(3, first, best)
			j.cache = restart(t, j.cache)
			j.wantPasses(2, first, best)
			j.pass(second)
			j.wantPasses(2, second, best)
			for range 3 { // a data set that was seen before must first outlast the one in the cache
				j.pass(first)
			}
			j.wantPasses(1, first, best)
		})
	}
}

func TestEpochGivesWayToAFewFilesReadOverAndOver(t *testing.T) {
	j, first, few := newJob(t, true), series("a", 2*traceEntries, traceFileSize), series("b", 3, traceFileSize)
	j.pass(first)
	j.pass(first)
	for range 2*readsPerVisit + 1 {
		j.pass(few)
	}
	j.wantPasses(1, few, 1)
}

func TestEpochWithLargeFiles(t *testing.T) {
	const held = 8
	j := newJob(t, true)
	j.cache = start(t, Options{Dir: t.TempDir(), Limit: limitFor(held, largeSize), Epoch: true})
	sample := newItem("a", largeSize).inFirstShard()
	for dataSet := range byte(2) {
		var set []item
		for i := range byte(2 * held) {
			sample.id[8], sample.id[9] = dataSet, i
			set = append(set, sample)
		}
		for range 1 + 2*dataSet { // so few files give little evidence of a move in one pass
			j.pass(set)
		}
		j.wantPasses(2, set, 0.5)
	}
}

// BenchmarkEviction reports hit rates from the second pass over a data set on.
func BenchmarkEviction(b *testing.B) {
	const passes = 5
	for _, trace := range []struct {
		title string
		times int
		sets  []string
	}{{"2x", 2, []string{"a"}}, {"4x", 4, []string{"a"}}, {"2x-after-a-move", 2, []string{"a", "b"}}} {
		for _, policy := range []string{"lru", "epoch"} {
			b.Run(trace.title+"/"+policy, func(b *testing.B) {
				var sum float64
				for b.Loop() {
					j := newJob(b, policy == "epoch")
					for _, prefix := range trace.sets {
						set := series(prefix, trace.times*traceEntries, traceFileSize)
						j.pass(set)
						sum = 0
						for range passes {
							sum += j.pass(set)
						}
					}
					j.cache.Close()
				}
				b.ReportMetric(100*sum/passes, "%hits")
				b.ReportMetric(100/float64(trace.times), "%possible")
			})
		}
	}
}
