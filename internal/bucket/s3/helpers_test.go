package s3

import (
	"errors"
	"log/slog"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/s3test"
)

var server s3test.Shared

func TestMain(m *testing.M) {
	s3test.UseEnvironment()
	defer server.Close()
	m.Run()
}

// world is an empty bucket on a real server, as the store and as another client reach it.
type world struct {
	*testing.T
	bucket.Bucket
	proxy *s3test.Proxy
	other *s3test.Bucket
	opts  Options
}

var nameless = s3test.Disguise{Nameless: true}

func newWorld(t *testing.T, disguise s3test.Disguise) *world {
	t.Helper()
	s, err := server.Get()
	if errors.Is(err, exec.ErrNotFound) {
		t.Skip(err)
	}
	w := &world{T: t}
	w.ok(err)
	w.other, err = s.NewBucket()
	w.ok(err)
	w.proxy = s.NewProxy()
	t.Cleanup(w.proxy.Close)
	w.proxy.SetDisguise(disguise)
	w.opts = Options{Endpoint: w.proxy.URL, UserAgent: "test", Log: slog.New(slog.DiscardHandler)}
	w.connect()
	return w
}

func newRunner() *request.Runner {
	return &request.Runner{Policy: request.Policy{MaxSleep: time.Millisecond, MaxAttempts: 20}, Metrics: metrics.New(), Log: slog.New(slog.DiscardHandler)}
}

// connect replaces the store with one that knows nothing yet.
func (w *world) connect() *Client {
	w.Helper()
	c, err := NewClient(w.Context(), w.opts)
	w.ok(err)
	w.Bucket = c.Open(bucket.S3Prefix+w.other.Name, "", newRunner())
	return c
}

func (w *world) ok(err error) {
	w.Helper()
	w.fails(err, nil)
}

func (w *world) fails(err, want error) {
	w.Helper()
	if !errors.Is(err, want) {
		w.Fatalf("got the error %v, want %v", err, want)
	}
}

func (w *world) want(condition bool, format string, args ...any) {
	w.Helper()
	if !condition {
		w.Fatalf(format, args...)
	}
}

func errOf[T any](_ T, err error) error { return err }

func (w *world) put(name, text string, metadata map[string]string) *bucket.Object {
	w.Helper()
	o, err := format.PutText(w.Context(), w.Bucket, name, text, metadata, time.Now())
	w.ok(err)
	return o
}

func (w *world) stat(name string) *bucket.Object {
	w.Helper()
	o, err := w.Stat(w.Context(), name)
	w.ok(err)
	return o
}

func (w *world) listed() map[string]*bucket.Object {
	w.Helper()
	all := map[string]*bucket.Object{}
	w.ok(bucket.EachObject(w.Context(), w.Bucket, bucket.Query{}, func(o *bucket.Object) error {
		all[o.Name] = o
		return nil
	}))
	return all
}

// holds compares the bucket with pairs of names and contents.
func (w *world) holds(pairs ...string) {
	w.Helper()
	etags, err := w.other.ETags()
	w.ok(err)
	var got []string
	for _, name := range slices.Sorted(maps.Keys(etags)) {
		data, err := w.other.Get(name)
		w.ok(err)
		got = append(got, name, string(data))
	}
	w.want(slices.Equal(got, pairs), "the bucket holds %.40q, want %.40q", got, pairs)
}

// once gives a fault to the next request that matches.
func (w *world) once(fault gcssim.Fault, matches func(gcssim.Request) bool) {
	done := false
	w.proxy.SetFaults(func(r gcssim.Request) gcssim.Fault {
		if done || !matches(r) {
			return gcssim.None
		}
		done = true
		return fault
	})
}

var large = strings.Repeat("0123456", smallBytes/4)
