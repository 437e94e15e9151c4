package diskcache

import (
	"sync"

	"golang.org/x/sys/unix"
)

// extentBlocks is how much is allocated at a time. A whole file at once could have to evict for longer than
// callDeadline, and would waste all of that room if its load failed.
const extentBlocks = (64 << 20) / BlockSize

// zfsMagic is the type that statfs gives for ZFS.
const zfsMagic = 0x2fc12fc1

// extents is the parts of a file that this process has allocated and charged in advance.
type extents struct {
	mu        sync.Mutex // held across an allocation
	allocated map[int64]bool
	bytes     int64
	refused   bool // by the file system or the ledger, so each write is charged by itself
}

// Preallocate says whether all of the object is about to be stored. Its space is then allocated and charged in
// large extents, which spares each write the ledger and the file system's own accounting.
func (o *Object) Preallocate(on bool) {
	// On tmpfs an allocation is most of a write's work, and only one core could do it. NFS reports it late.
	// ZFS only pretends, which addExtent cannot see in a file that already has an extent's worth of blocks.
	if o.one != nil && o.cache.Local() && !o.cache.InMemory() && o.cache.home.Load().fsType != zfsMagic {
		o.one.preallocating.Store(on)
	}
}

// allocate reports whether the blocks lie in extents that have been charged.
func (e *entry) allocate(h *handle, first, count int64) (allocated bool) {
	x := &h.extents
	x.mu.Lock()
	defer x.mu.Unlock()
	for index := first / extentBlocks; index*extentBlocks < first+count; index++ {
		if x.allocated[index] {
			continue
		}
		if x.refused || !e.preallocating.Load() {
			return false
		}
		x.refused = !e.addExtent(h, index)
		if x.refused {
			return false
		}
	}
	return true
}

// addExtent requires h.extents.mu.
func (e *entry) addExtent(h *handle, index int64) (added bool) {
	c, x := e.cache, &h.extents
	start := index * extentBlocks * BlockSize
	length := c.allocation(min(extentBlocks*BlockSize, h.name.size-start))
	st, err := fstat(h.file)
	if err != nil {
		return false
	}
	// Another process, or an earlier load, may have allocated most of the file.
	most := min(length, max(c.allocation(h.name.lengthWithTrailer())-st.Blocks*512, 0))
	err = c.grow(growth{entry: h.name, bytes: most, lock: unix.F_WRLCK, apply: func() (effect, error) {
		before, same := c.names(h.name, h.file)
		if !same {
			return unchanged, errGone
		}
		err := c.call("allocate", func() error {
			return withFd(h.file, func(fd int) error { return unix.Fallocate(fd, unix.FALLOC_FL_KEEP_SIZE, start, length) })
		})
		var statErr error
		st, statErr = fstat(h.file)
		if statErr != nil {
			return effect{}, statErr
		}
		return grewBy(cost(&st) - cost(&before)), err
	}})
	if err != nil || st.Blocks*512 < x.bytes+length { // ZFS reports success, and allocates nothing
		return false
	}
	if x.allocated == nil {
		x.allocated = map[int64]bool{}
	}
	x.allocated[index] = true
	x.bytes += length
	return true
}
