package limit_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/limit"
	"github.com/cistern-fs/cistern/internal/bucket/retry"
)

// instant is a bucket with no network under it, for tests on a simulated clock.
type instant struct{ bucket.Bucket }

func (instant) Delete(context.Context, bucket.Source) error { return nil }

func (instant) Read(_ context.Context, r bucket.Range) (io.ReadCloser, error) {
	return io.NopCloser(bytes.NewReader(make([]byte, r.Length))), nil
}

func wantElapsed(t *testing.T, start time.Time, want time.Duration) {
	t.Helper()
	if got := time.Since(start).Round(time.Millisecond); got != want {
		t.Errorf("took %v, want %v", got, want)
	}
}

func TestBucketsShareTheCallRate(t *testing.T) {
	for perSec, want := range map[float64]time.Duration{10: 2 * time.Second, 0.5: 58 * time.Second, 0: 0, -1: 0} {
		synctest.Test(t, func(t *testing.T) {
			l, start := limit.New(perSec, 0), time.Now()
			buckets := []bucket.Bucket{l.Wrap(instant{}), l.Wrap(instant{})}
			for i := range 30 {
				if err := buckets[i%2].Delete(t.Context(), bucket.Source{}); err != nil {
					t.Fatal(err)
				}
			}
			wantElapsed(t, start, want)
		})
	}
}

func TestWaitingForBytesIsNotAStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := limit.New(0, 1000).Wrap(retry.Wrap(instant{}, retry.Policy{
			Deadline: 100 * time.Millisecond, StallTimeout: 10 * time.Millisecond,
			OnRetry: func(_ string, err error, _ bool) { t.Errorf("retried after %v", err) },
		}))
		start := time.Now()
		body, err := b.Read(t.Context(), bucket.Range{Length: 10_000})
		if err != nil {
			t.Fatal(err)
		}
		_, err = io.ReadFull(body, make([]byte, 10_000))
		if err := errors.Join(err, body.Close()); err != nil {
			t.Fatal(err)
		}
		wantElapsed(t, start, 9*time.Second)
	})
}

func TestWaitEndsWithTheContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, start := limit.New(0.01, 0).Wrap(instant{}), time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if first, second := b.Delete(ctx, bucket.Source{}), b.Delete(ctx, bucket.Source{}); first != nil || !errors.Is(second, context.DeadlineExceeded) {
			t.Errorf("got %v, then %v", first, second)
		}
		wantElapsed(t, start, time.Second)
	})
}
