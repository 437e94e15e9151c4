package gcs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

// sender makes one object. Its offsets are that object's.
type sender interface {
	send(ctx context.Context, p bucket.Part) error
	finish(ctx context.Context, t bucket.Target, c bucket.Content) (*bucket.Object, error)
	abort(ctx context.Context)
}

// upload writes to a bucket that is not zonal. Content that needs no other way goes straight to its name.
// Parallel parts and the tail of an append make a temporary object, which is then moved or composed into place.
type upload struct {
	store  *store
	spec   bucket.UploadSpec
	start  int64 // the size of the base
	data   io.ReaderAt
	direct *direct // nil unless the content goes straight to its name
	sender sender  // nil before the first request

	temp    string
	made    *bucket.Object // the temporary object, once it is complete
	moved   bool
	folders []string // that it has brought back after a rename of its directory, innermost first
}

func (s *store) newUpload(spec bucket.UploadSpec) *upload {
	u := &upload{store: s, spec: spec}
	if spec.Base != nil {
		u.start = spec.Base().Size
	}
	u.data = io.NewSectionReader(spec.Data, u.start, math.MaxInt64-u.start)
	if spec.Base == nil {
		u.direct = &direct{api: s.API, data: u.data, target: spec.Target}
	}
	return u
}

func (u *upload) Begin(ctx context.Context) (bucket.Manner, error) {
	if u.spec.Parallel {
		temp := bucket.Target{Name: bucket.NewTempName(u.spec.Target.Name), Attrs: tempAttrs(u.spec.Target.Attrs)}
		parts, err := u.store.beginMultipart(ctx, temp, u.data)
		if err == nil {
			u.temp, u.sender, u.direct = temp.Name, parts, nil
			return bucket.Manner{Parallel: true, AnyName: true}, nil
		}
		if errors.Is(err, bucket.ErrUnavailable) || ctx.Err() != nil {
			return bucket.Manner{}, err
		}
		u.store.opts.Log.Debug("a large file goes over one connection", "object", u.spec.Target.Name, "reason", err)
	}
	u.useOneStream(ctx, u.spec.Target, bucket.PartSize)
	return bucket.Manner{AnyName: u.temp != ""}, nil
}

// useOneStream takes the least number of bytes that will be sent.
func (u *upload) useOneStream(ctx context.Context, t bucket.Target, size int64) {
	if u.direct != nil {
		u.sender = u.direct
		return
	}
	u.temp = bucket.NewTempName(t.Name)
	u.sender = &direct{api: u.store.API, data: u.data, target: bucket.Target{Name: u.temp, Attrs: tempAttrs(t.Attrs)}}
	if size >= bucket.PartSize {
		u.store.temps.Mark(ctx, u.temp)
	}
}

func (u *upload) Send(ctx context.Context, p bucket.Part) error {
	p.Offset -= u.start
	return u.orTryPlain(u.sender.send(ctx, p))
}

// orTryPlain marks a refusal that a write straight to the object's name may not meet.
func (u *upload) orTryPlain(err error) error {
	if u.direct == nil && bucket.IsAny(err, bucket.ErrInvalid, bucket.ErrPermission) {
		return fmt.Errorf("%w: %w", bucket.ErrTryPlain, err)
	}
	return err
}

func (u *upload) GuardsAttrs(size int64) bool {
	return u.spec.Base != nil || u.direct != nil && u.direct.isOneRequest(size)
}

func (u *upload) SentAs(t bucket.Target) bucket.Target {
	if u.direct != nil {
		return u.direct.target
	}
	if u.spec.Base == nil {
		t.IfAttrs = 0
	}
	return t
}

