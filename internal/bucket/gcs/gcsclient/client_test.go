package gcsclient_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

func TestBadOptions(t *testing.T) {
	for want, o := range map[string]gcsclient.Options{
		"--custom-endpoint": {Endpoint: "ftp://127.0.0.1", Anonymous: true},
		"--token-url":       {Endpoint: "http://127.0.0.1", TokenURL: "tokens"},
		"not an IP address": {Endpoint: "http://127.0.0.1", LocalAddress: "here", Anonymous: true},
	} {
		if _, err := gcsclient.NewClient(t.Context(), o); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want mention of %s", err, want)
		}
	}
}

func TestEndpointForms(t *testing.T) {
	s := startServer(t)
	s.Bucket("data")
	for i, path := range []string{"", "/", "/storage/v1", "/storage/v1/"} {
		b := anonymous(t, "http://"+s.Host+path)
		wantContent(t, b, put(t, b, fmt.Sprint(i), []byte("x")), []byte("x"))
	}
}

func TestAnonymousReadIsOneRequest(t *testing.T) {
	s, probes := startServer(t), metadataRequests.Load()
	o := s.Bucket("data").PutSynthetic("f", 10)
	_, err := tryRead(t, anonymous(t, s.Endpoint), bucket.Range{Name: "f", VersionID: bucket.VersionID(o.Generation), Length: 10})
	check(t, err)
	if stats := s.Settle(); stats.Requests() != 1 || metadataRequests.Load() != probes {
		t.Errorf("got %+v and %d requests for metadata", stats, metadataRequests.Load()-probes)
	}
}

func TestConnectionAndHeaders(t *testing.T) {
	s, seen := startServer(t), make(chan string, 10)
	s.Bucket("data")
	endpoint := serve(t, func(w http.ResponseWriter, r *http.Request) {
		seen <- r.UserAgent() + " from " + r.RemoteAddr
		s.ServeHTTP(w, r)
	})
	b := newClient(t, gcsclient.Options{Endpoint: endpoint, Anonymous: true, UserAgent: "cistern/1", LocalAddress: "127.0.0.2", MaxConns: 1}).Bucket("data")
	wantContent(t, b, put(t, b, "f", random(chunk)), random(chunk))
	_, err := b.Stat(t.Context(), "f")
	check(t, err)
	if first := <-seen; !strings.HasPrefix(first, "cistern/1 from 127.0.0.2:") || first != <-seen || first != <-seen {
		t.Errorf("the requests after %q did not all share its agent and connection", first)
	}
}

func TestLayout(t *testing.T) {
	s := startServer(t)
	b := anonymous(t, s.Endpoint)
	_, err := b.Layout(t.Context(), "")
	wantErr(t, err, bucket.ErrNotFound)
	if !strings.Contains(err.Error(), `"data" does not exist`) {
		t.Errorf("got %v", err)
	}

	s.HierarchicalBucket("data").Zonal = true
	if layout, err := b.Layout(t.Context(), "d/"); err != nil || layout != (gcs.Layout{Hierarchical: true, Zonal: true}) {
		t.Errorf("got %+v, %v", layout, err)
	}
	s.SetFaults(once(gcssim.Forbidden))
	if layout, err := b.Layout(t.Context(), "d/"); err != nil || layout != (gcs.Layout{}) {
		t.Errorf("with only the right to list, got %+v, %v", layout, err)
	}
	s.SetFaults(once(gcssim.Unavailable))
	_, err = b.Layout(t.Context(), "")
	wantErr(t, err, bucket.ErrUnavailable) // and not a guess that the bucket is flat
	s.SetFaults(always(gcssim.Forbidden))
	_, err = b.Layout(t.Context(), "")
	wantErr(t, err, bucket.ErrPermission)
}

