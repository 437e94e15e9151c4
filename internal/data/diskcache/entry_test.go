package diskcache

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

func TestEntriesSurviveARestart(t *testing.T) {
	for _, size := range []int{1, 4096, SmallSize, SmallSize + 1, 5 * BlockSize} {
		for _, it := range []item{newItem("a", size), newItem("a", size).withoutChecksum(), newItem("a", size).segmented()} {
			t.Run(fmt.Sprint(size, " bytes, check ", it.check), func(t *testing.T) {
				c := startRoomy(t)
				wantHits(t, c, it, 0)
				mustStore(t, c, it)
				wantCached(t, c, it)
				wantBalanced(t, c)
				c = restart(t, c)
				wantCached(t, c, it)
				wantEqual(t, "cached bytes", c.Cached(it.Key), it.size)
				wantHits(t, c, newItem("b", size), 0)
				c.Remove(it.Key)
				wantHits(t, c, it, 0)
				wantBalanced(t, c)
			})
		}
	}
}

func TestEntriesWithoutAStoreChecksumAreCheckedByTheirOwn(t *testing.T) {
	c := startRoomy(t)
	small, large := newItem("small", 100).withoutChecksum(), newItem("large", largeSize).withoutChecksum()
	mustStore(t, c, small, large)
	held := c.Hold(large.Key)
	content, err := io.ReadAll(held)
	check(t, errors.Join(err, held.Close()))
	wantEqual(t, "the held file is the content", bytes.Equal(content, large.data), true)
	report, err := Verify(t.Context(), c.opts.Dir)
	check(t, err)
	wantEqual(t, "damaged entries", report.Damaged, 0)

	flipByte(t, c.path(small.name(whole)), 5)
	flipByte(t, c.path(large.name(whole)), 5)
	wantHits(t, c, small, 0)
	report, err = Verify(t.Context(), c.opts.Dir)
	check(t, err)
	wantEqual(t, "damaged entries", report.Damaged, 2)
}

func TestEmptyContentNeedsNoFile(t *testing.T) {
	c, it := startRoomy(t), newItem("a", 0)
	mustStore(t, c, it)
	_, entries := onDisk(t, c)
	wantEqual(t, "entries", len(entries), 0)
	wantEqual(t, "served", c.ReadSmall(it.Key), true)
}

func TestSmallEntryInParts(t *testing.T) {
	c, it := startRoomy(t), newItem("a", BlockSize+5)
	head, tail := make([]byte, BlockSize), make([]byte, 5)
	claim, err := c.ClaimSmall(it.Key, head, tail)
	check(t, err)
	check(t, claim.Write(it.block(0), it.block(1)))
	if !c.ReadSmall(it.Key, head, tail) || !bytes.Equal(append(head, tail...), it.data) {
		t.Error("the parts do not hold the content")
	}
	if c.Hold(it.Key) != nil {
		t.Error("an entry that was never synced is handed out unread")
	}
}

func TestPartialEntryResumesAfterARestart(t *testing.T) {
	c, it := startRoomy(t), newItem("a", largeSize)
	check(t, storeBlocks(c.Object(it.Key), it, 2, 4))
	wantBalanced(t, c)
	c = restart(t, c)
	wantEqual(t, "cached bytes", c.Cached(it.Key), 2*BlockSize)
	o := c.Object(it.Key)
	wantEqual(t, "known before it is read", o.Known(2), false)
	wantEqual(t, "blocks", hitsIn(t, o, it), 2)
	wantEqual(t, "known once read", o.Known(2), true)
	wantEqual(t, "a read into a gap", o.ReadAt(make([]byte, 2), 4*BlockSize-1), false)
	wantErr(t, o.Seal(nil), errIncomplete)

	claim, err := o.Claim(0, largeBlocks)
	check(t, err)
	wantEqual(t, "blocks claimed before the cached ones", claim.Count, 2)
	claim.Release(0, 2)
	check(t, storeBlocks(o, it, 0, largeBlocks))
	wantEqual(t, "sealable", o.Sealable(), true)
	check(t, o.Seal(nil))
	wantEqual(t, "sealed", o.Sealed(), true)
	wantBalanced(t, c)

	file := c.Hold(it.Key)
	got, err := io.ReadAll(file)
	check(t, err)
	check(t, file.Close())
	wantEqual(t, "the sealed file is the content", bytes.Equal(got, it.data), true)
}

func TestReadAcrossSegments(t *testing.T) {
	c, it := startRoomy(t), newItem("a", segmentSize+BlockSize+7).segmented()
	o := c.Object(it.Key)
	check(t, storeBlocks(o, it, segmentBlocks-1, it.blocks()))
	off := int64(segmentSize - 3)
	got := make([]byte, it.size-off)
	if !o.ReadAt(got, off) || !bytes.Equal(got, it.data[off:]) {
		t.Error("the range was not served")
	}
	wantEqual(t, "a read past the end", o.ReadAt(got, off+1), false)
	wantErr(t, o.Seal(nil), errIncomplete)
	wantBalanced(t, c)
}

func TestBlockOfTheWrongLengthIsRefused(t *testing.T) {
	c, it := startRoomy(t), newItem("a", largeSize)
	claim, err := c.Object(it.Key).Claim(largeBlocks-1, 1)
	check(t, err)
	if claim.Write(largeBlocks-1, [][]byte{it.block(0)}, []uint32{checksum.Of(it.block(0))}) == nil {
		t.Error("a block was written over the trailer")
	}
}

