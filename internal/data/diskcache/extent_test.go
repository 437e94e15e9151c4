package diskcache

import (
	"bytes"
	"errors"
	"io"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

// counting starts a process that counts one kind of call, and fails it with err.
func counting(t *testing.T, dir, call string, err error) (*Cache, *atomic.Int64) {
	var count atomic.Int64
	c := start(t, Options{Dir: dir, Limit: roomy, Fail: func(label string) error {
		if label != call {
			return nil
		}
		count.Add(1)
		return err
	}})
	return c, &count
}

// preallocated also works if the temporary directory is on tmpfs.
func preallocated(c *Cache, it item) *Object {
	o := c.Object(it.Key)
	o.one.preallocating.Store(true)
	return o
}

func TestLoadPaysTheLedgerByExtents(t *testing.T) {
	c, updates := counting(t, t.TempDir(), "ledger", nil)
	it := newItem("a", extentBlocks*BlockSize+largeSize)
	o := preallocated(c, it)
	check(t, storeBlocks(o, it, 0, 1))
	wantBalanced(t, c)
	updates.Store(0)
	check(t, storeBlocks(o, it, 1, it.blocks()))
	wantEqual(t, "updates for the second extent", updates.Load(), 2)
	check(t, o.Seal(nil))
	wantBalanced(t, c)
	wantCached(t, restart(t, c), it)
}

func TestAllocatedBlocksAreNotCached(t *testing.T) {
	c, _ := counting(t, t.TempDir(), "", nil)
	it := newItem("a", largeSize)
	check(t, storeBlocks(preallocated(c, it), it, 0, 2))
	wantEqual(t, "cached bytes", c.Cached(it.Key), 2*BlockSize)
	wantHits(t, beside(t, c), it, 2)
}

func TestProcessesShareAnExtent(t *testing.T) {
	it := newItem("a", 8*largeSize)
	first := start(t, Options{Dir: t.TempDir(), Limit: 10 * largeSize})
	second, third := beside(t, first), beside(t, first)
	check(t, storeBlocks(preallocated(first, it), it, 0, 10))
	check(t, storeBlocks(preallocated(second, it), it, 10, 20))
	check(t, storeBlocks(third.Object(it.Key), it, 20, it.blocks()))
	third.settleShards()
	wantBalanced(t, first)
	wantCached(t, first, it)
}

func TestLoadGoesOnWithoutFallocate(t *testing.T) {
	c, tries := counting(t, t.TempDir(), "allocate", unix.EOPNOTSUPP)
	it := newItem("a", largeSize)
	check(t, storeBlocks(preallocated(c, it), it, 0, it.blocks()))
	wantEqual(t, "tries", tries.Load(), 1)
	wantBalanced(t, c)
	wantCached(t, c, it)
}

func TestEntryThatAwaitsItsSyncServesOtherProcesses(t *testing.T) {
	c, it := startRoomy(t), newItem("a", largeSize)
	early, late := beside(t, c), beside(t, c)
	o, opened := c.Object(it.Key), early.Object(it.Key)
	check(t, storeBlocks(o, it, 0, it.blocks()))
	wantEqual(t, "blocks before the seal", hitsIn(t, opened, it), it.blocks())
	check(t, o.Seal(func() {
		check(t, opened.Seal(nil))
		wantEqual(t, "cached bytes", late.Cached(it.Key), it.size)
		wantCached(t, late, it)
		held := opened.Hold()
		if held == nil {
			t.Fatal("another process cannot hold the entry")
		}
		got, err := io.ReadAll(held)
		check(t, errors.Join(err, held.Close()))
		wantEqual(t, "the held file is right", bytes.Equal(got, it.data), true)
	}))
	wantCached(t, restart(t, c), it)
}

func TestEntryThatAwaitsItsSyncSurvivesAMove(t *testing.T) {
	c, it := startRoomy(t), newItem("a", largeSize)
	moved := it
	moved.id = newItem("b", largeSize).id
	o := c.Object(it.Key)
	check(t, storeBlocks(o, it, 0, it.blocks()))
	var finishSeal func()
	_ = o.Seal(func() { finishSeal = c.Move(it.Key, moved.Key) }) // it finds its entry gone
	wantCached(t, beside(t, c), moved)
	finishSeal()
	wantBalanced(t, c)
	wantCached(t, restart(t, c), moved)
}

func TestCutEntryOnNFSIsNotReadFromStalePages(t *testing.T) {
	c, it := startRoomy(t), newItem("a", largeSize)
	other, o := beside(t, c), c.Object(it.Key)
	pretendFileSystem(other, unix.NFS_SUPER_MAGIC)
	check(t, storeBlocks(o, it, 0, it.blocks()))
	check(t, o.Seal(func() {
		// This refuses the lock that makes a client drop its pages.
		check(t, setLock(o.openHandle().file, unix.F_WRLCK, holdByte, 1))
		wantHits(t, other, it, 0)
		check(t, setLock(o.openHandle().file, unix.F_UNLCK, holdByte, 1))
		wantCached(t, other, it)
	}))
}

func TestNothingIsAllocatedOnZFS(t *testing.T) {
	c, tries := counting(t, t.TempDir(), "allocate", nil)
	pretendFileSystem(c, zfsMagic)
	it := newItem("a", largeSize)
	o := c.Object(it.Key)
	o.Preallocate(true)
	check(t, storeBlocks(o, it, 0, it.blocks()))
	wantEqual(t, "allocations", tries.Load(), 0)
}

func pretendFileSystem(c *Cache, fsType int64) {
	h := *c.home.Load()
	h.fsType = fsType
	c.home.Store(&h)
}

func TestCutEntryOfADeadProcessIsNotTrusted(t *testing.T) {
	c, it := startRoomy(t), newItem("a", largeSize)
	check(t, storeBlocks(c.Object(it.Key), it, 0, it.blocks()))
	check(t, os.Truncate(c.path(it.name(partial)), it.size))
	c = restart(t, c)
	wantHits(t, c, it, 0)
	wantEqual(t, "cached bytes", c.Cached(it.Key), 0)
}

// storeInParallel writes each MiB of it from one of several goroutines.
func storeInParallel(tb testing.TB, c *Cache, it item, writers int) error {
	const batch = (1 << 20) / BlockSize
	o := c.Object(it.Key)
	o.Preallocate(true)
	claim, err := o.Claim(0, it.blocks())
	check(tb, err)
	var next atomic.Int64
	var running sync.WaitGroup
	errs := make([]error, writers)
	for i := range writers {
		running.Go(func() {
			for first := next.Add(batch) - batch; first < it.blocks(); first = next.Add(batch) - batch {
				var blocks [][]byte
				var sums []uint32
				for block := first; block < min(first+batch, it.blocks()); block++ {
					blocks, sums = append(blocks, it.block(block)), append(sums, checksum.Of(it.block(block)))
				}
				errs[i] = errors.Join(errs[i], claim.Write(first, blocks, sums))
			}
		})
	}
	running.Wait()
	return errors.Join(errs...)
}

func TestManyWritersFillOneFileInMemory(t *testing.T) {
	c, it := start(t, Options{Dir: smallDisk(t, 64<<20), Limit: roomy}), newItem("a", 16*largeSize)
	check(t, storeInParallel(t, c, it, 8))
	c.settleShards()
	wantBalanced(t, c)
	wantCached(t, beside(t, c), it)
}

func TestMappedWriteReportsAFullFileSystem(t *testing.T) {
	file, err := os.Create(smallDisk(t, 2*BlockSize) + "/file")
	check(t, err)
	defer file.Close()
	it := newItem("a", largeSize)
	check(t, file.Truncate(it.size))
	check(t, writeMapped(file, BlockSize, [][]byte{it.block(1)}))
	got := make([]byte, BlockSize)
	_, err = file.ReadAt(got, BlockSize)
	check(t, err)
	wantEqual(t, "the block is right", bytes.Equal(got, it.block(1)), true)
	if writeMapped(file, 0, [][]byte{it.data}) == nil {
		t.Error("a write that cannot fit has succeeded")
	}
}

// BenchmarkFillInMemory has as many writers as -cpu says.
func BenchmarkFillInMemory(b *testing.B) {
	c, it := start(b, Options{Dir: smallDisk(b, 1<<30), Limit: 1 << 30}), newItem("a", 256<<20)
	b.SetBytes(it.size)
	for b.Loop() {
		check(b, storeInParallel(b, c, it, runtime.GOMAXPROCS(0)))
		b.StopTimer()
		c.Remove(it.Key)
		b.StartTimer()
	}
}
