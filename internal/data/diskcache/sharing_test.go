package diskcache

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"testing"
	"testing/synctest"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

func TestSmallClaimExcludesOthers(t *testing.T) {
	a, it := startRoomy(t), newItem("a", 100)
	b, got := beside(t, a), make([]byte, 100)
	claim, err := a.ClaimSmall(it.Key, got)
	check(t, err)
	_, err = b.ClaimSmall(it.Key, got)
	wantErr(t, err, ErrBusy)
	wantHits(t, b, it, 0)
	claim.Release()

	claim, err = b.ClaimSmall(it.Key, got)
	check(t, err)
	check(t, claim.Write(it.data))
	if claim, err = a.ClaimSmall(it.Key, got); claim != nil || err != nil || !bytes.Equal(got, it.data) {
		t.Errorf("got %v, %v instead of what the other process stored", claim, err)
	}
}

func TestBlockClaimsExcludeOthers(t *testing.T) {
	for _, rival := range []string{"another process", "another goroutine"} {
		t.Run(rival, func(t *testing.T) {
			c, it := startRoomy(t), newItem("a", largeSize)
			a := c.Object(it.Key)
			b := a
			if rival == "another process" {
				b = beside(t, c).Object(it.Key)
			}
			held, err := a.Claim(2, 2)
			check(t, err)
			_, err = b.Claim(3, 2)
			wantErr(t, err, ErrBusy)
			before, err := b.Claim(0, largeBlocks)
			check(t, err)
			wantEqual(t, "blocks claimed before the held ones", before.Count, 2)
			before.Release(0, 2)

			check(t, held.Write(2, [][]byte{it.block(2)}, []uint32{checksum.Of(it.block(2))}))
			if claim, err := b.Claim(2, 2); claim != nil || err != nil {
				t.Fatalf("got %v, %v for a block that is there", claim, err)
			}
			held.Release(3, 1)
			check(t, storeBlocks(b, it, 0, largeBlocks))
			wantEqual(t, "blocks", hitsIn(t, a, it), largeBlocks)
		})
	}
}

func TestOpenEntryFollowsAnotherProcesssSeal(t *testing.T) {
	c, it := startRoomy(t), newItem("a", largeSize)
	reader, writer := c.Object(it.Key), beside(t, c).Object(it.Key)
	check(t, storeBlocks(reader, it, 0, 1))
	check(t, storeBlocks(writer, it, 0, 1))
	mustStore(t, beside(t, c), it)
	wantEqual(t, "blocks", hitsIn(t, reader, it), largeBlocks)
	wantEqual(t, "sealed", reader.Sealed(), true)
	if claim, err := writer.Claim(1, 1); claim != nil || err != nil {
		t.Errorf("got %v, %v for a sealed entry", claim, err)
	}
	_, entries := onDisk(t, c)
	wantEqual(t, "entries", len(entries), 1)
	wantBalanced(t, c)
}

func TestSealGivesWayToALock(t *testing.T) {
	c, it := startRoomy(t), newItem("a", largeSize)
	o := c.Object(it.Key)
	check(t, storeBlocks(o, it, 0, largeBlocks))
	other, err := c.open(it.name(partial), unix.O_RDWR)
	check(t, err)
	check(t, setLock(other, unix.F_WRLCK, 1, 1))
	wantErr(t, o.Seal(nil), ErrBusy)
	check(t, other.Close())
	check(t, o.Seal(nil))
}

func TestSealDoesNotPublishAnEntryThatReplacedItsOwn(t *testing.T) {
	for _, step := range []string{"sync", "rename"} {
		c, it := startRoomy(t), newItem("a", largeSize)
		other := beside(t, c)
		c.opts.Fail = func(call string) error {
			if call == step {
				other.Remove(it.Key)
				check(t, os.WriteFile(c.path(it.name(partial)), make([]byte, it.name(partial).lengthWithTrailer()), 0o600))
			}
			return nil
		}
		wantErr(t, store(c, it), errGone)
		if beside(t, c).Hold(it.Key) != nil {
			t.Errorf("an entry with gaps was sealed after a swap before the %s", step)
		}
	}
}

func TestHeldLedgerHangsNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, old, fresh := startRoomy(t), newItem("old", 100), newItem("fresh", largeSize).inFirstShard()
		mustStore(t, c, old, newItem("neighbour", 1).inFirstShard())
		stopped := beside(t, c).home.Load().ledger
		check(t, stopped.lock())

		wantErr(t, store(c, fresh), errLedgerHeld)
		wantCached(t, beside(t, c), old)
		report, err := Usage(t.Context(), c.opts.Dir)
		check(t, err)
		wantEqual(t, "entries", report.Entries, 2)

		check(t, setLock(stopped.file, unix.F_UNLCK, balanceByte, 1))
		mustStore(t, c, fresh)
		wantCached(t, c, fresh)
		wantBalanced(t, c)
	})
}

func TestScanInTheMiddleOfAChangeKeepsTheBalance(t *testing.T) {
	c := startRoomy(t)
	other := beside(t, c)
	c.opts.Fail = func(string) error {
		other.sweep()
		return nil
	}
	for _, it := range []item{newItem("a", 100), newItem("b", largeSize)} {
		mustStore(t, c, it)
		wantBalanced(t, c)
		c.Remove(it.Key)
		wantBalanced(t, c)
	}
}

func TestRenameInTheMiddleOfAScanKeepsTheBalance(t *testing.T) {
	c := startRoomy(t)
	var complete []*Object
	for _, identity := range []string{"a", "b"} {
		it := newItem(identity, largeSize).inFirstShard()
		complete = append(complete, c.Object(it.Key))
		check(t, storeBlocks(complete[len(complete)-1], it, 0, largeBlocks))
	}
	_, err := beside(t, c).scan(everything, func(name, *unix.Stat_t) {
		check(t, errors.Join(complete[0].Seal(nil), complete[1].Seal(nil)))
	})
	check(t, err)
	if allocated, _ := onDisk(t, c); c.Stats().Used < allocated {
		t.Errorf("the ledger counts %d bytes of %d", c.Stats().Used, allocated)
	}
}

func TestProcessesShareOneSmallCache(t *testing.T) {
	opts := Options{Dir: t.TempDir(), Limit: 6 << 20}
	var items []item
	for i := range 6 {
		items = append(items, newItem(fmt.Sprint("small", i), 300<<10), newItem(fmt.Sprint("large", i), largeSize),
			newItem(fmt.Sprint("split", i), BlockSize+9).segmented())
	}
	var users sync.WaitGroup
	var caches []*Cache
	for process := range uint64(3) {
		c, err := Open(opts)
		check(t, err)
		caches = append(caches, c)
		for user := range uint64(3) {
			users.Go(func() { useAtRandom(t, c, items, rand.New(rand.NewPCG(process, user))) })
		}
	}
	users.Wait()
	var evictions int64
	for _, c := range caches {
		c.Close()
		evictions += c.Stats().Evictions
		wantEqual(t, "damaged entries", c.Stats().Damaged, 0)
	}
	if allocated, _ := onDisk(t, caches[0]); allocated > opts.Limit || evictions == 0 {
		t.Errorf("the cache takes %d bytes after %d evictions", allocated, evictions)
	}
	report, err := Verify(t.Context(), opts.Dir)
	check(t, err)
	wantEqual(t, "damaged entries", report.Damaged, 0)
	wantBalanced(t, start(t, opts))
}

func useAtRandom(t *testing.T, c *Cache, items []item, random *rand.Rand) {
	for range 40 {
		it := items[random.IntN(len(items))]
		if hits(t, c, it) == it.blocks() {
			continue
		}
		err := store(c, it)
		if err != nil && !errors.Is(err, ErrBusy) && !errors.Is(err, ErrNoRoom) && !errors.Is(err, errGone) && !errors.Is(err, errIncomplete) {
			t.Error(err)
		}
	}
}
