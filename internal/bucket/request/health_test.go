package request_test

import (
	"context"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// watched returns b with one attempt a call, and its health.
func watched(b gcs.API) (gcs.API, *request.Health) {
	p := policy
	p.MaxAttempts, p.Health = 1, new(request.Health)
	return buckettest.Retrying(b, p), p.Health
}

func wantHealth(t *testing.T, h *request.Health, wantSince time.Time, wantFailing bool) {
	t.Helper()
	if since, failing := h.Failing(); !since.Equal(wantSince) || failing != wantFailing {
		t.Errorf("got failing %v since %v, want %v since %v", failing, since, wantFailing, wantSince)
	}
}

func TestHealthFollowsTheLatestAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		service := new(slow)
		b, health := watched(service)
		stat := func(delay time.Duration, answer error) time.Time {
			service.delay, service.err = delay, answer
			_, _ = b.Stat(t.Context(), "f")
			return time.Now()
		}
		wantHealth(t, nil, time.Time{}, false)
		wantHealth(t, health, time.Time{}, false)

		firstFailure := stat(time.Second, bucket.ErrUnavailable)
		stat(time.Second, bucket.ErrNotApplied)
		wantHealth(t, health, firstFailure, true)

		refused := stat(time.Second, bucket.ErrNotFound)
		wantHealth(t, health, refused, false)
		stat(time.Hour, nil) // stalls
		wantHealth(t, health, refused, true)
		stat(time.Second, context.Canceled)
		wantHealth(t, health, refused, true)

		answered := stat(time.Second, nil)
		wantHealth(t, health, answered, false)
	})
}

func TestBytesAreSignsOfLife(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		service := &slow{delay: time.Second}
		b, health := watched(service)
		body, err := b.Read(t.Context(), bucket.Range{Length: 10})
		check(t, err)
		_, err = io.ReadFull(body, make([]byte, 3))
		check(t, err)
		wantHealth(t, health, time.Now(), false)

		service.err = bucket.ErrUnavailable
		_, err = b.Put(t.Context(), bucket.Target{}, strings.NewReader("xx"), bucket.Content{Size: 2})
		wantErr(t, err, bucket.ErrUnavailable)
		check(t, body.Close()) // which is no answer
		wantHealth(t, health, time.Now(), true)
	})
}
