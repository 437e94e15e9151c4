package mount

import (
	"context"
	"fmt"
	"time"
)

const (
	// How long a mount that is told to stop goes on for programs that have files open, and that have
	// changed them. An upload that is under way is waited for however long it takes.
	readerGrace = time.Second
	writerGrace = 30 * time.Second
	stopPoll    = 20 * time.Millisecond
)

// Unmounted is closed when the mount has been removed and its last file closed.
func (m *Mount) Unmounted() <-chan struct{} { return m.served }

// Close unmounts, if that is still to do, and lets writers finish unless ctx ends. What they have
// not committed by then is kept on disk.
func (m *Mount) Close(ctx context.Context) error {
	defer m.close()
	m.phase.Store(int32(stopping))
	select {
	case <-m.served:
		m.afterUnmount(ctx)
		return nil
	default:
	}
	err := m.server.Detach()
	if err != nil {
		err = fmt.Errorf("cannot unmount %s: %w", m.point, err)
	}
	for since := time.Now(); ; {
		select {
		case <-m.served:
			m.afterUnmount(ctx)
			return err
		case <-ctx.Done():
			return err
		case <-time.After(stopPoll):
		}
		dirty, underWay := m.ns.Activity()
		if waited := time.Since(since); underWay == 0 && waited > readerGrace && (dirty == 0 || waited > writerGrace) {
			m.opts.Log.Info("stopped while files were open", "dir", m.point.String(), "uncommitted", dirty)
			return err
		}
	}
}

// afterUnmount finishes what the last closes began, unless the connection was aborted under open files.
func (m *Mount) afterUnmount(ctx context.Context) {
	if !m.server.Attached() {
		released := make(chan struct{})
		go func() {
			defer close(released)
			m.ns.ReleaseAll()
		}()
		select {
		case <-released:
		case <-ctx.Done():
		}
	}
	m.opts.Log.Info("unmounted", "dir", m.point.String())
}

// Connected reports whether the kernel may still send calls.
func (m *Mount) Connected() bool { return m.server.Connected() }
