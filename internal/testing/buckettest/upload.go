package buckettest

import (
	"context"
	"io"
	"maps"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
)

type uploadState int

const (
	receiving uploadState = iota
	committed
	spent // aborted, or refused at its end
)

// upload has no lock, so that the race detector finds callers that share one.
type upload struct {
	bucket   *Bucket
	target   bucket.Target
	state    uploadState
	received []byte
	result   *stored // once committed, for a Finish that is repeated
}

// StartUpload implements gcs.API. The preconditions are checked by Finish.
func (b *Bucket) StartUpload(ctx context.Context, t bucket.Target) (gcs.Resumable, error) {
	return fetch(ctx, b, Request{Method: StartUpload, Name: t.Name}, func() (gcs.Resumable, error) {
		if b.Zonal || !validName(t.Name) {
			return nil, bucket.ErrInvalid
		}
		t.Metadata = maps.Clone(t.Metadata)
		return &upload{bucket: b, target: t}, nil
	})
}

func (u *upload) request(m Method, end int64) Request {
	held := int64(len(u.received))
	return Request{Method: m, Name: u.target.Name, Offset: held, Length: max(end-held, 0)}
}

func (u *upload) receive(data io.ReaderAt, end int64, fate Fate) error {
	more, err := receive(data, int64(len(u.received)), end, fate)
	u.received = append(u.received, more...)
	return err
}

func (u *upload) Send(ctx context.Context, data io.ReaderAt, end int64) error {
	_, err := serve(ctx, u.bucket, u.request(Send, end), func(fate Fate) (none struct{}, _ error) {
		if u.state == spent {
			return none, bucket.ErrNotFound
		}
		if u.state == committed || end%gcs.SendAlignment != 0 {
			return none, bucket.ErrInvalid
		}
		return none, u.receive(data, end, fate)
	})
	return err
}

func (u *upload) Finish(ctx context.Context, data io.ReaderAt, c bucket.Content) (*bucket.Object, error) {
	return serve(ctx, u.bucket, u.request(Finish, c.Size), func(fate Fate) (*bucket.Object, error) {
		if u.state == spent {
			return nil, bucket.ErrNotFound
		}
		if u.state == committed {
			return u.result.describe(), nil
		}
		err := u.receive(data, c.Size, fate)
		if err != nil {
			return nil, err
		}
		o, err := u.bucket.writeChecked(u.target, u.received, c)
		if err != nil {
			u.state = spent
			return nil, err
		}
		u.state, u.result = committed, &stored{Object: *o}
		return u.result.describe(), nil
	})
}

func (u *upload) Abort(ctx context.Context) {
	if u.state == committed {
		return
	}
	_ = u.bucket.run(ctx, Request{Method: Abort, Name: u.target.Name}, func() error {
		u.state = spent
		return nil
	})
}
