package diskcache

import (
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

const (
	maxHandles = 512
	idleHandle = 30 * time.Second
	touchGap   = 250 * time.Millisecond
)

var scratchBlocks = sync.Pool{New: func() any { return new([BlockSize]byte) }}

// handle is an open entry that is stored in blocks, with what this process has verified of it.
type handle struct {
	name   name // as partial or segment, even once sealed
	file   *os.File
	raw    syscall.RawConn // of file
	sealed atomic.Bool
	cut    atomic.Bool // it is verified and has no trailer, but may not be synced yet
	closed atomic.Bool

	found        func(block int64, crc uint32) // told of a block that has passed its check; may be nil
	checked      []atomic.Uint64
	checkedCount atomic.Int64
	usedAt       atomic.Int64
	touchedAt    atomic.Int64

	extents extents
	writers atomic.Int32 // that are in a plain write, or about to choose

	mu      sync.Mutex         // orders claims with the seal, since their locks share one descriptor
	claimed map[int64]struct{} // blocks
	sealing bool
}

func newHandle(n name, file *os.File, sealed bool) *handle {
	h := &handle{name: n, file: file}
	h.raw, _ = file.SyscallConn() // it fails only for a nil file
	h.sealed.Store(sealed)
	if !sealed {
		h.checked = make([]atomic.Uint64, (n.blocks()+63)/64)
		h.claimed = map[int64]struct{}{}
	}
	return h
}

func (h *handle) isChecked(block int64) bool {
	return h.sealed.Load() || h.checked[block/64].Load()&(1<<(block%64)) != 0
}

func (h *handle) markChecked(block int64) {
	if bit := uint64(1) << (block % 64); h.checked[block/64].Or(bit)&bit == 0 {
		h.checkedCount.Add(1)
	}
}

// slot returns errGone if the file has no trailer: it is sealed by now, or truncated.
func (h *handle) slot(block int64) (crc uint32, present bool, err error) {
	var slot [slotSize]byte
	if _, err := h.file.ReadAt(slot[:], h.name.slotOffset(block)); errors.Is(err, io.EOF) {
		if st, err := fstat(h.file); err == nil && st.Size == 0 && st.Nlink > 0 {
			return 0, false, nil // a claim is about to give it its length
		}
		return 0, false, errGone
	} else if err != nil {
		return 0, false, err
	}
	crc, present = decodeSlot(block, slot)
	return crc, present, nil
}

// has reports whether the block is there and right. It reads the block the first time it is asked.
func (h *handle) has(block int64) (bool, error) {
	if h.isChecked(block) {
		return true, nil
	}
	crc, present, err := h.slot(block)
	if !present {
		return false, err
	}
	scratch := scratchBlocks.Get().(*[BlockSize]byte)
	defer scratchBlocks.Put(scratch)
	data := scratch[:h.name.blockLength(block)]
	if _, err := h.file.ReadAt(data, block*BlockSize); err != nil || checksum.Of(data) != crc {
		return false, err
	}
	if h.found != nil {
		h.found(block, crc)
	}
	h.markChecked(block)
	return true, nil
}

// nowRead is a read that does not wait. It is pooled, so that a hit allocates nothing.
type nowRead struct {
	parts [1][]byte
	off   int64
	got   int
	call  func(fd uintptr)
}

var nowReads = sync.Pool{New: func() any {
	r := new(nowRead)
	r.call = func(fd uintptr) { r.got, _ = unix.Preadv2(int(fd), r.parts[:], r.off, unix.RWF_NOWAIT) }
	return r
}}

func (h *handle) readNow(p []byte, off int64) bool {
	r := nowReads.Get().(*nowRead)
	defer nowReads.Put(r)
	r.parts[0], r.off = p, off
	err := h.raw.Control(r.call)
	r.parts[0] = nil
	return err == nil && r.got == len(p)
}

func (h *handle) busy() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.claimed) > 0 || h.sealing
}

// expendable is true of an evicted file too: it takes space for as long as it is open.
func (h *handle) expendable() bool {
	return !linked(h.file) || time.Now().UnixNano()-h.usedAt.Load() > int64(idleHandle) && !h.busy()
}

// handles bounds the descriptors that entries hold.
type handles struct {
	limit int
	mu    sync.Mutex
	open  map[*handle]struct{}
}

func (s *handles) add(h *handle) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open == nil {
		s.open = map[*handle]struct{}{}
	}
	for len(s.open) >= s.limit {
		var oldest *handle
		for other := range s.open {
			if (oldest == nil || other.usedAt.Load() < oldest.usedAt.Load()) && !other.busy() {
				oldest = other
			}
		}
		if oldest == nil {
			break
		}
		s.closeLocked(oldest)
	}
	s.open[h] = struct{}{}
}

func (s *handles) close(h *handle) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closeLocked(h)
}

func (s *handles) closeID(entry id) { s.closeIf(func(h *handle) bool { return h.name.id == entry }) }

func (s *handles) closeIf(unwanted func(*handle) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for h := range s.open {
		if unwanted(h) {
			s.closeLocked(h)
		}
	}
}

// closeLocked is safe beside reads: an os.File stays open until they return.
func (s *handles) closeLocked(h *handle) {
	delete(s.open, h)
	h.closed.Store(true)
	_ = h.file.Close()
}
