package request

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// refusals are the failures that show the service to be answering.
var refusals = []error{
	bucket.ErrNotFound, bucket.ErrPermission, bucket.ErrPrecondition, bucket.ErrChecksum,
	bucket.ErrInvalid, bucket.ErrExists, bucket.ErrNotEmpty,
}

// Health is what all the calls that share it have seen of the service. The zero value is ready
// for use, and a nil Health is never failing. It takes no lock, since downloads tell it of every read.
type Health struct {
	// A time is kept as its distance from the first event, which keeps the monotonic clock.
	origin   atomic.Pointer[time.Time]
	lastLife atomic.Int64
	failing  atomic.Bool
}

// Failing reports whether the latest event was an attempt that stalled or failed with
// bucket.ErrUnavailable. Since is the last sign of life: any other answer, or bytes moved in either
// direction. If there has been none it is the first failure, and before any event it is zero.
func (h *Health) Failing() (since time.Time, failing bool) {
	if h == nil {
		return time.Time{}, false
	}
	failing = h.failing.Load()
	origin := h.origin.Load()
	if origin == nil {
		return time.Time{}, false
	}
	return origin.Add(time.Duration(h.lastLife.Load())), failing
}

// observe records how an attempt ended. The caller's own errors say nothing about the service.
func (h *Health) observe(err error) {
	switch {
	case h == nil:
	case errors.Is(err, bucket.ErrUnavailable):
		h.start()
		h.failing.Store(true)
	case err == nil, bucket.IsAny(err, refusals...):
		h.alive()
	}
}

func (h *Health) alive() {
	if h == nil {
		return
	}
	origin := h.start()
	h.lastLife.Store(int64(time.Since(origin)))
	h.failing.Store(false)
}

// start returns the time of the first event, which may be this one.
func (h *Health) start() time.Time {
	if h.origin.Load() == nil {
		h.origin.CompareAndSwap(nil, new(time.Now()))
	}
	return *h.origin.Load()
}
