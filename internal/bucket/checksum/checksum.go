// Package checksum computes CRC32C, and joins the checksums of parts without their data.
package checksum

import (
	"hash/crc32"
	"io"
)

var table = crc32.MakeTable(crc32.Castagnoli)

// Of returns the CRC32C of data.
func Of(data []byte) uint32 { return crc32.Checksum(data, table) }

// Extend returns the CRC32C of the bytes behind sum followed by data.
func Extend(sum uint32, data []byte) uint32 { return crc32.Update(sum, table, data) }

// Join returns the CRC32C of two adjacent parts.
func Join(first, second uint32, secondLength int64) uint32 {
	return Shift(first, secondLength) ^ second
}

// Shift returns what a part contributes to the checksum of a whole in which n bytes follow it.
// The whole's checksum is the XOR of its parts' contributions, in any order.
func Shift(sum uint32, n int64) uint32 {
	for bit := 0; n > 0; bit, n = bit+1, n>>1 {
		if n&1 != 0 {
			sum = multiply(sum, bytePowers[bit])
		}
	}
	return sum
}

// bytePowers[i] is x to the power of 8·2^i. As in the CRC itself, the top bit stands for x^0.
var bytePowers = func() (powers [63]uint32) {
	powers[0] = 1 << (31 - 8)
	for i := 1; i < len(powers); i++ {
		powers[i] = multiply(powers[i-1], powers[i-1])
	}
	return powers
}()

// multiply multiplies two polynomials modulo Castagnoli's.
func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		product ^= b & -(a >> 31)
		b = b>>1 ^ crc32.Castagnoli&-(b&1)
	}
	return product
}

// OfReader returns the checksum of all that r yields.
func OfReader(r io.Reader) (uint32, error) {
	sum := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	_, err := io.CopyBuffer(sum, r, make([]byte, 256<<10))
	return sum.Sum32(), err
}
