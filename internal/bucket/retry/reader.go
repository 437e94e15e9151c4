package retry

import (
	"context"
	"errors"
	"io"
	"io/fs"

	"github.com/cistern-fs/cistern/internal/bucket"
)

func (r *retrier) Read(ctx context.Context, span bucket.Range) (io.ReadCloser, error) {
	d := &reader{retrier: r, ctx: ctx, left: span}
	a := r.policy.reading("Read")
	if err := d.open(&a); err != nil {
		return nil, err
	}
	return d, nil
}

// reader resumes a download where it broke off. Its clocks run only during a call, since a
// caller may pause between calls for as long as it likes.
type reader struct {
	retrier *retrier
	ctx     context.Context
	left    bucket.Range

	body   io.ReadCloser // nil between downloads
	watch  *watchdog     // of body
	broken error         // why the last download ended early
	err    error         // final
}

func (d *reader) open(a *attempts) error {
	for {
		w := a.watch(d.ctx)
		body, err := d.retrier.next.Read(bucket.WithProgress(w.ctx, w.moved), d.left)
		if err == nil {
			w.timer.Stop()
			w.health.alive()
			d.body, d.watch = body, w
			return nil
		}
		if err := a.again(d.ctx, w.end(err)); err != nil {
			return err
		}
	}
}

// Read starts a new count of attempts each time, since the call before it made progress.
func (d *reader) Read(p []byte) (int, error) {
	a := d.retrier.policy.reading("Read")
	for d.err == nil {
		switch {
		case d.left.Length == 0:
			return 0, io.EOF
		case len(p) == 0:
			return 0, nil
		case d.body == nil:
			if d.err = a.again(d.ctx, d.broken); d.err == nil {
				d.err = d.open(&a)
			}
		default:
			if n := d.readBody(p, &a); n > 0 {
				return n, nil
			}
		}
	}
	return 0, d.err
}

func (d *reader) readBody(p []byte, a *attempts) int {
	d.watch.timer.Reset(a.patience())
	n, err := d.body.Read(p)
	d.watch.timer.Stop()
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

func (d *reader) drop(cause error) {
	_ = d.body.Close()
	d.body, d.broken = nil, d.watch.end(cause)
}

func (d *reader) Close() error {
	if d.body != nil {
		_ = d.body.Close()
		d.body = nil
		d.watch.stop()
	}
	d.err = fs.ErrClosed
	return nil
}