func (u *upload) Commit(ctx context.Context, t bucket.Target, c bucket.Content) (o *bucket.Object, err error) {
	tail := bucket.Content{Size: c.Size - u.start, CRC32C: c.CRC32C}
	if u.spec.Base != nil {
		tail.CRC32C ^= checksum.Shift(u.spec.Base().Checksum, tail.Size)
	}
	if u.sender == nil && (u.direct != nil || tail.Size > 0) {
		u.useOneStream(ctx, t, tail.Size)
	}
	if u.direct != nil {
		return u.direct.finish(ctx, t, c)
	}
	if u.made == nil && u.sender != nil {
		err = u.makeTemp(ctx, t, tail)
	}
	if err == nil {
		o, err = u.publish(ctx, t, c)
	}
	if errors.Is(err, bucket.ErrNotFound) && u.made != nil {
		if moved := u.store.follow(ctx, u.made.Name); moved != nil {
			u.made = moved
			o, err = u.publish(ctx, t, c)
		}
	}
	return o, u.orTryPlain(err)
}

func (u *upload) makeTemp(ctx context.Context, t bucket.Target, c bucket.Content) (err error) {
	if _, large := u.sender.(*multipart); large {
		err = u.checkTarget(ctx, t)
	}
	if err != nil {
		return err
	}
	if u.store.opts.Capabilities.Folders {
		u.folders = u.missingFolders(ctx, t.Name)
	}
	u.store.temps.Add(bucket.Ref{Name: u.temp})
	u.made, err = u.sender.finish(ctx, bucket.Target{Name: u.temp, Attrs: tempAttrs(t.Attrs)}, c)
	if err == nil && u.spec.Base != nil {
		u.store.temps.Add(u.made.Ref())
	}
	return err
}

// checkTarget finds a conflict while the parts can still be dropped at no cost. Soft delete would bill their object for days.
func (u *upload) checkTarget(ctx context.Context, t bucket.Target) error {
	live, err := u.store.Stat(ctx, t.Name)
	if err == nil && live.VersionID != t.IfVersion || errors.Is(err, bucket.ErrNotFound) && t.IfVersion != 0 {
		return fmt.Errorf("%q: %w", t.Name, bucket.ErrPrecondition)
	}
	return bucket.Unless(err, bucket.ErrNotFound, bucket.ErrPermission)
}

// missingFolders returns those that the temporary object will create, since its file has left them.
func (u *upload) missingFolders(ctx context.Context, file string) (folders []string) {
	for folder := folderOf(u.temp); !strings.HasPrefix(file, folder); folder = folderOf(strings.TrimSuffix(folder, "/")) {
		_, err := u.store.StatFolder(ctx, folder)
		if !errors.Is(err, bucket.ErrNotFound) {
			break
		}
		folders = append(folders, folder)
	}
	return folders
}

func folderOf(name string) string { return name[:strings.LastIndexByte(name, '/')+1] }

func (u *upload) publish(ctx context.Context, t bucket.Target, c bucket.Content) (*bucket.Object, error) {
	if u.spec.Base != nil {
		base := u.spec.Base()
		sources := []bucket.Ref{{Name: base.Name, VersionID: base.VersionID}}
		if u.made != nil {
			sources = append(sources, u.made.Ref())
		}
		return u.store.Compose(ctx, t, sources, c)
	}
	ready, err := u.store.Patch(ctx, bucket.Patch{Ref: u.made.Ref(), Set: t.Metadata, Headers: &t.Attrs, ACL: t.ACL})
	if err != nil {
		return nil, err
	}
	if !ready.MayMatch(bucket.WriteOf(t, c).Result) {
		return nil, fmt.Errorf("the parts of %q: %w", t.Name, bucket.ErrChecksum)
	}
	o, err := u.store.Move(ctx, bucket.Move{Name: ready.Name, Version: ready.Version, To: t.Name, IfVersion: t.IfVersion})
	u.moved = err == nil
	return o, err
}

func (u *upload) Close(ctx context.Context) {
	if u.sender != nil {
		u.sender.abort(ctx)
	}
	switch {
	case u.moved:
		u.store.temps.Moved(ctx, u.temp)
	case u.temp != "":
		u.store.temps.Remove(ctx, u.temp)
	}
	for _, folder := range u.folders {
		_ = u.store.DeleteFolder(ctx, folder) // it fails if somebody has begun to use it
	}
}
