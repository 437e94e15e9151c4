// Package snapshot writes and reads the saved listing of one tree of a bucket. A snapshot is sorted and
// cut into blocks, so a reader takes the time and memory of only the parts that it visits.
//
// A snapshot is data from outside, and every length in it is checked. docs/snapshots.md describes the file.
//
// Locks: keptBlock.lock is held while that block is read. The caches' own locks are held across no read.
package snapshot

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	magic   = "CISTSNAP"
	version = 1

	headerBytes  = len(magic) + 4
	trailerBytes = 8 + 4 + len(magic)

	// A block ends once it has reached either of these.
	blockObjects = 1024
	blockBytes   = 128 << 10
	// These bound a block and the index, packed or not. The index of 100 million objects takes about 8 MiB.
	maxBlockBytes = 1 << 20
	maxIndexBytes = 256 << 20
	// maxMetadataBytes is far more than the service allows an object.
	maxMetadataBytes = 64 << 10
)

// These errors say why a file is refused.
var (
	ErrForeign = errors.New("not a snapshot")
	ErrNewer   = errors.New("made by a newer version of Cistern")
	ErrCut     = errors.New("cut short")
	ErrDamaged = errors.New("damaged")
)

// Info describes a snapshot.
type Info struct {
	// ID follows from the bucket's name and the objects, so two snapshots of an unchanged tree share it.
	ID           string    `json:"id"`
	Bucket       string    `json:"bucket"`
	Prefix       string    `json:"prefix"` // It has the form "" or "a/b/".
	Hierarchical bool      `json:"hierarchical"`
	Created      time.Time `json:"created"`
	Objects      int64     `json:"objects"`
	Bytes        int64     `json:"bytes"`
}

// The library fails only for options that are out of range.

func newCompressor() *zstd.Encoder {
	encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithEncoderCRC(false), zstd.WithWindowSize(maxBlockBytes))
	return encoder
}

func newDecompressor(limit uint64) *zstd.Decoder {
	decoder, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(limit), zstd.WithDecoderConcurrency(1))
	return decoder
}

func appendText(to []byte, text string) []byte {
	return append(binary.AppendUvarint(to, uint64(len(text))), text...)
}

// appendRecord writes o as it differs from the object before it in its block, which is zero for the first.
func appendRecord(to []byte, o, before *bucket.Object) []byte {
	shared := 0
	for shared < min(len(o.Name), len(before.Name)) && o.Name[shared] == before.Name[shared] {
		shared++
	}
	to = appendText(binary.AppendUvarint(to, uint64(shared)), o.Name[shared:])
	to = binary.AppendUvarint(to, uint64(o.Size))
	to = binary.AppendVarint(to, int64(o.VersionID-before.VersionID))
	to = binary.AppendVarint(to, o.Updated.UnixMicro()-int64(o.VersionID)) // Cloud Storage's version IDs are such times, so this is small.
	flags := uint64(len(o.Metadata)) << 1
	if !o.HasCRC32C() {
		to = binary.AppendUvarint(to, flags)
	} else {
		to = binary.LittleEndian.AppendUint32(binary.AppendUvarint(to, flags|1), o.Checksum)
	}
	if len(o.Metadata) == 0 {
		return to
	}
	for _, key := range slices.Sorted(maps.Keys(o.Metadata)) {
		to = appendText(appendText(to, key), o.Metadata[key])
	}
	return to
}

// parser takes values from the start of some bytes. Once a value is missing, bad is set and all later values are zero.
type parser struct {
	rest []byte
	bad  bool
}

func (p *parser) fail() { p.rest, p.bad = nil, true }

func (p *parser) number(limit uint64) uint64 {
	value, length := binary.Uvarint(p.rest)
	if length <= 0 || value > limit {
		p.fail()
		return 0
	}
	p.rest = p.rest[length:]
	return value
}

func (p *parser) signed() int64 {
	value, length := binary.Varint(p.rest)
	if length <= 0 {
		p.fail()
		return 0
	}
	p.rest = p.rest[length:]
	return value
}

func (p *parser) bytes(length uint64) (taken []byte) {
	if length > uint64(len(p.rest)) {
		p.fail()
		return nil
	}
	taken, p.rest = p.rest[:length], p.rest[length:]
	return taken
}

func (p *parser) text(limit uint64) []byte { return p.bytes(p.number(limit)) }

func (p *parser) checksum() uint32 {
	raw := p.bytes(4)
	if p.bad {
		return 0
	}
	return binary.LittleEndian.Uint32(raw)
}

func (p *parser) record(before *bucket.Object) (o bucket.Object) {
	shared := p.number(uint64(len(before.Name)))
	o.Name = before.Name[:shared] + string(p.text(bucket.MaxNameBytes-shared))
	o.Size = int64(p.number(bucket.MaxObjectBytes))
	o.VersionID = before.VersionID + bucket.VersionID(p.signed())
	o.Updated = time.UnixMicro(int64(o.VersionID) + p.signed()).UTC()
	flags := p.number(2*maxMetadataBytes + 1)
	if flags&1 != 0 {
		o.Checksum, o.ChecksumKind = p.checksum(), bucket.CRC32C
	}
	for keys := flags >> 1; keys > 0 && !p.bad; keys-- {
		if o.Metadata == nil {
			o.Metadata = map[string]string{}
		}
		key := string(p.text(maxMetadataBytes))
		o.Metadata[key] = string(p.text(maxMetadataBytes))
	}
	return o
}

// parseBlock returns at least one object, in rising order.
func parseBlock(raw []byte) ([]bucket.Object, error) {
	p, objects := parser{rest: raw}, make([]bucket.Object, 0, blockObjects)
	for before := new(bucket.Object); len(objects) == 0 || len(p.rest) > 0; before = &objects[len(objects)-1] {
		o := p.record(before)
		if p.bad || o.Name <= before.Name || o.VersionID == 0 || len(objects) == blockObjects {
			return nil, fmt.Errorf("%w: a block cannot be read", ErrDamaged)
		}
		objects = append(objects, o)
	}
	return objects, nil
}
