package diskcache

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
)

// limitFor returns a limit that holds count items of that size in one shard, and no more.
func limitFor(count, size int64) int64 { return count*(size+4096) + size/2 + 4*4096 }

func series(prefix string, count, size int) (items []item) {
	for i := range count {
		items = append(items, newItem(fmt.Sprint(prefix, i), size).inFirstShard())
	}
	return items
}

// age makes the items' files old, in their order, which file times are too coarse to show by themselves.
func age(t *testing.T, c *Cache, items ...item) {
	t.Helper()
	for i, it := range items {
		check(t, os.Chtimes(c.path(it.name(whole)), time.Time{}, time.Unix(int64(1000+i), 0)))
	}
}

func wantPresent(t *testing.T, c *Cache, items []item, want string) {
	t.Helper()
	var got []byte
	for _, it := range items {
		got = append(got, "-x"[min(c.Cached(it.Key), 1)])
	}
	wantEqual(t, "cached items", string(got), want)
}

func TestLeastRecentlyUsedGoesFirst(t *testing.T) {
	for _, size := range []int{100 << 10, largeSize} {
		c, items := start(t, Options{Dir: t.TempDir(), Limit: limitFor(4, int64(size))}), series("a", 6, size)
		mustStore(t, c, items[:4]...)
		age(t, c, items[:4]...)
		c.sweep()
		wantCached(t, c, items[0])
		other := beside(t, c)
		other.Touch(items[2].Key)
		other.Close()

		mustStore(t, c, items[4])
		wantPresent(t, c, items, "x-xxx-")
		mustStore(t, c, items[5])
		wantPresent(t, c, items, "x-x-xx")
		wantEqual(t, "evictions", c.Stats().Evictions, 2)
		wantBalanced(t, c)
	}
}

func TestLimitCountsRealDiskUseOfAllProcesses(t *testing.T) {
	opts := Options{Dir: t.TempDir(), Limit: 2 << 20}
	caches := []*Cache{start(t, opts), start(t, opts)}
	for i := range 1000 {
		mustStore(t, caches[i%2], newItem(fmt.Sprint(i), 1))
		if i%111 != 0 {
			continue
		}
		if allocated, _ := onDisk(t, caches[0]); allocated > opts.Limit {
			t.Fatalf("%d entries of one byte take %d bytes", i, allocated)
		}
	}
	wantBalanced(t, caches[0])
}

func TestObjectLargerThanTheCacheKeepsItsLatestSegments(t *testing.T) {
	c, it := start(t, Options{Dir: t.TempDir(), Limit: segmentSize + 1<<20}), newItem("a", segmentSize+2<<20)
	o := c.Object(it.Key)
	wantEqual(t, "fits", o.Fits(), false)
	check(t, storeBlocks(o, it, 0, it.blocks()))
	wantHits(t, c, it, it.blocks()-segmentBlocks)
	wantBalanced(t, c)
}

func TestEntriesInUseAreNotEvicted(t *testing.T) {
	c, items := start(t, Options{Dir: t.TempDir(), Limit: limitFor(2, largeSize)}), series("a", 3, largeSize)
	other := beside(t, c)
	mustStore(t, other, items[0])
	pinned := other.Hold(items[0].Key)
	o := other.Object(items[1].Key)
	check(t, storeBlocks(o, items[1], 0, largeBlocks-1))
	claim, err := o.Claim(largeBlocks-1, 1)
	check(t, err)

	wantErr(t, store(c, items[2]), ErrNoRoom)
	wantPresent(t, c, items[:2], "xx")
	if c.Stats().Refusals == 0 {
		t.Error("no refusal was counted")
	}
	check(t, pinned.Close())
	c.sweep()
	mustStore(t, c, items[2])
	wantPresent(t, c, items, "-xx")
	claim.Release(largeBlocks-1, 1)
}

