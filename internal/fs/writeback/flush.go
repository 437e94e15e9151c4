package writeback

import (
	"cmp"
	"container/heap"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// publishTimeout ends a wait for the Observer, which may itself be waiting for the caller.
const publishTimeout = time.Minute

// A path here is the name of an object, or a directory with all under it: "" or "a/b/".

func isTree(path string) bool { return path == "" || strings.HasSuffix(path, "/") }

func covers(paths []string, name string) bool {
	return slices.ContainsFunc(paths, func(path string) bool { return path == name || isTree(path) && strings.HasPrefix(name, path) })
}

// Sync returns once the bucket has the changes that have been made at path, and so all that they follow.
// It fails if one of them is held back, or the bucket has been away for as long as a write may take.
func (q *Queue) Sync(ctx context.Context, path string) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	held, err := q.awaitStored(ctx, path)
	if err != nil || held == 0 {
		return err
	}
	if len(q.failed) == 0 {
		return fmt.Errorf("%w: it has been given up", ErrNotStored)
	}
	return fmt.Errorf("%w: %s", ErrNotStored, q.failureOf(q.failed[0]))
}

// Settle is Sync for every change. It also waits until the mount shows no provisional version, so the caller must hold no path lock.
func (q *Queue) Settle(ctx context.Context) error {
	err := q.Sync(ctx, "")
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, publishTimeout, bucket.ErrUnavailable)
	defer cancel()
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, c := range slices.Collect(maps.Values(q.bySeq)) {
		err = cmp.Or(err, q.await(ctx, func() bool { return c.state != landed }))
	}
	return err
}

// IsSettled reports whether the mount shows only what the bucket has under a directory.
func (q *Queue) IsSettled(dir string) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return !q.names.anyUnder(dir, func(s *slot) bool { return s.shown() != nil && s.shown().state < done })
}

// Knows reports false for a provisional version that the queue no longer has.
func (q *Queue) Knows(r bucket.Ref) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	c := q.names.find(r.Name).shown()
	return !r.VersionID.Provisional() || c != nil && c.state != done
}

// Report is the outcome of a flush.
type Report struct {
	Failures []Failure
	Held     int // changes at the path that wait behind a failure
}

// Flush is Sync for a user. It tries the failed changes again first, and reports each failure once. A failure that
// holds nothing back is then given up, and held says what becomes of the others.
func (q *Queue) Flush(ctx context.Context, paths []string, held Held) (r Report, err error) {
	q.mu.Lock()
	retried := slices.Clone(q.failed)
	q.retry()
	err = q.awaitOutcomes(ctx, retried)
	q.mu.Unlock()
	for again := err == nil; again; {
		q.mu.Lock()
		r.Held, err = q.awaitStored(ctx, paths...)
		concerned := r.Held > 0 || held != KeepHeld
		found := slices.DeleteFunc(q.failures(paths...), func(f Failure) bool { return f.Holds && !concerned })
		q.notices = slices.DeleteFunc(q.notices, func(f Failure) bool { return covers(paths, f.Object) })
		again = err == nil && concerned && len(q.failed) > 0 && (held != KeepHeld || q.held() == 0)
		r.Held = min(r.Held, q.held())
		q.mu.Unlock()
		r.Failures = append(r.Failures, found...)
		if again {
			found, err = q.abandon(held)
			r.Failures, again = append(r.Failures, found...), err == nil
		}
	}
	return r, err
}

// drain has a new mount of the same place wait for it.
func (q *Queue) drain(ctx context.Context) error {
	q.dir.markStopping()
	err := q.Sync(ctx, "")
	if err != nil {
		return fmt.Errorf("%s left in %s, for the next mount with --write-back: %w", english.Plural(q.Status().Changes, "change is", "changes are"), q.dir.path, err)
	}
	return nil
}

func (q *Queue) awaitRoom(ctx context.Context) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	stored := q.totals.Stored
	return q.awaitProgress(ctx, func() bool { return q.totals.Stored > stored }) == nil
}

// The methods below require q.mu.

func (q *Queue) hurryAll() {
	if last := runAt(q.runs.Back()); last != nil {
		for _, c := range last.queued {
			c.due = time.Time{}
		}
		heap.Init(&last.queued)
	}
	q.signal()
}

// awaitProgress sends all that it can until done is true. It fails at once while the bucket is known to be away.
func (q *Queue) awaitProgress(ctx context.Context, done func() bool) error {
	q.hurryAll()
	stuck := func() bool {
		first := q.firstRun()
		return first == nil || len(first.queued) == 0 && q.sending == 0
	}
	err := q.await(ctx, func() bool { return done() || stuck() || q.lastOutage != nil })
	if err != nil || done() {
		return err
	}
	return cmp.Or(q.lastOutage, ErrNotStored)
}

func (q *Queue) slotsAt(path string) []*slot {
	if isTree(path) {
		return slices.Collect(q.names.under(path, ""))
	}
	if s := q.names.find(path); s != nil {
		return []*slot{s}
	}
	return nil
}

// slotsAbove returns those of a path's directories, of which some may be nil.
func (q *Queue) slotsAbove(name string) (slots []*slot) {
	for name != "" {
		name, _ = format.SplitDir(strings.TrimSuffix(name, "/") + "/")
		slots = append(slots, q.names.find(name), q.names.find(name+folderMark))
	}
	return slots
}

// awaitStored returns how many of the changes at paths have failed, or are held back.
func (q *Queue) awaitStored(ctx context.Context, paths ...string) (held int, err error) {
	var slots []*slot
	for _, path := range paths { // without its directories, others might not find it
		slots = slices.Concat(slots, q.slotsAt(path), q.slotsAbove(path))
	}
	wanted := map[*change]bool{}
	for _, s := range slots {
		for i := 0; s != nil && i < len(s.changes); i++ {
			if c := s.changes[i]; c.pending() {
				c.sealed = true
				q.hurry(c)
				wanted[c] = true
			}
		}
	}
	q.signal()
	err = q.awaitOutcomes(ctx, slices.Collect(maps.Keys(wanted)))
	for c := range wanted {
		if c.pending() || c.state == dropped {
			held++
		}
	}
	return held, err
}

// awaitOutcomes returns once each change has been stored, has failed or is held back.
func (q *Queue) awaitOutcomes(ctx context.Context, changes []*change) error {
	outages := q.outages
	inOutage := func() bool { return q.outages > outages && q.lastOutage != nil }
	for _, c := range changes {
		ended := func() bool { return !c.pending() || q.isHeld(c) }
		err := q.await(ctx, func() bool { return ended() || inOutage() })
		if err != nil {
			return err
		}
		if !ended() {
			return q.lastOutage
		}
	}
	return nil
}
