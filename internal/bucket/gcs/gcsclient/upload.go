package gcsclient

import (
	"context"
	"errors"
	"io"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/request"
)

// session is the service's side of a resumable upload.
type session interface {
	// send makes one request, for the bytes from start up to end. Given the whole content, it commits.
	send(ctx context.Context, data io.ReaderAt, start, end int64, whole *bucket.Content) (receipt, error)
	status(ctx context.Context) (receipt, error)
	cancel(ctx context.Context)
	// id is a secret, since anyone who has it can write the object.
	id() string
}

// receipt is what the service holds of an upload.
type receipt struct {
	stored int64
	result *bucket.Object // once committed
}

// upload is a resumable upload. It remembers enough that a failed call can simply be repeated.
type upload struct {
	handle  *handle
	name    string
	session session
	receipt
	unsure bool // a request failed, so the service may have more
}

func (u *upload) Send(ctx context.Context, data io.ReaderAt, end int64) error {
	return u.handle.failed(ctx, "upload", u.name, u.advance(ctx, data, end, nil))
}

func (u *upload) Finish(ctx context.Context, data io.ReaderAt, c bucket.Content) (*bucket.Object, error) {
	return u.handle.write(ctx, "upload", u.name, c, func() (*bucket.Object, error) {
		err := u.advance(ctx, data, c.Size, &c)
		return u.result, err
	})
}

// advance sends the bytes before end and, given the whole content, commits.
func (u *upload) advance(ctx context.Context, data io.ReaderAt, end int64, whole *bucket.Content) error {
	body := request.Lend(data)
	var err error
	if u.unsure {
		err = u.acknowledge(u.session.status(ctx))
	}
	for err == nil && u.result == nil && (whole != nil || u.stored < end) {
		before := u.stored
		err = u.acknowledge(u.session.send(ctx, body, u.stored, max(end, u.stored), whole))
		if err == nil && u.result == nil && u.stored == before {
			err = bucket.Errorf(bucket.ErrUnavailable, "the service kept none of the bytes sent")
		}
	}
	if err == nil && whole == nil && u.result != nil {
		err = bucket.Errorf(bucket.ErrInvalid, "the service committed the upload before its end")
	}
	err = classify(ctx, body.Release(err))
	u.unsure = err != nil
	if known, ok := errors.AsType[*bucket.Error](err); ok && u.session.id() != "" { // A reply may quote the ID.
		return bucket.Errorf(known.Class, "%s", strings.ReplaceAll(known.Text, u.session.id(), "…"))
	}
	return err
}

func (u *upload) acknowledge(r receipt, err error) error {
	if err != nil {
		return err
	}
	if r.result == nil && r.stored < u.stored { // the caller may have dropped those bytes
		return bucket.Errorf(bucket.ErrInvalid, "the service holds %d bytes, having acknowledged %d", r.stored, u.stored)
	}
	u.receipt = r
	return nil
}

// Abort ignores failure: the service drops an idle session after a week.
func (u *upload) Abort(ctx context.Context) {
	if u.result == nil {
		u.session.cancel(ctx)
	}
}
