package mount

import (
	"context"
	"errors"
	"fmt"
	"time"
)

const (
	// A mount that is told to stop waits readerGrace for open files to be closed, and writerGrace if
	// they have changes. It waits for an upload that is under way however long that takes.
	readerGrace = time.Second
	writerGrace = 30 * time.Second
	stopPoll    = 20 * time.Millisecond
	// forcedTimeout bounds each step of a stop that has been asked for twice.
	forcedTimeout = time.Second
)

// Unmounted is closed when the mount has been removed and its last file closed, or is being handed over.
func (m *Mount) Unmounted() <-chan struct{} { return m.served }

// Close unmounts, if that is still to do, and lets writers finish unless ctx ends. What they have
// not committed by then is kept on disk.
func (m *Mount) Close(ctx context.Context) error {
	defer m.close(ctx)
	stillOurs := m.beginStop()
	if !stillOurs {
		return nil
	}
	err := m.unmount(ctx)
	return errors.Join(err, m.ns.Queues().Drain(ctx))
}

// unmount returns once no more changes can come.
func (m *Mount) unmount(ctx context.Context) error {
	m.ns.Queues().Hurry()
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
	m.ns.Files.FetchMapped(ctx)
	m.ns.Files.Preserve()
	unmounted := m.awaitUsers(ctx)
	if unmounted {
		m.afterUnmount(ctx)
		return err
	}
	// The last changes to a mapping are kept even in a forced stop.
	briefly, cancel := context.WithTimeout(context.WithoutCancel(ctx), forcedTimeout)
	defer cancel()
	m.ns.Files.FetchMapped(briefly)
	if ctx.Err() == nil {
		waitOrGiveUp(ctx, m.ns.Files.SyncWhole)
	}
	m.log.Info("stopped while files were open", "dir", m.point.String(), "uncommitted", m.ns.Files.Uncommitted())
	return err
}

// beginStop reports false if the mount has been handed to its next server.
func (m *Mount) beginStop() bool {
	m.ending.Lock()
	defer m.ending.Unlock()
	if phase(m.phase.Load()) == handedOver {
		return false
	}
	m.phase.Store(int32(stopping))
	if m.opts.Supervisor != nil {
		m.opts.Supervisor.Stopping()
	}
	return true
}

// awaitUsers reports whether the last file was closed before the grace or ctx ended.
func (m *Mount) awaitUsers(ctx context.Context) (unmounted bool) {
	go m.ns.Files.SyncWhole()
	for since := time.Now(); ; {
		select {
		case <-m.served:
			return true
		case <-ctx.Done():
			return false
		case <-time.After(stopPoll):
		}
		waited := time.Since(since)
		if m.ns.ChangesUnderWay() == 0 && waited > readerGrace && (m.ns.Files.Uncommitted() == 0 || waited > writerGrace) {
			return false
		}
	}
}

// waitOrGiveUp runs work, and returns when that or ctx ends.
func waitOrGiveUp(ctx context.Context, work func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	select {
	case <-done:
	case <-ctx.Done():
	}
}

// close keeps what is uncommitted on disk, and then frees the rest. Once ctx has ended, it waits at most forcedTimeout.
func (m *Mount) close(ctx context.Context) {
	m.closeOnce.Do(func() {
		if m.control != nil {
			m.control.Refuse()
			defer m.control.Close()
		}
		m.cancel()
		if m.ns != nil && phase(m.phase.Load()) != handedOver {
			m.ns.Close()
		}
		closing, cancel := context.WithCancel(context.WithoutCancel(ctx))
		defer cancel()
		stopWatching := context.AfterFunc(ctx, func() { time.AfterFunc(forcedTimeout, cancel) })
		defer stopWatching()
		waitOrGiveUp(closing, m.closers.run)
	})
}

// afterUnmount finishes what the last closes began, unless the connection was aborted under open files.
func (m *Mount) afterUnmount(ctx context.Context) {
	if !m.server.Attached() {
		waitOrGiveUp(ctx, m.ns.Files.ReleaseAll)
	}
	m.log.Info("unmounted", "dir", m.point.String())
}

// Connected reports whether the kernel may still send calls.
func (m *Mount) Connected() bool { return m.server.Connected() }
