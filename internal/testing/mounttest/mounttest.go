// Package mounttest runs a file system as a process of its own, for tests and benchmarks.
package mounttest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
)

const (
	// timeout limits the wait for a process to mount, to be replaced or to end.
	timeout = 45 * time.Second
	// ticksPerSecond is USER_HZ, in which /proc counts time.
	ticksPerSecond = 100
)

// Process is a program that serves a mount.
type Process struct {
	Dir    string
	cmd    *exec.Cmd
	exited chan struct{}
	err    error // set before exited is closed
}

// Start runs cmd and waits until it has mounted dir. Its output goes to dir+".log", and whatever it
// would ask a cloud metadata server goes to metadataHost.
func Start(cmd *exec.Cmd, dir, metadataHost string) (*Process, error) {
	before, _ := mounttable.Read()
	p, err := Launch(cmd, dir, metadataHost)
	if err != nil {
		return nil, err
	}
	for deadline := time.After(timeout); ; {
		if e := p.entry(); e.IsFUSE() && e.Device != before[dir].Device {
			_ = unix.Statfs(dir, new(unix.Statfs_t)) // it returns once the program serves
			return p, nil
		} else if !e.IsFUSE() {
			before = nil // a dead mount has been cleared, and its number may be used again
		}
		select {
		case <-p.exited:
			return nil, fmt.Errorf("ended with %v: %s", cmd.ProcessState, p.Log())
		case <-deadline:
			p.Kill()
			return nil, fmt.Errorf("not mounted after %v: %s", timeout, p.Log())
		case <-time.After(2 * time.Millisecond):
		}
	}
}

// Launch is Start without the wait.
func Launch(cmd *exec.Cmd, dir, metadataHost string) (*Process, error) {
	_ = os.Mkdir(dir, 0o755) // unlike MkdirAll, it asks nothing of a mount that is there
	log, err := os.OpenFile(dir+".log", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr, cmd.Env = log, log, append(cmd.Environ(), "GCE_METADATA_HOST="+metadataHost)
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Pdeathsig = syscall.SIGTERM
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p := &Process{Dir: dir, cmd: cmd, exited: make(chan struct{})}
	go func() {
		p.err = cmd.Wait()
		close(p.exited)
	}()
	return p, nil
}

func (p *Process) entry() mounttable.Entry {
	table, _ := mounttable.Read()
	return table[p.Dir]
}

// Path returns the path of a name inside the mount.
func (p *Process) Path(name string) string { return filepath.Join(p.Dir, name) }

// Control returns a client of a Cistern mount.
func (p *Process) Control() *control.Client { return control.NewClient(p.entry()) }

// Log returns all that has been printed for this mount point.
func (p *Process) Log() string {
	text, _ := os.ReadFile(p.Dir + ".log")
	return strings.TrimSpace(string(text))
}

// Signal does nothing once the process has ended.
func (p *Process) Signal(signal syscall.Signal) { _ = p.cmd.Process.Signal(signal) }

// Server returns the process ID of a Cistern mount's server, or 0 if none answers.
func (p *Process) Server() (pid int) {
	_ = p.Control().Status(context.Background(), control.StatusRequest{Brief: true}, func(s control.Status) { pid = s.PID })
	return pid
}

// ReplaceServer sends a signal to the server of a supervised mount, and waits until another answers.
func (p *Process) ReplaceServer(signal syscall.Signal) error {
	old := p.Server()
	if old == 0 {
		return errors.New("no server answers")
	}
	err := syscall.Kill(old, signal)
	for since := time.Now(); err == nil; {
		if now := p.Server(); now != 0 && now != old {
			return nil
		}
		if time.Since(since) > timeout {
			return errors.New("no new server has answered")
		}
	}
	return err
}

// Exited is closed when the process has ended.
func (p *Process) Exited() <-chan struct{} { return p.exited }

// Wait returns the error of the process's exit, and kills one that will not end.
func (p *Process) Wait() error {
	select {
	case <-p.exited:
		return p.err
	case <-time.After(timeout):
		p.Signal(syscall.SIGQUIT) // A Go program prints its stacks at this signal.
		time.Sleep(time.Second)
		p.Kill()
		return errors.New("the process did not end")
	}
}

// Unmount unmounts and waits.
func (p *Process) Unmount() error {
	_ = mounttable.Unmount(p.Dir, true)
	return p.Wait()
}

// Kill ends the process with SIGKILL, and removes its mount.
func (p *Process) Kill() {
	p.Signal(syscall.SIGKILL)
	// A thread that is telling the kernel something may wait for a request that nobody will answer now.
	if p.entry().IsFUSE() && unix.Unmount(p.Dir, unix.MNT_FORCE|unix.MNT_DETACH) != nil {
		_ = mounttable.Unmount(p.Dir, true)
	}
	<-p.exited
}

// Usage is the memory, time and descriptors that a process uses.
type Usage struct {
	MiB, PeakMiB float64
	FileMiB      float64 // in files that exist only in memory
	CPU          time.Duration
	Descriptors  int
}

// Usage returns zeros once the process has ended.
func (p *Process) Usage() Usage { return UsageOf(p.cmd.Process.Pid) }

// UsageOf returns zeros for a process that has ended.
func UsageOf(pid int) (u Usage) {
	dir := fmt.Sprint("/proc/", pid)
	status, _ := os.ReadFile(dir + "/status")
	for label, field := range map[string]*float64{"VmRSS:": &u.MiB, "VmHWM:": &u.PeakMiB} {
		_, rest, _ := strings.Cut(string(status), label)
		_, _ = fmt.Sscan(rest, field)
		*field /= 1024
	}
	stat, _ := os.ReadFile(dir + "/stat")
	if _, rest, ok := strings.Cut(string(stat), ") "); ok {
		var user, system time.Duration
		_, _ = fmt.Sscan(strings.Join(strings.Fields(rest)[11:13], " "), &user, &system)
		u.CPU = (user + system) * time.Second / ticksPerSecond
	}
	descriptors, _ := os.ReadDir(dir + "/fd")
	u.Descriptors = len(descriptors)
	for _, d := range descriptors {
		path := dir + "/fd/" + d.Name()
		if target, _ := os.Readlink(path); strings.HasPrefix(target, "/memfd:") {
			var st unix.Stat_t
			_ = unix.Stat(path, &st)
			u.FileMiB += float64(st.Size) / (1 << 20)
		}
	}
	return u
}

// DropPages removes a file from its own file system's page cache, so that the next read of a mounted
// file has to come from the file cache or the bucket. Pages that read-ahead is still filling stay.
func DropPages(path string) (pagesLeft uint64) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0
	}
	defer unix.Close(fd)
	_ = unix.Fadvise(fd, 0, 0, unix.FADV_DONTNEED)
	var cached unix.Cachestat_t
	_ = unix.Cachestat(uint(fd), &unix.CachestatRange{}, &cached, 0) // Before Linux 6.5 this fails, and the count stays 0.
	return cached.Cache
}

// DiskUse returns the bytes that are allocated under dir.
func DiskUse(dir string) (bytes int64) {
	_ = filepath.Walk(dir, func(_ string, info os.FileInfo, err error) error {
		if err == nil {
			bytes += info.Sys().(*syscall.Stat_t).Blocks * 512
		}
		return nil
	})
	return bytes
}
