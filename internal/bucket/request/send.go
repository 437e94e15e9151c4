package request

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// maxChecksumFailures is where damage in transit stops being the likely cause.
const maxChecksumFailures = 3

// progress watches an upload read its data. Any read shows that the attempt is alive, but only
// one that gets further than before puts off the deadline: a service that takes in the same
// bytes and fails each time is an outage.
type progress struct {
	data io.ReaderAt

	mu       sync.Mutex // guards the rest, which the transport reaches from its own goroutine
	watch    *watchdog
	furthest int64
	advanced time.Time // zero unless furthest grew in this attempt
}

func (p *progress) ReadAt(b []byte, off int64) (int, error) {
	n, err := p.data.ReadAt(b, off)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.watch.moved()
	if end := off + int64(n); end > p.furthest {
		p.furthest, p.advanced = end, time.Now()
	}
	return n, err
}

// Send is Do for an attempt that uploads from data.
func Send[T any](ctx context.Context, c *Call, data io.ReaderAt, attempt func(context.Context, io.ReaderAt) (T, error)) (result T, err error) {
	err = c.admit(ctx)
	if err != nil {
		return result, err
	}
	p := &progress{data: data}
	err = c.repeat(ctx, func(w *watchdog) (err error) {
		p.mu.Lock()
		p.watch, p.advanced = w, time.Time{}
		p.mu.Unlock()
		result, err = attempt(w.ctx, p)
		p.mu.Lock()
		defer p.mu.Unlock()
		if !p.advanced.IsZero() {
			c.since, c.failures = p.advanced, 0
		}
		return err
	})
	return result, err
}

// SendIntact is Send for an attempt that the service refuses whole if it arrives damaged.
func SendIntact[T any](ctx context.Context, c *Call, data io.ReaderAt, attempt func(context.Context, io.ReaderAt) (T, error)) (T, error) {
	for damaged := 1; ; damaged++ {
		result, err := Send(ctx, c, data, attempt)
		if !errors.Is(err, bucket.ErrChecksum) || damaged == maxChecksumFailures {
			return result, err
		}
		c.reportRetry(err, false)
	}
}
