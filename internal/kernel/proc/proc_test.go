package proc

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestEveryThreadBelongsToItsProcess(t *testing.T) {
	self, threads := Thread(os.Getpid()), OwnThreads()
	if len(threads) < 2 || !slices.Contains(threads, os.Getpid()) {
		t.Fatalf("the threads are %v", threads)
	}
	for _, id := range threads {
		for _, likely := range []Thread{0, self, Thread(os.Getppid())} {
			if got := Thread(id).Process(likely); got != self {
				t.Errorf("with the guess %d, thread %d belongs to %d, want %d", likely, id, got, self)
			}
		}
	}
}

func TestCanWriteLooksAtTheModeOfEachDescriptor(t *testing.T) {
	self := Thread(os.Getpid())
	writer, err := os.Create(filepath.Join(t.TempDir(), "f"))
	must(t, err)
	reader, err := os.Open(writer.Name())
	must(t, err)
	defer reader.Close()
	info, err := reader.Stat()
	must(t, err)
	ino := info.Sys().(*syscall.Stat_t).Ino
	if !self.CanWrite(ino) || !slices.Contains(OwnDescriptors(), int(writer.Fd())) {
		t.Error("the writer was not found")
	}
	must(t, writer.Close())
	if self.CanWrite(ino) {
		t.Error("a reader counts as a writer")
	}
}

func TestChildIsSeenUntilItHasBeenWaitedFor(t *testing.T) {
	child := exec.Command("cat")
	_, err := child.StdinPipe()
	must(t, err)
	must(t, child.Start())
	thread := Thread(child.Process.Pid)
	if thread.BeingKilled() || thread.Exited() {
		t.Error("a running process seems to be ending")
	}
	must(t, child.Process.Kill())
	must(t, unix.Waitid(unix.P_PID, child.Process.Pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil))
	if !thread.Exited() {
		t.Error("a dead process seems to run")
	}
	_ = child.Wait()
}

func TestUnseenThreadGivesZeroValues(t *testing.T) {
	var unseen Thread
	if unseen.BeingKilled() || unseen.Exited() || unseen.CanWrite(1) || unseen.Command() != "" || unseen.Process(1) != 0 {
		t.Error("something is known of a thread without an ID")
	}
}

func TestExitStatusIsKnownBeforeTheWait(t *testing.T) {
	cmd := exec.Command("sh", "-c", "exit 3")
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = cmd.Wait() }()
	err := unix.Waitid(unix.P_PID, cmd.Process.Pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil)
	if got := Thread(cmd.Process.Pid).ExitStatus(); err != nil || got.ExitStatus() != 3 {
		t.Errorf("got %#x and %v", got, err)
	}
}
