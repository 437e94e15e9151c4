package gcs

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

// Reliable returns api with each request made through runner. A change whose reply was lost may have taken
// effect, and its repeat then fails against its own result. So it looks at the bucket before it reports such a failure.
func Reliable(api API, runner *request.Runner) API { return &reliable{api, runner} }

type reliable struct {
	once API
	*request.Runner
}

func (r *reliable) Layout(ctx context.Context, prefix string) (Layout, error) {
	return request.Do(ctx, r.Reading(metrics.GetStorageLayout, prefix), func(ctx context.Context) (Layout, error) { return r.once.Layout(ctx, prefix) })
}

func (r *reliable) Retains(ctx context.Context) (bool, error) {
	return request.Do(ctx, r.Reading(metrics.GetBucket, ""), r.once.Retains)
}

func (r *reliable) Stat(ctx context.Context, name string) (*bucket.Object, error) {
	return r.stat(ctx, r.Reading(metrics.StatObject, name), name)
}

func (r *reliable) stat(ctx context.Context, call *request.Call, name string) (*bucket.Object, error) {
	return request.Do(ctx, call, func(ctx context.Context) (*bucket.Object, error) { return r.once.Stat(ctx, name) })
}

func (r *reliable) List(ctx context.Context, q bucket.Query) (*bucket.Page, error) {
	call := r.Reading(metrics.ListObjects, q.Prefix, slog.Bool("shallow", q.Shallow))
	return request.Do(ctx, call, func(ctx context.Context) (*bucket.Page, error) { return r.once.List(ctx, q) })
}

func (r *reliable) Read(ctx context.Context, span bucket.Range) (io.ReadCloser, error) {
	return r.Download(ctx, span, r.once.Read)
}

// lookUp is Stat within a change, with that deadline. It returns nil for no object.
func (r *reliable) lookUp(ctx context.Context, name string) (*bucket.Object, error) {
	o, err := r.stat(ctx, r.Settling(metrics.StatObject, name), name)
	return o, bucket.Unless(err, bucket.ErrNotFound)
}

// orOwn returns the outcome of a call that made w, or else the object that an earlier attempt has made.
func (r *reliable) orOwn(ctx context.Context, call *request.Call, w bucket.Write, o *bucket.Object, refusal error) (*bucket.Object, error) {
	if !call.MayBeOwn(refusal, bucket.ErrPrecondition, bucket.ErrNotFound) {
		return o, refusal
	}
	live, err := r.lookUp(ctx, w.Name)
	if err != nil {
		return nil, err
	}
	if !w.Landed(live) {
		return nil, refusal
	}
	live.Presumed = true
	return live, nil
}

func (r *reliable) Put(ctx context.Context, t bucket.Target, data io.ReaderAt, c bucket.Content) (*bucket.Object, error) {
	call := r.Writing(metrics.CreateObject, t.Name, slog.Int64("size", c.Size))
	o, err := request.SendIntact(ctx, call, data, func(ctx context.Context, data io.ReaderAt) (*bucket.Object, error) {
		return r.once.Put(ctx, t, data, c)
	})
	return r.orOwn(ctx, call, bucket.WriteOf(t, c), o, err)
}

func (r *reliable) Compose(ctx context.Context, t bucket.Target, sources []bucket.Ref, c bucket.Content) (*bucket.Object, error) {
	call := r.Writing(metrics.ComposeObjects, t.Name, slog.Int("sources", len(sources)))
	o, err := request.Do(ctx, call, func(ctx context.Context) (*bucket.Object, error) { return r.once.Compose(ctx, t, sources, c) })
	return r.orOwn(ctx, call, bucket.WriteOf(t, c), o, err)
}

// Patch leaves the generation alone, so its repeat cannot fail against it.
func (r *reliable) Patch(ctx context.Context, p bucket.Patch) (*bucket.Object, error) {
	return request.Do(ctx, r.Writing(metrics.UpdateObject, p.Name), func(ctx context.Context) (*bucket.Object, error) { return r.once.Patch(ctx, p) })
}

func (r *reliable) Move(ctx context.Context, m bucket.Move) (*bucket.Object, error) {
	call := r.Writing(metrics.MoveObject, m.Name, slog.String("to", m.To))
	o, refusal := request.Do(ctx, call, func(ctx context.Context) (*bucket.Object, error) { return r.once.Move(ctx, m) })
	if !call.MayBeOwn(refusal, bucket.ErrPrecondition, bucket.ErrNotFound) {
		return o, refusal
	}
	return m.FindResult(ctx, r.lookUp, refusal)
}

// ensure makes a change that has no result. After a lost reply, an error among alreadyDone shows that the change holds.
func ensure(ctx context.Context, call *request.Call, attempt func(context.Context) error, alreadyDone ...error) error {
	err := call.Run(ctx, attempt)
	if call.MayBeOwn(err, alreadyDone...) {
		return nil
	}
	return err
}

func (r *reliable) Delete(ctx context.Context, ref bucket.Ref) error {
	attempt := func(ctx context.Context) error { return r.once.Delete(ctx, ref) }
	return ensure(ctx, r.Writing(metrics.DeleteObject, ref.Name), attempt, bucket.ErrNotFound, bucket.ErrPrecondition)
}

func (r *reliable) StatFolder(ctx context.Context, name string) (time.Time, error) {
	return request.Do(ctx, r.Reading(metrics.GetFolder, name), func(ctx context.Context) (time.Time, error) { return r.once.StatFolder(ctx, name) })
}

