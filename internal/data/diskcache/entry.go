package diskcache

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// entry is one file that is stored in blocks. It opens the file when needed, again and again.
type entry struct {
	cache    *Cache
	name     name // partial or segment
	found    func(block int64, crc uint32)
	expected *uint32 // a checksum that the name lacks, or nil
	handle   atomic.Pointer[handle]
	// preallocating says that all of the entry is about to be stored.
	preallocating atomic.Bool

	mu sync.Mutex // serialises opening
}

// isWrong reports whether content with that checksum is known not to be the entry's.
func (e *entry) isWrong(sum uint32) bool {
	if e.expected != nil {
		return sum != *e.expected
	}
	return !e.name.ownSum && sum != e.name.crc
}

// current returns the open file, or nil if there is none.
func (e *entry) current() *handle {
	if h := e.handle.Load(); h != nil && !h.closed.Load() {
		return h
	}
	h, _ := e.open(0)
	return h
}

// open makes the file, if it is missing, for a caller that has some bytes to store.
func (e *entry) open(toStore int64) (*handle, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if h := e.handle.Load(); h != nil && !h.closed.Load() {
		return h, nil
	}
	h := e.openSealed()
	if h == nil {
		var err error
		if h, err = e.openUnsealed(toStore); err != nil {
			return nil, err
		}
	}
	h.usedAt.Store(time.Now().UnixNano())
	e.cache.handles.add(h)
	e.handle.Store(h)
	return h, nil
}

func (e *entry) openUnsealed(toStore int64) (*handle, error) {
	c := e.cache
	file, err := c.open(e.name, unix.O_RDWR)
	if err != nil && toStore > 0 {
		if err = ErrNoRoom; c.admits(e.name, toStore) {
			file, err = c.create(e.name)
		}
	}
	// Another process may have sealed the entry since the first look.
	if sealed := e.openSealed(); sealed != nil {
		if err == nil {
			_ = file.Close()
			c.remove(e.name)
		}
		return sealed, nil
	}
	if err != nil {
		return nil, err
	}
	cut := isCutByOther(e.name, file)
	if cut && !c.Local() {
		err = dropStalePages(file)
		if err != nil {
			_ = file.Close()
			return nil, err
		}
	}
	h := newHandle(e.name, file, cut)
	h.cut.Store(cut)
	h.found = e.found
	return h, nil
}

func (e *entry) openSealed() *handle {
	if e.name.form != partial {
		return nil
	}
	file := e.cache.openWhole(e.name.as(whole))
	if file == nil {
		return nil
	}
	return newHandle(e.name, file, true)
}

// has reports whether count blocks from first are there and right, in the file that it returns.
func (e *entry) has(first, count int64) (*handle, bool) {
	for range 2 {
		h := e.current()
		if h == nil {
			return nil, false
		}
		ok, err := true, error(nil)
		for block := first; ok && block < first+count; block++ {
			ok, err = h.has(block)
		}
		if err == nil {
			return h, ok
		}
		if !h.busy() {
			e.cache.handles.close(h)
		}
	}
	return nil, false
}

func (e *entry) readAt(p []byte, off int64) bool {
	first := off / BlockSize
	for range 2 {
		h, ok := e.has(first, (off+int64(len(p))-1)/BlockSize-first+1)
		if !ok {
			return false
		}
		_, err := h.file.ReadAt(p, off)
		if err == nil {
			e.noteRead(h, int64(len(p)))
			return true
		}
		if !errors.Is(err, os.ErrClosed) { // a descriptor may be taken away at any time
			e.cache.noteReadError(err)
			if e.cache.Condition() != Failing {
				e.discard(h)
			}
			break
		}
	}
	return false
}

// readNow is readAt for what has been checked and lies in the page cache.
func (e *entry) readNow(p []byte, off int64) bool {
	h := e.handle.Load()
	if h == nil {
		return false
	}
	for block := off / BlockSize; block*BlockSize < off+int64(len(p)); block++ {
		if !h.isChecked(block) {
			return false
		}
	}
	read := h.readNow(p, off)
	if read {
		e.noteRead(h, int64(len(p)))
	}
	return read
}

