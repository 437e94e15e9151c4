package supervisor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/cistern-fs/cistern/internal/kernel/fusefs"
)

const (
	// programVariable names a fake server's program. It is empty for the first.
	programVariable = "FAKE_PROGRAM"
	// incompatible is a program that refuses the mount's journal.
	incompatible = "incompatible"
)

// TestMain makes this binary a fake server when a supervisor starts it.
func TestMain(m *testing.M) {
	if IsServer() {
		os.Exit(fakeServer())
	}
	os.Exit(m.Run())
}

// greeting is what a fake server tells the test once it has begun.
type greeting struct {
	Program    string
	PID        int
	History    History
	Connection *fusefs.Connection
	Device     string // the content of the file that stands for /dev/fuse
	Journal    string // the PIDs of the servers so far, one on each line
}

// fakeServer does what the test orders, over the socket that the settings name.
func fakeServer() int {
	s, err := Join()
	if err != nil {
		return 2
	}
	if os.Getenv(programVariable) == incompatible {
		s.Fail(errors.New("the journal has another format"))
		return 1
	}
	var dir string
	if json.Unmarshal(s.Settings, &dir) != nil || s.Begin() != nil {
		return 2
	}
	conn, err := net.Dial("unix", filepath.Join(dir, "socket"))
	if err != nil {
		return 2
	}
	_, _ = fmt.Fprintln(s.Journal[0], os.Getpid())
	in, out := json.NewDecoder(conn), json.NewEncoder(conn)
	_ = out.Encode(greeting{os.Getenv(programVariable), os.Getpid(), s.History, s.Connection, contentOf(s.Device), contentOf(s.Journal[0])})
	for {
		var order string
		if in.Decode(&order) != nil {
			return 0
		}
		verb, argument, _ := strings.Cut(order, " ")
		if verb == "fail" {
			s.Fail(errors.New(argument))
			return 1
		}
		answer := ""
		if err := obey(s, dir, verb, argument); err != nil {
			answer = err.Error()
		}
		_ = out.Encode(answer)
	}
}

func obey(s *Server, dir, verb, argument string) error {
	switch verb {
	case "serve":
		return s.Serving(func() (*fusefs.Connection, *os.File, error) {
			device, err := os.Open(filepath.Join(dir, "device"))
			return &fusefs.Connection{Path: "/mnt/data"}, device, err
		})
	case "upgrade":
		return s.Upgrade(argument, func() error { return nil })
	case "upgrade-while-busy":
		return s.Upgrade(argument, func() error { return errors.New("busy") })
	case "await-stop":
		<-s.Stop.Done()
		return s.Hurry.Err()
	case "await-hurry":
		<-s.Hurry.Done()
	case "stopping":
		s.Stopping()
	}
	return nil
}

func contentOf(file *os.File) string {
	text, _ := io.ReadAll(io.NewSectionReader(file, 0, 1<<20)) // a nil file gives nothing
	return string(text)
}

// mount is a supervisor that runs in the test's process.
type mount struct {
	*testing.T
	dir         string
	listener    net.Listener
	stop, hurry context.CancelFunc
	events      []string // to be read after wait
	ended       chan error
}

func start(t *testing.T) *mount {
	t.Helper()
	t.Parallel()
	dir, err := os.MkdirTemp("", "supervisor") // t.TempDir may be too long for a socket's name
	m := &mount{T: t, dir: dir, ended: make(chan error, 1)}
	m.must(err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	m.must(os.WriteFile(filepath.Join(dir, "device"), []byte("the device"), 0o600))
	m.listener, err = net.Listen("unix", filepath.Join(dir, "socket"))
	m.must(err)
	settings, err := json.Marshal(dir)
	m.must(err)
	stopped, stop := context.WithCancel(t.Context())
	hurried, hurry := context.WithCancel(t.Context())
	m.stop, m.hurry = stop, hurry
	go func() {
		defer m.listener.Close()
		m.ended <- Run(stopped, Options{
			Argv: []string{"fake"}, Settings: settings, Stdout: os.Stdout,
			OnMounted:  func() { m.events = append(m.events, "mounted") },
			OnStopping: func() { m.events = append(m.events, "stopping") },
			NextStop:   func() (context.Context, context.CancelFunc) { return hurried, hurry },
		})
	}()
	return m
}

func (m *mount) must(err error) {
	m.Helper()
	if err != nil {
		m.Fatal(err)
	}
}

// wait returns what Run has returned.
func (m *mount) wait() error { return <-m.ended }

// program returns the path of a fake server with the given name.
func (m *mount) program(name string) string {
	m.Helper()
	self, err := os.Executable()
	m.must(err)
	return m.script(name, fmt.Sprintf("%s=%s exec '%s'", programVariable, name, self))
}

// script keeps other tests from starting a process while the file is open for writing, which would make it busy.
func (m *mount) script(name, command string) string {
	m.Helper()
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	path := filepath.Join(m.dir, name)
	m.must(os.WriteFile(path, []byte("#!/bin/sh\n"+command+"\n"), 0o700))
	return path
}

// server is a fake server, as the test sees it.
type server struct {
	*mount
	greeting
	conn net.Conn
	in   *json.Decoder
}

// next returns the next server to begin.
func (m *mount) next() *server {
	m.Helper()
	conn, err := m.listener.Accept()
	m.must(err)
	m.Cleanup(func() { _ = conn.Close() })
	s := &server{mount: m, conn: conn, in: json.NewDecoder(conn)}
	m.must(s.in.Decode(&s.greeting))
	return s
}

// serving returns the next server once that serves.
func (m *mount) serving() *server {
	m.Helper()
	s := m.next()
	s.do("serve")
	return s
}

// try returns the error of an order, or "". A server that fails gives no answer.
func (s *server) try(order string) (answer string) {
	s.Helper()
	s.must(json.NewEncoder(s.conn).Encode(order))
	if !strings.HasPrefix(order, "fail") {
		s.must(s.in.Decode(&answer))
	}
	return answer
}

func (s *server) do(order string) {
	s.Helper()
	if answer := s.try(order); answer != "" {
		s.Fatalf("%s: %s", order, answer)
	}
}

// unmount has the server end the mount, which is to succeed.
func (s *server) unmount() {
	s.Helper()
	s.do("stopping")
	s.must(s.conn.Close())
	s.must(s.wait())
}
