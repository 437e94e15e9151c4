package s3

import (
	"context"
	"errors"
	"strings"
	"time"

	sdk "github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

type store struct {
	*Client
	*request.Runner
	name     string  // as the rest of Cistern has it
	onServer *string // without bucket.S3Prefix
	temps    *bucket.Temps
}

// Open returns a bucket, and sends no request. name starts with bucket.S3Prefix, and root is that of the mount: "" or "a/b/".
func (c *Client) Open(name, root string, runner *request.Runner) bucket.Bucket {
	return c.newStore(name, root, runner)
}

func (c *Client) newStore(name, root string, runner *request.Runner) *store {
	s := &store{Client: c, Runner: runner, name: name, onServer: new(strings.TrimPrefix(name, bucket.S3Prefix))}
	s.temps = &bucket.Temps{Bucket: s, Dir: root + bucket.TempDir, PutEmpty: s.putEmpty, AbortUpload: s.abortMarked, Log: c.opts.Log}
	return s
}

func (s *store) Name() string                    { return s.name }
func (*store) Capabilities() bucket.Capabilities { return Capabilities() }
func (s *store) Temps() *bucket.Temps            { return s.temps }

func (s *store) region() string {
	named, _ := s.regions.Load(s.name)
	if region, found := named.(string); found {
		return region
	}
	return s.defaultRegion
}

// inRegion is an option of every request.
func (s *store) inRegion(o *sdk.Options) { o.Region = s.region() }

func (s *store) Stat(ctx context.Context, name string) (*bucket.Object, error) {
	o, err := s.head(ctx, s.Reading(metrics.StatObject, name), name)
	return o.public(), err
}

func (s *store) head(ctx context.Context, call *request.Call, name string) (*object, error) {
	return request.Do(ctx, call, func(ctx context.Context) (*object, error) {
		reply, err := s.api.HeadObject(ctx, &sdk.HeadObjectInput{Bucket: s.onServer, Key: &name}, s.inRegion)
		if err != nil {
			return nil, s.failed(ctx, "stat", name, err)
		}
		o := described(name, reply)
		s.remember(o, o.Updated)
		return o, nil
	})
}

// lookUp is head within a change, with that deadline.
func (s *store) lookUp(ctx context.Context, name string) (*object, error) {
	return s.head(ctx, s.Settling(metrics.StatObject, name), name)
}

// expect returns the live object, if it is that version.
func (s *store) expect(ctx context.Context, r bucket.Ref) (*object, error) {
	live, err := s.lookUp(ctx, r.Name)
	if err == nil && live.VersionID != r.VersionID {
		return nil, s.describe("change", r.Name, bucket.ErrPrecondition)
	}
	return live, err
}

func (s *store) Delete(ctx context.Context, r bucket.Ref) error {
	err := s.checkConditions(ctx, r.Name)
	if err != nil {
		return err
	}
	live, err := s.expect(ctx, r)
	if err != nil {
		return err
	}
	return s.remove(ctx, live, r.Disposable)
}

// takesCondition is false for a directory of SeaweedFS, which fails every condition and has no content to lose.
func (s *store) takesCondition(name string) bool {
	return s.server() != seaweedFS || !strings.HasSuffix(name, "/")
}

// remove leaves no old version of an object that is disposable.
func (s *store) remove(ctx context.Context, live *object, disposable bool) error {
	if disposable && live.serverID != "" {
		err := s.removeVersion(ctx, live)
		if !errors.Is(err, bucket.ErrPermission) { // the removal of a version is a right of its own
			return err
		}
	}
	if !s.takesCondition(live.Name) {
		return s.delete(ctx, live, sdk.DeleteObjectInput{})
	}
	err := s.delete(ctx, live, sdk.DeleteObjectInput{IfMatch: &live.etag})
	if errors.Is(err, errNotImplemented) {
		return s.delete(ctx, live, sdk.DeleteObjectInput{})
	}
	return err
}

// removeVersion also removes the earlier version that comes to light if a lock or a marker has been renewed.
func (s *store) removeVersion(ctx context.Context, live *object) error {
	err := s.delete(ctx, live, sdk.DeleteObjectInput{VersionId: &live.serverID})
	if err != nil || !inTempDir(live.Name) {
		return err
	}
	earlier, err := s.lookUp(ctx, live.Name)
	if err != nil {
		return bucket.Unless(err, bucket.ErrNotFound)
	}
	return s.remove(ctx, earlier, false)
}

func inTempDir(name string) bool { return strings.Contains("/"+name, "/"+bucket.TempDir) }

// delete looks before it repeats a request, since another client may have used the name since. A server may ignore
// the condition, and all empty files, such as locks, have the same ETag.
func (s *store) delete(ctx context.Context, live *object, in sdk.DeleteObjectInput) error {
	in.Bucket, in.Key = s.onServer, &live.Name
	call, repeated := s.Writing(metrics.DeleteObject, live.Name), false
	err := call.Run(ctx, func(ctx context.Context) (err error) {
		if repeated && in.VersionId == nil {
			err = s.checkUnchanged(ctx, live)
		}
		repeated = true
		if err != nil {
			return err
		}
		_, err = s.api.DeleteObject(ctx, new(in), s.inRegion)
		return s.failed(ctx, "delete", live.Name, err)
	})
	if call.MayBeOwn(err, bucket.ErrNotFound, bucket.ErrPrecondition) {
		return nil
	}
	return err
}

// checkUnchanged makes one attempt.
func (s *store) checkUnchanged(ctx context.Context, seen *object) error {
	reply, err := s.api.HeadObject(ctx, &sdk.HeadObjectInput{Bucket: s.onServer, Key: &seen.Name}, s.inRegion)
	if err != nil {
		return s.failed(ctx, "delete", seen.Name, err)
	}
	if now := described(seen.Name, reply); now.VersionID != seen.VersionID || now.writeID != seen.writeID || !now.Updated.Equal(seen.Updated) {
		return s.describe("delete", seen.Name, bucket.ErrPrecondition)
	}
	return nil
}

// cleanUp removes what a call has made for itself, even if that call has been cancelled. It is in a hurry only then.
func cleanUp(call context.Context, remove func(context.Context)) {
	const patience = 30 * time.Second
	ctx, cancel := context.WithTimeout(context.WithoutCancel(call), patience)
	defer cancel()
	stopWatching := context.AfterFunc(call, func() { time.AfterFunc(bucket.CleanUpTimeout, cancel) })
	defer stopWatching()
	remove(ctx)
}

// The methods below need capabilities that S3 lacks.

func (*store) StatFolder(context.Context, string) (time.Time, error) {
	return time.Time{}, errors.ErrUnsupported
}
func (*store) CreateFolder(context.Context, string) error           { return errors.ErrUnsupported }
func (*store) DeleteFolder(context.Context, string) error           { return errors.ErrUnsupported }
func (*store) RenameFolder(context.Context, string, string) error   { return errors.ErrUnsupported }
func (*store) Append(bucket.Target, bucket.Version) bucket.Appender { return nil }
