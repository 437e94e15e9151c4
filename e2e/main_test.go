// Package e2e tests the program as its users meet it: as a process, on real mounts, against a local server.
//
// The test binary is also the program, so that the race detector watches both.
package e2e

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/app/cli"
	"github.com/cistern-fs/cistern/internal/app/mount"
	"github.com/cistern-fs/cistern/internal/csi"
	"github.com/cistern-fs/cistern/internal/csi/detach"
	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
	"github.com/cistern-fs/cistern/internal/testing/s3test"
)

const (
	// requireVariable turns every skip into a failure.
	requireVariable = "CISTERN_REQUIRE_MOUNTS"
	// clockVariable names a file that holds how far the program's clock is ahead.
	clockVariable = "CISTERN_TEST_CLOCK"
	// failVariable is "STEP MANNER". It makes that call to the spool's disk, counted from 1, fail in that manner.
	failVariable = "CISTERN_TEST_FAIL"
	failMark     = "failing on purpose:"
)

var protocol = flag.String("protocol", "http1", "the --client-protocol of the tests that choose none")

// binDir holds this binary under the names of roles.
var binDir string

var roles = map[string]func() int{
	"cistern": runProgram, "mount.cistern": runProgram, "gcsfuse": runProgram, "mmap-read": mmapRead, "mmap-write": mmapWrite, "mmap-hold": mmapHold, "ask-socket": askSocket,
	"cistern-csi": runPlugin, detach.Role: runPlugin, "csi-sanity": runSanity,
}

func TestMain(m *testing.M) {
	if role := roles[filepath.Base(os.Args[0])]; role != nil {
		os.Exit(role())
	}
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "15", "rapid.steps": "60", "rapid.nofailfile": "true", "test.parallel": "6"} {
		must(flag.Set(name, value))
	}
	install()
	s3test.UseEnvironment()
	status := m.Run()
	s3Server.Close()
	must(os.RemoveAll(binDir))
	os.Exit(status)
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}

func value[T any](v T, err error) T {
	must(err)
	return v
}

// install puts this binary on the PATH under the name of each role.
func install() {
	binDir = value(os.MkdirTemp("", "cistern-test-"))
	must(os.Chmod(binDir, 0o755))
	program := filepath.Join(binDir, "cistern")
	self := value(os.Executable())
	if os.Link(self, program) != nil { // It may be on another file system.
		must(os.WriteFile(program, value(os.ReadFile(self)), 0o755))
	}
	for name := range roles {
		if name != "cistern" {
			must(os.Link(program, filepath.Join(binDir, name)))
		}
	}
	must(os.Setenv("PATH", binDir+":"+os.Getenv("PATH")))
	must(os.Setenv("GORACE", os.Getenv("GORACE")+" halt_on_error=1 atexit_sleep_ms=0"))
}

func runProgram() int {
	var hooks mount.Hooks
	if path := os.Getenv(clockVariable); path != "" {
		ahead, start := openClock(path), time.Now()
		hooks.NoKernelEntries = true
		hooks.Now = func() time.Time { return start.Add(time.Duration(ahead.Load())) }
	}
	var calls atomic.Int64
	var step int64
	var manner string
	if _, err := fmt.Sscan(os.Getenv(failVariable), &step, &manner); err == nil {
		hooks.Fail = func(call string) error {
			if !strings.HasPrefix(call, "spool-") || calls.Add(1) != step {
				return nil
			}
			if fmt.Println(failMark, call); manner == "kill" {
				must(syscall.Kill(os.Getpid(), syscall.SIGKILL))
			}
			return map[string]error{"ENOSPC": unix.ENOSPC, "EIO": unix.EIO}[manner]
		}
	}
	return cli.Main(os.Args, hooks)
}

func runPlugin() int { return csi.Main(os.Args) }

// openClock returns nanoseconds that every process which opens path shares.
func openClock(path string) *atomic.Int64 {
	file := value(os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666))
	defer file.Close()
	must(file.Truncate(8))
	return (*atomic.Int64)(unsafe.Pointer(&value(unix.Mmap(int(file.Fd()), 0, 8, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))[0]))
}

// mmapRead and mmapWrite are programs because a page fault would stop the process that serves the bucket.

func mmapRead() int {
	file := value(os.Open(os.Args[1]))
	data := value(unix.Mmap(int(file.Fd()), 0, int(value(file.Stat()).Size()), unix.PROT_READ, unix.MAP_SHARED))
	must(file.Close())
	value(os.Stdout.Write(data))
	return 0
}

// mmapWrite puts its second argument at the start of a file, after it has closed that.
func mmapWrite() int {
	file := value(os.OpenFile(os.Args[1], os.O_RDWR, 0))
	data := value(unix.Mmap(int(file.Fd()), 0, int(value(file.Stat()).Size()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	must(file.Close())
	if copy(data, os.Args[2]); len(os.Args) > 3 {
		must(unix.Msync(data, unix.MS_SYNC))
	}
	return 0
}

// askSocket prints the answer to a request that skips the client's own checks.
func askSocket() int {
	conn := value(net.Dial("unix", os.Args[1]))
	_, _ = io.WriteString(conn, "POST /status HTTP/1.0\r\nContent-Length: 2\r\n\r\n{}")
	_, _ = io.Copy(os.Stdout, conn)
	return 0
}

// need skips a test if err says that the machine lacks something, or fails it if requireVariable is set.
// No other function may skip a test.
func need(t tester, what string, err error) {
	t.Helper()
	if err != nil && os.Getenv(requireVariable) != "" {
		t.Fatalf("%s is needed: %v", what, err)
	} else if err != nil {
		t.Skipf("%s is needed: %v", what, err)
	}
}

func needFUSE(t tester) {
	t.Helper()
	var err error
	if os.Geteuid() != 0 {
		_, err = mounttable.Helper()
	}
	need(t, "FUSE", cmp.Or(unix.Access("/dev/fuse", unix.R_OK|unix.W_OK), err))
}

func needRoot(t tester) {
	t.Helper()
	if os.Geteuid() != 0 {
		need(t, "root", os.ErrPermission)
	}
}

// olderThan returns an error if the kernel is older than a version of Linux.
func olderThan(major, minor int) error {
	var name unix.Utsname
	must(unix.Uname(&name))
	release, running := unix.ByteSliceToString(name.Release[:]), make([]int, 2)
	value(fmt.Sscanf(release, "%d.%d", &running[0], &running[1]))
	if slices.Compare(running, []int{major, minor}) < 0 {
		return fmt.Errorf("the kernel is %s, which is older than %d.%d", release, major, minor)
	}
	return nil
}

// passthroughObstacle returns why this machine cannot pass files through. It does not ask a mount,
// because one that had lost passthrough could then excuse itself.
func passthroughObstacle() error {
	if os.Geteuid() != 0 {
		return errors.New("the tests do not run as root")
	}
	return olderThan(6, 9)
}

func needPassthrough(t tester) {
	t.Helper()
	need(t, "passthrough", passthroughObstacle())
}

func needTools(t tester, names ...string) {
	t.Helper()
	for _, name := range names {
		_, err := exec.LookPath(name)
		need(t, name, err)
	}
}