func TestSmallCacheStoresAgainAsSoonAsAnEntryIsFree(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, items := start(t, Options{Dir: t.TempDir(), Limit: limitFor(1, largeSize)}), series("a", 2, largeSize)
		mustStore(t, c, items[0])
		held := c.Hold(items[0].Key)
		wantErr(t, store(c, items[1]), ErrNoRoom)
		check(t, held.Close())
		mustStore(t, c, items[1])
		wantPresent(t, c, items, "-x")
	})
}

func TestEvictedEntryIsRightUntilItsDescriptorIsClosed(t *testing.T) {
	c, it := startRoomy(t), newItem("a", largeSize)
	mustStore(t, c, it)
	o := c.Object(it.Key)
	wantEqual(t, "blocks", hitsIn(t, o, it), largeBlocks)
	beside(t, c).Remove(it.Key)
	wantEqual(t, "blocks while open", hitsIn(t, o, it), largeBlocks)
	c.handles.closeIf((*handle).expendable)
	wantEqual(t, "blocks once tidied", hitsIn(t, o, it), 0)
}

func TestLowerLimitShrinksTheCache(t *testing.T) {
	c, items := startRoomy(t), series("a", 4, 100<<10)
	mustStore(t, c, items...)
	age(t, c, items...)
	wantPresent(t, start(t, Options{Dir: c.opts.Dir, Limit: limitFor(2, 100<<10)}), items, "--xx")
}

func TestNoRoomLeavesNoFile(t *testing.T) {
	c := start(t, Options{Dir: t.TempDir(), Limit: 4*4096 + 100})
	for _, it := range []item{newItem("a", SmallSize), newItem("b", largeSize)} {
		wantErr(t, store(c, it.inFirstShard()), ErrNoRoom)
	}
	_, entries := onDisk(t, c)
	wantEqual(t, "entries", len(entries), 0)
}

func TestNoLimitLeavesAFloor(t *testing.T) {
	const size = 40 << 20
	dir := smallDisk(t, size)
	const together = 6 // writes that all look at the free space before any has taken some
	var overlap atomic.Bool
	var arrived, storing sync.WaitGroup
	c := start(t, Options{Dir: dir, Limit: math.MaxInt64, Fail: func(call string) error {
		if call == "write" && overlap.Load() {
			arrived.Done()
			arrived.Wait()
		}
		return nil
	}})
	wantFloor := func(slack int64) {
		t.Helper()
		var fs unix.Statfs_t
		check(t, unix.Statfs(dir, &fs))
		if free := int64(fs.Bavail) * fs.Bsize; free < size/floorDivisor || free > size/floorDivisor+slack {
			t.Errorf("%d bytes of %d are free", free, size)
		}
	}
	for i := range 50 {
		mustStore(t, c, newItem(fmt.Sprint("a", i), SmallSize))
	}
	wantFloor(3 * SmallSize)
	overlap.Store(true)
	arrived.Add(together)
	for i := range together {
		storing.Go(func() { mustStore(t, c, newItem(fmt.Sprint("b", i), SmallSize)) })
	}
	storing.Wait()
	wantFloor((3 + together) * SmallSize)
}

func TestDamagedLedgerIsRebuilt(t *testing.T) {
	for _, content := range [][]byte{nil, []byte("CISTERN1 and twenty more bytes"), (&totals{charged: 1 << 40}).appendTo(nil), new(totals).appendTo(nil), new(balance).appendTo(nil)} {
		c := startRoomy(t)
		mustStore(t, c, newItem("a", 100), newItem("b", largeSize))
		check(t, os.WriteFile(filepath.Join(c.root(), ledgerName), content, 0o600))
		wantBalanced(t, restart(t, c))
	}
}

func TestSampleFindsVictimsAndLeavesTheLedgerAlone(t *testing.T) {
	c := startRoomy(t)
	for i := range 100 {
		mustStore(t, c, newItem(fmt.Sprint(i), 1))
	}
	c.findVictims(40)
	if found := len(c.victims.list); found == 0 || found > 10 {
		t.Errorf("got %d victims, want the oldest few of the sample", found)
	}
	wantBalanced(t, c)
}
