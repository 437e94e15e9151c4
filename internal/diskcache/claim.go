package diskcache

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Claim is the right to store Count blocks, from the one that was asked for. Each of them must be
// passed to Write or Release once, from any goroutine.
type Claim struct {
	Count int64

	entry  *entry
	handle *handle
	base   int64 // the object's block at which the entry starts
}

// Write stores one block, whose checksum is crc, and lets other processes at it.
func (cl *Claim) Write(block int64, data []byte, crc uint32) error {
	block -= cl.base
	defer cl.release(block, 1)
	c, h := cl.entry.cache, cl.handle
	if h.closed.Load() {
		return errGone
	}
	if int64(len(data)) != h.name.blockLength(block) {
		return fmt.Errorf("block %d of a cache entry cannot have %d bytes", block, len(data))
	}
	err := c.spend(c.allocation(int64(len(data))), h.name, func() error {
		return c.call("write", func() error { return h.writeAt(data, block*BlockSize) })
	})
	if err != nil {
		return c.report(err)
	}
	slot := encodeSlot(block, crc)
	if err := c.call("slot", func() error { return h.writeAt(slot[:], h.name.slotOffset(block)) }); err != nil {
		return c.report(err)
	}
	h.markChecked(block)
	h.usedAt.Store(time.Now().UnixNano())
	c.epoch.record(h.name, int64(len(data)), false)
	return nil
}

func (h *handle) writeAt(data []byte, off int64) error {
	_, err := h.file.WriteAt(data, off)
	if errors.Is(err, os.ErrClosed) {
		return errGone
	}
	return err
}

// Release gives up count blocks from first.
func (cl *Claim) Release(first, count int64) { cl.release(first-cl.base, count) }

func (cl *Claim) release(first, count int64) {
	if count == 0 {
		return
	}
	h := cl.handle
	h.mu.Lock()
	defer h.mu.Unlock()
	_ = setLock(h.file, unix.F_UNLCK, first, count)
	for block := range count {
		delete(h.claimed, first+block)
	}
}
