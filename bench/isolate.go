package main

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"golang.org/x/sys/unix"
)

const self = "/proc/self/exe"

// The command starts itself again in these roles, and passes the role as argv[0].
const (
	roleCistern  = "cistern"
	roleLoad     = "load"
	roleIsolated = "isolated"
)

func again(role string, args ...string) *exec.Cmd {
	return &exec.Cmd{Path: self, Args: append([]string{role}, args...)}
}

// isolate runs the benchmark with loopback as its only network, so that no program can reach a real service.
// It outlives an interrupted benchmark, in order to remove its files and to restore the kernel setting that a peer may have changed.
func isolate() error {
	if os.Geteuid() != 0 {
		return errors.New("run it as root, which passthrough and a network namespace need")
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	restore := keepSetting(maxPagesLimit)
	defer restore()
	scratch, err := os.MkdirTemp("", "cistern-bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	cmd := exec.CommandContext(ctx, self, os.Args[1:]...)
	cmd.Env = append(os.Environ(), "TMPDIR="+scratch)
	cmd.Args[0] = roleIsolated
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS, Pdeathsig: syscall.SIGTERM, Setpgid: true}
	cmd.Cancel = func() error { // A mount that was still running would write to the directory while it is removed.
		others := descendants(cmd.Process.Pid)
		err := syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		for _, pid := range others {
			killAndWait(pid)
		}
		return err
	}
	return cmd.Run()
}

func enableLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	request, _ := unix.NewIfreq("lo")
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}
