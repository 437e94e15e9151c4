package snapshot

import (
	"bufio"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"hash"
	"io"
	"strings"

	"github.com/klauspost/compress/zstd"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

const idBytes = 16

// Writer makes one snapshot. It keeps one block, and the index.
type Writer struct {
	out        *bufio.Writer // It remembers its first error, so Flush reports that.
	info       Info
	digest     hash.Hash
	compressor *zstd.Encoder
	index      []byte
	block      []byte
	packed     []byte
	count      int // This many objects are in block.
	last       bucket.Object
	written    int64
}

// NewWriter starts a snapshot of the tree that info names.
func NewWriter(to io.Writer, info Info) *Writer {
	w := &Writer{out: bufio.NewWriterSize(to, 1<<20), info: info, digest: sha256.New(), compressor: newCompressor()}
	w.info.Objects, w.info.Bytes = 0, 0
	w.digest.Write(appendText(appendText(nil, info.Bucket), info.Prefix))
	_ = w.write(binary.LittleEndian.AppendUint32([]byte(magic), version))
	return w
}

func (w *Writer) write(data []byte) error {
	w.written += int64(len(data))
	_, err := w.out.Write(data)
	return err
}

// Add takes the objects in the order of their names.
func (w *Writer) Add(o *bucket.Object) error {
	metadata := 0
	for key, value := range o.Metadata {
		metadata += 1 + len(key) + len(value)
	}
	switch {
	case o.Name <= w.last.Name || !strings.HasPrefix(o.Name, w.info.Prefix):
		return fmt.Errorf("the object %q comes out of order, or twice", o.Name)
	case len(o.Name) > bucket.MaxNameBytes || o.Size < 0 || o.Size > bucket.MaxObjectBytes || o.VersionID == 0 || metadata > maxMetadataBytes:
		return fmt.Errorf("the object %q has no version, or is beyond the service's limits", o.Name)
	}
	before := &w.last
	if w.count == 0 {
		before, w.index = new(bucket.Object), appendText(w.index, o.Name)
	}
	w.block = appendRecord(w.block, o, before)
	w.last = *o
	w.count++
	w.info.Objects++
	w.info.Bytes += o.Size
	if w.count < blockObjects && len(w.block) < blockBytes {
		return nil
	}
	return w.endBlock()
}

// Progress returns what has been added so far.
func (w *Writer) Progress() Info { return w.info }

func (w *Writer) endBlock() error {
	w.digest.Write(w.block)
	w.packed = w.compressor.EncodeAll(w.block, w.packed[:0])
	w.index = binary.LittleEndian.AppendUint32(binary.AppendUvarint(w.index, uint64(len(w.packed))), checksum.Of(w.packed))
	w.block, w.count = w.block[:0], 0
	if len(w.index) > maxIndexBytes-maxBlockBytes {
		return fmt.Errorf("the tree is too large for one snapshot after %d objects; take one of each part", w.info.Objects)
	}
	return w.write(w.packed)
}

// Finish writes the rest. A file without it is refused as cut short.
func (w *Writer) Finish() (Info, error) {
	if w.count > 0 {
		err := w.endBlock()
		if err != nil {
			return Info{}, err
		}
	}
	w.info.ID = hex.EncodeToString(w.digest.Sum(nil)[:idBytes])
	described, err := json.Marshal(w.info)
	if err != nil {
		return Info{}, err
	}
	packed := w.compressor.EncodeAll(append(appendText(nil, string(described)), w.index...), nil)
	trailer := binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint64(nil, uint64(w.written)), checksum.Of(packed))
	_ = w.write(packed)
	_ = w.write(append(trailer, magic...))
	return w.info, w.out.Flush()
}
