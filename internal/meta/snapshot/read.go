package snapshot

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"slices"
	"sort"
	"strings"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/klauspost/compress/zstd"
	"golang.org/x/sync/semaphore"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

// keptBlocks is how many blocks are cached, which is enough for as many threads that each work in their own directory.
const keptBlocks = 64

// Snapshot is an open snapshot. It is safe for concurrent use, and its errors name its file.
type Snapshot struct {
	Info
	file         File
	decompressor *zstd.Decoder
	blocks       []blockInfo
	kept         *lru.Cache[int, *keptBlock]
}

// keptBlock is read once, though the listings of neighbouring directories ask for it at the same time.
type keptBlock struct {
	lock    *semaphore.Weighted // It guards objects. If the reader that holds it is interrupted, the next one reads the block.
	objects []bucket.Object
}

type blockInfo struct {
	first  string
	offset int64
	length uint32
	sum    uint32
}

// Open reads the index. The blocks are checked as they are read, or by Verify.
func Open(ctx context.Context, file File) (*Snapshot, error) {
	s := &Snapshot{file: file, decompressor: newDecompressor(maxBlockBytes)}
	s.kept, _ = lru.New[int, *keptBlock](keptBlocks) // It fails only for a size below 1.
	err := s.checkHeader(ctx)
	if err == nil {
		err = s.readIndex(ctx)
	}
	if err != nil {
		return nil, s.named(err)
	}
	return s, nil
}

func (s *Snapshot) named(err error) error { return fmt.Errorf("the snapshot %s: %w", s.file.Name, err) }

func (s *Snapshot) read(ctx context.Context, off, length int64) ([]byte, error) {
	data := make([]byte, length)
	return data, s.file.ReadAt(ctx, data, off)
}

func (s *Snapshot) checkHeader(ctx context.Context) error {
	header, err := s.read(ctx, 0, min(int64(headerBytes), s.file.Size))
	switch {
	case err != nil:
		return err
	case !strings.HasPrefix(magic, string(header[:min(len(header), len(magic))])):
		return ErrForeign
	case s.file.Size < int64(headerBytes+trailerBytes):
		return ErrCut
	}
	switch found := binary.LittleEndian.Uint32(header[len(magic):]); {
	case found > version:
		return fmt.Errorf("%w, in format %d; this one reads format %d", ErrNewer, found, version)
	case found == 0:
		return fmt.Errorf("%w: it has no format number", ErrDamaged)
	}
	return nil
}

func (s *Snapshot) readIndex(ctx context.Context) error {
	end := s.file.Size - int64(trailerBytes)
	trailer, err := s.read(ctx, end, int64(trailerBytes))
	if err != nil {
		return err
	}
	if !strings.HasSuffix(string(trailer), magic) {
		return fmt.Errorf("%w, or its end is damaged", ErrCut)
	}
	damaged := fmt.Errorf("%w: its index cannot be read", ErrDamaged)
	start := int64(binary.LittleEndian.Uint64(trailer))
	if start < int64(headerBytes) || start > end || end-start > maxIndexBytes {
		return damaged
	}
	packed, err := s.read(ctx, start, end-start)
	if err != nil {
		return err
	}
	if checksum.Of(packed) != binary.LittleEndian.Uint32(trailer[8:]) {
		return damaged
	}
	raw, err := newDecompressor(maxIndexBytes).DecodeAll(packed, nil)
	if err != nil {
		return damaged
	}
	valid := s.parseIndex(raw, start)
	if !valid {
		return damaged
	}
	return nil
}

// parseIndex requires that the blocks fill the file up to end.
func (s *Snapshot) parseIndex(raw []byte, end int64) (valid bool) {
	p := parser{rest: raw}
	err := json.Unmarshal(p.text(maxBlockBytes), &s.Info)
	if err != nil || s.Prefix != "" && !strings.HasSuffix(s.Prefix, "/") {
		return false
	}
	offset, last := int64(headerBytes), ""
	for len(p.rest) > 0 {
		b := blockInfo{first: string(p.text(bucket.MaxNameBytes)), offset: offset, length: uint32(p.number(maxBlockBytes)), sum: p.checksum()}
		offset += int64(b.length)
		if p.bad || b.first <= last || b.length == 0 || offset > end || !strings.HasPrefix(b.first, s.Prefix) {
			return false
		}
		s.blocks, last = append(s.blocks, b), b.first
	}
	return offset == end
}

