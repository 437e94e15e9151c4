package request_test

import (
	"bytes"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

func errOf[T any](_ T, err error) error { return err }

func start(t *testing.T, log io.Writer, level slog.Level) (*gcssim.Server, gcs.API, *metrics.Set) {
	t.Helper()
	s, err := gcssim.Start()
	check(t, err)
	t.Cleanup(s.Close)
	c, err := gcsclient.NewClient(t.Context(), gcsclient.Options{Endpoint: s.Endpoint, Anonymous: true})
	check(t, err)
	t.Cleanup(c.Close)
	set := metrics.New()
	return s, gcs.Reliable(c.Bucket("data"), &request.Runner{Policy: request.Policy{MaxAttempts: 1}, Metrics: set, Log: slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: level}))}), set
}

func TestEveryCallIsCountedUnderItsOwnMethod(t *testing.T) {
	var log bytes.Buffer
	s, b, set := start(t, &log, slog.LevelDebug)
	ctx, o := t.Context(), s.HierarchicalBucket("data").PutSynthetic("f", 100)
	body, err := b.Read(ctx, bucket.Range{Name: "f", VersionID: bucket.VersionID(o.Generation), Length: 100})
	check(t, err)
	check(t, errors.Join(errOf(io.ReadAll(body)), body.Close(), body.Close()))
	u, err := b.StartUpload(ctx, bucket.Target{Name: "g"})
	check(t, err)

	s.SetFaults(func(gcssim.Request) gcssim.Fault { return gcssim.Unavailable })
	ref, target, data := bucket.Ref{Name: "f"}, bucket.Target{Name: "g"}, bytes.NewReader(nil)
	for i, err := range []error{
		errOf(b.Layout(ctx, "")), errOf(b.Stat(ctx, "f")), errOf(b.List(ctx, bucket.Query{})),
		errOf(b.Put(ctx, target, data, bucket.Content{})), errOf(b.Compose(ctx, target, nil, bucket.Content{})),
		errOf(b.Patch(ctx, bucket.Patch{Ref: ref})), errOf(b.Move(ctx, bucket.Move{Name: ref.Name, Version: bucket.Version{VersionID: ref.VersionID}, To: "g"})),
		b.Delete(ctx, ref), errOf(b.StatFolder(ctx, "d/")), b.CreateFolder(ctx, "d/"), b.DeleteFolder(ctx, "d/"),
		b.RenameFolder(ctx, "d/", "e/"), errOf(u.Finish(ctx, data, bucket.Content{})), u.Send(ctx, data, 0),
		errOf(b.Append(target, bucket.Version{}).Flush(ctx, data, 0, bucket.Leave)),
	} {
		if !errors.Is(err, bucket.ErrUnavailable) {
			t.Errorf("call %d: got %v", i, err)
		}
	}
	u.Abort(ctx)

	want := []string{"gcs_read_bytes_count 100", `gcs_reader_count{io_method="opened"} 1`, `gcs_reader_count{io_method="closed"} 1`}
	for m := metrics.StatObject; m <= metrics.CancelUpload; m++ {
		want = append(want, `gcs_request_count{gcs_method="`+m.String()+`"} 1`)
	}
	scrape := httptest.NewRecorder()
	set.Handler().ServeHTTP(scrape, httptest.NewRequest(http.MethodGet, "/metrics", http.NoBody))
	for _, line := range want {
		if !strings.Contains(scrape.Body.String(), line+"\n") {
			t.Errorf("missing %s", line)
		}
	}
	if served := s.Take().Requests(); set.Requests() != int64(served) || log.Len() > 0 {
		t.Errorf("counted %d of %d requests, and logged %q above trace", set.Requests(), served, &log)
	}
}

func TestTrace(t *testing.T) {
	var log bytes.Buffer
	_, b, _ := start(t, &log, slog.Level(-8))
	_, err := b.Stat(t.Context(), "f")
	if text := log.String(); !errors.Is(err, bucket.ErrNotFound) || !strings.Contains(text, "method=StatObject name=f") || !strings.Contains(text, "404") {
		t.Errorf("got %v and the log %q", err, text)
	}
}
