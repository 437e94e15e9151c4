package diskcache

import "encoding/binary"

const (
	slotSize     = 8
	trailerAlign = 4096
	slotMagic    = 0x9e3779b9
)

func (n name) blocks() int64 { return (n.size + BlockSize - 1) / BlockSize }

func (n name) blockLength(block int64) int64 { return min(BlockSize, n.size-block*BlockSize) }

func (n name) slotOffset(block int64) int64 {
	return (n.size+trailerAlign-1)/trailerAlign*trailerAlign + block*slotSize
}

// lengthWithTrailer is the length of a partial entry or a segment.
func (n name) lengthWithTrailer() int64 { return n.slotOffset(n.blocks()) }

// A slot holds its block's CRC32C, then a mark that a hole, a torn write or another block's slot lacks.
func encodeSlot(block int64, crc uint32) (slot [slotSize]byte) {
	binary.LittleEndian.PutUint32(slot[:], crc)
	binary.LittleEndian.PutUint32(slot[4:], (crc^slotMagic^uint32(block)<<1)|1)
	return slot
}

func decodeSlot(block int64, slot [slotSize]byte) (crc uint32, present bool) {
	crc = binary.LittleEndian.Uint32(slot[:])
	return crc, slot == encodeSlot(block, crc)
}
