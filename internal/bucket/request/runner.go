// Package request makes each request of a store: it waits for the rate limit, repeats what fails with
// bucket.ErrUnavailable or stalls, and counts, times and traces every attempt.
//
// The limit is charged once for a call, and outside its deadline, where a wait would be taken for a stall.
// Calls that are marked with bucket.InBackground get only what the others leave.
package request

import (
	"context"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/observe/logging"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

// Runner is shared by any number of buckets.
type Runner struct {
	Policy
	Limits  Limits
	Metrics *metrics.Set
	Log     *slog.Logger
}

// Limits caps the rate of calls and of the bytes read. Its zero value is no limit.
type Limits struct{ calls, bytes *budget }

// NewLimits takes a rate that is not positive for no limit. Each allows a second's burst. As in gcsfuse, uploaded bytes are not limited.
func NewLimits(callsPerSec, bytesPerSec float64) Limits {
	return Limits{calls: newBudget(callsPerSec), bytes: newBudget(bytesPerSec)}
}

// Reading begins a call that changes nothing. name is the object, folder or prefix, and detail is for the trace log.
func (r *Runner) Reading(method metrics.Method, name string, detail ...slog.Attr) *Call {
	return new(r.newCall(method, name, detail, r.Deadline, r.StallTimeout))
}

// Writing begins a call that changes the bucket.
func (r *Runner) Writing(method metrics.Method, name string, detail ...slog.Attr) *Call {
	return new(r.newCall(method, name, detail, r.WriteDeadline, r.WriteStallTimeout))
}

// Settling begins a lookup of what became of a change, which has that change's deadline.
func (r *Runner) Settling(method metrics.Method, name string) *Call {
	return new(r.newCall(method, name, nil, r.WriteDeadline, r.StallTimeout))
}

// Do repeats attempt until it succeeds or the policy gives up. An attempt that takes long calls bucket.ReportProgress.
func Do[T any](ctx context.Context, c *Call, attempt func(context.Context) (T, error)) (result T, err error) {
	err = c.admit(ctx)
	if err != nil {
		return result, err
	}
	err = c.repeat(ctx, func(w *watchdog) (err error) {
		result, err = attempt(bucket.WithProgress(w.ctx, w.feed))
		return err
	})
	return result, err
}

// Run is Do for a call without a result.
func (c *Call) Run(ctx context.Context, attempt func(context.Context) error) error {
	_, err := Do(ctx, c, func(ctx context.Context) (struct{}, error) { return struct{}{}, attempt(ctx) })
	return err
}

// Once makes a single attempt that waits for no limit, as a clean-up must not.
func (c *Call) Once(ctx context.Context, attempt func(context.Context)) {
	ctx, cancel := context.WithTimeout(ctx, min(onceTimeout, c.stall))
	defer cancel()
	start := time.Now()
	attempt(ctx)
	c.record(ctx, start, nil)
}

func (c *Call) admit(ctx context.Context) error {
	err := c.runner.Limits.calls.take(ctx, 1)
	c.since = time.Now()
	return err
}

// record counts one attempt.
func (c *Call) record(ctx context.Context, start time.Time, err error) {
	set, log := c.runner.Metrics, c.runner.Log
	set.Request(c.method, start)
	if set.Tracer != nil {
		_, span := set.Tracer.Start(ctx, "gcs."+c.method.String(), trace.WithTimestamp(start), trace.WithSpanKind(trace.SpanKindClient))
		metrics.EndSpan(span, c.name, err)
	}
	if !log.Enabled(ctx, logging.LevelTrace) {
		return
	}
	attrs := append([]slog.Attr{slog.String("method", c.method.String()), slog.String("name", c.name)}, c.detail...)
	attrs = append(attrs, slog.Duration("took", time.Since(start)))
	if err != nil {
		attrs = append(attrs, slog.String("error", err.Error()))
	}
	log.LogAttrs(ctx, logging.LevelTrace, "bucket request", attrs...)
}
