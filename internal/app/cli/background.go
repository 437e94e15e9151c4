package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime/debug"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Go program cannot fork, so it starts itself again with this variable set. The child's errors go
// to its parent's standard error, and it writes readyWord to its standard output once it has mounted.
const (
	backgroundVariable = "_CISTERN_BACKGROUND"
	readyWord          = "mounted\n"
)

func inBackground() bool { return os.Getenv(backgroundVariable) != "" }

func startInBackground(ctx context.Context, argv []string) error {
	program, err := os.Executable()
	if err != nil {
		return fmt.Errorf("cannot go to the background (%w); use --foreground", err)
	}
	child := &exec.Cmd{
		Path: program, Args: argv, Env: append(os.Environ(), backgroundVariable+"=1"),
		Stderr: os.Stderr, SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	out, err := child.StdoutPipe()
	if err == nil {
		err = child.Start()
	}
	if err != nil {
		return fmt.Errorf("cannot go to the background (%w); use --foreground", err)
	}
	defer context.AfterFunc(ctx, func() { _ = child.Process.Signal(syscall.SIGTERM) })()
	if said, _ := io.ReadAll(out); string(said) == readyWord && ctx.Err() == nil {
		return nil
	}
	err = child.Wait()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
		return exitStatus(exit.ExitCode())
	} else if err != nil {
		return fmt.Errorf("the mount's process ended before it had mounted: %w", err)
	}
	return context.Canceled
}

// leaveParent lets the parent exit, and whoever reads its output see the end of that.
func leaveParent(logFile string) {
	if crashes, err := os.OpenFile(logFile, os.O_WRONLY|os.O_APPEND, 0); err == nil {
		_ = debug.SetCrashOutput(crashes, debug.CrashOptions{})
		_ = crashes.Close()
	}
	_, _ = os.Stdout.WriteString(readyWord)
	// Standard input is the null device, but open only for reading.
	null, err := unix.Open(os.DevNull, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		null = unix.Stdin
	}
	_ = unix.Dup2(null, unix.Stderr)
	_ = unix.Dup2(null, unix.Stdout)
}
