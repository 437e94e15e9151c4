package fusefs

import (
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/fs/openfile"
)

// maxDescriptors bounds the search for a copy of a descriptor. Shells keep theirs low.
const maxDescriptors = 64

func procPath(thread uint32, name string) string {
	return "/proc/" + strconv.FormatUint(uint64(thread), 10) + "/" + name
}

// procField returns the value of a line of a thread's file in /proc, or "" if that cannot be seen.
func procField(thread uint32, file, name string) string {
	text, _ := os.ReadFile(procPath(thread, file))
	_, rest, _ := strings.Cut(string(text), "\n"+name+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	return value
}

// beingKilled is false for a thread that cannot be seen. Whatever signal ends a process, each of its threads gets SIGKILL.
func beingKilled(thread uint32) bool {
	pending, _ := strconv.ParseUint(procField(thread, "status", "SigPnd"), 16, 64)
	return pending&(1<<(unix.SIGKILL-1)) != 0
}

// canWrite reports whether a thread has an inode open for writing. It reads fdinfo, since stat would come back to this mount.
func canWrite(thread uint32, ino uint64) bool {
	dir, err := os.Open(procPath(thread, "fdinfo"))
	if err != nil {
		return false
	}
	defer dir.Close()
	descriptors, _ := dir.Readdirnames(maxDescriptors)
	for _, fd := range descriptors {
		if procField(thread, "fdinfo/"+fd, "ino") != strconv.FormatUint(ino, 10) {
			continue
		}
		flags, _ := strconv.ParseUint(procField(thread, "fdinfo/"+fd, "flags"), 8, 32)
		if flags&unix.O_ACCMODE != unix.O_RDONLY {
			return true
		}
	}
	return false
}

// peekers are the programs that people look into a file with.
var peekers = []string{"dd", "file", "head", "hexdump", "less", "more", "od", "strings", "tail", "unzip", "xxd", "zipinfo"}

func commandOf(thread uint32) string {
	name, _ := os.ReadFile(procPath(thread, "comm"))
	return strings.TrimSuffix(string(name), "\n")
}

// onlyPeeks is false for a thread that cannot be seen.
func onlyPeeks(thread uint32) bool { return slices.Contains(peekers, commandOf(thread)) }

// thread returns 0 for a caller that has no ID here.
func (fs *fileSystem) thread(h *fuse.InHeader) uint32 {
	if fs.point.byParent { // perhaps in another PID namespace
		return 0
	}
	return h.Pid
}

// process returns the process of the calling thread. It is quicker if that is likely.
func (c *caller) process(likely openfile.Process) openfile.Process {
	if c.thread == 0 || c.thread == uint32(likely) {
		return openfile.Process(c.thread)
	}
	for _, candidate := range [...]openfile.Process{likely, openfile.Process(c.thread)} {
		// Signal 0 sends nothing. It only fails with ESRCH unless the thread is that process's.
		err := unix.Tgkill(int(candidate), int(c.thread), 0)
		if err == nil || errors.Is(err, unix.EPERM) {
			return candidate
		}
	}
	id, _ := strconv.ParseUint(procField(c.thread, "status", "Tgid"), 10, 32)
	return openfile.Process(id)
}
