package shards

import (
	"maps"
	"sync"
	"testing"
)

func TestKeysThatCountUpUseEveryShard(t *testing.T) {
	var set Set[int]
	for _, step := range []uint64{1, 2, 1<<28 + 1} {
		used := map[*Shard[int]]bool{}
		for i := range uint64(256) {
			used[set.Of(i*step)] = true
		}
		if len(used) != 1<<bits {
			t.Errorf("keys in steps of %d use %d shards", step, len(used))
		}
	}
}

func TestLockExcludesTheHolderOfEveryShard(t *testing.T) {
	const threads, rounds = 8, 500
	var set Set[int]
	var total int
	collect := func() {
		set.Lock()
		defer set.Unlock()
		for shard := range set.All() {
			total += shard.State
			shard.State = 0
		}
	}
	var all sync.WaitGroup
	for range threads {
		all.Go(func() {
			for key := range uint64(rounds) {
				shard := set.Of(key)
				shard.Lock()
				shard.State++
				if set.LockedWhole() {
					t.Error("one shard passes for all")
				}
				shard.Unlock()
				collect()
			}
		})
	}
	all.Wait()
	if total != threads*rounds {
		t.Errorf("counted %d of %d", total, threads*rounds)
	}
}

func TestMapLosesNoUpdate(t *testing.T) {
	var m Map[uint64, int]
	var all sync.WaitGroup
	for thread := range uint64(8) {
		all.Go(func() {
			for range 100 {
				m.Update(0, func(count int) (int, bool) { return count + 1, true })
				m.Set(thread+1, 1)
				m.Delete(thread + 1)
			}
		})
	}
	all.Wait()
	if got := m.Clone(); !maps.Equal(got, map[uint64]int{0: 800}) || !m.Has(0) || m.Has(1) {
		t.Errorf("the map holds %v", got)
	}
}
