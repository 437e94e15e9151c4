package diskcache

import (
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

func (it item) inShard(shard byte) item {
	it.id[0] = shard
	return it
}

// wantExact compares the ledger with a count of the directory, to the byte.
func wantExact(t *testing.T, c *Cache) {
	t.Helper()
	counted := 2*c.home.Load().unit + c.allocation(ledgerSize)
	for shard := range shards {
		bytes, err := c.scanShard(shard, asCached, func(name, *unix.Stat_t) {})
		check(t, err)
		counted += bytes
	}
	wantEqual(t, "the ledger", c.Stats().Used, counted)
}

// running is start with the background work.
func running(t *testing.T, opts Options) *Cache {
	c, err := Open(opts)
	check(t, err)
	t.Cleanup(c.Close)
	synctest.Wait()
	return c
}

// pauseAt starts to store it in another process, which stops before a call until the test ends.
func pauseAt(t *testing.T, c *Cache, call string, it item) {
	other, paused, resume := beside(t, c), make(chan struct{}), make(chan struct{})
	other.opts.Fail = func(made string) error {
		if made == call {
			close(paused)
			<-resume
			runtime.Goexit()
		}
		return nil
	}
	var storing sync.WaitGroup
	storing.Go(func() { _ = store(other, it) })
	<-paused
	t.Cleanup(func() {
		close(resume)
		storing.Wait()
	})
}

func overcharge(t *testing.T, c *Cache, bytes int64) {
	check(t, os.WriteFile(filepath.Join(c.root(), ledgerName), (&totals{charged: bytes}).appendTo(nil), 0o600))
}

func TestKillLeavesNothingCharged(t *testing.T) {
	for _, it := range []item{newItem("a", SmallSize).inShard(1), newItem("a", BlockSize+1).segmented(), newItem("a", largeSize).inShard(1)} {
		for step, killed := 0, true; killed; step++ {
			synctest.Test(t, func(t *testing.T) {
				survivor := running(t, Options{Dir: t.TempDir(), Limit: roomy})
				victim, calls := beside(t, survivor), 0
				victim.opts.Fail = func(string) error {
					calls++
					return faultsAt(step)["is killed"](calls - 1)
				}
				var life sync.WaitGroup
				life.Go(func() {
					scene{target: it}.act(victim)
					victim.Remove(it.Key)
					killed = false
				})
				life.Wait()
				victim.Close()
				time.Sleep(2 * settleInterval)
				wantExact(t, survivor)
				mustStore(t, survivor, it)
				time.Sleep(2 * settleInterval)
				wantExact(t, survivor)
			})
		}
	}
}

func TestWriteToARemovedEntryIsNotCharged(t *testing.T) {
	c, small, large := startRoomy(t), newItem("a", SmallSize), newItem("b", largeSize)
	smallClaim, err := c.ClaimSmall(small.Key, make([]byte, small.size))
	check(t, err)
	claim, err := c.Object(large.Key).Claim(0, 1)
	check(t, err)
	_, err = Clear(t.Context(), c.opts.Dir)
	check(t, err)
	wantErr(t, smallClaim.Write(small.data), errGone)
	wantErr(t, claim.Write(0, [][]byte{large.block(0)}, []uint32{checksum.Of(large.block(0))}), errGone)
	wantExact(t, c)
}

func TestRemovalInTheMiddleOfAnotherChangeIsCreditedOnce(t *testing.T) {
	for _, call := range []string{"write", "cut", "unlink"} {
		c, it := startRoomy(t), newItem("a", largeSize)
		other := beside(t, c)
		mustStore(t, c, newItem("b", 2*largeSize))
		c.opts.Fail = func(made string) error {
			if made == call {
				c.opts.Fail = nil
				other.Remove(it.Key)
				check(t, os.WriteFile(c.path(it.name(whole)), nil, 0o600)) // the next download's claim
			}
			return nil
		}
		_ = store(c, it)
		c.Remove(it.Key)
		other.settleShards()
		wantExact(t, c)
	}
}

func TestRemovalOfAnEntryThatWasNeverChargedKeepsTheLedgerExact(t *testing.T) {
	c, it := startRoomy(t), newItem("a", SmallSize).inShard(1)
	moved := it.inShard(9)
	mustStore(t, c, it)
	mustStore(t, c, newItem("b", largeSize).inShard(2))
	check(t, c.makeShard(moved.name(whole)))
	ledger := c.home.Load().ledger
	lock, err := ledger.lockShard(9)
	check(t, err)
	c.Move(it.Key, moved.Key)
	ledger.unlock(lock)
	c.Remove(moved.Key)
	c.settleShards()
	wantExact(t, c)
}

func TestWriterGoesOnAsSoonAsItsOwnProcessHasCountedTheShard(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, it := startRoomy(t), newItem("a", SmallSize).inShard(1)
		ledger := c.home.Load().ledger
		lock, err := ledger.lockShard(1)
		check(t, err)
		stored := make(chan error)
		go func() { stored <- store(c, it) }()
		synctest.Wait()
		released := time.Now()
		ledger.unlock(lock)
		check(t, <-stored)
		wantEqual(t, "the wait after the release", time.Since(released), 0)
	})
}

