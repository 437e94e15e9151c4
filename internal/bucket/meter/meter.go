// Package meter counts, times and traces the calls to a bucket.
// It goes inside package retry, where it sees every attempt.
package meter

import (
	"context"
	"io"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

const levelTrace = slog.Level(-8)

// Wrap returns b with each call recorded in m, and in log if that is set to trace.
func Wrap(b bucket.Bucket, m *metrics.Set, log *slog.Logger) bucket.Bucket {
	return &metered{next: b, set: m, log: log}
}

type metered struct {
	next bucket.Bucket
	set  *metrics.Set
	log  *slog.Logger
}

// done records a call on the named object, folder or prefix, and returns err.
func (m *metered) done(ctx context.Context, method metrics.Method, name string, start time.Time, err error, detail ...slog.Attr) error {
	m.set.Request(method, start)
	if m.set.Tracer != nil {
		_, span := m.set.Tracer.Start(ctx, "gcs."+method.String(), trace.WithTimestamp(start), trace.WithSpanKind(trace.SpanKindClient))
		metrics.EndSpan(span, name, err)
	}
	if !m.log.Enabled(ctx, levelTrace) {
		return err
	}
	attrs := append([]slog.Attr{slog.String("method", method.String()), slog.String("name", name)}, detail...)
	attrs = append(attrs, slog.Duration("took", time.Since(start)))
	if err != nil {
		attrs = append(attrs, slog.String("error", err.Error()))
	}
	m.log.LogAttrs(ctx, levelTrace, "bucket request", attrs...)
	return err
}

func (m *metered) Layout(ctx context.Context, prefix string) (bucket.Layout, error) {
	start := time.Now()
	layout, err := m.next.Layout(ctx, prefix)
	return layout, m.done(ctx, metrics.GetStorageLayout, prefix, start, err)
}

func (m *metered) Terms(ctx context.Context) (bucket.Terms, error) {
	start := time.Now()
	terms, err := m.next.Terms(ctx)
	return terms, m.done(ctx, metrics.GetBucket, "", start, err)
}

func (m *metered) Stat(ctx context.Context, name string) (*bucket.Object, error) {
	start := time.Now()
	o, err := m.next.Stat(ctx, name)
	return o, m.done(ctx, metrics.StatObject, name, start, err)
}

func (m *metered) List(ctx context.Context, q bucket.Query) (*bucket.Page, error) {
	start := time.Now()
	page, err := m.next.List(ctx, q)
	return page, m.done(ctx, metrics.ListObjects, q.Prefix, start, err, slog.Bool("shallow", q.Shallow))
}

func (m *metered) Read(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	start := time.Now()
	body, err := m.next.Read(ctx, r)
	if err == nil {
		m.set.ReaderOpened()
		body = &reader{body: body, set: m.set}
	}
	return body, m.done(ctx, metrics.NewReader, r.Name, start, err, slog.Int64("offset", r.Offset), slog.Int64("length", r.Length))
}

func (m *metered) Put(ctx context.Context, t bucket.Target, data io.ReaderAt, c bucket.Content) (*bucket.Object, error) {
	start := time.Now()
	o, err := m.next.Put(ctx, t, data, c)
	return o, m.done(ctx, metrics.CreateObject, t.Name, start, err, slog.Int64("size", c.Size))
}

func (m *metered) StartUpload(ctx context.Context, t bucket.Target) (bucket.Upload, error) {
	start := time.Now()
	u, err := m.next.StartUpload(ctx, t)
	if err == nil {
		u = &upload{next: u, meter: m, name: t.Name}
	}
	return u, m.done(ctx, metrics.CreateObjectChunkWriter, t.Name, start, err)
}

func (m *metered) Compose(ctx context.Context, t bucket.Target, sources []bucket.Source, c bucket.Content) (*bucket.Object, error) {
	start := time.Now()
	o, err := m.next.Compose(ctx, t, sources, c)
	return o, m.done(ctx, metrics.ComposeObjects, t.Name, start, err, slog.Int("sources", len(sources)))
}

func (m *metered) Append(t bucket.Target, from bucket.Version) bucket.Appender {
	return &appender{Appender: m.next.Append(t, from), meter: m, name: t.Name}
}

func (m *metered) Patch(ctx context.Context, p bucket.Patch) (*bucket.Object, error) {
	start := time.Now()
	o, err := m.next.Patch(ctx, p)
	return o, m.done(ctx, metrics.UpdateObject, p.Name, start, err)
}

func (m *metered) Move(ctx context.Context, move bucket.Move) (*bucket.Object, error) {
	start := time.Now()
	o, err := m.next.Move(ctx, move)
	return o, m.done(ctx, metrics.MoveObject, move.Name, start, err, slog.String("to", move.To))
}

func (m *metered) Delete(ctx context.Context, s bucket.Source) error {
	start := time.Now()
	return m.done(ctx, metrics.DeleteObject, s.Name, start, m.next.Delete(ctx, s))
}

func (m *metered) StatFolder(ctx context.Context, name string) (time.Time, error) {
	start := time.Now()
	created, err := m.next.StatFolder(ctx, name)
	return created, m.done(ctx, metrics.GetFolder, name, start, err)
}

func (m *metered) CreateFolder(ctx context.Context, name string) error {
	start := time.Now()
	return m.done(ctx, metrics.CreateFolder, name, start, m.next.CreateFolder(ctx, name))
}

func (m *metered) DeleteFolder(ctx context.Context, name string) error {
	start := time.Now()
	return m.done(ctx, metrics.DeleteFolder, name, start, m.next.DeleteFolder(ctx, name))
}

func (m *metered) RenameFolder(ctx context.Context, from, to string) error {
	start := time.Now()
	return m.done(ctx, metrics.RenameFolder, from, start, m.next.RenameFolder(ctx, from, to), slog.String("to", to))
}

type upload struct {
	next  bucket.Upload
	meter *metered
	name  string
}

func (u *upload) Send(ctx context.Context, data io.ReaderAt, end int64) error {
	start := time.Now()
	return u.meter.done(ctx, metrics.FlushPendingWrites, u.name, start, u.next.Send(ctx, data, end), slog.Int64("end", end))
}

func (u *upload) Finish(ctx context.Context, data io.ReaderAt, c bucket.Content) (*bucket.Object, error) {
	start := time.Now()
	o, err := u.next.Finish(ctx, data, c)
	return o, u.meter.done(ctx, metrics.FinalizeUpload, u.name, start, err, slog.Int64("size", c.Size))
}

func (u *upload) Abort(ctx context.Context) {
	start := time.Now()
	u.next.Abort(ctx)
	_ = u.meter.done(ctx, metrics.CancelUpload, u.name, start, nil)
}

type appender struct {
	bucket.Appender
	meter   *metered
	name    string
	started bool
}

func (a *appender) Flush(ctx context.Context, data io.ReaderAt, end int64, then bucket.Ending) (bucket.Version, error) {
	method := metrics.FlushPendingWrites
	if !a.started {
		method, a.started = metrics.CreateAppendableObjectWriter, true
	}
	start := time.Now()
	v, err := a.Appender.Flush(ctx, data, end, then)
	return v, a.meter.done(ctx, method, a.name, start, err, slog.Int64("end", end))
}

type reader struct {
	body   io.ReadCloser
	set    *metrics.Set
	closed bool
}

func (r *reader) Read(p []byte) (int, error) {
	n, err := r.body.Read(p)
	r.set.BytesRead(n)
	return n, err
}

func (r *reader) Close() error {
	if !r.closed {
		r.closed = true
		r.set.ReaderClosed()
	}
	return r.body.Close()
}
