package upload

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/data/privatedir"
	"github.com/cistern-fs/cistern/internal/data/rescue"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

const mib = 1 << 20

var (
	outage    = buckettest.Fate{Err: bucket.ErrUnavailable}
	forbidden = buckettest.Fate{Err: bucket.ErrPermission}
	lostReply = buckettest.Fate{LoseReply: true}
	damaged   = buckettest.Fate{FlipByte: true}

	writes = []buckettest.Method{buckettest.Put, buckettest.Finish, buckettest.Compose, buckettest.Move}
)

var noiseBytes = sync.OnceValue(func() []byte {
	data := make([]byte, 41*mib)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
})

// noise returns bytes that differ for each seed. They are shared, and must not be changed.
func noise(seed, size int) []byte { return slices.Clip(noiseBytes()[seed:][:size]) }

// world is a Spooler and its bucket.
type world struct {
	*testing.T
	bucket  *buckettest.Bucket
	remote  bucket.Bucket
	spooler *Spooler
	dir     rescue.Dir
}

// inWorld runs a test under synctest.
func inWorld(t *testing.T, test func(w *world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		log, b, dir := slog.New(slog.DiscardHandler), buckettest.New(), t.TempDir()
		w := &world{T: t, bucket: b, remote: b.Open(b, "data", ""), dir: rescue.Dir(dir)}
		w.spooler = New(Options{TempDir: dir, MaxBytes: math.MaxInt64, MaxFiles: 4, Streaming: true, Log: log, Now: time.Now})
		w.spooler.largeFrom = bucket.PartSize // so that tests need less data
		t.Cleanup(w.spooler.Close)
		test(w)
	})
}

func inSubWorld(t *testing.T, name string, test func(w *world)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { inWorld(t, test) })
}

// reopen follows a change of the bucket's kind.
func (w *world) reopen() { w.remote = w.bucket.Open(w.bucket, "data", "") }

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

func (w *world) holds(name string, want []byte) {
	w.Helper()
	if got := w.bucket.Data(name); got == nil || !bytes.Equal(got, want) {
		w.Fatalf("%s holds %d bytes, %.20q; want %d bytes, %.20q", name, len(got), got, len(want), want)
	}
}

func (w *world) holdsOnly(names ...string) {
	w.Helper()
	synctest.Wait()
	if got := w.bucket.Names(); !slices.Equal(got, names) {
		w.Fatalf("the bucket holds %q, want %q", got, names)
	}
	if left := w.bucket.Unfinished(); left > 0 {
		w.Fatalf("%d uploads are left with parts", left)
	}
}

// always gives a fate to every request of some methods.
func (w *world) always(fate buckettest.Fate, methods ...buckettest.Method) {
	w.next(math.MaxInt, fate, methods...)
}

// next gives a fate to the next count requests of some methods.
func (w *world) next(count int, fate buckettest.Fate, methods ...buckettest.Method) {
	w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
		probe := r.Method == buckettest.Move && w.bucket.Object(r.Name) == nil
		if count == 0 || probe && fate.LoseReply || !slices.Contains(methods, r.Method) {
			return buckettest.Fate{}
		}
		count--
		return fate
	})
}

func (w *world) rescued() []rescue.File {
	w.Helper()
	files, err := w.dir.List()
	w.ok(err)
	return files
}

// onlyRescued returns the one rescued file, and its bytes.
func (w *world) onlyRescued() (rescue.File, []byte) {
	w.Helper()
	files := w.rescued()
	if len(files) != 1 {
		w.Fatalf("rescued %+v, want one file", files)
	}
	data, err := os.ReadFile(files[0].Path)
	w.ok(err)
	return files[0], data
}

func (w *world) spoolFiles() int {
	entries, _ := os.ReadDir(privatedir.Path(string(w.dir), spoolDir))
	return len(entries)
}

// testFile is an open file, as the namespace would keep it.
type testFile struct {
	*Writer
	world *world

	mu      sync.Mutex
	stored  bucket.Stored
	damages int
}

func (w *world) create(name string, exclusive bool) *testFile {
	f := &testFile{world: w, stored: bucket.Stored{Name: name}}
	f.Writer = w.spooler.Create(w.remote, f, nil, exclusive)
	w.Cleanup(f.close)
	return f
}

func (w *world) edit(o *bucket.Object) *testFile {
	f := &testFile{world: w, stored: bucket.Stored{Name: o.Name, Version: o.Version}}
	f.Writer = w.spooler.Edit(w.remote, f, o, format.Mtime(o))
	w.Cleanup(f.close)
	return f
}

func (f *testFile) Stored() bucket.Stored {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.stored
}

func (f *testFile) setStored(s bucket.Stored) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stored = s
}

func (f *testFile) ReadStored(ctx context.Context, p []byte, off int64) error {
	return (&uncached{bucket: f.world.remote, stored: f.Stored()}).ReadStored(ctx, p, off)
}

func (f *testFile) StoredWasDamaged() { f.damages++ }

func (f *testFile) close() { _ = f.Close().Close() }

// tryAppend writes a megabyte at a time, as the kernel does.
func (f *testFile) tryAppend(data []byte) error {
	for piece := range slices.Chunk(data, mib) {
		err := f.WriteAt(f.world.Context(), piece, f.Size())
		if err != nil {
			return err
		}
		synctest.Wait()
	}
	return nil
}

func (f *testFile) append(data []byte) {
	f.world.Helper()
	f.world.ok(f.tryAppend(data))
}

func (f *testFile) commit() error {
	return f.Commit(f.world.Context(), func(o *bucket.Object, _ bool) { f.setStored(bucket.Stored{Name: o.Name, Version: o.Version}) })
}

func (f *testFile) reads(want []byte) {
	f.world.Helper()
	got := make([]byte, len(want)+1)
	n, err := f.ReadAt(f.world.Context(), got, 0)
	f.world.ok(err)
	if !bytes.Equal(got[:n], want) {
		f.world.Fatalf("read %d bytes, %.20q; want %d bytes, %.20q", n, got, len(want), want)
	}
}

func (f *testFile) isIn(want state) {
	f.world.Helper()
	if got := f.currentState(); got != want {
		f.world.Fatalf("the state is %d, want %d", got, want)
	}
}

// moved counts the bytes that requests of some methods carried.
func moved(requests []buckettest.Request, methods ...buckettest.Method) (total int64) {
	for _, r := range requests {
		if slices.Contains(methods, r.Method) {
			total += r.Length
		}
	}
	return total
}

// route is one of the ways by which a commit reaches the bucket.
type route struct {
	streams    int
	name       string
	base, more int // bytes that are kept of the object, and that are added
}

var routes = []route{
	{1, "one request", 100, 100}, {1, "streamed", 0, bucket.PartSize + mib}, {1, "appended", minAppend, 100},
	{4, "in parts", 0, bucket.PartSize + mib}, {4, "appended in parts", minAppend, bucket.PartSize + mib},
}

// change stores an object with attrs, and changes it without a commit.
func (w *world) change(r route, attrs bucket.Attrs) (f *testFile, content []byte) {
	w.Helper()
	w.spooler.opts.Streams = r.streams
	f = w.edit(w.bucket.StoreAttrs("f", noise(1, r.base), attrs))
	f.append(noise(1+r.base, r.more))
	return f, noise(1, r.base+r.more)
}
