package retry

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	// maxChecksumFailures is where damage in transit stops being the likely cause.
	maxChecksumFailures = 3
	// abortTimeout is short because an abandoned upload does no harm.
	abortTimeout = 5 * time.Second
)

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

// run repeats send, which reads p, and credits a with its progress.
func (p *progress) run(ctx context.Context, a *attempts, send func(context.Context) error) error {
	return a.run(ctx, func(w *watchdog) error {
		p.mu.Lock()
		p.watch, p.advanced = w, time.Time{}
		p.mu.Unlock()
		err := send(w.ctx)
		p.mu.Lock()
		defer p.mu.Unlock()
		if !p.advanced.IsZero() {
			a.since, a.failures = p.advanced, 0
		}
		return err
	})
}

// runUntilIntact is run for a send that the service refuses whole if it arrives damaged.
func (p *progress) runUntilIntact(ctx context.Context, a *attempts, send func(context.Context) error) error {
	for damaged := 1; ; damaged++ {
		err := p.run(ctx, a, send)
		if !errors.Is(err, bucket.ErrChecksum) || damaged == maxChecksumFailures {
			return err
		}
		a.policy.report(a.method, err, false)
		a.since = time.Now() // the service answered
	}
}

func (r *retrier) Put(ctx context.Context, t bucket.Target, data io.ReaderAt, c bucket.Content) (o *bucket.Object, err error) {
	a, p := r.policy.writing("Put"), &progress{data: data}
	err = p.runUntilIntact(ctx, &a, func(ctx context.Context) (err error) {
		o, err = r.next.Put(ctx, t, p, c)
		return err
	})
	if a.mayBeOwn(err, bucket.ErrPrecondition, bucket.ErrNotFound) {
		return r.findOwn(ctx, bucket.WriteOf(t, c), err)
	}
	return o, err
}

func (r *retrier) Append(t bucket.Target, from bucket.Version) bucket.Appender {
	return &appender{Appender: r.next.Append(t, from), policy: &r.policy}
}

// appender only repeats calls: the appender under it finds out what a failed one has stored.
type appender struct {
	bucket.Appender
	policy *Policy
}

func (u *appender) Flush(ctx context.Context, data io.ReaderAt, end int64, then bucket.Ending) (v bucket.Version, err error) {
	a, p := u.policy.writing("Flush"), &progress{data: data}
	err = p.runUntilIntact(ctx, &a, func(ctx context.Context) (err error) {
		v, err = u.Appender.Flush(ctx, p, end, then)
		return err
	})
	return v, err
}

func (r *retrier) StartUpload(ctx context.Context, t bucket.Target) (bucket.Upload, error) {
	a := r.policy.writing("StartUpload")
	next, err := fetch(ctx, &a, func(w *watchdog) (bucket.Upload, error) { return r.next.StartUpload(w.ctx, t) })
	if err != nil {
		return nil, err
	}
	return &upload{retrier: r, next: next, target: t}, nil
}

// upload only repeats calls: the upload under it knows where to resume.
type upload struct {
	retrier *retrier
	next    bucket.Upload
	target  bucket.Target
}

func (u *upload) Send(ctx context.Context, data io.ReaderAt, end int64) error {
	a, p := u.retrier.policy.writing("Send"), &progress{data: data}
	return p.run(ctx, &a, func(ctx context.Context) error { return u.next.Send(ctx, p, end) })
}

func (u *upload) Finish(ctx context.Context, data io.ReaderAt, c bucket.Content) (o *bucket.Object, err error) {
	a, p := u.retrier.policy.writing("Finish"), &progress{data: data}
	err = p.run(ctx, &a, func(ctx context.Context) (err error) {
		o, err = u.next.Finish(ctx, p, c)
		return err
	})
	if a.mayBeOwn(err, bucket.ErrPrecondition, bucket.ErrNotFound) {
		return u.retrier.findOwn(ctx, bucket.WriteOf(u.target, c), err)
	}
	return o, err
}

func (u *upload) Abort(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, min(abortTimeout, orForever(u.retrier.policy.WriteStallTimeout)))
	defer cancel()
	u.next.Abort(ctx)
}
