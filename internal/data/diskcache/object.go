package diskcache

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// These bytes lie past the lock of any block.
const (
	// A read lock on holdByte keeps the entry from being evicted.
	holdByte = 1 << 40
	// A lock on verifiedByte says that a partial entry without a trailer is complete and right, and waits for its sync.
	verifiedByte = holdByte + 1
)

// Object is content that is not Small, stored block by block: in one entry if it can fit in the
// cache, and otherwise in segments that are evicted one by one.
type Object struct {
	cache *Cache
	key   Key
	one   *entry // nil when split
	fits  bool
	found func(block int64, crc uint32) // or nil

	mu       sync.Mutex
	segments map[int64]*entry
}

// Object returns k's place in the cache. It creates nothing.
func (c *Cache) Object(k Key) *Object {
	o := &Object{cache: c, key: k}
	if k.check != ByBlock && (c.exists(k.name(whole)) || c.exists(k.name(partial)) || c.Fits(k.size)) {
		o.one, o.fits = o.newEntry(k.name(partial), 0), true
	} else {
		o.segments, o.fits = map[int64]*entry{}, c.Fits(k.size)
	}
	return o
}

// OnFound has found told the checksum of each block that is found outside a sealed entry, before any of the block is read.
// Such a block is as it was downloaded, which may be wrong. Call it before any other method.
func (o *Object) OnFound(found func(block int64, crc uint32)) { o.found = found }

// Expect gives a seal and an adoption the content's checksum, which a key ByOwnSum lacks. Call it before any other method.
func (o *Object) Expect(crc uint32) {
	if o.one != nil {
		o.one.expected = &crc
	}
}

// newEntry takes the object's block at which the entry starts.
func (o *Object) newEntry(n name, base int64) *entry {
	return &entry{cache: o.cache, name: n, found: func(block int64, crc uint32) {
		if o.found != nil {
			o.found(base+block, crc)
		}
	}}
}

// Fits reports whether so many bytes can be in the cache at once.
func (c *Cache) Fits(bytes int64) bool {
	_, capacity := c.space()
	return bytes <= usable(capacity)
}

// usable leaves room for the cache's own files, and for what is being read.
func usable(capacity int64) int64 { return capacity - capacity/16 }

// Fits reports whether the whole object can be in the cache at once. It does not go to the disk.
func (o *Object) Fits() bool { return o.fits }

// locate returns the entry that holds block, and the object's block at which that entry starts.
func (o *Object) locate(block int64) (e *entry, base int64) {
	if o.one != nil {
		return o.one, 0
	}
	index := block / segmentBlocks
	o.mu.Lock()
	defer o.mu.Unlock()
	if e = o.segments[index]; e == nil {
		e = o.newEntry(o.key.segment(index), index*segmentBlocks)
		o.segments[index] = e
	}
	return e, index * segmentBlocks
}

// ReadAt fills p, which must end within the object, and reports whether all of it was cached.
func (o *Object) ReadAt(p []byte, off int64) bool { return o.read(p, off, (*entry).readAt) }

// ReadNow is ReadAt for what the kernel has in memory. It never waits for the disk.
func (o *Object) ReadNow(p []byte, off int64) bool { return o.read(p, off, (*entry).readNow) }

func (o *Object) read(p []byte, off int64, from func(*entry, []byte, int64) bool) bool {
	if off < 0 || int64(len(p)) > o.key.size-off {
		return false
	}
	for len(p) > 0 {
		e, base := o.locate(off / BlockSize)
		inner := off - base*BlockSize
		n := min(int64(len(p)), e.name.size-inner)
		if !from(e, p[:n], inner) {
			return false
		}
		p, off = p[n:], off+n
	}
	return true
}

// Has reports whether the block is cached and undamaged.
func (o *Object) Has(block int64) bool {
	e, base := o.locate(block)
	_, ok := e.has(block-base, 1)
	return ok
}

// Claim takes up to count missing blocks from first. It returns ErrBusy while another process holds
// the first, and no claim and no error if that block is there by now.
func (o *Object) Claim(first, count int64) (*Claim, error) {
	e, base := o.locate(first)
	claim, err := e.claim(first-base, min(count, base+e.name.blocks()-first))
	if claim != nil {
		claim.base = base
	}
	return claim, o.cache.report(err)
}

// Sealed reports whether the entry is known to be whole. It does not go to the disk.
func (o *Object) Sealed() bool {
	h := o.openHandle()
	return h != nil && h.sealed.Load()
}

// Sealable reports whether this process has seen every block of an entry that is not sealed.
func (o *Object) Sealable() bool {
	h := o.openHandle()
	return h != nil && !h.sealed.Load() && h.checkedCount.Load() == h.name.blocks()
}

