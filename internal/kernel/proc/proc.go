// Package proc tells what Linux knows about threads and processes, mostly from /proc.
// A question about a thread that cannot be seen has the zero value as its answer.
package proc

import (
	"bytes"
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
	"kernel.org/pub/linux/libs/security/libcap/psx"
)

// maxDescriptors bounds the search for a copy of a descriptor. Shells give theirs low numbers.
const maxDescriptors = 64

// Thread is a thread's ID in this PID namespace, or 0 if it has none. A process has the ID of its first thread.
type Thread uint32

func (t Thread) path(name string) string { return "/proc/" + strconv.Itoa(int(t)) + "/" + name }

// field returns the value in the line of a file that has the given name.
func field(file, name string) string {
	text, _ := os.ReadFile(file)
	_, rest, _ := strings.Cut(string(text), "\n"+name+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	return value
}

// numbers returns up to limit of the numbers that name a directory's entries, or all of them if limit is 0.
func numbers(dir string, limit int) (found []int) {
	file, _ := os.Open(dir) // a nil file has no names
	defer file.Close()
	names, _ := file.Readdirnames(limit)
	for _, name := range names {
		number, _ := strconv.Atoi(name)
		found = append(found, number)
	}
	return found
}

// BeingKilled reports whether the thread's process is ending. However a process ends, each of its threads gets SIGKILL.
func (t Thread) BeingKilled() bool {
	pending, _ := strconv.ParseUint(field(t.path("status"), "SigPnd"), 16, 64)
	return pending&(1<<(unix.SIGKILL-1)) != 0
}

// Exited reports whether the thread has ended, and has not yet been waited for.
func (t Thread) Exited() bool { return strings.HasPrefix(field(t.path("status"), "State"), "Z") }

// ExitStatus returns the status with which the thread's process is ending, as wait would give it.
func (t Thread) ExitStatus() syscall.WaitStatus {
	const exitCode = 52 - 3 // proc(5) counts from 1, and the first two fields end with a parenthesis.
	text, _ := os.ReadFile(t.path("stat"))
	fields := strings.Fields(string(text[bytes.LastIndexByte(text, ')')+1:]))
	if len(fields) <= exitCode {
		return 0
	}
	status, _ := strconv.ParseUint(fields[exitCode], 10, 32)
	return syscall.WaitStatus(status)
}

// CanWrite reports whether the thread has an inode open for writing. It avoids stat, which would call the mount.
func (t Thread) CanWrite(ino uint64) bool {
	return slices.ContainsFunc(numbers(t.path("fdinfo"), maxDescriptors), func(fd int) bool {
		info := t.path("fdinfo/" + strconv.Itoa(fd))
		if field(info, "ino") != strconv.FormatUint(ino, 10) {
			return false
		}
		flags, _ := strconv.ParseUint(field(info, "flags"), 8, 32)
		return flags&unix.O_ACCMODE != unix.O_RDONLY
	})
}

// Command returns the name of the thread's program.
func (t Thread) Command() string {
	name, _ := os.ReadFile(t.path("comm"))
	return strings.TrimSuffix(string(name), "\n")
}

// Process returns the thread's process. It reads no file if that is likely, or has the thread's own ID.
func (t Thread) Process(likely Thread) Thread {
	if t == 0 || t == likely {
		return t
	}
	for _, candidate := range [...]Thread{likely, t} {
		// Signal 0 sends nothing. The call fails with ESRCH if the thread is not that process's.
		if err := unix.Tgkill(int(candidate), int(t), 0); err == nil || errors.Is(err, unix.EPERM) {
			return candidate
		}
	}
	id, _ := strconv.ParseUint(field(t.path("status"), "Tgid"), 10, 32)
	return Thread(id)
}

// OwnThreads returns the IDs of this process's threads.
func OwnThreads() []int { return numbers("/proc/self/task", 0) }

// OwnDescriptors returns this process's open descriptors.
func OwnDescriptors() []int { return numbers("/proc/self/fd", 0) }

// FUSEDevice returns MAJOR:MINOR of the mount that a descriptor of /dev/fuse serves. Older kernels do not tell.
func FUSEDevice(fd int) string {
	if minor := field("/proc/self/fdinfo/"+strconv.Itoa(fd), "fuse_connection"); minor != "" {
		return "0:" + minor
	}
	return ""
}

// KernelRelease returns what uname -r prints.
func KernelRelease() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // it fails only for a bad pointer
	return unix.ByteSliceToString(name.Release[:])
}

// BecomeIOFlusher keeps this process's present and future threads from reclaiming files, and reports whether it could.
func BecomeIOFlusher() bool {
	_, _, errno := psx.Syscall6(unix.SYS_PRCTL, unix.PR_SET_IO_FLUSHER, 1, 0, 0, 0, 0)
	return errno == 0
}
