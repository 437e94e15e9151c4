package main

import (
	"context"
	"fmt"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

const (
	// An outage is shorter than --retry-deadline, so it must not make any call fail.
	disruptionLength = 5 * time.Second
	disruptionGap    = 20 * time.Second
	// A killed server must be replaced within this time.
	maxReplacement = 2 * time.Second
	exitDelay      = 20 * time.Millisecond
)

// episodes counts the starts and ends of one kind of disruption, so the count is odd while one is in progress.
type episodes struct{ edges atomic.Int64 }

func (w *world) during(s *episodes, disrupt func() error) error {
	w.measuring.RLock()
	defer w.measuring.RUnlock()
	s.edges.Add(1)
	defer s.edges.Add(1)
	return disrupt()
}

// watch returns a function that reports whether such a disruption has been in progress since the call to watch.
func (s *episodes) watch() (overlapped func() bool) {
	before := s.edges.Load()
	return func() bool { return before%2 == 1 || s.edges.Load() != before }
}

func (s *episodes) count() int64 { return s.edges.Load() / 2 }

type disruptions struct {
	kills                            [3]episodes // The index is that of the mount.
	cuts, freezes, diskFailures      episodes
	failedChanges, failedPassthrough atomic.Int64
	slowestReplacement               time.Duration
}

func (t *disruptions) String() string {
	return fmt.Sprintf("%d kills (slowest replacement %v, %d changes failed), %d network cuts, %d freezes, %d disk failures (%d reads in passthrough failed)",
		t.kills[0].count()+t.kills[1].count()+t.kills[2].count(), t.slowestReplacement.Round(time.Millisecond), t.failedChanges.Load(),
		t.cuts.count(), t.freezes.count(), t.diskFailures.count(), t.failedPassthrough.Load())
}

func (w *world) killServers(ctx context.Context, p plan) error {
	tick := time.Tick(p.duration / time.Duration(p.kills+1))
	for i := range p.kills {
		select {
		case <-ctx.Done():
			return nil
		case <-tick:
		}
		victim := i % len(w.disruptions.kills)
		err := w.during(&w.disruptions.kills[victim], func() error { return w.killServer(w.mounts[victim]) })
		if err != nil {
			return err
		}
	}
	return nil
}

// serverOf returns the process ID of a mount's server. It retries, because a server that was killed while the disk
// was frozen keeps the control socket until the disk is thawed.
func serverOf(m *mounttest.Process) (pid int, err error) {
	for start := time.Now(); time.Since(start) < 2*disruptionLength; time.Sleep(pollTime) {
		if pid = m.Server(); pid != 0 {
			return pid, nil
		}
	}
	return 0, fmt.Errorf("no server answers for %s", m.Dir)
}

func (w *world) killServer(m *mounttest.Process) error {
	pid, err := serverOf(m)
	if err != nil {
		return err
	}
	start := time.Now()
	err = syscall.Kill(pid, syscall.SIGKILL)
	if err != nil {
		return err
	}
	time.Sleep(exitDelay)
	err = syscall.Statfs(m.Dir, new(syscall.Statfs_t)) // The kernel always passes this call to the server.
	took := time.Since(start)
	w.disruptions.slowestReplacement = max(w.disruptions.slowestReplacement, took)
	if err == nil && took > maxReplacement {
		return fmt.Errorf("a killed server was replaced only after %v", took)
	}
	return err
}

// disruptInTurn cuts the network, freezes the cache disk and fails it, in turn.
func (w *world) disruptInTurn(ctx context.Context) error {

	kinds := []struct {
		episodes *episodes
		begin    func() (restore func() error, err error)
	}{{&w.disruptions.cuts, w.store.cutNetwork}, {&w.disruptions.freezes, w.disk.Freeze}, {&w.disruptions.diskFailures, w.disk.Fail}}
	for i := 0; gax.Sleep(ctx, disruptionGap) == nil; i++ {
		err := w.checkDiskIsBack(ctx)
		if err != nil {
			return err
		}
		kind := kinds[i%len(kinds)]
		err = w.during(kind.episodes, func() error {
			restore, err := kind.begin()
			if err != nil {
				return err
			}
			time.Sleep(disruptionLength)
			return restore()
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (w *world) checkDiskIsBack(ctx context.Context) (err error) {
	for _, m := range w.mounts {
		_ = m.Control().Status(ctx, control.StatusRequest{Brief: true}, func(s control.Status) { // The call may fail if the server has just been killed.
			if s.FileCache.Disk != string(diskcache.Working) {
				err = fmt.Errorf("%s has not resumed using the cache disk, whose state is %q", m.Dir, s.FileCache.Disk)
			}
		})
	}
	return err
}
