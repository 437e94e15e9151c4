package buckettest

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
)

// plain is the least that a store can be. It gives no checksum, has none of the capabilities, and moves by a copy and a delete.
type plain struct {
	gcs.API
	name  string
	temps *bucket.Temps
}

func newPlain(api gcs.API, name, root string) *plain {
	p := &plain{API: api, name: name}
	p.temps = &bucket.Temps{Bucket: p, Dir: root + bucket.TempDir, Log: slog.New(slog.DiscardHandler)}
	p.temps.PutEmpty = func(ctx context.Context, name string, metadata map[string]string) (bucket.VersionID, error) {
		o, err := p.Put(ctx, bucket.Target{Name: name, Attrs: bucket.Attrs{Metadata: metadata}}, strings.NewReader(""), bucket.Content{})
		if err != nil {
			return 0, err
		}
		return o.VersionID, nil
	}
	return p
}

func (p *plain) Name() string                    { return p.name }
func (*plain) Capabilities() bucket.Capabilities { return bucket.Capabilities{PatchCopies: true} }
func (p *plain) Temps() *bucket.Temps            { return p.temps }

func (p *plain) CheckCreate(ctx context.Context, name string) error {
	_, err := p.Put(ctx, bucket.Target{Name: name, IfVersion: 1}, strings.NewReader(""), bucket.Content{})
	return bucket.Unless(err, bucket.ErrPrecondition)
}

// copyTo gives the new object those of the old one's attributes that keep returns.
func (p *plain) copyTo(ctx context.Context, from bucket.Stored, to bucket.Target, keep func(bucket.Attrs) bucket.Attrs) (*bucket.Object, error) {
	live, err := p.Stat(ctx, from.Name)
	if err != nil {
		return nil, err
	}
	if live.VersionID != from.VersionID {
		return nil, bucket.ErrPrecondition
	}
	var data []byte
	if live.Size > 0 {
		data, err = p.readAll(ctx, bucket.Range{Name: from.Name, VersionID: from.VersionID, Length: live.Size})
	}
	if err != nil {
		return nil, err
	}
	to.Attrs = keep(live.Attrs)
	return p.Put(ctx, to, bytes.NewReader(data), contentOf(data))
}

func (p *plain) readAll(ctx context.Context, r bucket.Range) ([]byte, error) {
	body, err := p.Read(ctx, r)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(body)
}

func (p *plain) Copy(ctx context.Context, from bucket.Stored, _ io.ReaderAt, to string) (*bucket.Object, error) {
	return p.copyTo(ctx, from, bucket.Target{Name: to}, func(a bucket.Attrs) bucket.Attrs { return bucket.Attrs{KMSKey: a.KMSKey, ACL: a.ACL} })
}

func (p *plain) Move(ctx context.Context, m bucket.Move) (*bucket.Object, error) {
	from := bucket.Stored{Name: m.Name, Version: m.Version}
	moved, err := p.copyTo(ctx, from, bucket.Target{Name: m.To, IfVersion: m.IfVersion}, func(a bucket.Attrs) bucket.Attrs { return a })
	if err != nil {
		return nil, err
	}
	return moved, bucket.Unless(p.Delete(ctx, bucket.Ref{Name: m.Name, VersionID: m.VersionID}), bucket.ErrNotFound, bucket.ErrPrecondition)
}

// Patch makes a new version.
func (p *plain) Patch(ctx context.Context, patch bucket.Patch) (*bucket.Object, error) {
	from := bucket.Stored{Name: patch.Name, Version: bucket.Version{VersionID: patch.VersionID}}
	return p.copyTo(ctx, from, bucket.Target{Name: patch.Name, IfVersion: patch.VersionID}, patch.Applied)
}

func (p *plain) NewUpload(spec bucket.UploadSpec) bucket.Upload {
	return &plainUpload{store: p, data: spec.Data}
}

// plainUpload holds what is sent in memory, until its commit.
type plainUpload struct {
	store *plain
	data  io.ReaderAt
	sent  []byte
}

func (*plainUpload) Begin(context.Context) (bucket.Manner, error) {
	return bucket.Manner{AnyName: true}, nil
}

func (u *plainUpload) Send(_ context.Context, p bucket.Part) error {
	return u.receive(p.Offset + p.Length)
}

func (u *plainUpload) receive(end int64) error {
	more, err := receive(u.data, int64(len(u.sent)), end, Fate{})
	u.sent = append(u.sent, more...)
	return err
}

func (u *plainUpload) Commit(ctx context.Context, t bucket.Target, c bucket.Content) (*bucket.Object, error) {
	err := u.receive(c.Size)
	if err != nil {
		return nil, errors.Join(bucket.ErrInvalid, err)
	}
	return u.store.Put(ctx, t, bytes.NewReader(u.sent), c)
}

func (*plainUpload) GuardsAttrs(int64) bool               { return true }
func (*plainUpload) SentAs(t bucket.Target) bucket.Target { return t }
func (*plainUpload) Close(context.Context)                {}