// calls has one of each way that the client makes a request.
func calls(ctx context.Context, b gcs.API) map[string]func() error {
	return map[string]func() error{
		"stat": func() error { _, err := b.Stat(ctx, "f"); return err },
		"list": func() error { _, err := b.List(ctx, bucket.Query{}); return err },
		"read": func() error { _, err := b.Read(ctx, bucket.Range{Name: "f", VersionID: 1, Length: 1}); return err },
		"put": func() error {
			_, err := b.Put(ctx, bucket.Target{Name: "f"}, bytes.NewReader(nil), bucket.Content{})
			return err
		},
		"start":  func() error { _, err := b.StartUpload(ctx, bucket.Target{Name: "f"}); return err },
		"delete": func() error { return b.Delete(ctx, bucket.Ref{Name: "f", VersionID: 1}) },
	}
}

func TestStatusesAreClassifiedAfterOneAttempt(t *testing.T) {
	for status, want := range map[int]error{
		302: bucket.ErrInvalid, 400: bucket.ErrInvalid, 401: bucket.ErrPermission, 403: bucket.ErrPermission,
		404: bucket.ErrNotFound, 408: bucket.ErrUnavailable, 412: bucket.ErrPrecondition, 429: bucket.ErrUnavailable,
		500: bucket.ErrUnavailable, 501: bucket.ErrInvalid, 503: bucket.ErrUnavailable,
	} {
		requests := make(chan struct{}, 100)
		all := calls(t.Context(), anonymous(t, serve(t, func(w http.ResponseWriter, _ *http.Request) {
			requests <- struct{}{}
			w.Header().Set("Location", "/elsewhere")
			w.WriteHeader(status)
		})))
		for name, call := range all {
			if err := call(); !errors.Is(err, want) {
				t.Errorf("%s with status %d: got %v, want %v", name, status, err, want)
			}
		}
		if len(requests) != len(all) {
			t.Errorf("status %d: %d calls made %d requests", status, len(all), len(requests))
		}
	}
}

func TestOnlyTheCallersDeadlineIsAContextError(t *testing.T) {
	s := startServer(t)
	s.SetFaults(always(gcssim.Stall))
	limited := newClient(t, gcsclient.Options{Endpoint: s.Endpoint, Anonymous: true, Timeout: 10 * time.Millisecond})
	for name, call := range calls(t.Context(), limited.Bucket("data")) {
		if err := call(); !errors.Is(err, bucket.ErrUnavailable) || errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%s past the client's timeout: got %v", name, err)
		}
	}
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	for name, call := range calls(ctx, anonymous(t, s.Endpoint)) {
		if err := call(); errors.Is(err, bucket.ErrUnavailable) || !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%s past the caller's deadline: got %v", name, err)
		}
	}
}

func TestCutDownloadIsNotReopened(t *testing.T) {
	s := startServer(t)
	o := s.Bucket("data").PutSynthetic("f", chunk)
	s.SetFaults(always(gcssim.CutBody))
	got, err := tryRead(t, anonymous(t, s.Endpoint), bucket.Range{Name: "f", VersionID: bucket.VersionID(o.Generation), Length: chunk})
	wantErr(t, err, bucket.ErrUnavailable)
	wantBytes(t, got, o.Range(0, chunk/2))
	if reads := s.Take().Reads; reads != 1 {
		t.Errorf("got %d requests", reads)
	}
}

func TestUnsendableNames(t *testing.T) {
	s := startServer(t)
	b := anonymous(t, s.Endpoint)
	for _, name := range []string{"", ".", "..", "bad\xff"} {
		_, err := b.Stat(t.Context(), name)
		wantErr(t, err, bucket.ErrNotFound)
		_, err = tryPut(t, b, bucket.Target{Name: name}, nil)
		wantErr(t, err, bucket.ErrInvalid)
		wantErr(t, b.Delete(t.Context(), bucket.Ref{Name: name}), bucket.ErrInvalid)
	}
	if stats := s.Take(); stats.Requests() != 0 {
		t.Errorf("got %+v", stats)
	}
}

