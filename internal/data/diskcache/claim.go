package diskcache

import (
	"fmt"
	"io"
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

// Write stores adjacent blocks from first, whose checksums are sums, and lets other processes at them.
func (cl *Claim) Write(first int64, blocks [][]byte, sums []uint32) error {
	first -= cl.base
	defer cl.release(first, int64(len(blocks)))
	c, h := cl.entry.cache, cl.handle
	if h.closed.Load() {
		return errGone
	}
	var bytes int64
	slots := make([]byte, 0, len(blocks)*slotSize)
	for i, data := range blocks {
		block := first + int64(i)
		if int64(len(data)) != h.name.blockLength(block) {
			return fmt.Errorf("block %d of a cache entry cannot have %d bytes", block, len(data))
		}
		slot := encodeSlot(block, sums[i])
		bytes, slots = bytes+int64(len(data)), append(slots, slot[:]...)
	}
	err := cl.writeCharged(first, blocks, c.allocation(bytes))
	if err == nil {
		err = c.call("slot", func() error { return writeAll(h.file, h.name.slotOffset(first), slots) })
	}
	if err != nil {
		return c.report(err)
	}
	for i := range blocks {
		h.markChecked(first + int64(i))
	}
	h.usedAt.Store(time.Now().UnixNano())
	c.epoch.record(h.name, bytes, false)
	return nil
}

// writeCharged writes blocks, and charges their room unless their extent has been charged.
func (cl *Claim) writeCharged(first int64, blocks [][]byte, room int64) error {
	c, h := cl.entry.cache, cl.handle
	allocated := cl.entry.allocate(h, first, int64(len(blocks)))
	if allocated {
		return c.writeBlocks(h, first, blocks)
	}
	return c.grow(growth{entry: h.name, bytes: room, lock: unix.F_RDLCK, apply: func() (effect, error) {
		return cl.fill(first, blocks, room)
	}})
}

// fill writes blocks that take room, unless their entry has been removed.
func (cl *Claim) fill(first int64, blocks [][]byte, room int64) (effect, error) {
	c, h := cl.entry.cache, cl.handle
	before, same := c.names(h.name, h.file)
	if !same {
		c.handles.close(h)
		return unchanged, errGone
	}
	err := c.writeBlocks(h, first, blocks)
	if err != nil {
		return effect{}, err
	}
	// A file that holds more than this process has checked may have had these blocks: damaged, or left without slots by a kill.
	accounted := h.checkedCount.Load()*BlockSize + c.allocation(h.name.blocks()*slotSize)
	if before.Blocks*512 <= accounted {
		return grewBy(room), nil
	}
	after, err := fstat(h.file)
	grown := cost(&after) - cost(&before)
	return effect{bytes: room, known: err == nil && grown >= room}, nil
}

// writeAll writes parts one after another from off, in one call.
func writeAll(file *os.File, off int64, parts ...[]byte) error {
	return withFd(file, func(fd int) error {
		n, err := unix.Pwritev(fd, parts, off)
		for _, part := range parts {
			n -= len(part)
		}
		if err == nil && n != 0 {
			err = io.ErrShortWrite
		}
		return err
	})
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
