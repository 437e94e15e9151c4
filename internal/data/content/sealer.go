package content

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

const (
	sealAttempts = 10
	// maxSyncDelay bounds how long a sync gives way to downloads, and so what a crash can cost.
	maxSyncDelay = 30 * time.Second
	quietPoll    = 50 * time.Millisecond
)

// sealer seals one file's entry once it is complete. The sync waits until no large file is being downloaded and
// this one is not being read, since it would take the processor and the disk from those.
type sealer struct {
	file    *file
	running atomic.Bool

	// Guarded by the file's lock.
	holdWanted bool // an open waits, or will, until the entry can be held
	syncWanted bool // a caller waits until it is sealed
}

func (s *sealer) sealIfComplete() {
	f, entry := s.file, s.file.entry.Load()
	if entry == nil || !entry.Sealable() {
		return
	}
	first := s.running.CompareAndSwap(false, true)
	if !first {
		return
	}
	f.store.flushing.Go(func() {
		err := s.seal(entry)
		if errors.Is(err, diskcache.ErrCorrupt) {
			f.check.condemn()
		}
		f.mu.Lock()
		defer f.mu.Unlock()
		s.noteHoldable(entry)
		s.running.Store(false)
	})
}

// noteHoldable requires the file's lock.
func (s *sealer) noteHoldable(entry *diskcache.Object) {
	if entry.CanHold() { // reads now go straight to the disk, and would never use these up
		s.file.blocks.dropKept(everyBlock)
	}
	s.file.signal()
}

func (s *sealer) seal(entry *diskcache.Object) (err error) {
	f, deadline := s.file, time.Now().Add(maxSyncDelay)
	f.mu.Lock()
	s.awaitQuiet(deadline, func() bool { return s.holdWanted || s.syncWanted })
	holdWanted := s.holdWanted
	f.mu.Unlock()

	var onHoldable func()
	if holdWanted {
		onHoldable = func() {
			f.mu.Lock()
			defer f.mu.Unlock()
			s.noteHoldable(entry)
			s.awaitQuiet(deadline, func() bool { return s.syncWanted })
		}
	} else {
		_ = f.store.sealSlots.Acquire(context.Background(), 1)
		defer f.store.sealSlots.Release(1)
	}
	for attempt := range sealAttempts {
		err = entry.Seal(onHoldable)
		if !errors.Is(err, diskcache.ErrBusy) {
			break
		}
		time.Sleep(time.Millisecond << attempt)
	}
	return err
}

// awaitQuiet returns once a sync would hinder nothing, or hurry is true. It requires the file's lock.
func (s *sealer) awaitQuiet(deadline time.Time, hurry func() bool) {
	f := s.file
	if f.disk().InMemory() { // a sync costs nothing
		return
	}
	ctx, cancel := context.WithDeadline(f.ctx, deadline)
	defer cancel()
	_ = f.poll(ctx, quietPoll, func() bool { return f.store.loading.Load() == 0 && !f.isBeingRead() || hurry() })
}
