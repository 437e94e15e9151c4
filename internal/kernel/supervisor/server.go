package supervisor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/fs/journal"
	"github.com/cistern-fs/cistern/internal/kernel/fusefs"
)

var errGone = errors.New("the mount's supervisor has died")

// IsServer reports whether a supervisor has started this process.
func IsServer() bool { return os.Getenv(serverVariable) != "" }

// Server is a server's end of the link to its supervisor.
type Server struct {
	Settings json.RawMessage
	Journal  journal.Files

	// Begin sets the following fields.
	History    History
	Connection *fusefs.Connection // nil if the mount is yet to be made
	Device     *os.File           // of Connection, or one that another process has mounted, or nil
	// Stop ends when the mount is to stop, Hurry when it is to stop at once, and Gone when the supervisor has died.
	Stop, Hurry, Gone context.Context

	link    link
	answers chan message // to Upgrade
}

// Join returns once the supervisor has sent the settings. The journal is not to be written before Begin.
func Join() (*Server, error) {
	_ = unix.Close(programFD)
	_ = os.WriteFile("/proc/self/comm", []byte(filepath.Base(os.Args[0])), 0) // or ps would show that descriptor's number
	l, err := newLink(os.NewFile(linkFD, "link"))
	if err != nil {
		return nil, fmt.Errorf("%s is set, but no supervisor is there: %w", serverVariable, err)
	}
	m, err := l.receive()
	if err != nil || len(m.files) != len(journal.Files{}) {
		return nil, errGone
	}
	return &Server{Settings: m.Settings, Journal: journal.Files(m.files), link: l, answers: make(chan message, 1)}, nil
}

// Begin says that this program can serve the mount, and returns when the server before it has ended.
func (s *Server) Begin() error {
	s.link.notify(ready, "")
	m, err := s.link.receive()
	if err != nil {
		return errGone
	}
	s.History, s.Connection = m.History, m.Connection
	if len(m.files) > 0 {
		s.Device = m.files[0]
	}
	var askStop, askHurry, noteGone context.CancelFunc
	s.Stop, askStop = context.WithCancel(context.Background())
	s.Hurry, askHurry = context.WithCancel(context.Background())
	s.Gone, noteGone = context.WithCancel(context.Background())
	go s.listen(askStop, askHurry, noteGone)
	return nil
}

func (s *Server) listen(askStop, askHurry, noteGone func()) {
	defer noteGone()
	for {
		m, err := s.link.receive()
		switch {
		case err != nil:
			return
		case m.Kind == stop:
			askStop()
		case m.Kind == hurry:
			askHurry()
		case m.Kind == handOver, m.Kind == refused:
			s.answers <- m
		}
	}
}

// Serving says that the mount works. The first server calls share for what the supervisor is to keep.
func (s *Server) Serving(share func() (*fusefs.Connection, *os.File, error)) error {
	if s.Connection != nil {
		s.link.notify(serving, "")
		return nil
	}
	connection, device, err := share()
	if err != nil {
		return err
	}
	defer device.Close()
	return s.link.send(message{Kind: serving, Connection: connection, files: []*os.File{device}})
}

// Stopping says that the mount is ending, so that no server is to follow.
func (s *Server) Stopping() { s.link.notify(stopping, "") }

// Fail says why this process is about to exit.
func (s *Server) Fail(cause error) { s.link.notify(failed, cause.Error()) }

// Upgrade has the supervisor start another program, and calls leave once that is ready. If leave succeeds,
// the other takes over. Calls must not overlap.
func (s *Server) Upgrade(program string, leave func() error) error {
	s.link.notify(upgrade, program)
	select {
	case <-s.Gone.Done():
		return errGone
	case m := <-s.answers:
		if m.Kind == refused {
			return errors.New(m.Text)
		}
	}
	err := leave()
	if err != nil {
		s.link.notify(declined, "")
		return err
	}
	s.link.notify(left, "")
	return nil
}
