package gcsclient_test

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestSuccessWithoutAResourceIsNotBelieved(t *testing.T) {
	for _, body := range []string{"", "null", "{}", "<html>"} {
		b := anonymous(t, serve(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Location", "/session")
			_, _ = io.WriteString(w, body)
		}))
		ctx, from, to := t.Context(), bucket.Ref{Name: "f", VersionID: 1}, bucket.Target{Name: "g"}
		upload, err := b.StartUpload(ctx, to)
		check(t, err)
		failure := func(_ *bucket.Object, err error) error { return err }
		for call, err := range map[string]error{
			"stat":          failure(b.Stat(ctx, "f")),
			"put":           failure(tryPut(t, b, to, nil)),
			"finish":        failure(upload.Finish(ctx, bytes.NewReader(nil), bucket.Content{})),
			"compose":       failure(b.Compose(ctx, to, []bucket.Ref{from}, bucket.Content{})),
			"patch":         failure(b.Patch(ctx, bucket.Patch{Ref: from})),
			"move":          failure(b.Move(ctx, bucket.Move{Name: "f", Version: bucket.Version{VersionID: 1}, To: "g"})),
			"rename folder": b.RenameFolder(ctx, "d/", "e/"),
		} {
			if !errors.Is(err, bucket.ErrUnavailable) {
				t.Errorf("%s with the reply %q: got %v", call, body, err)
			}
		}
		// Every field of a layout is optional.
		if _, err := b.Layout(ctx, ""); (err == nil) != (body == "{}") {
			t.Errorf("layout with the reply %q: got %v", body, err)
		}
	}
}

func TestRangeAnsweredWithTheWholeObject(t *testing.T) {
	s := startServer(t)
	o, b := s.Bucket("data").PutSynthetic("f", 4*chunk), anonymous(t, s.Endpoint)
	s.SetFaults(always(gcssim.IgnoreRange))
	for _, offset := range []int64{0, 1, 3*chunk + 5, 4*chunk - 10} {
		reports := 0
		body, err := b.Read(bucket.WithProgress(t.Context(), func() { reports++ }), bucket.Range{Name: "f", VersionID: bucket.VersionID(o.Generation), Offset: offset, Length: 10})
		check(t, err)
		got, err := io.ReadAll(body)
		check(t, errors.Join(err, body.Close()))
		wantBytes(t, got, o.Range(offset, 10))
		if int64(reports)*chunk < offset {
			t.Errorf("skipped %d bytes with %d reports of progress", offset, reports)
		}
	}
	_, err := tryRead(t, b, bucket.Range{Name: "f", VersionID: bucket.VersionID(o.Generation), Offset: 4*chunk - 1, Length: 2})
	wantErr(t, err, bucket.ErrInvalid)
}

func TestWholeObjectOfUnknownLength(t *testing.T) {
	b := anonymous(t, serve(t, func(w http.ResponseWriter, _ *http.Request) {
		_ = http.NewResponseController(w).Flush()
		_, _ = io.WriteString(w, "whole")
	}))
	got, err := tryRead(t, b, bucket.Range{Name: "f", VersionID: 1, Offset: 1, Length: 2})
	check(t, err)
	wantBytes(t, got, []byte("ho"))
	_, err = tryRead(t, b, bucket.Range{Name: "f", VersionID: 1, Offset: 10, Length: 2})
	wantErr(t, err, bucket.ErrUnavailable)
}

func TestEveryTransientStatusIsRiddenOut(t *testing.T) {
	statuses := make(chan int, 6)
	for _, status := range []int{408, 429, 500, 502, 503, 504} {
		statuses <- status
	}
	close(statuses)
	b := anonymous(t, serve(t, func(w http.ResponseWriter, _ *http.Request) {
		if status, failing := <-statuses; failing {
			w.WriteHeader(status)
			return
		}
		_, _ = io.WriteString(w, `{"name":"f","generation":"7"}`)
	}))
	o, err := buckettest.Retrying(b, request.Policy{MaxAttempts: 7, MaxSleep: time.Millisecond}).Stat(t.Context(), "f")
	if err != nil || o.VersionID != 7 {
		t.Errorf("got %+v, %v", o, err)
	}
}
