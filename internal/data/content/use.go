package content

import (
	"hash/maphash"
	"sync/atomic"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

// maxUnreadFiles bounds the files of one table shard whose prefetched bytes can still be counted as used.
const maxUnreadFiles = (1 << 20) / tableShards

// use counts what has become of one file's bytes.
type use struct {
	served atomic.Int64 // of a large file, from the first read that a download has served
	unread atomic.Int64 // downloaded before they were asked for, and not read since
}

func (f *file) noteUnasked(bytes int64) {
	f.store.prefetched.Add(bytes)
	f.use.unread.Add(bytes)
}

// noteUsed never counts more than was prefetched, however often that is read.
func (f *file) noteUsed(bytes int64) {
	for unread := f.use.unread.Load(); unread > 0; unread = f.use.unread.Load() {
		used := min(unread, bytes)
		taken := f.use.unread.CompareAndSwap(unread, unread-used)
		if taken {
			f.store.prefetchUsed.Add(used)
			return
		}
	}
}

func (f *file) noteServed(bytes int64, fromDisk bool) {
	cachedEarlier := fromDisk && f.use.unread.Load() == 0 && f.use.served.Load() == 0
	if fromDisk {
		f.noteUsed(bytes)
	}
	if cachedEarlier || f.Small() || f.use.served.Load() >= f.Size {
		return
	}
	notify, half := f.store.opts.OnMostlyRead, f.Size/2
	served := f.use.served.Add(bytes)
	if notify != nil && served > half && served-bytes <= half {
		notify(f.Object)
	}
}

// Served returns how much readers have taken of an object that has just been downloaded. A small one counts whole.
func (o *Object) Served() int64 {
	if o.Small() {
		return o.Size
	}
	f := o.Bucket.store.open(o)
	defer f.close()
	return min(f.use.served.Load(), o.Size)
}

// unreadFiles keeps use.unread for files that have left the table. Its shard's lock guards it.
type unreadFiles struct{ bytes *simplelru.LRU[uint64, int64] }

func newUnreadFiles() unreadFiles {
	bytes, _ := simplelru.NewLRU[uint64, int64](maxUnreadFiles, nil) // it fails only for a size below 1
	return unreadFiles{bytes}
}

func (u unreadFiles) put(k diskcache.Key, bytes int64) {
	if bytes > 0 {
		u.bytes.Add(maphash.Comparable(tableSeed, k), bytes)
	}
}

func (u unreadFiles) take(k diskcache.Key) int64 {
	hash := maphash.Comparable(tableSeed, k)
	bytes, _ := u.bytes.Peek(hash)
	u.bytes.Remove(hash)
	return bytes
}
