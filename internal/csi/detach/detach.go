// Package detach starts a program that outlives the container which starts it.
//
// The program runs from a copy in memory, so it needs no image. It can leave the container for the
// mount namespace of the node's first process and for a cgroup of its own, which needs a privileged
// container in the node's PID namespace.
package detach

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// Role is the name under which the calling program must run Main.
	Role = "cistern-detach"
	// HeldFD is the descriptor at which the program, and all that it starts, hold a file open.
	HeldFD = 9

	programFD = 3
)

// Program is an executable in memory.
type Program struct {
	Digest string
	file   *os.File
}

// Load copies the program at path.
func Load(path string) (*Program, error) {
	original, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer original.Close()
	fd, err := executableMemfd(unix.MemfdCreate)
	if err != nil {
		return nil, fmt.Errorf("cannot copy %s to memory: %w", path, err)
	}
	writable := os.NewFile(uintptr(fd), path)
	defer writable.Close()
	sum := sha256.New()
	_, err = io.Copy(io.MultiWriter(writable, sum), original)
	if err != nil {
		return nil, err
	}
	p := &Program{Digest: hex.EncodeToString(sum.Sum(nil))}
	p.file, err = os.Open(fdPath("self", fd)) // a file that is open for writing cannot be run
	return p, err
}

// executableMemfd asks for MFD_EXEC, which vm.memfd_noexec=1 requires and kernels before 6.3 refuse.
func executableMemfd(create func(name string, flags int) (int, error)) (int, error) {
	fd, err := create("cistern", unix.MFD_CLOEXEC|unix.MFD_EXEC)
	if errors.Is(err, unix.EINVAL) {
		return create("cistern", unix.MFD_CLOEXEC)
	}
	return fd, err
}

func fdPath(process string, fd int) string { return "/proc/" + process + "/fd/" + strconv.Itoa(fd) }

// Path is where root can open the program, from any mount namespace, while this process lives.
func (p *Program) Path() string { return fdPath(strconv.Itoa(os.Getpid()), int(p.file.Fd())) }

// Command returns a run of the program with argv, in a session of its own. With no place, it stays in the container.
func (p *Program) Command(argv []string, held *os.File, place *Place) *exec.Cmd {
	where, _ := json.Marshal(place) // it has only strings and integers
	files := make([]*os.File, HeldFD-programFD+1)
	files[0], files[HeldFD-programFD] = p.file, held
	return &exec.Cmd{
		Path: "/proc/self/exe", Args: append([]string{Role, string(where)}, argv...), Dir: "/",
		ExtraFiles: files, SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
}

// Main is the first step of a Command. It returns only if it fails.
func Main(args []string) error {
	var place *Place
	if len(args) < 2 || json.Unmarshal([]byte(args[0]), &place) != nil {
		return errors.New(Role + " is not for direct use")
	}
	runtime.LockOSThread() // namespaces are a thread's, and the program gets those of the one that runs it
	if place != nil {
		err := place.enter()
		if err != nil {
			return fmt.Errorf("cannot leave the driver's container, which must be privileged and have hostPID: %w", err)
		}
	}
	unix.CloseOnExec(programFD)
	return syscall.Exec(fdPath("self", programFD), args[1:], os.Environ())
}
