package gcsclient_test

import (
	"bytes"
	"errors"
	"hash/crc32"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"sync/atomic"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

const chunk = gcs.SendAlignment

// metadataRequests counts requests to the metadata server that tests get unless they start their own.
var metadataRequests atomic.Int32

// TestMain keeps every test from this machine's credentials and from a real metadata server.
func TestMain(m *testing.M) {
	metadata := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		metadataRequests.Add(1)
		http.NotFound(w, r)
	}))
	home, err := os.MkdirTemp("", "home")
	err = errors.Join(err,
		os.Setenv("GCE_METADATA_HOST", metadata.Listener.Addr().String()),
		os.Setenv("HOME", home),
		os.Setenv("CLOUDSDK_CONFIG", ""),
		os.Setenv("GOOGLE_APPLICATION_CREDENTIALS", ""),
		os.Setenv("GOOGLE_AUTH_TRUST_BOUNDARY_ENABLED", ""))
	if err != nil {
		log.Fatal(err)
	}
	m.Run()
	metadata.Close()
	_ = os.RemoveAll(home)
}

func startServer(tb testing.TB) *gcssim.Server {
	tb.Helper()
	s, err := gcssim.Start()
	check(tb, err)
	tb.Cleanup(s.Close)
	return s
}

func newClient(tb testing.TB, o gcsclient.Options) *gcsclient.Client {
	tb.Helper()
	c, err := gcsclient.NewClient(tb.Context(), o)
	check(tb, err)
	tb.Cleanup(c.Close)
	return c
}

func anonymous(tb testing.TB, endpoint string) gcs.API {
	tb.Helper()
	return newClient(tb, gcsclient.Options{Endpoint: endpoint, Anonymous: true}).Bucket("data")
}

// protocols says of each whether it is gRPC.
var protocols = map[string]bool{"http": false, "grpc": true}

func overBoth(t *testing.T, test func(t *testing.T, grpc bool)) {
	t.Helper()
	for protocol, grpc := range protocols {
		t.Run(protocol, func(t *testing.T) { test(t, grpc) })
	}
}

// serve returns the URL of a server for one test.
func serve(t *testing.T, handler http.HandlerFunc) string {
	t.Helper()
	s := httptest.NewServer(handler)
	t.Cleanup(s.Close)
	return s.URL
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func wantErr(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}

func wantBytes(t *testing.T, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatalf("got %d bytes that are not the %d wanted", len(got), len(want))
	}
}

func random(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n)}).Read(b)
	return b
}

func content(data []byte) bucket.Content {
	return bucket.Content{Size: int64(len(data)), CRC32C: crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli))}
}

func tryPut(tb testing.TB, b gcs.API, target bucket.Target, data []byte) (*bucket.Object, error) {
	return b.Put(tb.Context(), target, bytes.NewReader(data), content(data))
}

func put(t *testing.T, b gcs.API, name string, data []byte) *bucket.Object {
	t.Helper()
	o, err := tryPut(t, b, bucket.Target{Name: name}, data)
	check(t, err)
	return o
}

func tryRead(tb testing.TB, b gcs.API, r bucket.Range) ([]byte, error) {
	body, err := b.Read(tb.Context(), r)
	if err != nil {
		return nil, err
	}
	data, err := io.ReadAll(body)
	return data, errors.Join(err, body.Close())
}

func wantContent(t *testing.T, b gcs.API, o *bucket.Object, want []byte) {
	t.Helper()
	got, err := tryRead(t, b, bucket.Range{Name: o.Name, VersionID: o.VersionID, Length: o.Size})
	check(t, err)
	wantBytes(t, got, want)
}

// always fails every request.
func always(fault gcssim.Fault) func(gcssim.Request) gcssim.Fault {
	return func(gcssim.Request) gcssim.Fault { return fault }
}

// once fails the next request.
func once(fault gcssim.Fault) func(gcssim.Request) gcssim.Fault {
	return func(gcssim.Request) (f gcssim.Fault) {
		f, fault = fault, gcssim.None
		return f
	}
}
