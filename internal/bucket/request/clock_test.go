package request_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// slow is a bucket with no network under it, for tests on a simulated clock.
type slow struct {
	gcs.API
	delay time.Duration // of a call, and of each byte
	err   error         // after a call, or after each download's first byte
	calls int
}

func (s *slow) wait(ctx context.Context) error {
	if s.delay == 0 {
		return ctx.Err()
	}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(s.delay):
		return nil
	}
}

func (s *slow) Stat(ctx context.Context, _ string) (*bucket.Object, error) {
	s.calls++
	if err := s.wait(ctx); err != nil {
		return nil, err
	}
	return nil, s.err
}

func (s *slow) Put(ctx context.Context, _ bucket.Target, data io.ReaderAt, c bucket.Content) (*bucket.Object, error) {
	s.calls++
	for off := range c.Size {
		if err := s.wait(ctx); err != nil {
			return nil, err
		}
		if _, err := data.ReadAt(make([]byte, 1), off); err != nil {
			return nil, err
		}
	}
	return nil, s.err
}

func (s *slow) Read(ctx context.Context, _ bucket.Range) (io.ReadCloser, error) {
	s.calls++
	return io.NopCloser(trickle{ctx, s}), nil
}

type trickle struct {
	ctx context.Context
	*slow
}

func (t trickle) Read([]byte) (int, error) {
	if err := t.wait(t.ctx); err != nil {
		return 0, err
	}
	return 1, t.err
}

var policy = request.Policy{Deadline: time.Minute, WriteDeadline: 5 * time.Minute, StallTimeout: 2 * time.Second, WriteStallTimeout: 2 * time.Second}

func wantElapsed(t *testing.T, start time.Time, least, most time.Duration) {
	t.Helper()
	if got := time.Since(start); got < least || got > most {
		t.Errorf("took %v, want %v to %v", got, least, most)
	}
}

func TestOutageEndsAtTheDeadline(t *testing.T) {
	for _, b := range []*slow{{err: bucket.ErrUnavailable}, {delay: time.Hour}} {
		for _, p := range []request.Policy{policy, {Deadline: time.Minute}} {
			synctest.Test(t, func(t *testing.T) {
				start := time.Now()
				_, err := buckettest.Retrying(b, p).Stat(t.Context(), "f")
				wantErr(t, err, bucket.ErrUnavailable)
				wantElapsed(t, start, 52*time.Second, time.Minute)
			})
		}
	}
}

func TestMaxAttemptsAndMaxSleep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, start := &slow{err: bucket.ErrUnavailable}, time.Now()
		_, err := buckettest.Retrying(b, request.Policy{MaxAttempts: 21, MaxSleep: time.Second, Multiplier: 10}).Stat(t.Context(), "f")
		wantErr(t, err, bucket.ErrUnavailable)
		wantElapsed(t, start, time.Second, 20*time.Second)
		if b.calls != 21 {
			t.Errorf("made %d attempts", b.calls)
		}
	})
}

func TestStallTimeoutDoubles(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var stalls []time.Duration
		start := time.Now()
		note := func() { stalls = append(stalls, time.Since(start).Truncate(time.Second)) }
		_, err := retrying(&slow{delay: 9 * time.Second}, note, policy).Stat(t.Context(), "f")
		check(t, err)
		if want := []time.Duration{2 * time.Second, 6 * time.Second, 14 * time.Second}; !slices.Equal(stalls, want) {
			t.Errorf("stalled at %v, want %v", stalls, want)
		}
	})
}

func TestCancellationEndsACallAtOnce(t *testing.T) {
	for _, b := range []*slow{{err: bucket.ErrUnavailable}, {delay: time.Hour}} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(5*time.Second, cancel)
			start := time.Now()
			_, err := buckettest.Retrying(b, policy).Stat(ctx, "f")
			wantErr(t, err, context.Canceled)
			wantElapsed(t, start, 5*time.Second, 5*time.Second)
		})
	}
}

func TestCancellationReturnsItsCause(t *testing.T) {
	for _, fate := range []buckettest.Fate{{Err: bucket.ErrUnavailable}, {Before: time.Hour}} {
		synctest.Test(t, func(t *testing.T) {
			b := buckettest.New()
			b.SetRule(func(buckettest.Request) buckettest.Fate { return fate })
			// From the service, this error would show that an earlier attempt had succeeded.
			cause := fmt.Errorf("the file was replaced: %w", bucket.ErrNotFound)
			ctx, cancel := context.WithTimeoutCause(t.Context(), 5*time.Second, cause)
			defer cancel()
			wantErr(t, buckettest.Retrying(b, policy).Delete(ctx, bucket.Ref{}), cause)
		})
	}
}

