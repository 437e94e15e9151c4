package diskcache

import (
	"bytes"
	"encoding/binary"
	"math"
	"os"
	"strings"
	"testing"
)

func FuzzSlot(f *testing.F) {
	valid := encodeSlot(3, 0xdeadbeef)
	f.Add(uint32(3), binary.LittleEndian.Uint64(valid[:]))
	f.Add(uint32(0), uint64(0))
	f.Add(uint32(0), uint64(slotMagic))
	f.Add(uint32(math.MaxUint32), uint64(math.MaxUint64))
	f.Fuzz(func(t *testing.T, index uint32, bits uint64) {
		block, slot := int64(index), [slotSize]byte(binary.LittleEndian.AppendUint64(nil, bits))
		crc, present := decodeSlot(block, slot)
		if present && bits>>32 == 0 {
			t.Error("a hole counts as a mark")
		}
		if got, ok := decodeSlot(block, encodeSlot(block, crc)); !ok || got != crc {
			t.Errorf("%08x reads back as %08x, %v", crc, got, ok)
		}
		if _, ok := decodeSlot(block+1, slot); ok && present {
			t.Error("one slot serves two blocks")
		}
	})
}

// FuzzTrailer puts anything at all after a segment's first block, which is intact, and its second,
// which was never written.
func FuzzTrailer(f *testing.F) {
	it := newItem("a", BlockSize+10).segmented()
	first := encodeSlot(0, newItem("a", BlockSize).crc)
	f.Add(append(first[:], make([]byte, slotSize)...))
	f.Add(append(first[:], first[:]...))
	f.Add(first[:3])
	f.Add(bytes.Repeat([]byte{0xff}, 100))
	f.Fuzz(func(t *testing.T, trailer []byte) {
		c, n := startRoomy(t), it.segment(0)
		check(t, c.makeShard(n))
		content := make([]byte, n.slotOffset(0))
		copy(content, it.block(0))
		check(t, os.WriteFile(c.path(n), append(content, trailer...), 0o600))
		hits(t, c, it)
		mustStore(t, c, it)
		hits(t, c, it)
		mustStore(t, c, it)
		wantCached(t, c, it)
	})
}

func FuzzName(f *testing.F) {
	k := NewKey("a", largeSize, 0xabc, ByStoreSum)
	for _, n := range []name{k.name(whole), k.name(partial), k.segment(0)} {
		f.Add(n.String())
		f.Add(strings.ToUpper(n.String()))
		f.Add(strings.Replace(n.String(), "-", "-+", 1))
		f.Add(n.String() + ".part.seg")
	}
	f.Add("../" + ledgerName)
	f.Fuzz(func(t *testing.T, text string) {
		n, ok := parseName(text)
		if !ok {
			return
		}
		if n.String() != text || strings.Contains(text, "/") || !strings.HasPrefix(text, n.shard()) {
			t.Errorf("%q is taken for %q", text, n)
		}
		if n.size <= 0 || n.lengthWithTrailer() <= n.size || n.blocks() >= holdByte {
			t.Errorf("%q has the impossible size %d", text, n.size)
		}
	})
}

func FuzzLedger(f *testing.F) {
	for _, t := range []totals{{}, {charged: maxCharged, freed: 5}, {charged: 1, freed: 5}, {charged: -1, freed: -9}} {
		f.Add(t.appendTo(nil), uint32(4096))
		f.Add((&balance{totals: t, overhead: t.freed}).appendTo(nil), uint32(1))
	}
	f.Add([]byte(totalsMagic), uint32(math.MaxUint32))
	f.Fuzz(func(t *testing.T, raw []byte, counted uint32) {
		var b balance
		intact := b.decode(raw)
		if intact && !bytes.Equal(b.appendTo(nil), raw) || b.used() < 0 || b.sum() < 0 {
			t.Errorf("%x reads as %+v, %v", raw, b, intact)
		}
		b.grow(b.sum() - b.used())
		b.correct(3, int64(counted))
		wantEqual(t, "the accounts add up after a count", b.itemised(), true)
	})
}
