package diskcache

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

// seal turns a complete partial entry into a whole one, which is trusted without being read.
// Sync, rename and cut come in that order, so that every state in between is a valid entry.
//
// If onCut is set, the cut comes first, so that the file can be held without a wait for the sync. A crash
// before the rename then costs the entry.
func (e *entry) seal(onCut func()) error {
	c := e.cache
	h, complete := e.has(0, e.name.blocks())
	if !complete {
		return errIncomplete
	}
	err := h.startSeal()
	if errors.Is(err, ErrBusy) && !h.busy() && isCutByOther(e.name, h.file) {
		c.handles.close(h)
		e.current() // it finds the entry verified
		return nil
	}
	if err != nil || h.sealed.Load() {
		return err
	}
	defer h.endSeal()
	_, same := c.names(e.name, h.file)
	sum, err := h.joinedChecksum()
	if err == nil && e.isWrong(sum) {
		e.discard(h)
		return ErrCorrupt
	}
	if !same || errors.Is(err, errGone) {
		c.handles.close(h)
		return errGone
	}
	if err != nil {
		return err
	}
	if e.name.ownSum {
		setOwnSum(h.file, sum)
	}
	if onCut != nil {
		_ = setLock(h.file, unix.F_RDLCK, verifiedByte, 1) // without it other processes merely wait for the sync
		err = c.cutTrailer(e.name, h.file)
		if err != nil {
			return err
		}
		h.cut.Store(true)
		onCut()
	}
	err = e.syncAndRename(h)
	if err != nil {
		return err
	}
	h.sealed.Store(true)
	if onCut != nil {
		return nil
	}
	return c.cutTrailer(e.name.as(whole), h.file)
}

// syncAndRename gives a verified partial entry the name of a whole one.
func (e *entry) syncAndRename(h *handle) error {
	c := e.cache
	if err := c.call("sync", func() error { return withFd(h.file, unix.Fdatasync) }); err != nil {
		e.discard(h) // the kernel has marked the pages clean, so a second sync would prove nothing
		return err
	}
	// An eviction does not wait for the lock, and the name may be a newer, emptier file's by now.
	if _, same := c.names(e.name, h.file); !same {
		return errGone
	}
	if err := c.rename(e.name, e.name.as(whole)); err != nil {
		return err
	}
	if _, same := c.names(e.name.as(whole), h.file); !same {
		c.remove(e.name.as(whole))
		return errGone
	}
	return nil
}

// takeOverSeal keeps an entry that waits for its sync verified while it moves, since its sealer knows only the old name.
// The function that it returns ends the seal under the new name. It is nil for any other entry.
func (c *Cache) takeOverSeal(from, to name) (finish func()) {
	file, err := c.open(from, unix.O_RDWR)
	if err != nil {
		return nil
	}
	if isCutByOther(from, file) {
		err = setLock(file, unix.F_RDLCK, verifiedByte, 1)
		if err == nil {
			return func() {
				defer file.Close()
				moved := entry{cache: c, name: to}
				_ = c.report(moved.syncAndRename(newHandle(to, file, false)))
			}
		}
	}
	_ = file.Close()
	return nil
}

// isCutByOther reports whether another descriptor has verified and cut a partial entry, and is yet to sync it.
// The lock is the proof, since it ends with its process, and so with any crash that could lose the data.
func isCutByOther(n name, file *os.File) bool {
	st, err := fstat(file)
	if err != nil || n.form != partial || st.Size != n.size {
		return false
	}
	_, locked := findLock(file, verifiedByte, 1)
	return locked
}

// cutTrailer cuts the file that was opened as n.
func (c *Cache) cutTrailer(n name, file *os.File) error {
	return c.alter(n, func() (effect, error) {
		before, same := c.names(n, file)
		err := c.call("cut", func() error { return file.Truncate(n.size) })
		after, statErr := fstat(file)
		if !same || statErr != nil {
			return effect{}, err
		}
		return grewBy(cost(&after) - cost(&before)), err
	})
}

func (h *handle) startSeal() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.sealed.Load() {
		return nil
	}
	if len(h.claimed) > 0 || h.sealing {
		return ErrBusy
	}
	err := setLock(h.file, unix.F_WRLCK, 0, h.name.blocks())
	h.sealing = err == nil
	return err
}

func (h *handle) endSeal() {
	h.mu.Lock()
	defer h.mu.Unlock()
	_ = setLock(h.file, unix.F_UNLCK, 0, 0)
	h.sealing = false
}

func (h *handle) joinedChecksum() (sum uint32, err error) {
	slots := make([]byte, h.name.blocks()*slotSize)
	_, err = h.file.ReadAt(slots, h.name.slotOffset(0))
	if errors.Is(err, io.EOF) {
		return 0, errGone
	}
	if err != nil {
		return 0, err
	}
	for block := range h.name.blocks() {
		crc, present := decodeSlot(block, [slotSize]byte(slots[block*slotSize:]))
		if !present {
			return 0, errIncomplete
		}
		sum = checksum.Join(sum, crc, h.name.blockLength(block))
	}
	return sum, nil
}

// openWhole opens a sealed entry, or returns nil. One that still has its trailer was left in the
// middle of a seal: it is verified before it is cut, since its rename may have taken the wrong file.
func (c *Cache) openWhole(n name) *os.File {
	file, err := c.open(n, unix.O_RDWR)
	if err != nil {
		return nil
	}
	if !c.Local() && dropStalePages(file) != nil {
		_ = file.Close()
		return nil
	}
	st, err := fstat(file)
	if err == nil && st.Size == n.size {
		return file
	}
	if err == nil && st.Size == n.lengthWithTrailer() && matches(file, n) && c.cutTrailer(n, file) == nil {
		return file
	}
	c.discardDamaged(n, file)
	_ = file.Close()
	return nil
}

// dropStalePages is for NFS. A client that has had the entry open for writing may still hold pages from
// before another machine filled them, and only a lock makes it drop those.
func dropStalePages(file *os.File) error {
	err := setLock(file, unix.F_RDLCK, holdByte, 1)
	if err != nil {
		return err
	}
	return setLock(file, unix.F_UNLCK, holdByte, 1)
}

// matches reads the whole content and compares it with its checksum.
func matches(file *os.File, n name) bool {
	want, err := expectedSum(file, n)
	if err != nil {
		return false
	}
	scratch := scratchBlocks.Get().(*[BlockSize]byte)
	defer scratchBlocks.Put(scratch)
	var sum uint32
	for block := range n.blocks() {
		data := scratch[:n.blockLength(block)]
		if _, err := file.ReadAt(data, block*BlockSize); err != nil {
			return false
		}
		sum = checksum.Extend(sum, data)
	}
	return sum == want
}
