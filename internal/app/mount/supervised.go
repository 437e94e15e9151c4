package mount

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/googleapis/gax-go/v2"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/data/rescue"
)

// takesOver reports whether an earlier server has left the mount to this one. Programs are then
// waiting for their calls, so the start skips or defers whatever it can.
func (m *Mount) takesOver() bool {
	return m.opts.Supervisor != nil && m.opts.Supervisor.Connection != nil
}

// clearDeadSpools looks twice, since a server that has just died may still hold its locks, and its unchanged files are too new to count as abandoned.
func (m *Mount) clearDeadSpools() {
	_ = m.spooler.Prepare()
	if gax.Sleep(m.ctx, 2*rescue.OrphanAge) == nil {
		_ = m.spooler.Prepare()
	}
}

// announce tells the supervisor, the health check and the log that the mount works.
func (m *Mount) announce(context.Context) error {
	if m.opts.Supervisor != nil {
		if err := m.opts.Supervisor.Serving(m.server.Share); err != nil {
			return errors.Join(fmt.Errorf("the mount cannot be supervised: %w", err), m.server.Detach())
		}
	}
	m.phase.Store(int32(serving))
	if m.takesOver() {
		m.log.Warn("took the mount over", "dir", m.point.String(), "cause", m.opts.Supervisor.History.Cause, "version", m.opts.Version)
	} else {
		m.log.Info("mounted", "bucket", m.target.Bucket, "dir", m.point.String(), "version", m.opts.Version)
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
	m.log.Info("handed the mount to its next server", "dir", m.point.String())
	return nil
}
