package diskcache

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// verdictLife is how long the epoch policy's refusal stands for the other blocks of an entry.
const verdictLife = 2 * time.Second

// entry is one file that is stored in blocks. It opens the file when needed, again and again.
type entry struct {
	cache  *Cache
	name   name // partial or segment
	handle atomic.Pointer[handle]

	mu        sync.Mutex // serialises opening
	refusedAt time.Time
}

// current returns the open file, or nil if there is none.
func (e *entry) current() *handle {
	if h := e.handle.Load(); h != nil && !h.closed.Load() {
		return h
	}
	h, _ := e.open(false)
	return h
}

func (e *entry) open(create bool) (*handle, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if h := e.handle.Load(); h != nil && !h.closed.Load() {
		return h, nil
	}
	h := e.openSealed()
	if h == nil {
		file, err := e.cache.open(e.name, unix.O_RDWR)
		if err != nil && create {
			if err = e.admit(); err == nil {
				file, err = e.cache.create(e.name)
			}
		}
		if err != nil && create {
			return nil, err
		}
		// Another process may have sealed the entry between the two looks.
		if h = e.openSealed(); h == nil && err != nil {
			return nil, err
		} else if h == nil {
			h = newHandle(e.name, file, false)
		} else if err == nil {
			_ = file.Close()
			e.cache.remove(e.name)
		}
	}
	h.usedAt.Store(time.Now().Add(-touchGap).UnixNano())
	e.cache.handles.add(h)
	e.handle.Store(h)
	return h, nil
}

func (e *entry) admit() error {
	if time.Since(e.refusedAt) < verdictLife || !e.cache.admits(e.name) {
		e.refusedAt = time.Now()
		return ErrNoRoom
	}
	return nil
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
	h, ok := e.has(first, (off+int64(len(p))-1)/BlockSize-first+1)
	if !ok {
		return false
	}
	if _, err := h.file.ReadAt(p, off); err != nil {
		e.discard(h)
		return false
	}
	if now := time.Now().UnixNano(); now-h.usedAt.Load() >= int64(touchGap) {
		h.usedAt.Store(now)
		e.cache.touch(h.stored())
	}
	return true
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
		h, err := e.open(true)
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

// lock takes as many blocks from first as no other process holds. Byte i stands for block i.
func (h *handle) lock(first, count int64) (int64, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.sealed.Load() {
		return 0, nil
	}
	for !h.sealing && count > 0 {
		err := setLock(h.file, unix.F_WRLCK, first, count)
		if err == nil {
			h.claimed += count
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
	case st.Size != 0:
		c.discardDamaged(e.name, h.file)
		return errGone
	default:
		if err := c.reserve(c.allocation(e.name.blocks()*slotSize)+entryOverhead, e.name); err != nil {
			return err
		}
		return c.call("size", func() error { return h.file.Truncate(length) })
	}
}
