package diskcache

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"

	"golang.org/x/sys/unix"
)

const (
	coresPerWriter = 2
	maxWriters     = 16
)

// Writers returns how many calls of Claim.Write to one entry can make progress at once.
//
// Linux allows one write to a file at a time. A mapping takes no such lock, but a page fault on a disk that hangs
// would stop the whole process, so only tmpfs is written through one.
func (c *Cache) Writers() int {
	if !c.InMemory() {
		return 1
	}
	return min(max(runtime.GOMAXPROCS(0)/coresPerWriter, 1), maxWriters)
}

// writeBlocks prefers a plain write, which takes half the processor time of a mapping.
func (c *Cache) writeBlocks(h *handle, first int64, blocks [][]byte) error {
	writers := h.writers.Add(1)
	if writers > 1 && c.InMemory() {
		h.writers.Add(-1)
		return c.call("write", func() error { return writeMapped(h.file, first*BlockSize, blocks) })
	}
	defer h.writers.Add(-1)
	return c.call("write", func() error { return writeAll(h.file, first*BlockSize, blocks...) })
}

// writeMapped writes parts one after another from off, which is a multiple of the page size.
func writeMapped(file *os.File, off int64, parts [][]byte) error {
	length := 0
	for _, part := range parts {
		length += len(part)
	}
	var mapped []byte
	err := withFd(file, func(fd int) (err error) {
		mapped, err = unix.Mmap(fd, off, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		return err
	})
	if err != nil {
		return err
	}
	err = copyParts(mapped, parts)
	return errors.Join(err, unix.Munmap(mapped))
}

// copyParts turns the fault of a full file system, or of a truncated file, into an error.
func copyParts(mapped []byte, parts [][]byte) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if fault := recover(); fault != nil {
			err = fmt.Errorf("the cache's file system is full, or an entry was truncated: %v", fault)
		}
	}()
	for _, part := range parts {
		mapped = mapped[copy(mapped, part):]
	}
	return nil
}