func (r *reliable) CreateFolder(ctx context.Context, name string) error {
	attempt := func(ctx context.Context) error { return r.once.CreateFolder(ctx, name) }
	return ensure(ctx, r.Writing(metrics.CreateFolder, name), attempt, bucket.ErrExists)
}

func (r *reliable) DeleteFolder(ctx context.Context, name string) error {
	attempt := func(ctx context.Context) error { return r.once.DeleteFolder(ctx, name) }
	return ensure(ctx, r.Writing(metrics.DeleteFolder, name), attempt, bucket.ErrNotFound)
}

func (r *reliable) RenameFolder(ctx context.Context, from, to string) error {
	call := r.Writing(metrics.RenameFolder, from, slog.String("to", to))
	refusal := call.Run(ctx, func(ctx context.Context) error { return r.once.RenameFolder(ctx, from, to) })
	if !call.MayBeOwn(refusal, bucket.ErrNotFound, bucket.ErrExists) {
		return refusal
	}
	switch _, err := r.StatFolder(ctx, from); {
	case err == nil:
		return refusal
	case !errors.Is(err, bucket.ErrNotFound):
		return err
	}
	_, err := r.StatFolder(ctx, to)
	return err
}

func (r *reliable) Append(t bucket.Target, from bucket.Version) bucket.Appender {
	return &reliableAppender{Appender: r.once.Append(t, from), runner: r.Runner, name: t.Name, method: metrics.CreateAppendableObjectWriter}
}

// reliableAppender only repeats calls: the appender under it finds out what a failed one has stored.
type reliableAppender struct {
	bucket.Appender
	runner *request.Runner
	name   string
	method metrics.Method // of the next Flush
}

func (a *reliableAppender) Flush(ctx context.Context, data io.ReaderAt, end int64, then bucket.Ending) (bucket.Version, error) {
	call := a.runner.Writing(a.method, a.name, slog.Int64("end", end))
	a.method = metrics.FlushPendingWrites
	return request.SendIntact(ctx, call, data, func(ctx context.Context, data io.ReaderAt) (bucket.Version, error) {
		return a.Appender.Flush(ctx, data, end, then)
	})
}

// StartMultipart may leave an upload behind after a lost reply. That has no parts, and so costs nothing.
func (r *reliable) StartMultipart(ctx context.Context, t bucket.Target) (string, error) {
	return request.Do(ctx, r.Writing(metrics.CreateObjectChunkWriter, t.Name), func(ctx context.Context) (string, error) { return r.once.StartMultipart(ctx, t) })
}

func (r *reliable) SendPart(ctx context.Context, u bucket.Multipart, data io.ReaderAt, p bucket.Part) (string, error) {
	call := r.Writing(metrics.FlushPendingWrites, u.Name, slog.Int("part", p.Index))
	return request.SendIntact(ctx, call, data, func(ctx context.Context, data io.ReaderAt) (string, error) { return r.once.SendPart(ctx, u, data, p) })
}

func (r *reliable) CompleteMultipart(ctx context.Context, u bucket.Multipart, etags []string) (bucket.VersionID, error) {
	call := r.Writing(metrics.FinalizeUpload, u.Name, slog.Int("parts", len(etags)))
	return request.Do(ctx, call, func(ctx context.Context) (bucket.VersionID, error) { return r.once.CompleteMultipart(ctx, u, etags) })
}

func (r *reliable) AbortMultipart(ctx context.Context, u bucket.Multipart) error {
	return r.Writing(metrics.CancelUpload, u.Name).Run(ctx, func(ctx context.Context) error { return r.once.AbortMultipart(ctx, u) })
}

func (r *reliable) StartUpload(ctx context.Context, t bucket.Target) (Resumable, error) {
	once, err := request.Do(ctx, r.Writing(metrics.CreateObjectChunkWriter, t.Name), func(ctx context.Context) (Resumable, error) { return r.once.StartUpload(ctx, t) })
	if err != nil {
		return nil, err
	}
	return &reliableUpload{once: once, api: r, target: t}, nil
}

// reliableUpload only repeats calls: the upload under it knows where to resume.
type reliableUpload struct {
	once   Resumable
	api    *reliable
	target bucket.Target
}

func (u *reliableUpload) Send(ctx context.Context, data io.ReaderAt, end int64) error {
	call := u.api.Writing(metrics.FlushPendingWrites, u.target.Name, slog.Int64("end", end))
	_, err := request.Send(ctx, call, data, func(ctx context.Context, data io.ReaderAt) (struct{}, error) {
		return struct{}{}, u.once.Send(ctx, data, end)
	})
	return err
}

func (u *reliableUpload) Finish(ctx context.Context, data io.ReaderAt, c bucket.Content) (*bucket.Object, error) {
	call := u.api.Writing(metrics.FinalizeUpload, u.target.Name, slog.Int64("size", c.Size))
	o, err := request.Send(ctx, call, data, func(ctx context.Context, data io.ReaderAt) (*bucket.Object, error) {
		return u.once.Finish(ctx, data, c)
	})
	return u.api.orOwn(ctx, call, bucket.WriteOf(u.target, c), o, err)
}

func (u *reliableUpload) Abort(ctx context.Context) {
	u.api.Writing(metrics.CancelUpload, u.target.Name).Once(ctx, u.once.Abort)
}
