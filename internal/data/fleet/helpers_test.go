package fleet

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// behaviour answers a request in place of a sound node, which it may call.
type behaviour func(w http.ResponseWriter, r *http.Request, sound http.HandlerFunc)

// world is a bucket, a DNS name and nodes that are reached through pipes.
type world struct {
	*testing.T
	bucket *buckettest.Bucket
	fleet  *Fleet
	conns  chan net.Conn
	closed chan struct{}
	token  string

	mu        sync.Mutex
	addresses []netip.Addr
	behave    behaviour
	dead      bool
	requests  []*http.Request // for slices
}

func inWorld(t *testing.T, nodes int, test func(w *world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		w := &world{T: t, bucket: buckettest.New(), conns: make(chan net.Conn), closed: make(chan struct{})}
		w.resize(nodes)
		server := &http.Server{Handler: w}
		go func() { _ = server.Serve(w) }()
		defer server.Close()
		var err error
		w.fleet, err = New(t.Context(), Options{URLs: []string{"http://fleet"}, Authorize: w.authorize, MaxIdleConns: 8, Lookup: w.lookup, Dial: w.dial, Log: slog.New(slog.DiscardHandler)})
		w.want(err == nil, "%v", err)
		defer w.fleet.Close()
		test(w)
	})
}

func (w *world) want(condition bool, format string, args ...any) {
	w.Helper()
	if !condition {
		w.Fatalf(format, args...)
	}
}

func (w *world) locked(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
}

func (w *world) resize(nodes int) {
	w.locked(func() {
		w.addresses = []netip.Addr{netip.IPv6Loopback()}[:min(nodes, 1)]
		for i := range nodes {
			w.addresses = append(w.addresses, netip.AddrFrom4([4]byte{10, 0, 0, byte(i + 1)}))
		}
	})
}

func (w *world) authorize(_ context.Context, h http.Header) error {
	if w.token != "" {
		h.Set("Authorization", w.token)
	}
	return nil
}

func (w *world) lookup(context.Context, string) (addresses []netip.Addr, err error) {
	w.locked(func() { addresses = w.addresses })
	if len(addresses) == 0 {
		return nil, errors.New("no such host")
	}
	return addresses, nil
}

func (w *world) dial(context.Context, string, string) (net.Conn, error) {
	var dead bool
	w.locked(func() { dead = w.dead })
	if dead {
		return nil, syscall.ECONNREFUSED
	}
	client, server := net.Pipe()
	select {
	case w.conns <- server:
		return client, nil
	case <-w.closed: // a dial can outlast its request
		return nil, net.ErrClosed
	}
}

func (w *world) Accept() (net.Conn, error) {
	select {
	case conn := <-w.conns:
		return conn, nil
	case <-w.closed:
		return nil, net.ErrClosed
	}
}

func (w *world) Close() error {
	close(w.closed)
	return nil
}

func (*world) Addr() net.Addr { return &net.TCPAddr{} }

func (w *world) ServeHTTP(out http.ResponseWriter, r *http.Request) {
	var behave behaviour
	w.locked(func() {
		behave = w.behave
		if !isProbe(r) {
			w.requests = append(w.requests, r)
		}
	})
	if behave == nil {
		w.serveSoundly(out, r)
	} else {
		behave(out, r, w.serveSoundly)
	}
}

func isProbe(r *http.Request) bool { return r.URL.Path == statusPath }

func (w *world) serveSoundly(out http.ResponseWriter, r *http.Request) {
	name := strings.TrimPrefix(r.URL.Path, "/data/")
	o := w.bucket.Object(name)
	if o == nil || r.FormValue("generation") != strconv.FormatInt(int64(o.VersionID), 10) {
		http.NotFound(out, r)
		return
	}
	out.Header().Set("X-Goog-Generation", r.FormValue("generation"))
	out.Header().Set(cacheHeader, "HIT")
	http.ServeContent(out, r, "", time.Time{}, bytes.NewReader(w.bucket.Data(name)))
}

func (w *world) take() (requests []*http.Request) {
	w.locked(func() { requests, w.requests = w.requests, nil })
	return requests
}

func (w *world) put(name string, size int) *bucket.Object {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data[max(size-1<<16, 0):])
	return w.bucket.Store(name, data)
}

func (w *world) view() *Bucket { return w.fleet.Bucket("data", w.bucket) }

func (w *world) tryRead(o *bucket.Object, offset, length int64) ([]byte, error) {
	body := w.view().Read(w.Context(), bucket.Range{Name: o.Name, VersionID: o.VersionID, Offset: offset, Length: length}, o.Version)
	defer body.Close()
	return io.ReadAll(body)
}

// reads returns how long that took.
func (w *world) reads(o *bucket.Object, offset, length int64) time.Duration {
	w.Helper()
	start := time.Now()
	got, err := w.tryRead(o, offset, length)
	w.want(err == nil && bytes.Equal(got, w.bucket.Data(o.Name)[offset:offset+length]), "read %d bytes of %d, with the error %v", len(got), length, err)
	return time.Since(start)
}

func (w *world) bucketReads() int { return buckettest.Count(w.bucket.Take(), buckettest.Read) }

func (w *world) failure() error { return w.fleet.Stats().Nodes[0].Err }

func (w *world) owners() (urls []string) {
	for i := range 1000 {
		urls = append(urls, w.fleet.owner(&object{bucketName: "data", name: fmt.Sprint(i / 10)}, int64(i%10)*SliceSize).url)
	}
	return urls
}

// altered changes a sound reply on its way.
type altered struct {
	http.ResponseWriter
	header func(http.Header)
	write  func(http.ResponseWriter, []byte) (int, error)
}

func (a altered) WriteHeader(status int) {
	if a.header != nil {
		a.header(a.Header())
	}
	a.ResponseWriter.WriteHeader(status)
}

func (a altered) Write(p []byte) (int, error) {
	if a.write != nil {
		return a.write(a.ResponseWriter, p)
	}
	return a.ResponseWriter.Write(p)
}

func withHeader(name, value string) behaviour {
	return func(w http.ResponseWriter, r *http.Request, sound http.HandlerFunc) {
		sound(altered{ResponseWriter: w, header: func(h http.Header) { h.Set(name, value) }}, r)
	}
}

func pause(r *http.Request, length time.Duration) {
	select {
	case <-r.Context().Done():
	case <-time.After(length):
	}
}