func (o *Object) openHandle() *handle {
	if o.one != nil {
		if h := o.one.handle.Load(); h != nil && !h.closed.Load() {
			return h
		}
	}
	return nil
}

// Seal verifies a Sealable object and makes it durable. After ErrCorrupt it is no longer cached.
// If onHoldable is set, Hold works from that call on, in every process. The sync begins when it returns.
func (o *Object) Seal(onHoldable func()) error {
	if o.one == nil {
		return errIncomplete
	}
	return o.cache.report(o.one.seal(onHoldable))
}

// CanHold reports whether Hold is known to work. It does not go to the disk.
func (o *Object) CanHold() bool {
	h := o.openHandle()
	return h != nil && (h.sealed.Load() || h.cut.Load())
}

// Hold is Cache.Hold, which also works while the entry waits for its sync.
func (o *Object) Hold() *os.File {
	h := o.openHandle()
	if h == nil || !h.cut.Load() {
		return o.cache.Hold(o.key)
	}
	file, err := o.cache.open(h.name, unix.O_RDWR)
	if err != nil {
		return o.cache.Hold(o.key)
	}
	_, stillVerified := o.cache.names(h.name, h.file)
	_, same := o.cache.names(h.name, file)
	if !stillVerified || !same {
		_ = file.Close()
		return o.cache.Hold(o.key)
	}
	_ = setLock(file, unix.F_RDLCK, holdByte, 1) // without it the entry is merely evicted early
	return file
}

// Hold returns a file of exactly k's content, or nil. The entry is not evicted while that is open.
// A small entry is never synced, so it cannot be handed out unread.
func (c *Cache) Hold(k Key) *os.File {
	if k.Small() {
		return nil
	}
	n := k.name(whole)
	file := c.openWhole(n)
	if file == nil {
		return nil
	}
	works := c.deviceWorks(n)
	if !works {
		_ = file.Close()
		return nil
	}
	_ = setLock(file, unix.F_RDLCK, holdByte, 1) // without it the entry is merely evicted early
	c.touch(n)
	c.epoch.record(n, n.size, true)
	return file
}

// eachName visits every file that may hold part of k, with the matching file of other.
// The whole entry comes last, so that one which is sealed meanwhile is not missed.
func (k Key) eachName(other Key, visit func(own, other name)) {
	if !k.Small() {
		visit(k.name(partial), other.name(partial))
		for i := range k.segments() {
			visit(k.segment(i), other.segment(i))
		}
	}
	visit(k.name(whole), other.name(whole))
}

// Remove drops all that is cached of k.
func (c *Cache) Remove(k Key) { k.eachName(k, func(n, _ name) { c.remove(n) }) }

// Move files what is cached of from under to, which is another key of the same content.
// If the entry was waiting for its sync, the caller must call finishSeal, which waits for the disk. Otherwise that is nil.
func (c *Cache) Move(from, to Key) (finishSeal func()) {
	if from == to {
		return nil
	}
	from.eachName(to, func(source, target name) {
		if source.ownSum != target.ownSum { // nothing has compared the content with the store's checksum
			c.remove(source)
			return
		}
		if st, err := c.stat(source); err == nil && st.Size > 0 && c.makeShard(target) == nil {
			if source.form == partial {
				finishSeal = c.takeOverSeal(source, target)
			}
			_ = c.move(source, target)
			c.handles.closeID(target.id)
			c.handles.closeID(source.id)
		}
	})
	return finishSeal
}

// Cached returns how many bytes of k are stored, without verifying them.
func (c *Cache) Cached(k Key) (bytes int64) {
	if st, err := c.stat(k.name(whole)); err == nil && st.Size >= k.size {
		return k.size
	}
	k.eachName(k, func(n, _ name) {
		if n.form != whole {
			bytes += c.present(n)
		}
	})
	return min(bytes, k.size)
}

func (c *Cache) present(n name) (bytes int64) {
	file, err := c.open(n, unix.O_RDONLY)
	if err != nil {
		return 0
	}
	defer file.Close()
	if isCutByOther(n, file) {
		return n.size
	}
	h := handle{name: n, file: file}
	for block := range n.blocks() {
		if _, present, _ := h.slot(block); present {
			bytes += n.blockLength(block)
		}
	}
	return bytes
}

// Known reports whether this process has already found the block cached. It does not go to the disk.
func (o *Object) Known(block int64) bool {
	e, base := o.locate(block)
	h := e.handle.Load()
	return h != nil && !h.closed.Load() && h.isChecked(block-base)
}
