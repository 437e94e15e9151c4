package s3

import (
	"context"
	"errors"

	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// upload sends parts straight to the name that its file had at the start. If the file has another by the commit,
// the server copies the object there, so that no byte crosses the network twice.
type upload struct {
	store *store
	spec  bucket.UploadSpec
	parts *multipart // nil before Begin
	// underOldName is the complete object that is still to be moved.
	underOldName *object
	oldRemoved   bool
}

func (s *store) NewUpload(spec bucket.UploadSpec) bucket.Upload { return &upload{store: s, spec: spec} }

// Begin gives a parallel upload even if none was asked for, since S3 takes no piece as small as a MiB.
func (u *upload) Begin(ctx context.Context) (bucket.Manner, error) {
	err := u.store.checkConditions(ctx, u.spec.Target.Name)
	if err != nil {
		return bucket.Manner{}, err
	}
	parts, err := u.store.begin(ctx, u.store.destinationOf(u.spec.Target), types.ChecksumAlgorithmCrc32c)
	if err != nil {
		return bucket.Manner{}, err
	}
	parts.mark(ctx)
	u.parts = parts
	return bucket.Manner{Parallel: true, AnyName: true, ViaFirstName: true}, nil
}

func (u *upload) Send(ctx context.Context, p bucket.Part) error {
	return u.parts.sendPart(ctx, u.spec.Data, p)
}

// GuardsAttrs is true although S3 has no such condition, since a commit compares them just before it writes.
func (u *upload) GuardsAttrs(int64) bool { return true }

// keepsName reports whether the parts become the object of t themselves.
func (u *upload) keepsName(t bucket.Target) bool {
	return u.parts != nil && u.underOldName == nil && u.parts.to.Name == t.Name
}

func (u *upload) SentAs(t bucket.Target) bucket.Target {
	if u.keepsName(t) {
		t.Attrs = u.spec.Target.Attrs
	}
	return t
}

func (u *upload) Commit(ctx context.Context, t bucket.Target, c bucket.Content) (*bucket.Object, error) {
	d, err := u.store.prepare(ctx, t)
	if err != nil {
		return nil, err
	}
	var o *object
	switch {
	case u.parts == nil || c.Size == 0:
		o, err = u.store.write(ctx, d, u.spec.Data, c)
	case u.keepsName(t):
		u.parts.to.IfVersion, u.parts.to.ifMatch, u.parts.to.ifNoneMatch = d.IfVersion, d.ifMatch, d.ifNoneMatch
		o, err = u.parts.complete(ctx, c)
	default:
		o, err = u.commitRenamed(ctx, d, c)
	}
	return o.public(), err
}

func (u *upload) commitRenamed(ctx context.Context, d destination, c bucket.Content) (_ *object, err error) {
	if u.underOldName == nil {
		u.parts.to.replacing(nil)
		u.underOldName, err = u.parts.complete(ctx, c)
	}
	if errors.Is(err, bucket.ErrPrecondition) { // another file has the old name by now
		return nil, u.store.describe("write", d.Name, bucket.Errorf(bucket.ErrNotFound, "its parts were sent under a name that is taken"))
	}
	if err != nil {
		return nil, err
	}
	o, err := u.store.copy(ctx, u.underOldName, d)
	if err == nil {
		u.removeOld(ctx)
	}
	return o, err
}

// removeOld leaves a failure to Close, which tries again.
func (u *upload) removeOld(ctx context.Context) {
	if u.underOldName == nil || u.oldRemoved {
		return
	}
	old := u.underOldName.Ref()
	old.Disposable = true
	u.oldRemoved = bucket.Unless(u.store.Delete(ctx, old), bucket.ErrNotFound, bucket.ErrPrecondition) == nil
}

func (u *upload) Close(ctx context.Context) {
	u.removeOld(ctx)
	if u.parts != nil {
		u.parts.close(ctx)
	}
}
