package request_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

// instant is a bucket with no network under it, for tests on a simulated clock.
type instant struct{ gcs.API }

func (instant) Delete(context.Context, bucket.Ref) error { return nil }

func (instant) Read(_ context.Context, r bucket.Range) (io.ReadCloser, error) {
	return io.NopCloser(bytes.NewReader(make([]byte, r.Length))), nil
}

func wantExactly(t *testing.T, start time.Time, want time.Duration) {
	t.Helper()
	if got := time.Since(start).Round(time.Millisecond); got != want {
		t.Errorf("took %v, want %v", got, want)
	}
}

func TestBucketsShareTheCallRate(t *testing.T) {
	for perSec, want := range map[float64]time.Duration{10: 2 * time.Second, 0.5: 58 * time.Second, 0: 0, -1: 0} {
		synctest.Test(t, func(t *testing.T) {
			l, start := request.NewLimits(perSec, 0), time.Now()
			buckets := []gcs.API{limited(l), limited(l)}
			for i := range 30 {
				if err := buckets[i%2].Delete(t.Context(), bucket.Ref{}); err != nil {
					t.Fatal(err)
				}
			}
			wantExactly(t, start, want)
		})
	}
}

func TestWaitingForBytesIsNotAStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := within(request.NewLimits(0, 1000), instant{}, request.Policy{
			MaxAttempts: 1,
			Deadline:    100 * time.Millisecond, StallTimeout: 10 * time.Millisecond,
		})
		start := time.Now()
		body, err := b.Read(t.Context(), bucket.Range{Length: 10_000})
		if err != nil {
			t.Fatal(err)
		}
		_, err = io.ReadFull(body, make([]byte, 10_000))
		if err := errors.Join(err, body.Close()); err != nil {
			t.Fatal(err)
		}
		wantExactly(t, start, 9*time.Second)
	})
}

func TestWaitEndsWithTheContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, start := limited(request.NewLimits(0.01, 0)), time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if first, second := b.Delete(ctx, bucket.Ref{}), b.Delete(ctx, bucket.Ref{}); first != nil || !errors.Is(second, context.DeadlineExceeded) {
			t.Errorf("got %v, then %v", first, second)
		}
		wantExactly(t, start, time.Second)
	})
}

// download reads length bytes in pieces of 1,000, and returns how many arrived.
func download(ctx context.Context, b gcs.API, length int64) int {
	body, err := b.Read(ctx, bucket.Range{Length: length})
	total, piece := 0, make([]byte, 1000)
	for err == nil {
		var n int
		n, err = body.Read(piece)
		total += n
	}
	return total
}

func neverAwaited() bool { return false }

func TestReaderGetsTheWholeRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := limited(request.NewLimits(0, 10_000))
		for range 20 {
			go download(bucket.InBackground(t.Context(), neverAwaited), b, 100_000)
		}
		time.Sleep(5 * time.Second)
		start := time.Now()
		for range 100 {
			time.Sleep(20 * time.Millisecond) // as a request takes
			download(t.Context(), b, 1000)
		}
		if took := time.Since(start); took < 9*time.Second || took > 10*time.Second {
			t.Errorf("ten seconds' worth of bytes took %v", took)
		}
	})
}

func TestBackgroundDownloadsShareWhatIsLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, totals := limited(request.NewLimits(0, 10_000)), make(chan int)
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Second)
		defer cancel()
		for range 10 {
			go func() { totals <- download(bucket.InBackground(ctx, neverAwaited), b, 1_000_000) }()
		}
		for range 10 {
			if total := <-totals; total < 99_000 || total > 107_000 {
				t.Errorf("a download got %d of about a million bytes", total)
			}
		}
	})
}

func TestBackgroundCallIsPromotedOnceAwaited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := limited(request.NewLimits(100, 0))
		go func() { // takes the whole rate
			for t.Context().Err() == nil {
				_ = b.Delete(t.Context(), bucket.Ref{})
			}
		}()
		synctest.Wait()
		go func() { _ = b.Delete(bucket.InBackground(t.Context(), neverAwaited), bucket.Ref{}) }() // first in the queue
		synctest.Wait()

		awaitedFrom := time.Now().Add(time.Minute + time.Millisecond)
		err := b.Delete(bucket.InBackground(t.Context(), func() bool { return time.Now().After(awaitedFrom) }), bucket.Ref{})
		if late := time.Since(awaitedFrom); err != nil || late < 0 || late > 70*time.Millisecond { // with two turns of 10 ms
			t.Errorf("got %v, %v after it was awaited", err, late)
		}
	})
}

func TestWaitEndsWithTheCause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, cause := limited(request.NewLimits(0.01, 0)), errors.New("interrupted")
		ctx, cancel := context.WithTimeoutCause(t.Context(), time.Second, cause)
		defer cancel()
		if err := b.Delete(ctx, bucket.Ref{}); err != nil {
			t.Fatal(err)
		}
		for _, ctx := range []context.Context{bucket.InBackground(ctx, neverAwaited), ctx} {
			if err := b.Delete(ctx, bucket.Ref{}); !errors.Is(err, cause) {
				t.Errorf("got %v", err)
			}
		}
	})
}

func within(limits request.Limits, api gcs.API, policy request.Policy) gcs.API {
	return gcs.Reliable(api, &request.Runner{Policy: policy, Limits: limits, Metrics: metrics.New(), Log: slog.New(slog.DiscardHandler)})
}

func limited(limits request.Limits) gcs.API {
	return within(limits, instant{}, request.Policy{})
}