func TestGivingUpLeavesACallInDoubt(t *testing.T) {
	_, err := buckettest.Retrying(&slow{err: bucket.ErrNotApplied}, request.Policy{MaxAttempts: 1}).Stat(t.Context(), "f")
	if !errors.Is(err, bucket.ErrUnavailable) || errors.Is(err, bucket.ErrNotApplied) {
		t.Errorf("got %v", err)
	}
}

// skipping drops the bytes before a range, as a client must whose server sends the whole object.
type skipping struct{ *slow }

func (s skipping) Read(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	for range r.Offset {
		if err := s.wait(ctx); err != nil {
			return nil, err
		}
		bucket.ReportProgress(ctx)
	}
	return s.slow.Read(ctx, r)
}

func TestSkippingBytesIsNotAStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		body, err := buckettest.Retrying(skipping{&slow{delay: time.Second}}, policy).Read(t.Context(), bucket.Range{Offset: 600, Length: 1})
		check(t, err)
		check(t, body.Close())
		wantElapsed(t, start, 10*time.Minute, 10*time.Minute)
	})
}

func open(t *testing.T, b *slow, length int64) io.Reader {
	t.Helper()
	p := policy
	p.Health = new(request.Health)
	body, err := buckettest.Retrying(b, p).Read(t.Context(), bucket.Range{Length: length})
	check(t, err)
	t.Cleanup(func() { check(t, body.Close()) })
	return body
}

func TestPausedReaderHasNotStalled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := &slow{delay: time.Second}
		body := open(t, b, 3)
		for range 3 {
			time.Sleep(time.Hour)
			_, err := body.Read(make([]byte, 1))
			check(t, err)
		}
		if b.calls != 1 {
			t.Errorf("opened %d downloads", b.calls)
		}
	})
}

func TestProgressPutsOffTheReadDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		got, err := io.ReadAll(open(t, &slow{delay: time.Second, err: bucket.ErrUnavailable}, 200))
		if err != nil || len(got) != 200 {
			t.Errorf("got %d bytes, %v", len(got), err)
		}
	})
}

func TestRepliesWithoutBytesAreNotProgress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		_, err := io.ReadAll(open(t, &slow{delay: time.Hour}, 1))
		wantErr(t, err, bucket.ErrUnavailable)
		wantElapsed(t, start, 52*time.Second, time.Minute)
	})
}

func TestReadDoesNotAllocate(t *testing.T) {
	body, p := open(t, &slow{}, 1<<40), make([]byte, 1)
	if n := testing.AllocsPerRun(100, func() { _, _ = body.Read(p) }); n != 0 {
		t.Errorf("got %v allocations", n)
	}
}

func TestSlowUploadHasNotStalled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := &slow{delay: time.Second}
		_, err := buckettest.Retrying(b, policy).Put(t.Context(), bucket.Target{}, strings.NewReader(strings.Repeat("x", 600)), bucket.Content{Size: 600})
		if err != nil || b.calls != 1 {
			t.Errorf("got %v after %d attempts", err, b.calls)
		}
	})
}

func TestSendingTheSameBytesIsNotProgress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, start := &slow{delay: time.Second, err: bucket.ErrUnavailable}, time.Now()
		_, err := buckettest.Retrying(b, policy).Put(t.Context(), bucket.Target{}, strings.NewReader("xx"), bucket.Content{Size: 2})
		wantErr(t, err, bucket.ErrUnavailable)
		wantElapsed(t, start, 4*time.Minute, 5*time.Minute+4*time.Second)
	})
}

// debugLog is a log whose only lines are those that announce a new attempt.
type debugLog func()

func (l debugLog) Write(line []byte) (int, error) {
	l()
	return len(line), nil
}

func retrying(api gcs.API, onRetry func(), p request.Policy) gcs.API {
	log := slog.New(slog.NewTextHandler(debugLog(onRetry), &slog.HandlerOptions{Level: slog.LevelDebug}))
	return gcs.Reliable(api, &request.Runner{Policy: p, Metrics: metrics.New(), Log: log})
}
