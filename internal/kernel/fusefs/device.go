package fusefs

import (
	"os"
	"slices"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/kernel/proc"
)

// cloneRequest is FUSE_DEV_IOC_CLONE, which is _IOR(229, 0, uint32_t).
const cloneRequest = 0x8004e500

func isDevice(fd int) bool {
	var st unix.Stat_t
	err := unix.Fstat(fd, &st)
	return err == nil && st.Rdev == unix.Mkdev(10, 229)
}

// openDevices returns this process's descriptors of /dev/fuse, which is how go-fuse's can be found.
func openDevices() []int {
	return slices.DeleteFunc(proc.OwnDescriptors(), func(fd int) bool { return !isDevice(fd) })
}

// newDevice returns the descriptor that is not among others, or -1.
func newDevice(others []int) int {
	for _, fd := range openDevices() {
		if !slices.Contains(others, fd) {
			return fd
		}
	}
	return -1
}

// duplicate returns nil if it fails.
func duplicate(fd int) *os.File {
	copied, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	return os.NewFile(uintptr(copied), device)
}

// shareDevice returns another descriptor of fd's connection, or nil. For a kernel that cannot resend requests, it makes
// a clone. When a clone's last copy is closed, the kernel fails the requests that a dead server had read through it.
func (fs *fileSystem) shareDevice(fd int) *os.File {
	if fs.offers(fuse.CAP_HAS_RESEND) {
		return duplicate(fd)
	}
	clone, err := unix.Open(device, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return duplicate(fd)
	}
	err = unix.IoctlSetPointerInt(clone, cloneRequest, fd)
	if err != nil {
		_ = unix.Close(clone)
		return duplicate(fd)
	}
	return os.NewFile(uintptr(clone), device)
}
