package mount

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/data/rescue"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/kernel/fusefs"
)

// inherited returns the connection that an earlier server has left, or nil.
func (m *Mount) inherited() *fusefs.Connection {
	if m.opts.Supervisor == nil {
		return nil
	}
	return m.opts.Supervisor.Connection
}

func (m *Mount) openJournal() (*namespace.Journal, error) {
	if m.opts.Supervisor == nil {
		return nil, nil
	}
	return namespace.OpenJournal(m.opts.Supervisor.Journal)
}

// clearDeadSpools looks twice, since a server that has just died may still hold its locks, and its unchanged files are too young to pass for orphans.
func (m *Mount) clearDeadSpools() {
	_ = m.spooler.Prepare()
	select {
	case <-m.ctx.Done():
	case <-time.After(2 * rescue.OrphanAge):
		_ = m.spooler.Prepare()
	}
}

// announce tells the supervisor, if there is one, that the mount works.
func (m *Mount) announce(context.Context) error {
	if m.opts.Supervisor == nil {
		return nil
	}
	err := m.opts.Supervisor.Serving(m.server.Share)
	if err != nil {
		return errors.Join(fmt.Errorf("the mount cannot be supervised: %w", err), m.server.Detach())
	}
	return nil
}

func (m *Mount) supervisorStatus() *control.SupervisorStatus {
	s := m.opts.Supervisor
	if s == nil || s.Gone.Err() != nil {
		return nil
	}
	return &control.SupervisorStatus{PID: os.Getppid(), Restarts: s.History.Restarts, UpgradeError: s.History.UpgradeError}
}

// Upgrade implements control.Service.
func (m *Mount) Upgrade(ctx context.Context, r control.UpgradeRequest) error {
	if m.opts.Supervisor == nil {
		return errors.New("only a mount that was made with --supervise can be upgraded")
	}
	// Every new call waits during the drain, so what is known to take long comes first.
	err := m.ns.AwaitChanges(ctx)
	if err != nil {
		return err
	}
	m.ending.Lock()
	defer m.ending.Unlock()
	if phase(m.phase.Load()) != serving {
		return errors.New("the mount is stopping, or has just been upgraded")
	}
	return m.opts.Supervisor.Upgrade(r.Program, m.handOver)
}

// handOver requires m.ending.
func (m *Mount) handOver() error {
	cancel, err := m.ns.Files.PrepareHandover()
	if err != nil {
		return errors.New("a file is being copied, or is being written and is too large for --temp-dir; upgrade once it has been closed")
	}
	err = m.server.Drain()
	if err != nil {
		cancel()
		return err
	}
	m.ns.HandOver()
	m.phase.Store(int32(handedOver))
	m.opts.Log.Info("handed the mount to its next server", "dir", m.point.String())
	return nil
}
