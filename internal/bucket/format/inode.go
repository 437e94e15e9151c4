package format

import (
	"encoding/binary"

	"github.com/cespare/xxhash/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// Inode returns the inode number of a name in dir. It follows from the name and the version, which
// is 0 for a directory, so no memory is needed to keep it the same.
func Inode(bucketName, dir, name string, id bucket.VersionID) uint64 {
	var hash xxhash.Digest
	hash.Reset()
	for _, part := range [...]string{bucketName, "/", dir, name} {
		_, _ = hash.WriteString(part)
	}
	var number [8]byte
	binary.LittleEndian.PutUint64(number[:], uint64(id))
	_, _ = hash.Write(number[:])
	return InodeFrom(hash.Sum64())
}

// InodeFrom makes an inode number of random bits. It is positive as a signed number, and is not the root's.
func InodeFrom(random uint64) uint64 { return max(random>>1, 2) }
