package gcsclient_test

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func overGRPC(t *testing.T, s *gcssim.Server) gcs.API {
	t.Helper()
	return newClient(t, gcsclient.Options{Endpoint: s.Host, Anonymous: true, GRPC: true}).Bucket("data")
}

func TestGRPCCallsAreOneAttemptAndAskNoMetadataServer(t *testing.T) {
	s, probes := startServer(t), metadataRequests.Load()
	s.Bucket("data")
	all := calls(t.Context(), overGRPC(t, s))
	for fault, want := range map[gcssim.Fault]error{
		gcssim.Unavailable: bucket.ErrUnavailable, gcssim.Throttled: bucket.ErrNotApplied, gcssim.Forbidden: bucket.ErrPermission,
	} {
		s.SetFaults(func(r gcssim.Request) gcssim.Fault {
			if !r.GRPC {
				t.Errorf("%+v went over HTTP", r)
			}
			return fault
		})
		for name, call := range all {
			err := call()
			if requests := s.Take().Requests(); !errors.Is(err, want) || requests != 1 {
				t.Errorf("%s: got %v after %d requests, want %v", name, err, requests, want)
			}
		}
	}
	if n := metadataRequests.Load() - probes; n != 0 {
		t.Errorf("the metadata server got %d requests", n)
	}
}

func TestGRPCGivesWayOnlyToAnEndpointThatSpeaksHTTPAlone(t *testing.T) {
	s, stopped := startServer(t), startServer(t)
	stopped.Close()
	httpOnly := serve(t, s.ServeHTTP)
	for _, c := range []struct {
		endpoint       string
		required, want bool
	}{{s.Endpoint, false, true}, {stopped.Endpoint, false, true}, {httpOnly, false, false}, {httpOnly, true, true}} {
		if got := newClient(t, gcsclient.Options{Endpoint: c.endpoint, Anonymous: true, GRPC: true, DirectPathOnly: c.required}).UsesGRPC(); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func TestGRPCRenewsARefusedTokenAndGivesAdvice(t *testing.T) {
	var tokens issuer
	o := providers["token URL"](t, &tokens)
	o.GRPC = true
	s, b := guarded(t, &tokens, o)
	b = buckettest.Retrying(b, request.Policy{MaxAttempts: 10, MaxSleep: time.Millisecond})
	stored, err := b.Stat(t.Context(), "f")
	check(t, err)
	tokens.revoked.Store(1)
	wantContent(t, b, stored, s.Bucket("data").Get("f").Bytes())
	if n := tokens.issued.Load(); n != 2 {
		t.Errorf("fetched %d tokens, want 2", n)
	}
	tokens.revoked.Store(100)
	_, err = b.Stat(t.Context(), "f")
	wantAdvice(t, err, "--token-url")

	refusing := &issuer{status: http.StatusBadRequest}
	o = providers["key file"](t, refusing)
	o.GRPC = true
	_, b = guarded(t, refusing, o)
	for _, call := range calls(t.Context(), b) {
		wantAdvice(t, call(), "HTTP 400")
	}
	_, err = overGRPC(t, s).Stat(t.Context(), "f")
	if !strings.Contains(err.Error(), "drop --anonymous-access") {
		t.Errorf("got %v", err)
	}
}

// readUntilShared reads at random until a range has gone over the object's stream.
func readUntilShared(t *testing.T, s *gcssim.Server, read func(off int64)) {
	t.Helper()
	for streams, i := 0, int64(0); streams == 0; i++ {
		read(1 + i%2*chunk)
		streams = s.Take().ReadStreams
	}
	s.Settle()
}

func TestRandomReadsShareOneStream(t *testing.T) {
	s := startServer(t)
	o := s.Bucket("data").PutSynthetic("f", 64*chunk)
	b := overGRPC(t, s)
	span := func(off int64) bucket.Range {
		return bucket.Range{Name: "f", VersionID: bucket.VersionID(o.Generation), Offset: off, Length: 1000}
	}
	read := func(off int64) {
		got, err := tryRead(t, b, span(off))
		check(t, err)
		wantBytes(t, got, o.Range(off, 1000))
	}
	for off := int64(0); off < 10_000; off += 1000 {
		read(off)
	}
	if stats := s.Settle(); stats.ReadStreams != 0 {
		t.Errorf("reads in order opened %d streams", stats.ReadStreams)
	}

	for _, fault := range []gcssim.Fault{gcssim.FlipByte, gcssim.CutBody, gcssim.Unavailable} {
		readUntilShared(t, s, read)
		s.SetFaults(once(fault))
		read(5 * chunk) // by a call of its own, after the stream's failure
		s.Take()
	}
	readUntilShared(t, s, read)
	s.SetFaults(once(gcssim.Stall))
	stalled, cancel := context.WithTimeoutCause(t.Context(), 10*time.Millisecond, bucket.ErrUnavailable)
	defer cancel()
	_, err := b.Read(stalled, span(7*chunk))
	wantErr(t, err, context.DeadlineExceeded)
	s.SetFaults(nil)

	readUntilShared(t, s, read)
	s.Bucket("data").Delete("f") // which only a stream that is open outlasts
	for i := range int64(20) {
		read((63 - i) * chunk)
	}
	if stats := s.Take(); stats.ReadStreams != 0 || stats.Reads != 20 {
		t.Errorf("got %+v", stats)
	}
}

func TestManagedFoldersAreListedOnRequest(t *testing.T) {
	overBoth(t, func(t *testing.T, grpc bool) {
		s := startServer(t)
		s.Bucket("data").ManagedFolders = true
		s.Bucket("data").PutFolder("empty/")
		for wanted, count := range map[bool]int{false: 0, true: 1} {
			b := newClient(t, gcsclient.Options{Endpoint: s.Endpoint, Anonymous: true, GRPC: grpc, ManagedFolders: wanted}).Bucket("data")
			if _, prefixes := listAll(t, b, bucket.Query{Shallow: true}); len(prefixes) != count {
				t.Errorf("got %q, want %d", prefixes, count)
			}
		}
	})
}