func TestShortDataIsNotANetworkFailure(t *testing.T) {
	s := startServer(t)
	stored := s.Bucket("data")
	_, err := anonymous(t, s.Endpoint).Put(t.Context(), bucket.Target{Name: "f"}, strings.NewReader("short"), bucket.Content{Size: 10})
	if !errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, bucket.ErrUnavailable) || stored.Get("f") != nil {
		t.Errorf("got %v and objects %q", err, stored.Names())
	}
}

// forgetful is data whose first bytes are gone.
type forgetful struct {
	data  []byte
	first int64
}

func (f forgetful) ReadAt(p []byte, off int64) (int, error) {
	if off < f.first {
		return 0, fmt.Errorf("offset %d was dropped", off)
	}
	return bytes.NewReader(f.data).ReadAt(p, off)
}

func TestUploadResumesFromWhatTheServiceKept(t *testing.T) {
	s, data := startServer(t), random(5*chunk)
	stored := s.Bucket("data")
	u := startUpload(t, anonymous(t, s.Endpoint), bucket.Target{Name: "f"})
	s.SetFaults(once(gcssim.CutBody))
	wantErr(t, u.Send(t.Context(), forgetful{data, 0}, 4*chunk), bucket.ErrUnavailable)
	check(t, u.Send(t.Context(), forgetful{data, 2 * chunk}, 4*chunk))
	s.SetFaults(once(gcssim.LoseReply))
	_, err := u.Finish(t.Context(), forgetful{data, 4 * chunk}, content(data))
	wantErr(t, err, bucket.ErrUnavailable)
	_, err = u.Finish(t.Context(), forgetful{data, 5 * chunk}, content(data))
	check(t, err)
	wantBytes(t, stored.Get("f").Bytes(), data)
}

func TestErrorsLeaveOutTheUploadSession(t *testing.T) {
	const id = "SECRET-SESSION"
	for name, reply := range map[string]http.HandlerFunc{
		"dropped": func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
		"echoed": func(w http.ResponseWriter, r *http.Request) {
			w.WriteHeader(http.StatusBadRequest)
			_, _ = fmt.Fprintf(w, `{"error":{"code":400,"message":"no upload %s at %s"}}`, id, r.URL)
		},
	} {
		b := anonymous(t, serve(t, func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodPost {
				w.Header().Set("Location", "/upload?"+url.Values{"upload_id": {id}}.Encode())
				return
			}
			reply(w, r)
		}))
		_, err := startUpload(t, b, bucket.Target{Name: "f"}).Finish(t.Context(), bytes.NewReader(nil), bucket.Content{})
		if err == nil || strings.Contains(err.Error(), id) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

// The benchmarks include the server's work.

func BenchmarkListPage(b *testing.B) {
	s := startServer(b)
	for i := range 1000 {
		s.Bucket("data").PutSynthetic(fmt.Sprintf("train/%08d.jpg", i), 100)
	}
	client := anonymous(b, s.Endpoint)
	for b.Loop() {
		_, err := client.List(b.Context(), bucket.Query{})
		check(b, err)
	}
}

func BenchmarkSmallPut(b *testing.B) {
	s, data := startServer(b), random(1000)
	stored, client := s.Bucket("data"), anonymous(b, s.Endpoint)
	for b.Loop() {
		_, err := tryPut(b, client, bucket.Target{Name: "f"}, data)
		check(b, err)
		stored.Delete("f")
	}
}

func BenchmarkSmallRead(b *testing.B) {
	s := startServer(b)
	o, client := s.Bucket("data").PutSynthetic("f", 1000), anonymous(b, s.Endpoint)
	for b.Loop() {
		_, err := tryRead(b, client, bucket.Range{Name: "f", VersionID: bucket.VersionID(o.Generation), Length: o.Size})
		check(b, err)
	}
}
