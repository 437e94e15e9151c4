package content

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/data/rights"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

const (
	mib       = 1 << 20
	smallSize = blockSize + 1000
	largeSize = 3*mib + 1000
	latency   = 20 * time.Millisecond
)

var (
	outage  = buckettest.Fate{Err: bucket.ErrUnavailable}
	damaged = buckettest.Fate{FlipByte: true}
)

var noiseBytes = sync.OnceValue(func() []byte {
	data := make([]byte, 33*mib)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
})

// world is a Store, its bucket and its disk cache.
type world struct {
	*testing.T
	bucket *buckettest.Bucket
	store  *Store
	source *Bucket
	disk   *diskcache.Cache

	identity     string
	opts         Options
	diskOpts     diskcache.Options
	diskFault    atomic.Pointer[func(call string) error]
	unmount      func()
	damages      atomic.Int64 // calls of OnDamage
	failsReaders bool         // what OnDamage returns
	stored       int
}

func withoutDisk(w *world) { w.diskOpts.Dir = "" }

// inWorld runs a test under synctest.
func inWorld(t *testing.T, test func(w *world), options ...func(*world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		w := &world{T: t, bucket: buckettest.New(), identity: "first", diskOpts: diskcache.Options{Dir: t.TempDir(), Limit: 256 * mib}}
		w.opts = Options{Memory: 16 * mib, MaxDownloads: 8, DownloadsPerFile: 4, MaxRequest: 2 * mib, Log: slog.New(slog.DiscardHandler)}
		for _, set := range options {
			set(w)
		}
		w.mount()
		test(w)
	})
}

// forEachSize runs a test for both kinds of file, which take different paths.
func forEachSize(t *testing.T, test func(w *world, size int), options ...func(*world)) {
	t.Helper()
	for title, size := range map[string]int{"small": smallSize, "large": largeSize} {
		t.Run(title, func(t *testing.T) { inWorld(t, func(w *world) { test(w, size) }, options...) })
	}
}

func (w *world) mount() {
	w.Helper()
	opts, diskOpts := w.opts, w.diskOpts
	opts.Metrics, opts.OnUnverified = metrics.New(), func(*Object) {}
	opts.OnDamage = func(*Object) bool {
		w.damages.Add(1)
		return w.failsReaders
	}
	diskOpts.Fail = func(call string) error {
		if fault := w.diskFault.Load(); fault != nil {
			return (*fault)(call)
		}
		return nil
	}
	var err error
	if diskOpts.Dir != "" {
		opts.Disk, err = diskcache.Open(diskOpts)
		w.ok(err)
	}
	store, err := NewStore(opts)
	w.ok(err)
	proofs := rights.New(w.Context(), rights.Options{Bucket: w.bucket, TTL: time.Hour})
	w.disk, w.store, w.source = opts.Disk, store, store.Bucket("endpoint", "data", proofs.Observe(w.bucket), Access{Identity: w.identity, Proofs: proofs})
	w.unmount = sync.OnceFunc(func() {
		store.Close()
		if opts.Disk != nil {
			opts.Disk.Close()
		}
	})
	w.Cleanup(w.unmount)
	synctest.Wait()
}

func (w *world) remount() {
	w.Helper()
	w.unmount()
	w.mount()
}

