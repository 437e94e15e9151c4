package fusefs

import (
	"bytes"
	"os"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

func residentBytes(t *testing.T, buffers [][]byte) (total int) {
	t.Helper()
	for _, buf := range buffers {
		pages := make([]byte, len(buf)/os.Getpagesize())
		_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&buf[0])), uintptr(len(buf)), uintptr(unsafe.Pointer(&pages[0])))
		if errno != 0 {
			t.Fatal(errno)
		}
		total += bytes.Count(pages, []byte{1}) * os.Getpagesize()
	}
	return total
}

func TestCrowdOfReadsTakesBoundedMemory(t *testing.T) {
	var counted readBuffers
	var buffers [][]byte
	fill := func(buf []byte) { copy(buf, bytes.Repeat([]byte{1}, len(buf))) }
	for range 3 * residentReadBytes / maxTransfer {
		buf, err := unix.Mmap(-1, 0, maxTransfer, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = unix.Munmap(buf) })
		_ = unix.Madvise(buf, unix.MADV_NOHUGEPAGE) // a huge page would bring its neighbours back
		fill(buf)
		counted.acquire(buf)
		buffers = append(buffers, buf)
	}
	if got := residentBytes(t, buffers); got != residentReadBytes {
		t.Errorf("reads that wait take %d bytes", got)
	}
	for _, buf := range buffers {
		fill(buf)
		counted.release(buf, true)
	}
	if got := residentBytes(t, buffers); got > residentReadBytes+maxTransfer {
		t.Errorf("reads that have been answered take %d bytes", got)
	}
}

func TestDroppingPagesSparesWhatFollowsTheBuffer(t *testing.T) {
	memory := bytes.Repeat([]byte{1}, maxTransfer)
	length := maxTransfer/2 + 100
	dropPages(memory[:length])
	if bytes.Contains(memory[length:], []byte{0}) {
		t.Error("bytes after the buffer are lost")
	}
}
