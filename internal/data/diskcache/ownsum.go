package diskcache

import (
	"encoding/binary"
	"os"

	"golang.org/x/sys/unix"
)

// If the store gives no CRC32C, an entry keeps the checksum of the bytes that were downloaded. A small entry
// ends with it. A large one must be exactly its content for passthrough, so it has an extended attribute.
const (
	ownSumSize  = 4
	ownSumXattr = "user.cistern.crc32c"
)

func (n name) endsInOwnSum() bool { return n.ownSum && n.size <= SmallSize }

// wholeLength is the length of a small or a sealed entry.
func (n name) wholeLength() int64 {
	if n.endsInOwnSum() {
		return n.size + ownSumSize
	}
	return n.size
}

func encodeOwnSum(sum uint32) []byte { return binary.LittleEndian.AppendUint32(nil, sum) }

// setOwnSum may fail, as it does on a file system without extended attributes. Verify then removes the entry.
func setOwnSum(file *os.File, sum uint32) {
	_ = withFd(file, func(fd int) error { return unix.Fsetxattr(fd, ownSumXattr, encodeOwnSum(sum), 0) })
}

// expectedSum returns the checksum that the content of a small or a sealed entry must have.
func expectedSum(file *os.File, n name) (sum uint32, err error) {
	var raw [ownSumSize]byte
	switch {
	case !n.ownSum:
		return n.crc, nil
	case n.endsInOwnSum():
		_, err = file.ReadAt(raw[:], n.size)
	default:
		err = withFd(file, func(fd int) error {
			_, err := unix.Fgetxattr(fd, ownSumXattr, raw[:])
			return err
		})
	}
	return binary.LittleEndian.Uint32(raw[:]), err
}
