package namespace

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/prefetch"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/dirops"
	"github.com/cistern-fs/cistern/internal/fs/journal"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

const (
	mib = 1 << 20
	ttl = time.Minute
)

var noiseBytes = sync.OnceValue(func() []byte {
	data := make([]byte, 12*mib)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
})

// noise returns bytes that differ for each seed.
func noise(seed, size int) string { return string(noiseBytes()[seed:][:size]) }

// world is one bucket, for any number of mounts.
type world struct {
	*testing.T
	bucket *buckettest.Bucket
}

// inWorld runs a test under synctest.
func inWorld(t *testing.T, test func(w *world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(&world{T: t, bucket: buckettest.New()}) })
}

func inSubWorld(t *testing.T, name string, test func(w *world)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { inWorld(t, test) })
}

func inBothLayouts(t *testing.T, test func(w *world)) {
	t.Helper()
	inSubWorld(t, "flat", test)
	inSubWorld(t, "hierarchical", func(w *world) {
		w.bucket.Hierarchical = true
		test(w)
	})
}

func inAppendableWorld(t *testing.T, name string, test func(w *world)) {
	t.Helper()
	inSubWorld(t, name, func(w *world) {
		w.bucket.Hierarchical, w.bucket.Zonal = true, true
		test(w)
	})
}

// settings are what a test may choose of a mount.
type settings struct {
	Options
	caches     index.Options
	supervised bool
	finalize   bool
	root       string // as for --only-dir
	wrap       func(gcs.API) gcs.API
}

func supervised(s *settings) { s.supervised = true }

// mount is a kernel with the server that it talks to.
type mount struct {
	*world
	*kernel
	settings settings
	tempDir  string
	journal  journal.Files
	remote   bucket.Bucket // the last that was attached
	log      logBuffer
}

func (w *world) mount(changes ...func(*settings)) *mount {
	w.Helper()
	m := &mount{world: w, kernel: newKernel(w.Context()), tempDir: w.TempDir(), settings: settings{
		Options: Options{Bucket: "data", FileMode: 0o644, DirMode: 0o755, NodeBytes: math.MaxInt64, Hidden: dirops.RemoveHidden, RenameDirLimit: 100},
		caches:  index.Options{TTL: ttl, NegativeTTL: ttl, StatBytes: 32 * mib, TypeBytes: 4 * mib, ImplicitDirs: true, Now: time.Now},
		wrap:    func(b gcs.API) gcs.API { return b },
	}}
	for _, change := range changes {
		change(&m.settings)
	}
	if m.settings.supervised {
		files, err := journal.NewFiles()
		w.ok(err)
		w.Cleanup(func() { w.ok(errors.Join(files[0].Close(), files[1].Close())) })
		m.journal = files
	}
	m.startServer()
	w.bucket.Take()
	return m
}

// startServer puts a server together as package mount does.
func (m *mount) startServer() {
	m.Helper()
	opts, log := m.settings.Options, slog.New(slog.NewTextHandler(&m.log, nil))
	var ns *Namespace
	store, err := content.NewStore(content.Options{
		Memory: 64 * mib, MaxDownloads: 16, DownloadsPerFile: 4, MaxRequest: 8 * mib, Metrics: metrics.New(), Log: log,
		OnDamage: func(o *content.Object) bool { return ns.Damaged(o) }, OnUnverified: func(o *content.Object) { ns.DropPages(o) },
	})
	m.ok(err)
	m.Cleanup(store.Close)
	opts.Log, opts.Index = log, index.New(m.settings.caches)
	m.Cleanup(opts.Index.Close)
	opts.Spooler = upload.New(upload.Options{TempDir: m.tempDir, MaxBytes: math.MaxInt64, MaxFiles: 64, Streaming: true, TakeOver: true, Finalize: m.settings.finalize, Log: log, Now: time.Now})
	m.Cleanup(opts.Spooler.Close)
	opts.Attach = func(ctx context.Context, name string, earlier *volume.Record) (_ *volume.Volume, err error) {
		if !strings.HasPrefix(name, "data") {
			return nil, bucket.ErrNotFound
		}
		if earlier == nil {
			_, err = m.bucket.Layout(ctx, "")
		}
		if err != nil {
			return nil, err
		}
		m.remote = m.bucket.Open(m.settings.wrap(m.bucket), name, m.settings.root)
		v := &volume.Volume{Name: name, Root: m.settings.root, Bucket: m.remote, Capabilities: m.remote.Capabilities(), Content: store.Bucket("", name, m.remote, content.Access{})}
		v.Tree = opts.Index.Tree(v.Content, index.TreeOptions{Hierarchical: v.Folders, Hidden: m.remote.Temps().Dir})
		v.Watcher = prefetch.NewWatcher(m.Context(), v.Scope(), prefetch.Options{Bucket: name})
		return v, nil
	}
	if m.settings.supervised {
		opts.Journal, err = OpenJournal(m.journal)
		m.ok(err)
	}
	ns, err = New(m.Context(), opts)
	m.ok(err)
	m.Cleanup(ns.Close)
	m.mu.Lock()
	m.ns = ns
	m.mu.Unlock()
	ns.Start(m.kernel)
	synctest.Wait()
}

