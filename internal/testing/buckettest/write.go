package buckettest

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
)

// Put implements gcs.API.
func (b *Bucket) Put(ctx context.Context, t bucket.Target, data io.ReaderAt, c bucket.Content) (*bucket.Object, error) {
	return serve(ctx, b, Request{Method: Put, Name: t.Name, Length: c.Size}, func(fate Fate) (*bucket.Object, error) {
		received, err := receive(data, 0, c.Size, fate)
		if err != nil {
			return nil, err
		}
		return b.writeChecked(t, received, c)
	})
}

// receive returns the bytes of data from start to end, as they arrive at the service.
func receive(data io.ReaderAt, start, end int64, fate Fate) ([]byte, error) {
	received := make([]byte, max(end-start, 0))
	_, err := io.ReadFull(io.NewSectionReader(data, start, int64(len(received))), received)
	if err != nil {
		return nil, fmt.Errorf("read the data to send: %w", err)
	}
	fate.damage(received)
	return received, nil
}

// writeChecked is write for data that must have the content c.
func (b *Bucket) writeChecked(t bucket.Target, data []byte, c bucket.Content) (*bucket.Object, error) {
	if b.Zonal {
		return nil, bucket.ErrInvalid
	}
	if contentOf(data) != c {
		return nil, bucket.ErrChecksum
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.write(t, data)
}

// write commits data if t is valid and its preconditions hold. It requires b.mu.
func (b *Bucket) write(t bucket.Target, data []byte) (*bucket.Object, error) {
	if !validName(t.Name) || !validMetadata(t.Metadata) {
		return nil, bucket.ErrInvalid
	}
	var generation bucket.VersionID
	var metageneration bucket.AttrsID
	if live := b.objects[t.Name]; live != nil {
		generation, metageneration = live.VersionID, live.AttrsID
	}
	if t.IfVersion != generation || t.IfAttrs != 0 && t.IfAttrs != metageneration {
		return nil, bucket.ErrPrecondition
	}
	if b.Retention && generation != 0 {
		return nil, bucket.ErrPermission
	}
	return b.commit(t.Name, data, t.Attrs), nil
}

func validName(name string) bool {
	return name != "" && name != "." && name != ".." && len(name) <= bucket.MaxNameBytes &&
		utf8.ValidString(name) && !strings.ContainsAny(name, "\r\n")
}

func validMetadata(metadata map[string]string) bool {
	size := 0
	for key, value := range metadata {
		size += len(key) + len(value)
	}
	return size <= bucket.MaxMetadataBytes
}

// Compose implements gcs.API. As in the service, the sources must share a storage class,
// which the result gets, and a result with the wrong content is stored all the same.
func (b *Bucket) Compose(ctx context.Context, t bucket.Target, sources []bucket.Ref, c bucket.Content) (*bucket.Object, error) {
	return fetch(ctx, b, Request{Method: Compose, Name: t.Name}, func() (*bucket.Object, error) {
		if b.Zonal || len(sources) == 0 || len(sources) > gcs.MaxComposeSources {
			return nil, bucket.ErrInvalid
		}
		var data []byte
		for _, s := range sources {
			live := b.objects[s.Name]
			if live == nil || live.VersionID != s.VersionID {
				return nil, bucket.ErrNotFound
			}
			if live.StorageClass != b.objects[sources[0].Name].StorageClass {
				return nil, fmt.Errorf("%w: the sources differ in storage class", bucket.ErrInvalid)
			}
			data = append(data, live.data...)
		}
		t.StorageClass = b.objects[sources[0].Name].StorageClass
		o, err := b.write(t, data)
		if err == nil && !o.Holds(c) {
			return nil, bucket.ErrChecksum
		}
		return o, err
	})
}

// liveVersion returns the live object, if it is that generation. It requires b.mu.
func (b *Bucket) liveVersion(name string, generation bucket.VersionID) (*stored, error) {
	live := b.objects[name]
	if live == nil {
		return nil, bucket.ErrNotFound
	}
	if live.VersionID != generation {
		return nil, bucket.ErrPrecondition
	}
	return live, nil
}

// Patch implements gcs.API.
func (b *Bucket) Patch(ctx context.Context, p bucket.Patch) (*bucket.Object, error) {
	return fetch(ctx, b, Request{Method: Patch, Name: p.Name}, func() (*bucket.Object, error) {
		live, err := b.liveVersion(p.Name, p.VersionID)
		if err != nil {
			return nil, err
		}
		attrs := p.Applied(live.Attrs)
		if !validMetadata(attrs.Metadata) || customTime(attrs).Before(customTime(live.Attrs)) {
			return nil, bucket.ErrInvalid
		}
		return b.revise(live, func(a *bucket.Attrs) { *a = attrs }), nil
	})
}

// customTime returns the zero time if there is none. The service lets it move only forwards.
func customTime(attrs bucket.Attrs) time.Time {
	t, _ := time.Parse(time.RFC3339, attrs.CustomTime)
	return t
}

// Move implements gcs.API.
func (b *Bucket) Move(ctx context.Context, m bucket.Move) (*bucket.Object, error) {
	return fetch(ctx, b, Request{Method: Move, Name: m.Name}, func() (*bucket.Object, error) {
		if m.To == m.Name {
			return nil, bucket.ErrInvalid
		}
		live, err := b.liveVersion(m.Name, m.VersionID)
		if err != nil {
			return nil, err
		}
		if b.Retention {
			return nil, bucket.ErrPermission
		}
		o, err := b.write(bucket.Target{Name: m.To, IfVersion: m.IfVersion, Attrs: live.Attrs}, live.data)
		if err != nil {
			return nil, err
		}
		delete(b.objects, m.Name)
		if live.Appendable {
			o.Version = m.Becomes(b.extend(m.To, nil, nil).Version)
		}
		return o, nil
	})
}

// Delete implements gcs.API.
func (b *Bucket) Delete(ctx context.Context, s bucket.Ref) error {
	return b.run(ctx, Request{Method: Delete, Name: s.Name}, func() error {
		_, err := b.liveVersion(s.Name, s.VersionID)
		if err != nil {
			return err
		}
		if b.Retention {
			return bucket.ErrPermission
		}
		delete(b.objects, s.Name)
		return nil
	})
}
