package request

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

const (
	firstSleep      = 50 * time.Millisecond
	defaultMaxSleep = 30 * time.Second
	// sleepsPerDeadline keeps pauses short enough to notice a recovery before the deadline.
	sleepsPerDeadline = 8
	// onceTimeout is short, since no data depends on such a call.
	onceTimeout = 5 * time.Second
	// forever stands for a limit that is off. It can be doubled without overflow.
	forever = time.Duration(math.MaxInt64 / 4)
)

var errStalled = fmt.Errorf("%w: the request stalled", bucket.ErrUnavailable)

// Policy says how long to keep trying. A limit of 0 is off.
type Policy struct {
	// Deadline ends a read or a metadata lookup after this long without progress.
	Deadline time.Duration
	// WriteDeadline is Deadline for calls that change the bucket.
	WriteDeadline time.Duration
	// MaxAttempts counts attempts in a row that made no progress.
	MaxAttempts int
	// MaxSleep caps the jittered pause between attempts. It defaults to 30 s.
	MaxSleep time.Duration
	// Multiplier is the growth of that pause. It defaults to 2.
	Multiplier float64
	// StallTimeout replaces an attempt that has waited this long for its first byte or its next.
	// It doubles with each stalled attempt, so that a slow service is not taken for a dead one.
	StallTimeout time.Duration
	// WriteStallTimeout is StallTimeout for calls that change the bucket.
	WriteStallTimeout time.Duration
	// Health, if set, is told how every attempt goes.
	Health *Health
}

// Call is the state of one call between its attempts.
type Call struct {
	runner          *Runner
	method          metrics.Method
	name            string
	detail          []slog.Attr
	deadline, stall time.Duration
	since           time.Time // the start, or the last progress
	failures        int       // since then
	unsure          bool      // an attempt ended without an answer, and may have taken effect
	backoff         gax.Backoff
}

func (r *Runner) newCall(method metrics.Method, name string, detail []slog.Attr, deadline, stall time.Duration) Call {
	deadline, stall = orForever(deadline), orForever(stall)
	longest := max(min(cmp.Or(r.MaxSleep, defaultMaxSleep), deadline/sleepsPerDeadline), 1)
	return Call{
		runner: r, method: method, name: name, detail: detail, deadline: deadline, stall: stall, since: time.Now(),
		backoff: gax.Backoff{Initial: min(firstSleep, longest), Max: longest, Multiplier: r.Multiplier},
	}
}

func orForever(limit time.Duration) time.Duration {
	if limit <= 0 {
		return forever
	}
	return min(limit, forever)
}

func (c *Call) timeLeft() time.Duration { return c.deadline - time.Since(c.since) }

// timeout is how long the next attempt may go without progress.
func (c *Call) timeout() time.Duration { return min(c.stall, c.timeLeft()) }

// again pauses and returns nil if the attempt that failed with err should be repeated.
// Otherwise it returns the call's error.
func (c *Call) again(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return c.interrupt(ctx)
	}
	if !errors.Is(err, bucket.ErrUnavailable) {
		return err
	}
	c.failures++
	if errors.Is(err, bucket.ErrNotApplied) {
		bucket.ReportThrottled(ctx)
	} else {
		c.unsure = true
	}
	pause, limit := c.backoff.Pause(), c.runner.MaxAttempts
	if limit > 0 && c.failures >= limit || pause >= c.timeLeft() {
		// This does not wrap err, since what is known of the last attempt need not be true of the call.
		return bucket.Errorf(bucket.ErrUnavailable, "gave up after attempt %d and %v: %v", c.failures, time.Since(c.since).Round(time.Millisecond), err)
	}
	stalled := errors.Is(err, errStalled)
	if stalled {
		c.stall = min(2*c.stall, forever)
	}
	c.reportRetry(err, stalled)
	if gax.Sleep(ctx, pause) != nil {
		return c.interrupt(ctx)
	}
	return nil
}

// interrupt returns the error of a call whose context has ended. Whatever that cause wraps, it is
// not the service's answer, so MayBeOwn must not take it for one.
func (c *Call) interrupt(ctx context.Context) error {
	c.unsure = false
	return context.Cause(ctx)
}

func (c *Call) reportRetry(err error, stalled bool) {
	c.runner.Metrics.Retry(stalled)
	c.runner.Log.Debug("trying a request again", "method", c.method.String(), "error", err)
}

func (c *Call) repeat(ctx context.Context, attempt func(*watchdog) error) error {
	for {
		w, start := c.watch(ctx), time.Now()
		err := attempt(w)
		c.record(ctx, start, err)
		err = w.end(err)
		if err == nil {
			return nil
		}
		if err := c.again(ctx, err); err != nil {
			return err
		}
	}
}

// MayBeOwn reports whether err is one of symptoms and follows an attempt whose outcome is unknown. That attempt
// may have taken effect, so that its repeat has failed against its own result.
func (c *Call) MayBeOwn(err error, symptoms ...error) bool {
	return c.unsure && bucket.IsAny(err, symptoms...)
}