func (e *entry) noteRead(h *handle, bytes int64) {
	e.cache.epoch.record(e.name, bytes, true)
	if now := time.Now().UnixNano(); now-h.touchedAt.Load() >= int64(touchGap) {
		h.touchedAt.Store(now)
		h.usedAt.Store(now)
		e.cache.touch(h.stored())
	}
}

// stored returns the name that the file has on disk.
func (h *handle) stored() name {
	if h.sealed.Load() {
		return h.name.as(whole)
	}
	return h.name
}

func (e *entry) discard(h *handle) {
	e.cache.discardDamaged(h.stored(), h.file)
	e.cache.handles.close(h)
}

// claim locks the first run of missing blocks among count from first. It returns no claim and no
// error if the first block is there by now.
func (e *entry) claim(first, count int64) (*Claim, error) {
	for attempt := 0; ; attempt++ {
		h, err := e.open(min(count*BlockSize, e.name.size))
		if err != nil {
			return nil, err
		}
		claim, err := e.claimIn(h, first, count)
		if !errors.Is(err, errGone) || attempt == 2 {
			return claim, err
		}
		e.cache.handles.close(h)
	}
}

func (e *entry) claimIn(h *handle, first, count int64) (*Claim, error) {
	count, err := h.lock(first, count)
	if count == 0 {
		return nil, err
	}
	claim := &Claim{entry: e, handle: h, Count: count}
	if err := e.prepare(h); err != nil {
		claim.release(first, count)
		return nil, err
	}
	missing := int64(0)
	for ; missing < count; missing++ {
		if ok, _ := h.has(first + missing); ok {
			break
		}
	}
	claim.release(first+missing, count-missing)
	if claim.Count = missing; missing == 0 {
		return nil, nil
	}
	return claim, nil
}

// lock takes as many blocks from first as nobody else holds. Byte i stands for block i.
func (h *handle) lock(first, count int64) (int64, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.sealed.Load() {
		return 0, nil
	}
	// Locks on one descriptor do not exclude each other.
	for i := int64(0); i < count; i++ {
		if _, taken := h.claimed[first+i]; taken {
			count = i
		}
	}
	for !h.sealing && count > 0 {
		err := setLock(h.file, unix.F_WRLCK, first, count)
		if err == nil {
			for block := range count {
				h.claimed[first+block] = struct{}{}
			}
			return count, nil
		}
		if !errors.Is(err, ErrBusy) {
			return 0, err
		}
		if at, found := findLock(h.file, first, count); found {
			count = at - first
		}
	}
	return 0, ErrBusy
}

// prepare makes sure that a file, in which the caller holds a lock, is still the partial entry and
// has its length. The lock keeps it from being sealed meanwhile.
func (e *entry) prepare(h *handle) error {
	c := e.cache
	e.mu.Lock()
	defer e.mu.Unlock()
	st, same := c.names(e.name, h.file)
	switch length := e.name.lengthWithTrailer(); {
	case !same:
		return errGone
	case st.Size == length:
		return nil
	case st.Size != 0, h.checkedCount.Load() > 0:
		c.discardDamaged(e.name, h.file)
		return errGone
	default:
		err := e.giveLength(h)
		if _, shared := findLock(h.file, 0, 0); err != nil && !shared && !errors.Is(err, errGone) {
			c.remove(e.name) // an empty file is not charged for, so it must not stay
		}
		return err
	}
}

// giveLength adds the trailer to an empty file, unless another process has just done so.
func (e *entry) giveLength(h *handle) error {
	c := e.cache
	bytes := c.allocation(e.name.blocks()*slotSize) + entryOverhead
	return c.grow(growth{entry: e.name, bytes: bytes, lock: unix.F_WRLCK, apply: func() (effect, error) {
		st, same := c.names(e.name, h.file)
		if !same {
			return unchanged, errGone
		}
		if st.Size != 0 {
			return unchanged, nil
		}
		err := c.call("size", h.addTrailer)
		if err != nil {
			return unchanged, err
		}
		return grewBy(bytes), nil
	}})
}

func (h *handle) addTrailer() error {
	return withFd(h.file, func(fd int) error {
		start, end := h.name.slotOffset(0), h.name.lengthWithTrailer()
		if err := unix.Ftruncate(fd, end); err != nil {
			return err
		}
		_ = unix.Fallocate(fd, 0, start, end-start) // where it works, the disk matches the charge at once
		return nil
	})
}
