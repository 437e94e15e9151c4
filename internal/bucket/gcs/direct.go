package gcs

import (
	"context"
	"io"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// direct writes an object, in one request or as a resumable upload.
type direct struct {
	api      API
	data     io.ReaderAt
	target   bucket.Target // a resumable upload fixes it at its start
	upload   Resumable
	sent     int64
	finished bool
}

func (d *direct) send(ctx context.Context, p bucket.Part) error {
	return d.sendUpTo(ctx, p.Offset+p.Length)
}

func (d *direct) sendUpTo(ctx context.Context, end int64) (err error) {
	if d.upload == nil {
		// The precondition could not be changed later, and an edit of metadata must not cost the upload.
		d.target.IfAttrs = 0
		d.upload, err = d.api.StartUpload(ctx, d.target)
	}
	for err == nil && d.sent < end {
		next := min(d.sent+bucket.MaxSend, end)
		err = d.upload.Send(ctx, d.data, next)
		if err == nil {
			d.sent = next
		}
	}
	return err
}

func (d *direct) isOneRequest(size int64) bool { return d.upload == nil && size <= bucket.PartSize }

func (d *direct) finish(ctx context.Context, t bucket.Target, c bucket.Content) (*bucket.Object, error) {
	if d.upload == nil {
		d.target = t
	}
	if d.isOneRequest(c.Size) {
		return d.api.Put(ctx, t, d.data, c)
	}
	err := d.sendUpTo(ctx, (c.Size-1)/bucket.MaxSend*bucket.MaxSend)
	if err != nil {
		return nil, err
	}
	o, err := d.upload.Finish(ctx, d.data, c)
	d.finished = err == nil
	return o, err
}

func (d *direct) abort(ctx context.Context) {
	if d.upload != nil && !d.finished {
		d.upload.Abort(ctx)
	}
}
