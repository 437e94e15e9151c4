package supervisor

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/kernel/proc"
)

const (
	// serverVariable tells the program that it is a server. Its link and its own file follow the standard descriptors.
	serverVariable = "_CISTERN_SUPERVISED"
	linkFD         = 3
	programFD      = 4

	readyTimeout = 20 * time.Second
	deathPoll    = 100 * time.Millisecond
	// exitTimeout is how long the last server may take to release its memory and files.
	exitTimeout = 5 * time.Second
)

// process is a server, as its supervisor sees it.
type process struct {
	link
	os       *os.Process
	program  *os.File
	messages chan message // closed when the process has died, and its last message has been received
	status   syscall.WaitStatus
	// lateStatus delivers the real status, if the process counted as dead before its last thread had ended. Otherwise it is nil.
	lateStatus <-chan syscall.WaitStatus
}

// startProcess returns once the program has accepted the mount's settings and journal. The process then waits to begin.
func (s *supervisor) startProcess(program *os.File) (*process, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	theirs := os.NewFile(uintptr(pair[1]), "link")
	p := &process{program: program, messages: make(chan message)}
	p.link, err = newLink(os.NewFile(uintptr(pair[0]), "link"))
	if err != nil {
		return nil, errors.Join(err, theirs.Close())
	}
	p.os, err = os.StartProcess("/proc/self/fd/"+strconv.Itoa(programFD), s.Argv, &os.ProcAttr{
		Env: serverEnvironment(), Files: []*os.File{os.Stdin, s.Stdout, os.Stderr, theirs, program},
	})
	_ = theirs.Close()
	if err != nil {
		return nil, errors.Join(errors.Unwrap(err), p.conn.Close())
	}
	go p.follow()
	err = p.prepare(message{Kind: prepare, Settings: s.Settings, files: s.journal[:]})
	if err != nil {
		p.discard()
		return nil, err
	}
	return p, nil
}

// serverEnvironment omits NOTIFY_SOCKET, since only the supervisor talks to systemd, and PWD, which may lie in the mount.
func serverEnvironment() []string {
	kept := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return strings.HasPrefix(entry, "NOTIFY_SOCKET=") || strings.HasPrefix(entry, "PWD=")
	})
	return append(kept, serverVariable+"=1")
}

func (p *process) prepare(order message) error {
	err := p.send(order)
	if errors.Is(err, unix.EMSGSIZE) {
		return fmt.Errorf("the settings take more than %d KiB", maxMessageBytes>>10)
	}
	select {
	case m, alive := <-p.messages:
		switch {
		case !alive:
			return fmt.Errorf("it %s before it was ready", p.describeExit())
		case m.Kind != ready:
			return errors.New(m.Text)
		}
		return nil
	case <-time.After(readyTimeout):
		return fmt.Errorf("it was not ready within %v", readyTimeout)
	}
}

// follow passes on the process's messages until it has died.
func (p *process) follow() {
	defer close(p.messages)
	dead := make(chan struct{})
	go func() {
		p.status = p.awaitDeath()
		close(dead)
		_ = p.conn.CloseRead() // what has been sent can still be read
	}()
	for {
		m, err := p.receive()
		if errors.Is(err, unix.ECONNRESET) { // it died with a message unread, which the kernel reports first
			continue
		}
		if err != nil {
			break
		}
		p.messages <- m
	}
	<-dead
	_ = p.conn.Close()
}

// awaitDeath does not wait for the last thread. One may be stuck in the kernel, behind a call that only the next server can answer.
func (p *process) awaitDeath() syscall.WaitStatus {
	reaped := make(chan syscall.WaitStatus, 1)
	go func() {
		state, _ := p.os.Wait() // it fails only for a process that is not a child
		reaped <- state.Sys().(syscall.WaitStatus)
	}()
	poll := time.NewTicker(deathPoll)
	defer poll.Stop()
	first := proc.Thread(p.os.Pid)
	for seenDying := false; ; seenDying = first.BeingKilled() || first.Exited() {
		select {
		case status := <-reaped:
			return status
		case <-poll.C:
		}
		if seenDying {
			p.lateStatus = reaped
			// /proc also gives 0 where it does not tell, so only a failure is believed.
			return cmp.Or(first.ExitStatus(), syscall.WaitStatus(syscall.SIGKILL))
		}
	}
}

// awaitRealStatus corrects the status of a process that was only slow to exit. It is called after messages has been closed.
func (p *process) awaitRealStatus() {
	if p.lateStatus == nil {
		return
	}
	select {
	case p.status = <-p.lateStatus:
	case <-time.After(exitTimeout):
	}
}

// describeExit says how the process ended. It is called after messages has been closed.
func (p *process) describeExit() string {
	if p.status.Signaled() {
		return "was ended by " + unix.SignalName(p.status.Signal())
	}
	return "exited with status " + strconv.Itoa(p.status.ExitStatus())
}

// discard kills a process that has not begun.
func (p *process) discard() {
	_ = p.os.Kill()
	p.wait()
}

func (p *process) wait() {
	for range p.messages {
	}
}
