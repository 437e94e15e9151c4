package fusefs

import (
	"fmt"
	"os"
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/cpu"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/kernel/proc"
)

// wakePause is how often the threads that wait for a request are woken during a drain.
const wakePause = 2 * time.Millisecond

// Drain answers the requests that have been read, and leaves the others in the kernel for the next
// server. It cannot be undone. If it fails, nothing has changed.
//
// go-fuse stops only when its reads fail, and the replies need the same descriptor. So a seccomp filter
// fails the reads alone, and a signal that Go ignores restarts those that are waiting.
func (s *Server) Drain() error {
	err := failReads(s.fs.fd)
	if err != nil {
		return fmt.Errorf("cannot stop reading the kernel's requests, which needs seccomp: %w", err)
	}
	for {
		for _, id := range proc.OwnThreads() {
			_ = unix.Tgkill(os.Getpid(), id, unix.SIGURG)
		}
		select {
		case <-s.served:
			return nil
		case <-time.After(wakePause):
		}
	}
}

// failReads makes every later read of fd fail, in all threads. The number stays unreadable until the process ends.
func failReads(fd int) error {
	// Offsets in struct seccomp_data.
	number, firstArgument := uint32(0), uint32(16)
	if cpu.IsBigEndian {
		firstArgument += 4
	}
	const load, skipUnless, answer = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, unix.BPF_RET | unix.BPF_K
	filter := []unix.SockFilter{
		{Code: load, K: number},
		{Code: skipUnless, K: unix.SYS_READ, Jf: 3},
		{Code: load, K: firstArgument},
		{Code: skipUnless, K: uint32(fd), Jf: 1},
		{Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ESHUTDOWN)},
		{Code: answer, K: unix.SECCOMP_RET_ALLOW},
	}
	runtime.LockOSThread() // the first call holds for one thread only
	defer runtime.UnlockOSThread()
	err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
	if err != nil {
		return err
	}
	program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	otherThread, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(program)))
	switch {
	case errno != 0:
		return errno
	case otherThread != 0:
		return fmt.Errorf("thread %d has another filter", otherThread)
	}
	return nil
}