func TestLedgerStaysExactAmongBusyProcesses(t *testing.T) {
	opts := Options{Dir: t.TempDir(), Limit: 3 << 20}
	var items []item
	for i := range 6 {
		items = append(items, newItem(fmt.Sprint("small", i), 300<<10).inShard(byte(i%2)), newItem(fmt.Sprint("split", i), 2*BlockSize+9).segmented())
	}
	var users sync.WaitGroup
	for process := range uint64(3) {
		c := start(t, opts)
		users.Go(func() { useAtRandom(t, c, items, rand.New(rand.NewPCG(process, 0))) })
		users.Go(func() {
			for i := range 40 {
				from, to := items[2*(i%6)].Key, items[2*(i%6)].inShard(9).Key
				c.Move(from, to)
				c.Remove(items[i%len(items)].Key)
			}
		})
	}
	users.Wait()
	c, err := attach(opts)
	check(t, err)
	defer c.Close()
	c.settleShards()
	wantExact(t, c)
}

func TestLedgerStaysExactWithTheCallsThatNFSNeeds(t *testing.T) {
	c, it := startRoomy(t), newItem("a", largeSize)
	c.home.Load().fsType = unix.NFS_SUPER_MAGIC
	mustStore(t, c, it, newItem("b", 100))
	c.Remove(it.Key)
	wantHits(t, c, it, 0)
	overcharge(t, c, 100<<20)
	c.sweep()
	wantExact(t, c)
}

func TestUnreadableLedgerIsNotTakenForAnEmptyOne(t *testing.T) {
	c := startRoomy(t)
	mustStore(t, c, newItem("a", SmallSize))
	used, l := c.Stats().Used, c.home.Load().ledger
	readable := l.file
	writeOnly, err := os.OpenFile(readable.Name(), os.O_WRONLY, 0)
	check(t, err)
	l.file = writeOnly
	wantErr(t, store(c, newItem("b", 100)), unix.EBADF)
	wantEqual(t, "the use while the ledger is unreadable", c.Stats().Used, used)
	c.sweep()
	wantEqual(t, "failed repairs", c.Stats().RepairFailures, 1)
	l.file = readable
	check(t, writeOnly.Close())
	wantExact(t, c)
}

func TestRepairWorksBesideAChangeThatIsUnderWay(t *testing.T) {
	c, kept := startRoomy(t), newItem("kept", SmallSize).inShard(1)
	mustStore(t, c, kept, newItem("elsewhere", SmallSize).inShard(2))
	pauseAt(t, c, "write", newItem("slow", 100).inShard(1))
	overcharge(t, c, 100<<20)
	c.sweep()
	wantBalanced(t, c)
}

func TestUnreadableShardIsReportedAndStopsNoRepair(t *testing.T) {
	c, log := startLogged(t, Options{Dir: t.TempDir(), Limit: roomy})
	mustStore(t, c, newItem("a", SmallSize).inShard(1), newItem("b", SmallSize).inShard(2))
	check(t, os.RemoveAll(filepath.Join(c.root(), "02")))
	c.opts.Fail = func(call string) error {
		if call == "list 01" {
			return unix.EUCLEAN
		}
		return nil
	}
	c.sweep()
	c.sweep()
	c.opts.Fail = nil
	wantExact(t, c)
	wantEqual(t, "failed repairs", c.Stats().RepairFailures, 2)
	wantEqual(t, "warnings", strings.Count(log.String(), "shard 01"), 1)
}

func TestRepairRunsOnATimer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, it := running(t, Options{Dir: t.TempDir(), Limit: roomy}), newItem("a", SmallSize)
		mustStore(t, c, it)
		check(t, os.Remove(c.path(it.name(whole))))
		time.Sleep(scanInterval + time.Second)
		wantExact(t, c)
	})
}

func TestRepairFollowsTheDisksRecovery(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, it := running(t, Options{Dir: t.TempDir(), Limit: roomy}), newItem("a", SmallSize)
		mustStore(t, c, it)
		recovered := make(chan struct{})
		c.Write(func() { <-recovered })
		check(t, os.Remove(c.path(it.name(whole))))
		close(recovered)
		synctest.Wait()
		wantExact(t, c)
	})
}

// A release without accounts changes only the totals, at the start of the file.
func TestTotalsOfAnEarlierReleaseHoldUntilTheNextScan(t *testing.T) {
	c, own, foreign := startRoomy(t), newItem("own", SmallSize).inShard(1), newItem("foreign", SmallSize).inShard(1)
	mustStore(t, c, own)
	check(t, os.WriteFile(c.path(foreign.name(whole)), foreign.data, 0o600))
	charged := totals{charged: c.Stats().Used + SmallSize + entryOverhead}
	_, err := c.home.Load().ledger.file.WriteAt(charged.appendTo(nil), 0)
	check(t, err)
	wantExact(t, c)
	check(t, c.recount(c.home.Load(), 1, always))
	c.Remove(foreign.Key)
	wantExact(t, c)
	c.sweep()
	wantExact(t, c)
	wantCached(t, c, own)
}

func TestDiskThatIsOutOfInodesEvicts(t *testing.T) {
	dir := t.TempDir()
	const inodes = 100
	if err := unix.Mount("tmpfs", dir, "tmpfs", 0, fmt.Sprint("size=16m,nr_inodes=", inodes)); err != nil {
		t.Skip("a small disk needs the right to mount:", err)
	}
	t.Cleanup(func() { check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	c, large := start(t, Options{Dir: dir, Limit: math.MaxInt64}), newItem("large", largeSize)
	mustStore(t, c, series("a", 2*inodes, 100)...)
	mustStore(t, c, large)
	wantCached(t, c, large)
	var fs unix.Statfs_t
	check(t, unix.Statfs(dir, &fs))
	if floor := uint64(inodes / floorDivisor); fs.Ffree < floor-1 || fs.Ffree > floor+1 {
		t.Errorf("%d inodes of %d are free", fs.Ffree, inodes)
	}
}
