package supervisor

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
)

func (s *server) is(program string, history History) {
	s.Helper()
	if s.Program != program || s.History != history {
		s.Errorf("the server is %q with %+v, want %q with %+v", s.Program, s.History, program, history)
	}
}

// follows checks that s has the mount and the journal of the earlier servers.
func (s *server) follows(earlier ...*server) {
	s.Helper()
	var journal strings.Builder
	for _, e := range append(earlier, s) {
		fmt.Fprintln(&journal, e.PID)
	}
	if s.Connection == nil || s.Connection.Path != "/mnt/data" || s.Device != "the device" || s.Journal != journal.String() {
		s.Errorf("the server began with %+v, want the journal %q", s.greeting, &journal)
	}
}

func TestNextServerGetsTheMountOfADeadOne(t *testing.T) {
	m := start(t)
	first := m.serving()
	first.is("", History{})
	if first.Connection != nil {
		t.Error("the first server was given a connection")
	}
	m.must(syscall.Kill(first.PID, syscall.SIGKILL))
	second := m.serving()
	second.is("", History{Restarts: 1, Cause: "the server was ended by SIGKILL"})
	second.do("fail no memory")
	third := m.serving()
	third.is("", History{Restarts: 2, Cause: "no memory"})
	third.follows(first, second)
	third.unmount()
	if !slices.Equal(m.events, []string{"mounted", "stopping"}) {
		t.Errorf("the events were %q", m.events)
	}
}

func TestFailureBeforeTheMountIsNotRetried(t *testing.T) {
	m := start(t)
	m.next().do("fail no such bucket")
	if err := m.wait(); err == nil || err.Error() != "no such bucket" || len(m.events) > 0 {
		t.Errorf("got %v after %q", err, m.events)
	}
}

func TestStopBeforeTheMountIsACancellation(t *testing.T) {
	m := start(t)
	s := m.next()
	m.stop()
	s.do("await-stop")
	s.do("fail interrupted")
	if err := m.wait(); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestBothStopsReachTheServerAndNoneFollowsIt(t *testing.T) {
	m := start(t)
	s := m.serving()
	m.stop()
	s.do("await-stop")
	s.do("stopping")
	m.hurry()
	s.do("await-hurry")
	s.do("fail a file was not uploaded")
	if err := m.wait(); err == nil || err.Error() != "a file was not uploaded" {
		t.Errorf("got %v", err)
	}
}

func TestCrashLoopEndsTheSupervisor(t *testing.T) {
	m := start(t)
	for range maxCrashes {
		m.serving().do("fail broken")
	}
	if err := m.wait(); !errors.Is(err, ErrCrashLoop) || !strings.Contains(err.Error(), "broken; /mnt/data is left dead") {
		t.Errorf("got %v", err)
	}
}

func TestUpgradeHandsOverAndLaterRestartsUseTheNewProgram(t *testing.T) {
	m := start(t)
	old := m.serving()
	old.do("upgrade " + m.program("new"))
	upgraded := m.serving()
	upgraded.is("new", History{Cause: "it was upgraded"})
	upgraded.follows(old)
	upgraded.do("fail crashed")
	restarted := m.serving()
	restarted.is("new", History{Restarts: 1, Cause: "crashed"})
	restarted.unmount()
}

func TestUpgradeThatNeverServesIsUndone(t *testing.T) {
	m := start(t)
	m.serving().do("upgrade " + m.program("new"))
	m.next().do("fail no credentials")
	restored := m.serving()
	restored.is("", History{Restarts: 1, Cause: "no credentials", UpgradeError: "no credentials"})
	restored.unmount()
}

func TestRefusedUpgradeLeavesTheServerAndItsProgram(t *testing.T) {
	m := start(t)
	s := m.serving()
	for order, want := range map[string]string{
		"upgrade " + filepath.Join(m.dir, "missing"): "no such file",
		"upgrade " + m.script("exits", "exit 3"):     "it exited with status 3 before it was ready",
		"upgrade " + m.program(incompatible):         "cannot take the mount over: the journal has another format",
		"upgrade-while-busy " + m.program("new"):     "busy",
	} {
		if got := s.try(order); !strings.Contains(got, want) {
			t.Errorf("%s: got %q, want %q", order, got, want)
		}
	}
	s.do("fail crashed")
	next := m.serving()
	next.is("", History{Restarts: 1, Cause: "crashed"})
	next.follows(s)
	next.unmount()
}
