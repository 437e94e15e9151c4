package writeback

import (
	"context"
	"slices"

	"golang.org/x/sync/errgroup"
)

// Queues is those of one mount, which has one for each bucket that it shows.
type Queues []*Queue

// Status adds up their states.
func (all Queues) Status() (sum Status) {
	for _, q := range all {
		s := q.Status()
		sum.Changes, sum.Bytes, sum.Held = sum.Changes+s.Changes, sum.Bytes+s.Bytes, sum.Held+s.Held
		sum.Failures = append(sum.Failures, s.Failures...)
		sum.Totals = Totals{sum.Totals.Stored + s.Totals.Stored, sum.Totals.Folded + s.Totals.Folded, sum.Totals.Failed + s.Totals.Failed}
		if sum.Oldest.IsZero() || s.Changes > 0 && s.Oldest.Before(sum.Oldest) {
			sum.Oldest = s.Oldest
		}
	}
	return sum
}

// Bytes returns the disk space that they take.
func (all Queues) Bytes() (bytes int64) {
	for _, q := range all {
		bytes += q.files.bytes.Load()
	}
	return bytes
}

// AwaitRoom returns true once one has stored a change, which may have freed some space. It returns false if none will soon.
func (all Queues) AwaitRoom(ctx context.Context) bool {
	return slices.ContainsFunc(all, func(q *Queue) bool { return q.awaitRoom(ctx) })
}

// Hurry has all changes sent now, and does not wait.
func (all Queues) Hurry() {
	for _, q := range all {
		q.mu.Lock()
		q.hurryAll()
		q.mu.Unlock()
	}
}

// Drain is for a mount that is stopping. It returns once the bucket has every change, or cannot be given the rest.
func (all Queues) Drain(ctx context.Context) error {
	var draining errgroup.Group
	for _, q := range all {
		draining.Go(func() error { return q.drain(ctx) })
	}
	return draining.Wait()
}
