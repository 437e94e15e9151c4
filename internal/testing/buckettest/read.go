package buckettest

import (
	"bytes"
	"context"
	"io"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// Stat implements gcs.API.
func (b *Bucket) Stat(ctx context.Context, name string) (*bucket.Object, error) {
	return fetch(ctx, b, Request{Method: Stat, Name: name}, func() (*bucket.Object, error) {
		live := b.objects[name]
		if live == nil {
			return nil, bucket.ErrNotFound
		}
		return live.describe(), nil
	})
}

// Read implements gcs.API. A download that has begun outlasts its generation.
func (b *Bucket) Read(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	request := Request{Method: Read, Name: r.Name, Offset: r.Offset, Length: r.Length}
	return serve(ctx, b, request, func(fate Fate) (io.ReadCloser, error) {
		b.mu.Lock()
		live := b.objects[r.Name]
		b.mu.Unlock()
		if live == nil || live.VersionID != r.VersionID {
			return nil, bucket.ErrNotFound
		}
		if r.Offset < 0 || r.Length <= 0 || r.Offset+r.Length > live.Size {
			return nil, bucket.ErrInvalid
		}
		data := live.data[r.Offset : r.Offset+r.Length]
		if fate.FlipByte {
			data = bytes.Clone(data)
			fate.damage(data)
		}
		return io.NopCloser(&download{ctx: ctx, data: bytes.NewReader(data)}), nil
	})
}

// download ends with its context, as one over the network does.
type download struct {
	ctx  context.Context
	data *bytes.Reader
}

func (d *download) Read(p []byte) (int, error) {
	if d.data.Len() > 0 && d.ctx.Err() != nil {
		return 0, d.ctx.Err()
	}
	return d.data.Read(p)
}
