package fusefs

import (
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

// cloneRequest is FUSE_DEV_IOC_CLONE, which is _IOR(229, 0, uint32_t).
const cloneRequest = 0x8004e500

func isDevice(fd int) bool {
	var st unix.Stat_t
	err := unix.Fstat(fd, &st)
	return err == nil && st.Rdev == unix.Mkdev(10, 229)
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

// clone returns another way to the connection of fd, or nil. When its last copy is closed, the kernel
// fails the requests that were read through it and not answered.
func clone(fd int) *os.File {
	fresh, err := unix.Open(device, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	err = unix.IoctlSetPointerInt(fresh, cloneRequest, fd)
	if err != nil {
		_ = unix.Close(fresh)
		return nil
	}
	return os.NewFile(uintptr(fresh), device)
}
