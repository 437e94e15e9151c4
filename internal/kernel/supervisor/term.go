package supervisor

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
)

type phase uint8

const (
	starting phase = iota
	running
	ending     // the mount is being removed, so no server is to follow
	handedOver // to term.successor
)

// term is the time in which one server has the mount.
type term struct {
	*supervisor
	server *process
	phase  phase
	since  time.Time // that it has been running

	// An upgrade's new program, which waits to begin.
	successor  *process
	newProgram *os.File

	// At its end:
	err    error
	served time.Duration
	killed bool
}

// serve runs a server to its end. If p is nil, it starts one.
func (s *supervisor) serve(p *process) *term {
	t := &term{supervisor: s, server: p}
	if p == nil {
		t.server, t.err = s.startProcess(s.program)
	}
	if t.err != nil {
		t.err = fmt.Errorf("the server could not start: %w", t.err)
		return t
	}
	order := message{Kind: begin, History: s.history, Connection: s.connection}
	if s.Device != nil {
		order.files = []*os.File{s.Device}
	}
	_ = t.server.send(order) // if it has died, watch finds that
	t.watch()
	return t
}

func (t *term) watch() {
	for stopAsked, hurryAsked := t.stopAsked, t.hurryAsked; t.phase != handedOver; {
		select {
		case <-stopAsked:
			t.server.say(stop, "")
			stopAsked = nil
		case <-hurryAsked:
			t.server.say(hurry, "")
			hurryAsked = nil
		case m, alive := <-t.server.messages:
			if !alive {
				t.noteDeath()
				return
			}
			t.hear(m)
		}
	}
	go t.server.wait() // it may still be writing to the cache
}

func (t *term) hear(m message) {
	switch m.Kind {
	case serving:
		t.noteServing(m)
	case stopping:
		t.phase = ending
		t.OnStopping()
	case failed:
		t.err = errors.New(m.Text)
	case upgrade:
		err := t.startSuccessor(m.Text)
		if err != nil {
			t.server.say(refused, err.Error())
			return
		}
		t.server.say(handOver, "")
	case declined:
		t.dropSuccessor()
	case left:
		t.phase = handedOver
	default: // a newer server may say more
	}
}

func (t *term) noteServing(m message) {
	t.phase, t.since = running, time.Now()
	if t.previous != nil {
		_ = t.previous.Close()
		t.previous = nil
	}
	if t.connection == nil {
		if t.Device != nil {
			_ = t.Device.Close()
		}
		t.connection, t.Device = m.Connection, m.files[0]
		t.OnMounted()
	}
}

func (t *term) noteDeath() {
	t.dropSuccessor()
	status := t.server.status
	t.killed = status.Signaled() && status.Signal() == syscall.SIGKILL
	if t.phase == running {
		t.served = time.Since(t.since)
	}
	if t.err == nil && (t.phase != ending || status != 0) {
		t.err = errors.New("the server " + t.server.fate())
	}
}

func (t *term) startSuccessor(path string) error {
	program, err := os.Open(path)
	if err != nil {
		return err
	}
	t.successor, err = t.startProcess(program)
	if err != nil {
		_ = program.Close()
		return fmt.Errorf("%s cannot take the mount over: %w", path, err)
	}
	t.newProgram = program
	return nil
}

func (t *term) dropSuccessor() {
	if t.successor != nil {
		t.successor.discard()
		_ = t.newProgram.Close()
		t.successor, t.newProgram = nil, nil
	}
}