type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func (w *world) ok(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func (w *world) fails(err, want error) {
	w.Helper()
	if !errors.Is(err, want) {
		w.Fatalf("got error %v, want %v", err, want)
	}
}

func (w *world) want(condition bool, format string, args ...any) {
	w.Helper()
	if !condition {
		w.Fatalf(format, args...)
	}
}

func (w *world) same(what, got, want string) {
	w.Helper()
	w.want(got == want, "%s: got %d bytes, %.40q; want %d bytes, %.40q", what, len(got), got, len(want), want)
}

// put writes an object as another client.
func (w *world) put(name, data string) { w.bucket.Store(name, []byte(data)) }

// fill writes objects that hold their own names.
func (w *world) fill(names ...string) {
	for _, name := range names {
		w.put(name, name)
	}
}

func (w *world) holds(name, want string) {
	w.Helper()
	w.want(w.bucket.Object(name) != nil, "%q is not in the bucket, which has %q", name, w.bucket.Names())
	w.same(name+" in the bucket", string(w.bucket.Data(name)), want)
}

func (w *world) holdsOnly(names ...string) {
	w.Helper()
	synctest.Wait()
	w.want(slices.Equal(w.bucket.Names(), names), "the bucket holds %q, want %q", w.bucket.Names(), names)
}

// always gives a fate to every request of a method.
func (w *world) always(method buckettest.Method, fate buckettest.Fate) {
	w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
		if r.Method != method {
			return buckettest.Fate{}
		}
		return fate
	})
}

// hold keeps the requests of a method from taking effect until release is called.
func (w *world) hold(method buckettest.Method) (release func()) {
	gate := make(chan struct{})
	w.always(method, buckettest.Fate{HoldBefore: gate})
	return func() { close(gate) }
}

// holdReply lets the requests of a method take effect, and keeps their replies until release is called.
func (w *world) holdReply(method buckettest.Method) (release func()) {
	gate := make(chan struct{})
	w.always(method, buckettest.Fate{HoldAfter: gate})
	return func() { close(gate) }
}

// begin runs a call until nothing but a held request is in its way, and returns the wait for its end.
func begin(call func() error) (wait func() error) {
	done := make(chan error, 1)
	go func() { done <- call() }()
	time.Sleep(200 * time.Millisecond)
	synctest.Wait()
	return func() error { return <-done }
}

func errOf[T any](_ T, err error) error { return err }

// The methods below fail the test if the call fails.

func (m *mount) stat(path string) nodes.Info {
	m.Helper()
	info, err := m.tryStat(path)
	m.ok(err)
	return info
}

func (m *mount) lacks(path string) {
	m.Helper()
	m.fails(errOf(m.tryStat(path)), bucket.ErrNotFound)
}

func (m *mount) node(path string) *nodes.Node {
	m.Helper()
	return m.ns.Nodes.Get(m.stat(path).ID)
}

func (m *mount) open(path string, flags int) *file {
	m.Helper()
	f, err := m.tryOpen(path, flags)
	m.ok(err)
	return f
}

// create returns an open file whose content has yet to be committed.
func (m *mount) create(path, data string) *file {
	m.Helper()
	f := m.open(path, overwrite)
	m.ok(f.append(data))
	return f
}

func (m *mount) readsOpen(f *file, want string) {
	m.Helper()
	got, err := f.readAll()
	m.ok(err)
	m.same("the open file", got, want)
}

func (m *mount) reads(path, want string) {
	m.Helper()
	f := m.open(path, os.O_RDONLY)
	m.readsOpen(f, want)
	m.ok(f.close())
}

func (m *mount) lists(path string, want ...string) {
	m.Helper()
	got, err := m.list(path)
	m.ok(err)
	slices.Sort(got)
	m.want(slices.Equal(got, want), "%q lists %q, want %q", path, got, want)
}
