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
	handedOver // to run.successor
)

// run is the time from one server's start until it has died or handed the mount over.
type run struct {
	*supervisor
	server    *process
	phase     phase
	since     time.Time // when it began to serve
	successor *process  // an upgrade's new server, which waits to begin

	// These say how the run has ended.
	err    error
	served time.Duration
	killed bool
}

// serve runs a server to its end. If p is nil, it starts one.
func (s *supervisor) serve(p *process) *run {
	r := &run{supervisor: s, server: p}
	if p == nil {
		r.server, r.err = s.startProcess(s.program)
	}
	if r.err != nil {
		r.err = fmt.Errorf("the server could not start: %w", r.err)
		return r
	}
	order := message{Kind: begin, History: s.history, Connection: s.connection}
	if s.Device != nil {
		order.files = []*os.File{s.Device}
	}
	_ = r.server.send(order) // if it has died, watch finds that
	r.watch()
	return r
}

func (r *run) watch() {
	for stopAsked, hurryAsked := r.stopAsked, r.hurryAsked; r.phase != handedOver; {
		select {
		case <-stopAsked:
			r.server.notify(stop, "")
			stopAsked = nil
		case <-hurryAsked:
			r.server.notify(hurry, "")
			hurryAsked = nil
		case m, alive := <-r.server.messages:
			if !alive {
				r.noteDeath()
				return
			}
			r.handle(m)
		}
	}
	go r.server.wait() // it may still be writing to the cache
}

func (r *run) handle(m message) {
	switch m.Kind {
	case serving:
		r.noteServing(m)
	case stopping:
		r.phase = ending
		r.OnStopping()
	case failed:
		r.err = errors.New(m.Text)
	case upgrade:
		err := r.startSuccessor(m.Text)
		if err != nil {
			r.server.notify(refused, err.Error())
			return
		}
		r.server.notify(handOver, "")
	case declined:
		r.dropSuccessor()
	case left:
		r.phase = handedOver
	default: // a newer server may send other kinds
	}
}

func (r *run) noteServing(m message) {
	r.phase, r.since = running, time.Now()
	if r.previous != nil {
		_ = r.previous.Close()
		r.previous = nil
	}
	if r.connection == nil {
		if r.Device != nil {
			_ = r.Device.Close()
		}
		r.connection, r.Device = m.Connection, m.files[0]
		r.OnMounted()
	}
}

func (r *run) noteDeath() {
	r.dropSuccessor()
	if r.phase == ending { // No server is to follow, so there is time to learn whether this one succeeded.
		r.server.awaitRealStatus()
	}
	status := r.server.status
	r.killed = status.Signaled() && status.Signal() == syscall.SIGKILL
	if r.phase == running {
		r.served = time.Since(r.since)
	}
	if r.err == nil && (r.phase != ending || status != 0) {
		r.err = errors.New("the server " + r.server.describeExit())
	}
}

func (r *run) startSuccessor(path string) error {
	program, err := os.Open(path)
	if err != nil {
		return err
	}
	r.successor, err = r.startProcess(program)
	if err != nil {
		_ = program.Close()
		return fmt.Errorf("%s cannot take the mount over: %w", path, err)
	}
	return nil
}

func (r *run) dropSuccessor() {
	if r.successor != nil {
		r.successor.discard()
		_ = r.successor.program.Close()
		r.successor = nil
	}
}
