package buckettest

import (
	"bytes"
	"context"
	"crypto/rand"
	"io"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const minPart = 5 << 20

// multipart is guarded by Bucket.mu.
type multipart struct {
	target bucket.Target
	parts  map[int]part
}

type part struct {
	etag string
	data []byte
}

// Unfinished returns how many multipart uploads hold parts, which the service bills.
func (b *Bucket) Unfinished() (count int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, u := range b.multiparts {
		count += min(len(u.parts), 1)
	}
	return count
}

// StartMultipart implements gcs.API.
func (b *Bucket) StartMultipart(ctx context.Context, t bucket.Target) (string, error) {
	return fetch(ctx, b, Request{Method: StartMultipart, Name: t.Name}, func() (string, error) {
		if b.Zonal || !validName(t.Name) {
			return "", bucket.ErrInvalid
		}
		id := bucket.Multipart{Name: t.Name, ID: rand.Text()}
		b.multiparts[id] = &multipart{target: t, parts: map[int]part{}}
		return id.ID, nil
	})
}

// SendPart implements gcs.API.
func (b *Bucket) SendPart(ctx context.Context, id bucket.Multipart, data io.ReaderAt, p bucket.Part) (string, error) {
	return serve(ctx, b, Request{Method: SendPart, Name: id.Name, Offset: p.Offset, Length: p.Length}, func(fate Fate) (string, error) {
		received, err := receive(data, p.Offset, p.Offset+p.Length, fate)
		if err != nil {
			return "", err
		}
		if contentOf(received).CRC32C != p.CRC32C {
			return "", bucket.ErrChecksum
		}
		b.mu.Lock()
		defer b.mu.Unlock()
		u := b.multiparts[id]
		if u == nil {
			return "", bucket.ErrNotFound
		}
		u.parts[p.Index] = part{rand.Text(), received}
		return u.parts[p.Index].etag, nil
	})
}

// CompleteMultipart implements gcs.API.
func (b *Bucket) CompleteMultipart(ctx context.Context, id bucket.Multipart, etags []string) (bucket.VersionID, error) {
	return fetch(ctx, b, Request{Method: CompleteMultipart, Name: id.Name}, func() (bucket.VersionID, error) {
		u := b.multiparts[id]
		if u == nil {
			return 0, bucket.ErrNotFound
		}
		var pieces [][]byte
		for i, etag := range etags {
			p, sent := u.parts[i]
			if !sent || p.etag != etag || len(p.data) < minPart && i < len(etags)-1 {
				return 0, bucket.ErrInvalid
			}
			pieces = append(pieces, p.data)
		}
		delete(b.multiparts, id)
		return b.commit(id.Name, bytes.Join(pieces, nil), u.target.Attrs).VersionID, nil
	})
}

// AbortMultipart implements gcs.API.
func (b *Bucket) AbortMultipart(ctx context.Context, id bucket.Multipart) error {
	return b.run(ctx, Request{Method: AbortMultipart, Name: id.Name}, func() error {
		if b.multiparts[id] == nil {
			return bucket.ErrNotFound
		}
		delete(b.multiparts, id)
		return nil
	})
}
