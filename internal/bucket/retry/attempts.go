// Package retry makes a bucket ride out failures, stalls and lost replies.
//
// A call is repeated while it fails with bucket.ErrUnavailable or stalls. A change whose reply
// was lost may have taken effect, and its repeat then fails against its own result; the bucket
// is consulted before such a failure is believed.
package retry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	firstSleep      = 50 * time.Millisecond
	defaultMaxSleep = 30 * time.Second
	// sleepsPerDeadline keeps pauses short enough to notice a recovery before the deadline.
	sleepsPerDeadline = 8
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
	// OnRetry, if set, is called before each new attempt with the name of the bucket's method.
	OnRetry func(method string, err error, stalled bool)
	// Health, if set, is told how every attempt goes.
	Health *Health
}

// attempts is the state of one call between its attempts.
type attempts struct {
	policy          *Policy
	method          string
	deadline, stall time.Duration
	since           time.Time // the start, or the last progress
	failures        int       // since then
	unsure          bool      // an attempt ended without a verdict, and may have taken effect
	backoff         gax.Backoff
}

func (p *Policy) reading(method string) attempts {
	return p.begin(method, p.Deadline, p.StallTimeout)
}

func (p *Policy) writing(method string) attempts {
	return p.begin(method, p.WriteDeadline, p.WriteStallTimeout)
}

func (p *Policy) begin(method string, deadline, stall time.Duration) attempts {
	deadline, stall = orForever(deadline), orForever(stall)
	longest := max(min(cmp.Or(p.MaxSleep, defaultMaxSleep), deadline/sleepsPerDeadline), 1)
	return attempts{
		policy: p, method: method, deadline: deadline, stall: stall, since: time.Now(),
		backoff: gax.Backoff{Initial: min(firstSleep, longest), Max: longest, Multiplier: p.Multiplier},
	}
}

func orForever(limit time.Duration) time.Duration {
	if limit <= 0 {
		return forever
	}
	return min(limit, forever)
}

func (a *attempts) timeLeft() time.Duration { return a.deadline - time.Since(a.since) }

// patience is how long the next attempt may go without progress.
func (a *attempts) patience() time.Duration { return min(a.stall, a.timeLeft()) }

// again pauses and returns nil if the attempt that failed with err should be repeated.
// Otherwise it returns the call's error.
func (a *attempts) again(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return a.interrupt(ctx)
	}
	if !errors.Is(err, bucket.ErrUnavailable) {
		return err
	}
	a.failures++
	if !errors.Is(err, bucket.ErrNotApplied) {
		a.unsure = true
	}
	pause, limit := a.backoff.Pause(), a.policy.MaxAttempts
	if limit > 0 && a.failures >= limit || pause >= a.timeLeft() {
		return &gaveUpError{attempts: a.failures, after: time.Since(a.since), last: err}
	}
	stalled := errors.Is(err, errStalled)
	if stalled {
		a.stall = min(2*a.stall, forever)
	}
	a.policy.report(a.method, err, stalled)
	if gax.Sleep(ctx, pause) != nil {
		return a.interrupt(ctx)
	}
	return nil
}

// interrupt returns the error of a call whose context has ended. Whatever that cause wraps, it is
// not the service's answer, so mayBeOwn must not take it for one.
func (a *attempts) interrupt(ctx context.Context) error {
	a.unsure = false
	return context.Cause(ctx)
}

// gaveUpError is a plain bucket.ErrUnavailable: what is known of the last attempt need not be true of the call.
type gaveUpError struct {
	attempts int
	after    time.Duration
	last     error
}

func (e *gaveUpError) Error() string {
	return fmt.Sprintf("gave up after attempt %d and %v: %v", e.attempts, e.after.Round(time.Millisecond), e.last)
}

func (e *gaveUpError) Unwrap() error { return bucket.ErrUnavailable }

func (p *Policy) report(method string, err error, stalled bool) {
	if p.OnRetry != nil {
		p.OnRetry(method, err, stalled)
	}
}

// run repeats attempt until it succeeds or the policy gives up.
func (a *attempts) run(ctx context.Context, attempt func(*watchdog) error) error {
	for {
		w := a.watch(ctx)
		err := w.end(attempt(w))
		if err == nil {
			return nil
		}
		if err := a.again(ctx, err); err != nil {
			return err
		}
	}
}

// fetch is run for a call that has a result.
func fetch[T any](ctx context.Context, a *attempts, attempt func(*watchdog) (T, error)) (result T, err error) {
	err = a.run(ctx, func(w *watchdog) (err error) {
		result, err = attempt(w)
		return err
	})
	return result, err
}

// mayBeOwn reports whether err is one of symptoms and follows an attempt whose outcome is unknown.
func (a *attempts) mayBeOwn(err error, symptoms ...error) bool {
	for _, symptom := range symptoms {
		if a.unsure && errors.Is(err, symptom) {
			return true
		}
	}
	return false
}
