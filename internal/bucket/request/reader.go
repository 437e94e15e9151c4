package request

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

const gatherTime = time.Millisecond

// Download returns the bytes of span, which it asks open for again wherever a body breaks off.
func (r *Runner) Download(ctx context.Context, span bucket.Range, open func(context.Context, bucket.Range) (io.ReadCloser, error)) (io.ReadCloser, error) {
	d := &reader{runner: r, request: open, ctx: ctx, left: span}
	c := d.newCall()
	err := c.admit(ctx)
	if err == nil {
		err = d.open(c)
	}
	if err != nil {
		return nil, err
	}
	return d, nil
}

// newCall reuses the reader's own Call, so that Read does not allocate.
func (d *reader) newCall() *Call {
	d.call = d.runner.newCall(metrics.NewReader, d.left.Name, nil, d.runner.Deadline, d.runner.StallTimeout)
	return &d.call
}

// reader resumes a download where it broke off. Its clocks run only during a call, since a
// caller may pause between calls for as long as it likes.
type reader struct {
	runner  *Runner
	request func(context.Context, bucket.Range) (io.ReadCloser, error)
	ctx     context.Context
	left    bucket.Range
	call    Call

	body   io.ReadCloser // nil between downloads
	watch  *watchdog     // of body
	broken error         // why the last download ended early
	err    error         // final
}

func (d *reader) open(c *Call) error {
	for {
		w, start := c.watch(d.ctx), time.Now()
		body, err := d.request(bucket.WithProgress(w.ctx, w.moved), d.left)
		c.detail = []slog.Attr{slog.Int64("offset", d.left.Offset), slog.Int64("length", d.left.Length)}
		c.record(d.ctx, start, err)
		if err == nil {
			w.timer.Stop()
			w.health.alive()
			d.runner.Metrics.ReaderOpened()
			d.body, d.watch = body, w
			return nil
		}
		if err := c.again(d.ctx, w.end(err)); err != nil {
			return err
		}
	}
}

// Read starts a new count of attempts each time, since the call before it made progress.
func (d *reader) Read(p []byte) (int, error) {
	c, budget := d.newCall(), d.runner.Limits.bytes
	if budget != nil {
		p = p[:min(len(p), budget.tokens.Burst())]
	}
	for d.err == nil {
		switch {
		case d.left.Length == 0:
			return 0, io.EOF
		case len(p) == 0:
			return 0, nil
		case d.body == nil:
			if d.err = c.again(d.ctx, d.broken); d.err == nil {
				d.err = d.open(c)
			}
		default:
			if n := d.readBody(p, c); n > 0 {
				return n, budget.take(d.ctx, n)
			}
		}
	}
	return 0, d.err
}

func (d *reader) readBody(p []byte, c *Call) int {
	d.watch.timer.Reset(c.timeout())
	n, err := gather(d.body, p[:min(int64(len(p)), d.left.Length)])
	d.watch.timer.Stop()
	d.runner.Metrics.BytesRead(n)
	if n > 0 {
		d.watch.health.alive()
	}
	d.left.Offset += int64(n)
	d.left.Length -= int64(n)
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF // seen only if bytes are left
	}
	if err != nil {
		d.drop(err)
	}
	return n
}

// gather reads on for a moment while p has room. TLS yields 16 KiB at a time, which is too little to pay for
// the timer and the counters that all downloads share.
func gather(body io.Reader, p []byte) (n int, err error) {
	for start := time.Now(); ; {
		var got int
		got, err = body.Read(p[n:])
		n += got
		if err != nil || n == len(p) || time.Since(start) > gatherTime {
			return n, err
		}
	}
}

func (d *reader) drop(cause error) {
	_ = d.body.Close()
	d.runner.Metrics.ReaderClosed()
	d.body, d.broken = nil, d.watch.end(cause)
}

func (d *reader) Close() error {
	if d.body != nil {
		d.drop(fs.ErrClosed)
	}
	d.err = fs.ErrClosed
	return nil
}
