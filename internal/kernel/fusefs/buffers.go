package fusefs

import (
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// residentReadBytes is how much the buffers of the reads under way may take before their pages are given back.
const residentReadBytes = 16 << 20

// readBuffers bounds the memory that go-fuse allocates for replies. It gives each read a buffer of up to a megabyte,
// which one that waits for the bucket never uses. The number of reads cannot be limited instead: those that wait
// would then delay the ones that the cache can answer.
type readBuffers struct{ bytes atomic.Int64 }

// replyBuffers counts for the whole process, whose memory it is.
var replyBuffers readBuffers

// acquire is called before a read, and release after its reply has been sent.
func (b *readBuffers) acquire(buf []byte) {
	total := b.bytes.Add(int64(len(buf)))
	if total > residentReadBytes {
		dropPages(buf)
	}
}

func (b *readBuffers) release(buf []byte, written bool) {
	others := b.bytes.Add(-int64(len(buf)))
	if written && others > residentReadBytes {
		dropPages(buf)
	}
}

// dropPages turns the whole pages of buf into zeros that take no memory.
func dropPages(buf []byte) {
	pages := buf[:len(buf)-len(buf)%os.Getpagesize()]
	_ = unix.Madvise(pages, unix.MADV_DONTNEED) // it refuses a buffer that does not start at a page, which only a small one does
}
