package diskcache

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"strconv"
	"strings"
)

// Sizes that are part of the format.
const (
	BlockSize = 128 << 10
	// SmallSize is the most that is checked whole at every read, and so needs no trailer and no sync.
	SmallSize = 1 << 20

	segmentBlocks = 64
	segmentSize   = segmentBlocks * BlockSize
	formatDir     = "v1"
	maxSize       = 1 << 50
)

type id [16]byte

// Check says what a complete entry is checked against.
type Check uint8

// The checks.
const (
	// ByStoreSum is for content whose CRC32C the store gives.
	ByStoreSum Check = iota
	// ByOwnSum is for content of which it gives none. The entry keeps the checksum of what was downloaded.
	ByOwnSum
	// ByBlock is for an object that may still grow. It is kept in segments, and never sealed.
	ByBlock
)

// Key names immutable content.
type Key struct {
	id    id
	size  int64
	crc   uint32
	check Check
}

// NewKey makes the key of the content that identity stands for. Only ByStoreSum uses crc.
func NewKey(identity string, size int64, crc uint32, check Check) Key {
	sum := sha256.Sum256([]byte(identity))
	if check != ByStoreSum {
		crc = 0
	}
	return Key{id: id(sum[:16]), size: size, crc: crc, check: check}
}

// Small reports whether the content is stored by ReadSmall and ClaimSmall instead of an Object.
func (k Key) Small() bool { return k.check != ByBlock && k.size <= SmallSize }

func (k Key) name(f form) name {
	return name{id: k.id, size: k.size, crc: k.crc, ownSum: k.check == ByOwnSum, form: f}
}

func (k Key) segments() int64 { return (k.size + segmentSize - 1) / segmentSize }

func (k Key) segment(index int64) name {
	sum := sha256.Sum256(binary.BigEndian.AppendUint64(k.id[:], uint64(index)))
	return name{id: id(sum[:16]), size: min(segmentSize, k.size-index*segmentSize), form: segment}
}

type form uint8

const (
	whole   form = iota // exactly the content
	partial             // has a trailer; becomes whole when sealed
	segment             // always has a trailer, since it is never sealed
)

var suffixes = [...]string{whole: "", partial: ".part", segment: ".seg"}

// name is a file of the cache. It holds size and checksum, so a file can be verified on its own.
type name struct {
	id     id
	size   int64
	crc    uint32
	ownSum bool // the file has the checksum, and its name has ownSumMark in place of crc
	form   form
}

const ownSumMark = "own"

func (n name) as(f form) name { n.form = f; return n }

func (n name) shardIndex() int { return int(n.id[0]) }

func (n name) shard() string { return shardName(n.shardIndex()) }

func shardName(index int) string { return hex.EncodeToString([]byte{byte(index)}) }

func (n name) String() string {
	b := hex.AppendEncode(make([]byte, 0, 64), n.id[:])
	b = strconv.AppendInt(append(b, '-'), n.size, 10)
	if n.ownSum {
		return string(b) + "-" + ownSumMark + suffixes[n.form]
	}
	var crc [4]byte
	binary.BigEndian.PutUint32(crc[:], n.crc)
	return string(append(hex.AppendEncode(append(b, '-'), crc[:]), suffixes[n.form]...))
}

// parseName accepts only what String makes, so that no other file is ever counted or removed.
func parseName(text string) (n name, ok bool) {
	rest := text
	for _, f := range []form{partial, segment} {
		if stem, found := strings.CutSuffix(text, suffixes[f]); found {
			rest, n.form = stem, f
		}
	}
	digits, rest, _ := strings.Cut(rest, "-")
	size, crc, _ := strings.Cut(rest, "-")
	raw, _ := hex.DecodeString(digits)
	copy(n.id[:], raw)
	n.size, _ = strconv.ParseInt(size, 10, 64)
	sum, _ := strconv.ParseUint(crc, 16, 32)
	n.crc, n.ownSum = uint32(sum), crc == ownSumMark
	return n, n.size > 0 && n.size <= maxSize && n.String() == text
}
