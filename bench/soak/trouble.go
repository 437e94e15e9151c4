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
	// An outage is shorter than --retry-deadline, so no call may fail by it.
	troubleLasts = 5 * time.Second
	troubleGap   = 20 * time.Second
	// A killed server must be replaced within this.
	maxReplacement = 2 * time.Second
	dyingTakes     = 20 * time.Millisecond
)

// spells counts the beginnings and ends of one kind of trouble, so it is odd during one.
type spells struct{ edges atomic.Int64 }

func (w *world) during(s *spells, trouble func() error) error {
	w.calm.RLock()
	defer w.calm.RUnlock()
	s.edges.Add(1)
	defer s.edges.Add(1)
	return trouble()
}

// watch returns a function that reports whether there has been such trouble since.
func (s *spells) watch() (overlapped func() bool) {
	before := s.edges.Load()
	return func() bool { return before%2 == 1 || s.edges.Load() != before }
}

func (s *spells) count() int64 { return s.edges.Load() / 2 }

type troubles struct {
	kills                            [2]spells // by mount
	cuts, freezes, diskFailures      spells
	failedChanges, failedPassthrough atomic.Int64
	slowestReplacement               time.Duration
}

func (t *troubles) String() string {
	return fmt.Sprintf("%d kills (slowest replacement %v, %d changes failed), %d network cuts, %d freezes, %d disk failures (%d reads in passthrough failed)",
		t.kills[0].count()+t.kills[1].count(), t.slowestReplacement.Round(time.Millisecond), t.failedChanges.Load(),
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
		victim := i % len(w.troubles.kills)
		err := w.during(&w.troubles.kills[victim], func() error { return w.killServer(w.mounts[victim]) })
		if err != nil {
			return err
		}
	}
	return nil
}

// serverOf allows for a server that was killed while the disk was frozen. That one keeps the control socket until the thaw.
func serverOf(m *mounttest.Process) (pid int, err error) {
	for start := time.Now(); time.Since(start) < 2*troubleLasts; time.Sleep(pollTime) {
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
	time.Sleep(dyingTakes)
	err = syscall.Statfs(m.Dir, new(syscall.Statfs_t)) // which the kernel never answers itself
	took := time.Since(start)
	w.troubles.slowestReplacement = max(w.troubles.slowestReplacement, took)
	if err == nil && took > maxReplacement {
		return fmt.Errorf("a killed server was replaced only after %v", took)
	}
	return err
}

// breakThings cuts the network, freezes the cache disk and fails it, in turn.
func (w *world) breakThings(ctx context.Context) error {
	cut := func() (mend func() error, err error) {
		w.server.Close()
		return w.server.Reopen, nil
	}
	kinds := []struct {
		spells *spells
		begin  func() (mend func() error, err error)
	}{{&w.troubles.cuts, cut}, {&w.troubles.freezes, w.disk.Freeze}, {&w.troubles.diskFailures, w.disk.Fail}}
	for i := 0; gax.Sleep(ctx, troubleGap) == nil; i++ {
		err := w.checkDiskIsBack(ctx)
		if err != nil {
			return err
		}
		kind := kinds[i%len(kinds)]
		err = w.during(kind.spells, func() error {
			mend, err := kind.begin()
			if err != nil {
				return err
			}
			time.Sleep(troubleLasts)
			return mend()
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (w *world) checkDiskIsBack(ctx context.Context) (err error) {
	for _, m := range w.mounts {
		_ = m.Control().Status(ctx, control.StatusRequest{Brief: true}, func(s control.Status) { // its server may just have been killed
			if s.FileCache.Disk != string(diskcache.Working) {
				err = fmt.Errorf("%s has not taken the cache disk back: it %q", m.Dir, s.FileCache.Disk)
			}
		})
	}
	return err
}
