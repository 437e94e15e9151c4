package fusefs

import (
	"encoding/binary"
	"os"
	"slices"
	"strconv"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/namespace"
)

// The methods here implement namespace.Kernel. They fail only for what the kernel has dropped already.

func (fs *fileSystem) DropEntry(parent namespace.ID, name string) {
	fs.server.EntryNotify(uint64(parent), name)
}

func (fs *fileSystem) DropContent(id namespace.ID) { fs.server.InodeNotify(uint64(id), 0, 0) }

// ExpireEntry writes the notification itself, since go-fuse cannot set its flag. It needs Linux 6.2.
func (fs *fileSystem) ExpireEntry(parent namespace.ID, name string) {
	if fs.device == nil || fs.server.KernelSettings().Flags64()&fuse.CAP_HAS_EXPIRE_ONLY == 0 {
		return
	}
	var head struct {
		fuse.OutHeader
		fuse.NotifyInvalEntryOut
	}
	head.OutHeader = fuse.OutHeader{Length: uint32(binary.Size(head) + len(name) + 1), Status: -fuse.NOTIFY_INVAL_ENTRY}
	head.NotifyInvalEntryOut = fuse.NotifyInvalEntryOut{Parent: uint64(parent), NameLen: uint32(len(name)), Flags: fuse.EXPIRE_ONLY}
	message, _ := binary.Append(nil, binary.NativeEndian, head)
	_, _ = fs.device.Write(append(append(message, name...), 0))
}

func isDevice(fd int) bool {
	var st unix.Stat_t
	return unix.Fstat(fd, &st) == nil && st.Rdev == unix.Mkdev(10, 229)
}

// openDevices returns this process's descriptors of /dev/fuse, which is how go-fuse's can be found.
func openDevices() (fds []int) {
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, e := range entries {
		if fd, _ := strconv.Atoi(e.Name()); isDevice(fd) {
			fds = append(fds, fd)
		}
	}
	return fds
}

// copyDevice returns a copy of the descriptor that is not among others, or nil.
func copyDevice(others []int) *os.File {
	for _, fd := range openDevices() {
		if !slices.Contains(others, fd) {
			if fd, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0); err == nil {
				return os.NewFile(uintptr(fd), device)
			}
		}
	}
	return nil
}
