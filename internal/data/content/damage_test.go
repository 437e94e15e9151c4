package content

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const damagedBlock = 8

func failingReaders(w *world) { w.failsReaders = true }

// getDamaged has one block of the file arrive with a wrong byte, and returns that block.
func (f testFile) getDamaged() []byte {
	f.world.Helper()
	got := make([]byte, blockSize)
	f.world.next(1, damaged)
	f.world.ok(f.ReadAt(f.world.Context(), got, damagedBlock*blockSize))
	synctest.Wait()
	if bytes.Equal(got, f.data[damagedBlock*blockSize:][:blockSize]) {
		f.world.Fatal("the block is not damaged")
	}
	return got
}

// readBlocks reads some blocks into their places in got, up to the first error.
func (f testFile) readBlocks(got []byte, blocks []int) error {
	for _, index := range blocks {
		off := int64(index) * blockSize
		err := f.ReadAt(f.world.Context(), got[off:min(off+blockSize, f.Size)], off)
		if err != nil {
			return err
		}
	}
	return nil
}

// allBut returns the file's blocks in order, without those from first to end.
func (f testFile) allBut(first, end int) (blocks []int) {
	for index := range int(f.blockCount()) {
		if index < first || index >= end {
			blocks = append(blocks, index)
		}
	}
	return blocks
}

// finishesRightOrFails reads the blocks that got lacks. Afterwards the file must read right.
func (f testFile) finishesRightOrFails(got []byte, blocks []int) {
	f.world.Helper()
	err := f.readBlocks(got, blocks)
	toldThroughOnDamage := f.world.damages.Load() > 0
	if err == nil && !toldThroughOnDamage && !bytes.Equal(got, f.data) {
		f.world.Fatal("the whole file was read with no error, and is wrong")
	}
	if err != nil {
		f.world.fails(err, bucket.ErrChecksum)
	}
	f.readAll()
}

func TestWholeFileIsNeverReadWrongFromADamagedEntry(t *testing.T) {
	caches := map[string]int64{"partial entry": 64 * mib, "segments": 3 * mib}
	readers := map[string]func(*world) *world{
		"same mount":      func(w *world) *world { return w },
		"another process": (*world).beside,
		"later mount": func(w *world) *world {
			w.remount()
			return w
		},
	}
	orders := map[string]func([]int){
		"forwards": func([]int) {}, "backwards": slices.Reverse[[]int],
		"shuffled": func(s []int) { rand.New(rand.NewPCG(1, 2)).Shuffle(len(s), func(i, j int) { s[i], s[j] = s[j], s[i] }) },
	}
	for cache, limit := range caches {
		for who, reader := range readers {
			for order, arrange := range orders {
				t.Run(cache+"/"+who+"/"+order, func(t *testing.T) {
					inWorld(t, func(w *world) {
						f := w.put("f", largeSize)
						f.getDamaged()
						f = f.in(reader(w))
						blocks := f.allBut(0, 0)
						arrange(blocks)
						f.finishesRightOrFails(make([]byte, f.Size), blocks)
					}, failingReaders, func(w *world) { w.diskOpts.Limit = limit })
				})
			}
		}
	}
}

// The reader, or the kernel's page cache, has the damaged block, and asks only for the others.
func TestDamageThatAReaderAlreadyHasFailsTheRestOfItsRead(t *testing.T) {
	for title, meanwhile := range map[string]func(f testFile) testFile{
		"a long pause": func(f testFile) testFile {
			time.Sleep(time.Hour)
			return f
		},
		"a rename": func(f testFile) testFile {
			f.world.stored--
			to := f.world.put("renamed", int(f.Size))
			f.MovedTo(to.Object)
			return to
		},
		"an eviction": func(f testFile) testFile {
			f.Evict()
			return f
		},
		"another process caches a right copy": func(f testFile) testFile {
			f.Evict()
			if f.cacheable {
				f.in(f.world.beside()).load()
			}
			return f
		},
	} {
		for disk, option := range map[string]func(*world){"with a disk": failingReaders, "without": withoutDisk} {
			t.Run(title+"/"+disk, func(t *testing.T) {
				inWorld(t, func(w *world) {
					f := w.put("f", largeSize)
					got := make([]byte, f.Size)
					copy(got[damagedBlock*blockSize:], f.getDamaged())
					f = meanwhile(f)
					f.finishesRightOrFails(got, f.allBut(damagedBlock, damagedBlock+1))
					if calls := w.damages.Load(); calls != 1 {
						w.Errorf("OnDamage was called %d times", calls)
					}
				}, failingReaders, option)
			})
		}
	}
}

func TestBlockThatComesRightTheSecondTimeStillFailsItsFirstReader(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", largeSize)
		f.getDamaged()
		w.fails(f.tryRead(w.Context(), damagedBlock*blockSize, blockSize), bucket.ErrChecksum)
		if calls := w.damages.Load(); calls != 1 {
			w.Errorf("OnDamage was called %d times", calls)
		}
	}, withoutDisk)
}

func TestDamageAfterASealedEntryIsEvictedInMidReadIsFound(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", largeSize)
		f.load()
		w.remount()
		f = f.in(w)
		got := make([]byte, f.Size)
		w.ok(f.readBlocks(got, f.allBut(damagedBlock, int(f.blockCount()))))
		f.Evict()
		w.next(1, damaged)
		f.finishesRightOrFails(got, f.allBut(0, damagedBlock))
	}, failingReaders)
}

func TestDamagedBlockOfAVerifiedFileIsNeverServed(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", largeSize)
		f.readAll()
		time.Sleep(time.Hour)
		w.next(1, damaged)
		w.fails(f.tryRead(w.Context(), mib, 100), bucket.ErrChecksum)
		f.readAll()
		if calls := w.damages.Load(); calls != 0 {
			w.Errorf("OnDamage was called %d times, though no reader had a wrong byte", calls)
		}
		w.holdsNothing()
	}, withoutDisk)
}

func TestSumsOfIdleFilesAreBoundedAndTheirLossIsReported(t *testing.T) {
	inWorld(t, func(w *world) {
		whole, partly, latest := w.put("whole", largeSize), w.put("partly", largeSize), w.put("latest", largeSize)
		whole.readAll()
		for _, f := range []testFile{partly, latest} {
			f.read(mib, 100)
			time.Sleep(2 * keepIdle)
		}
		const oneFile = sumsBytes + groupBytes
		lost := w.store.idleSums.trim(oneFile)
		if len(lost) != 1 || lost[0].Name != "partly" || w.store.idleSums.bytes != oneFile {
			w.Errorf("%d files are reported, and %d bytes are kept", len(lost), w.store.idleSums.bytes)
		}
	}, withoutDisk)
}