// beside returns another process's mount of the same bucket, with the same cache directory.
func (w *world) beside() *world {
	other := &world{T: w.T, bucket: w.bucket, identity: w.identity, opts: w.opts, diskOpts: w.diskOpts, failsReaders: w.failsReaders}
	other.mount()
	return other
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

// testFile is an object with the bytes that it should have.
type testFile struct {
	*Object
	world *world
	data  []byte
}

// put stores an object whose content differs from every other's, and looks it up.
func (w *world) put(name string, size int) testFile {
	w.Helper()
	w.stored++
	data := noiseBytes()[w.stored:][:size]
	w.bucket.Store(name, data)
	o, err := w.source.Stat(w.Context(), name)
	w.ok(err)
	w.bucket.Take()
	return testFile{w.source.Object(name, o.Version), w, data}
}

// in returns the file as the present mount of w would have it from a listing.
func (f testFile) in(w *world) testFile {
	w.Helper()
	page, err := w.bucket.List(w.Context(), bucket.Query{Prefix: f.Name})
	w.ok(err)
	w.bucket.Take()
	return testFile{w.source.Object(f.Name, page.Objects[0].Version), w, f.data}
}

// tryRead fails the test for a wrong byte.
func (f testFile) tryRead(ctx context.Context, off, length int64) error {
	f.world.Helper()
	got := make([]byte, length)
	err := f.ReadAt(ctx, got, off)
	if err == nil && !bytes.Equal(got, f.data[off:][:length]) {
		f.world.Errorf("%s has wrong bytes among the %d at %d", f.Name, length, off)
	}
	return err
}

// read fails a read that hangs, since the store's tickers keep synctest from seeing a deadlock.
func (f testFile) read(off, length int64) {
	f.world.Helper()
	ctx, cancel := context.WithTimeout(f.world.Context(), time.Minute)
	defer cancel()
	f.world.ok(f.tryRead(ctx, off, length))
	synctest.Wait()
}

func (f testFile) readAll() {
	f.world.Helper()
	f.read(0, f.Size)
}

// startRead reads the start of the file in the background. The read may hang until the test ends.
func (f testFile) startRead(length int64) <-chan error {
	result := make(chan error, 1)
	go func() { result <- f.tryRead(f.world.Context(), 0, length) }()
	synctest.Wait()
	return result
}

func (f testFile) load() {
	f.world.Helper()
	f.world.ok(f.Load(f.world.Context(), noProgress))
	f.hasCached(f.Size)
}

// settle lets background work finish. synctest.Wait is not enough, since a change to the cache that meets
// another's file lock tries again after a pause on the fake clock.
func settle() {
	time.Sleep(latency)
	synctest.Wait()
}

func (f testFile) hasCached(want int64) {
	f.world.Helper()
	settle()
	got := f.Cached()
	if got != want {
		f.world.Fatalf("%d bytes of %s are cached, want %d", got, f.Name, want)
	}
}

// always gives a fate to every download.
func (w *world) always(fate buckettest.Fate) { w.next(math.MaxInt, fate) }

// next gives a fate to the next count downloads.
func (w *world) next(count int, fate buckettest.Fate) {
	w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
		if count == 0 || r.Method != buckettest.Read {
			return buckettest.Fate{}
		}
		count--
		return fate
	})
}

// hang holds every download until release, or the end of the test.
func (w *world) hang() (release func()) {
	hold := make(chan struct{})
	w.always(buckettest.Fate{HoldBefore: hold})
	return func() { close(hold) }
}

// setDiskFault has fault asked before each change to the disk.
func (w *world) setDiskFault(fault func(call string) error) { w.diskFault.Store(&fault) }

// hangDisk holds some kinds of call to the disk until release, or the end of the test.
func (w *world) hangDisk(calls ...string) (release func()) {
	hold := make(chan struct{})
	w.setDiskFault(func(call string) error {
		if slices.Contains(calls, call) {
			<-hold
		}
		return nil
	})
	release = sync.OnceFunc(func() {
		close(hold)
		synctest.Wait()
	})
	w.Cleanup(release)
	return release
}

// downloads returns the count and the bytes of those that have begun since the last call.
func (w *world) downloads() (count int, size int64) {
	synctest.Wait()
	for _, r := range w.bucket.Take() {
		if r.Method == buckettest.Read {
			count, size = count+1, size+r.Length
		}
	}
	return count, size
}

func (w *world) downloaded(want int64) {
	w.Helper()
	count, size := w.downloads()
	if size != want {
		w.Fatalf("%d bytes were downloaded in %d requests, want %d", size, count, want)
	}
}

// within fails the test if do takes longer than limit on the fake clock.
func (w *world) within(limit time.Duration, do func()) {
	w.Helper()
	start := time.Now()
	do()
	if took := time.Since(start); took > limit {
		w.Fatalf("took %v, want at most %v", took, limit)
	}
}

func (w *world) diskIs(want diskcache.Condition) {
	w.Helper()
	synctest.Wait()
	if got := w.disk.Condition(); got != want {
		w.Fatalf("the disk's condition is %q, want %q", got, want)
	}
}

// holdsNothing checks that an idle store gives back every buffer, slot and file.
func (w *world) holdsNothing() {
	w.Helper()
	time.Sleep(2 * keepIdle)
	synctest.Wait()
	s, files := w.store, 0
	s.files.each(func(*file) { files++ })
	slotsFree := s.slots.all.TryAcquire(s.opts.MaxDownloads)
	if !slotsFree || files > 0 || s.pool.inUse() > 0 || s.kept.used.Load() != 0 || s.streams.Load() != 0 {
		w.Fatalf("%d files, %d buffers, %d kept blocks and %d streams are left; slots are free: %v", files, s.pool.inUse(), s.kept.used.Load(), s.streams.Load(), slotsFree)
	}
	s.slots.all.Release(s.opts.MaxDownloads)
	if !s.waiting.tryEnter(new(turn), s.waiting.size) {
		w.Fatal("the waiting room is not empty")
	}
	s.waiting.leave(s.waiting.size)
}
