package buckettest

import (
	"bytes"
	"context"
	"io"
	"slices"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// StoreUnfinalized is Store for an object that can be added to.
func (b *Bucket) StoreUnfinalized(name string, data []byte) *bucket.Object {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.commit(name, nil, bucket.Attrs{})
	return b.extend(name, data, nil).describe()
}

// Extend takes an unfinalized object over and adds to it, as another client would.
func (b *Bucket) Extend(name string, data []byte) *bucket.Object {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.extend(name, data, new(appender)).describe()
}

// extend adds to a live object, and leaves it unfinalized. It requires b.mu.
func (b *Bucket) extend(name string, data []byte, writer *appender) *stored {
	next := *b.objects[name]
	next.data, next.writer = slices.Concat(next.data, data), writer
	next.Version = bucket.Version{VersionID: next.VersionID, Size: int64(len(next.data)), Appendable: true}
	b.objects[name] = &next
	return &next
}

// appender has no lock, so that the race detector finds callers that share one.
type appender struct {
	bucket    *Bucket
	target    bucket.Target
	held      bucket.Version
	connected bool
}

// Append implements gcs.API.
func (b *Bucket) Append(t bucket.Target, from bucket.Version) bucket.Appender {
	return &appender{bucket: b, target: t, held: from}
}

func (a *appender) Flush(ctx context.Context, data io.ReaderAt, end int64, then bucket.Ending) (bucket.Version, error) {
	b, name := a.bucket, a.target.Name
	request := Request{Method: Flush, Name: name, Offset: a.held.Size, Length: max(end-a.held.Size, 0)}
	return serve(ctx, b, request, func(fate Fate) (bucket.Version, error) {
		more, err := receive(data, a.held.Size, end, Fate{})
		if err != nil {
			return a.held, err
		}
		arrived := bytes.Clone(more)
		fate.damage(arrived)
		if !bytes.Equal(arrived, more) {
			return a.held, bucket.ErrChecksum
		}
		b.mu.Lock()
		defer b.mu.Unlock()
		if a.held.HasCRC32C() { // the reply to its finalization was lost
			return a.held, nil
		}
		err = a.checkOwner()
		if err != nil {
			return a.held, err
		}
		live := b.extend(name, more, a)
		if then == bucket.Finalize {
			live.Version = bucket.Version{VersionID: live.VersionID, Size: live.Size, Checksum: contentOf(live.data).CRC32C, ChecksumKind: bucket.CRC32C}
		}
		a.held, a.connected = live.Version, then == bucket.KeepOpen
		return a.held, nil
	})
}

// checkOwner creates the object if need be, and fails if another writer has come between. It requires b.mu.
func (a *appender) checkOwner() error {
	b := a.bucket
	if !b.Zonal {
		return bucket.ErrInvalid
	}
	if a.held.VersionID == 0 {
		_, err := b.write(a.target, nil)
		return err
	}
	live := b.objects[a.target.Name]
	if live == nil || live.VersionID != a.held.VersionID {
		return bucket.ErrNotFound
	}
	if live.Version != a.held || a.connected && live.writer != a {
		return bucket.ErrPrecondition
	}
	return nil
}

func (a *appender) Abort() { a.connected = false }