func (s *Snapshot) readPacked(ctx context.Context, index int) ([]byte, error) {
	b := &s.blocks[index]
	packed, err := s.read(ctx, b.offset, int64(b.length))
	if err == nil && checksum.Of(packed) != b.sum {
		err = fmt.Errorf("%w: the block at byte %d does not match its checksum", ErrDamaged, b.offset)
	}
	return packed, err
}

// Verify checks every block against its checksum.
func (s *Snapshot) Verify(ctx context.Context) error {
	for i := range s.blocks {
		_, err := s.readPacked(ctx, i)
		if err != nil {
			return s.named(err)
		}
	}
	return nil
}

func (s *Snapshot) readBlock(ctx context.Context, index int) ([]bucket.Object, error) {
	packed, err := s.readPacked(ctx, index)
	if err != nil {
		return nil, s.named(err)
	}
	raw, err := s.decompressor.DecodeAll(packed, nil)
	if err != nil {
		return nil, s.named(fmt.Errorf("%w: %w", ErrDamaged, err))
	}
	objects, err := parseBlock(raw)
	if err != nil {
		return nil, s.named(err)
	}
	last := objects[len(objects)-1].Name
	if objects[0].Name != s.blocks[index].first || !strings.HasPrefix(last, s.Prefix) || index+1 < len(s.blocks) && last >= s.blocks[index+1].first {
		return nil, s.named(fmt.Errorf("%w: a block does not agree with the index", ErrDamaged))
	}
	return objects, nil
}

// readAndKeep is readBlock for a block that may well be wanted again.
func (s *Snapshot) readAndKeep(ctx context.Context, index int) ([]bucket.Object, error) {
	b, kept := s.kept.Get(index)
	if !kept {
		b = &keptBlock{lock: semaphore.NewWeighted(1)}
		earlier, raced, _ := s.kept.PeekOrAdd(index, b)
		if raced {
			b = earlier
		}
	}
	err := b.lock.Acquire(ctx, 1)
	if err != nil {
		return nil, context.Cause(ctx)
	}
	defer b.lock.Release(1)
	if b.objects == nil {
		b.objects, err = s.readBlock(ctx, index)
	}
	return b.objects, err
}

// Cursor goes through a snapshot's objects in order.
type Cursor struct {
	snapshot *Snapshot
	block    func(ctx context.Context, index int) ([]bucket.Object, error)
	next     int // This block follows the one that rest came from.
	rest     []bucket.Object
	from     string
}

// Scan returns a cursor at the first object, for one pass.
func (s *Snapshot) Scan() *Cursor { return &Cursor{snapshot: s, block: s.readBlock} }

// Seek makes Next go on with the first object whose name is not before from. It only goes forward.
func (c *Cursor) Seek(from string) {
	blocks := c.snapshot.blocks
	holder := sort.Search(len(blocks), func(i int) bool { return blocks[i].first > from }) - 1
	if holder >= c.next {
		c.next, c.rest = holder, nil
	}
	c.from = from
}

// Next returns nil at the end. The object must not be changed.
func (c *Cursor) Next(ctx context.Context) (o *bucket.Object, err error) {
	for {
		if len(c.rest) > 0 && c.rest[0].Name < c.from {
			skipped, _ := slices.BinarySearchFunc(c.rest, c.from, func(o bucket.Object, name string) int { return strings.Compare(o.Name, name) })
			c.rest = c.rest[skipped:]
		}
		if len(c.rest) > 0 {
			o, c.rest = &c.rest[0], c.rest[1:]
			return o, nil
		}
		if c.next == len(c.snapshot.blocks) {
			return nil, nil
		}
		c.rest, err = c.block(ctx, c.next)
		if err != nil {
			return nil, err
		}
		c.next++
	}
}

// Each visits the objects whose names start with prefix.
func (s *Snapshot) Each(ctx context.Context, prefix string, visit func(*bucket.Object) error) error {
	c := s.Scan()
	c.Seek(prefix)
	for {
		o, err := c.Next(ctx)
		if o == nil || !strings.HasPrefix(o.Name, prefix) {
			return err
		}
		err = visit(o)
		if err != nil {
			return err
		}
	}
}