func TestSealFindsDamageInTransit(t *testing.T) {
	c, log := startLogged(t, Options{Dir: t.TempDir(), Limit: roomy})
	it := newItem("a", largeSize)
	it.data[BlockSize]++
	wantErr(t, store(c, it), ErrCorrupt)
	wantHits(t, c, it, 0)
	wantEqual(t, "damaged", c.Stats().Damaged, 1)
	wantEqual(t, "warnings about the disk", log.String(), "")
	wantBalanced(t, c)
}

func TestDamageIsAMissAndIsRepaired(t *testing.T) {
	small, large := newItem("a", 5000), newItem("a", largeSize)
	flip := func(off int64) func(*testing.T, string) {
		return func(t *testing.T, path string) { flipByte(t, path, off) }
	}
	cut := func(length int64) func(*testing.T, string) {
		return func(t *testing.T, path string) { check(t, os.Truncate(path, length)) }
	}
	part, seg := large.name(partial), large.segment(0)
	for title, tc := range map[string]struct {
		it     item
		file   name
		damage func(*testing.T, string)
		left   int64
	}{
		"small flipped":     {small, small.name(whole), flip(4999), 0},
		"small truncated":   {small, small.name(whole), cut(4096), 0},
		"small emptied":     {small, small.name(whole), cut(0), 0},
		"block flipped":     {large, part, flip(BlockSize), largeBlocks - 1},
		"checksum flipped":  {large, part, flip(part.slotOffset(2)), largeBlocks - 1},
		"mark flipped":      {large, part, flip(part.slotOffset(2) + 5), largeBlocks - 1},
		"trailer truncated": {large, part, cut(part.slotOffset(1)), 1},
		"partial truncated": {large, part, cut(BlockSize), 0},
		"partial emptied":   {large, part, cut(0), 0},
		"segment flipped":   {large.segmented(), seg, flip(0), largeBlocks - 1},
		"segment truncated": {large.segmented(), seg, cut(largeSize), 0},
		"sealed truncated":  {large, large.name(whole), cut(largeSize - 1), 0},
		"sealed extended":   {large, large.name(whole), cut(largeSize + 1), 0},
		"half sealed and flipped": {large, large.name(whole), func(t *testing.T, path string) {
			cut(part.lengthWithTrailer())(t, path)
			flipByte(t, path, 0)
		}, 0},
	} {
		t.Run(title, func(t *testing.T) {
			c := startRoomy(t)
			if tc.file.form == whole {
				mustStore(t, c, tc.it)
			} else {
				check(t, storeBlocks(c.Object(tc.it.Key), tc.it, 0, largeBlocks))
			}
			tc.damage(t, c.path(tc.file))
			c = restart(t, c)
			wantHits(t, c, tc.it, tc.left)
			mustStore(t, c, tc.it)
			c = restart(t, c)
			wantCached(t, c, tc.it)
			wantBalanced(t, c)
		})
	}
}

func TestEntryEmptiedWhileOpenIsNotServedAsZeros(t *testing.T) {
	c, it := startRoomy(t), newItem("a", largeSize)
	o := c.Object(it.Key)
	check(t, storeBlocks(o, it, 0, 2))
	check(t, os.Truncate(c.path(it.name(partial)), 0))
	check(t, storeBlocks(o, it, 2, 3))
	wantEqual(t, "blocks", hitsIn(t, o, it), 1)
}

func TestMoveCarriesEveryForm(t *testing.T) {
	c := startRoomy(t)
	half := newItem("partial", largeSize)
	check(t, storeBlocks(c.Object(half.Key), half, 0, 2))
	items := []item{newItem("small", 10), newItem("sealed", largeSize), newItem("split", largeSize).segmented()}
	mustStore(t, c, items...)
	for i, from := range append(items, half) {
		want := hits(t, c, from)
		to := item{NewKey(fmt.Sprint(i), from.size, from.crc, from.check), from.data}
		if from.Small() {
			mustStore(t, c, to)
		}
		c.Move(from.Key, to.Key)
		c.Move(to.Key, to.Key)
		wantHits(t, c, from, 0)
		wantHits(t, c, to, want)
		wantBalanced(t, c)
	}
}

func TestDescriptorsAreBounded(t *testing.T) {
	descriptors := func() int {
		open, err := os.ReadDir("/proc/self/fd")
		check(t, err)
		return len(open)
	}
	dir := t.TempDir()
	before := descriptors()
	c := start(t, Options{Dir: dir, Limit: roomy})
	first := newItem("first", 10).segmented()
	o := c.Object(first.Key)
	check(t, storeBlocks(o, first, 0, 1))
	for i := range maxHandles + 100 {
		mustStore(t, c, newItem(fmt.Sprint(i), 10).segmented())
	}
	if extra := descriptors() - before; extra > maxHandles+2+maxSpareFiles {
		t.Errorf("%d descriptors are open", extra)
	}
	wantEqual(t, "blocks of an entry that was closed", hitsIn(t, o, first), 1)
	c.Close()
	if extra := descriptors() - before; extra > 0 {
		t.Errorf("%d descriptors outlive the cache", extra)
	}
}

func TestExpectedChecksumGuardsAnEntryWithItsOwnSum(t *testing.T) {
	for wrongBy, want := range map[uint32]error{0: nil, 1: ErrCorrupt} {
		c, it := startRoomy(t), newItem("a", largeSize)
		o := c.Object(NewKey("a", it.size, 0, ByOwnSum))
		o.Expect(it.crc + wrongBy)
		path := filepath.Join(t.TempDir(), "spool")
		check(t, os.WriteFile(path, it.data, 0o600))
		adoption, err := o.PrepareAdoption(t.Context(), path)
		wantErr(t, err, want)
		if adoption != nil {
			adoption.Close()
		}
		check(t, storeBlocks(o, it, 0, it.blocks()))
		wantErr(t, o.Seal(nil), want)
	}
}
