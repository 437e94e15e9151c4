// Package supervisor keeps a mount alive through the deaths and upgrades of the process that serves it.
//
// The supervisor is the process that the user started. It holds the kernel's connection, the journal of
// what the kernel knows, and the program's file, and it runs one server at a time. Server is the other end.
//
// It has no lock: one goroutine makes every decision.
package supervisor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/cistern-fs/cistern/internal/fs/journal"
	"github.com/cistern-fs/cistern/internal/kernel/fusefs"
)

// ErrCrashLoop is for a mount whose servers keep failing.
var ErrCrashLoop = errors.New("the mount's server keeps failing")

// Options configures a supervisor.
type Options struct {
	Argv     []string
	Settings json.RawMessage // for each server
	Device   *os.File        // mounted by another process, or nil
	Stdout   *os.File
	// OnMounted is called once the mount works, and OnStopping when it begins to end.
	OnMounted, OnStopping func()
	// NextStop is called when Run's context has ended. It returns a context that ends at the next request to stop.
	NextStop func() (context.Context, context.CancelFunc)
}

type supervisor struct {
	Options
	journal    journal.Files
	connection *fusefs.Connection // nil until the first server has mounted
	program    *os.File
	previous   *os.File // the program from before an upgrade, until the new one has served
	history    History
	loop       crashLoop

	stopAsked, hurryAsked <-chan struct{}
}

// Run returns when the mount has ended. The end of ctx asks it to.
func Run(ctx context.Context, opts Options) (err error) {
	s := &supervisor{Options: opts}
	s.journal, err = journal.NewFiles()
	if err != nil {
		return err
	}
	s.program, err = os.Open("/proc/self/exe") // which stays the same when a package replaces the file
	if err != nil {
		return fmt.Errorf("--supervise needs /proc, and a program that this user may read: %w", err)
	}
	hurried := make(chan struct{})
	s.stopAsked, s.hurryAsked = ctx.Done(), hurried
	stopWatching := context.AfterFunc(ctx, func() {
		secondStop, cancel := opts.NextStop()
		defer cancel()
		<-secondStop.Done()
		close(hurried)
	})
	defer stopWatching()
	return s.runServers(ctx)
}

func (s *supervisor) runServers(ctx context.Context) error {
	var next *process
	for {
		r := s.serve(next)
		next = r.successor
		switch {
		case r.phase == handedOver:
			s.previous, s.program = s.program, next.program
			s.history.Cause, s.history.UpgradeError = "it was upgraded", ""
		case s.connection == nil && ctx.Err() != nil:
			return ctx.Err()
		case s.connection == nil, r.phase == ending:
			return r.err
		default:
			err := s.recoverFrom(r)
			if err != nil {
				return err
			}
		}
	}
}

// recoverFrom is called when a server has died, and returns when the next may start.
func (s *supervisor) recoverFrom(r *run) error {
	s.history.Restarts++
	s.history.Cause = r.err.Error()
	if s.previous != nil {
		_ = s.program.Close()
		s.program, s.previous, s.history.UpgradeError = s.previous, nil, r.err.Error()
		return nil
	}
	pause, giveUp := s.loop.died(r.served, r.killed)
	if giveUp {
		return fmt.Errorf("%w: %d in a row did not last, and the last time %w; %s is left dead, so unmount it or mount over it",
			ErrCrashLoop, maxCrashes, r.err, s.connection.Path)
	}
	time.Sleep(pause)
	return nil
}
