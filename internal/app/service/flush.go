package service

import (
	"context"
	"fmt"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/fs/writeback"
)

const flushReportInterval = 250 * time.Millisecond

// Flush implements control.Service.
func (s *Service) Flush(ctx context.Context, r control.FlushRequest, report func(control.FlushProgress)) error {
	var outcome control.FlushProgress
	ended := make(chan error, 1)
	go func() { ended <- s.flush(ctx, r, &outcome) }()
	ticker := time.NewTicker(flushReportInterval)
	defer ticker.Stop()
	for {
		select {
		case err := <-ended:
			report(outcome)
			return err
		case <-ticker.C:
			waiting := s.Namespace.Queues().Status()
			report(control.FlushProgress{Changes: waiting.Changes, Bytes: waiting.Bytes})
		}
	}
}

func (s *Service) flush(ctx context.Context, r control.FlushRequest, outcome *control.FlushProgress) error {
	paths := r.Paths
	if len(paths) == 0 {
		paths = []string{""}
	}
	for _, path := range paths {
		found, err := s.Namespace.Flush(ctx, path, writeback.Held(r.Held))
		outcome.Failures, outcome.Held = append(outcome.Failures, DescribeFailures(found.Failures)...), outcome.Held+found.Held
		if err != nil {
			return fmt.Errorf("%s: %w", english.Plural(s.Namespace.Queues().Status().Changes, "change still waits", "changes still wait"), err)
		}
	}
	return nil
}

// DescribeFailures returns them as commands show them.
func DescribeFailures(failures []writeback.Failure) []control.WriteFailure {
	described := []control.WriteFailure{}
	for _, f := range failures {
		url := config.ObjectURL{Bucket: f.Bucket, Name: f.Object}.String()
		described = append(described, control.WriteFailure{Object: url, Change: f.Change, Reason: f.Reason, Kept: f.Kept, Holds: f.Holds})
	}
	return described
}

func (s *Service) writeBackStatus() *control.WriteBackStatus {
	if !s.Namespace.WritesBack() {
		return nil
	}
	q := s.Namespace.Queues().Status()
	status := &control.WriteBackStatus{
		Changes: q.Changes, Bytes: q.Bytes, Held: q.Held, Stored: q.Totals.Stored, Folded: q.Totals.Folded, Failed: q.Totals.Failed,
		Failures: DescribeFailures(q.Failures),
	}
	if q.Changes > 0 {
		status.OldestSeconds = time.Since(q.Oldest).Seconds()
	}
	return status
}
