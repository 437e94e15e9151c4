package prefetch

import (
	"fmt"
	"log/slog"
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/data/rights"
	"github.com/cistern-fs/cistern/internal/meta/index"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

const (
	mib      = 1 << 20
	fileSize = 1000
	loads    = 4
)

// world is a Watcher with all that it drives.
type world struct {
	*testing.T
	*Watcher
	bucket *buckettest.Bucket
}

// setup is what a test may choose.
type setup struct {
	Options
	disk  bool
	slots int64
}

var (
	siblings = setup{Options: Options{Siblings: true}, slots: 128}
	datasets = setup{Options: Options{Datasets: true, Fits: func(int64) bool { return true }}, disk: true, slots: 128}
	cached   = setup{Options: Options{Siblings: true, Room: func() int64 { return math.MaxInt64 }}, disk: true, slots: 128}
)

// inWorld runs a test under synctest.
func inWorld(t *testing.T, s setup, test func(w *world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		w, log := &world{T: t, bucket: buckettest.New()}, slog.New(slog.DiscardHandler)
		var disk *diskcache.Cache
		if s.disk {
			var err error
			disk, err = diskcache.Open(diskcache.Options{Dir: t.TempDir(), Limit: 256 * mib})
			w.ok(err)
			t.Cleanup(disk.Close)
		}
		store, err := content.NewStore(content.Options{
			Disk: disk, Memory: 256 * mib, MaxDownloads: s.slots, DownloadsPerFile: 4, MaxRequest: 16 * mib,
			Metrics: metrics.New(), OnUnverified: func(o *content.Object) { t.Errorf("%s is unverified", o.Name) },
			Log: log, OnDamage: func(o *content.Object) bool {
				t.Errorf("%s is damaged", o.Name)
				return false
			},
		})
		w.ok(err)
		t.Cleanup(store.Close)
		cache := index.New(index.Options{TTL: time.Hour, StatBytes: math.MaxInt64, TypeBytes: math.MaxInt64, ImplicitDirs: true, BurstEntries: 5000, Now: time.Now})
		t.Cleanup(cache.Close)
		proofs := rights.New(t.Context(), rights.Options{Bucket: w.bucket, TTL: time.Hour})
		source := store.Bucket("endpoint", "data", proofs.Observe(w.bucket), content.Access{Identity: "reader", Proofs: proofs})
		s.Bucket, s.Loads = "data", loads
		w.Watcher = NewWatcher(t.Context(), Scope{Tree: cache.Tree(source, index.TreeOptions{}), Content: source}, s.Options)
		test(w)
	})
}

func (w *world) ok(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

// file is a listed file.
type file struct {
	dir string
	index.Entry
}

func (f file) path() string { return f.dir + f.Name }

// fill stores count files in dir, lists it as a user would, and returns them in order.
func (w *world) fill(dir string, count, size int) (files []file) {
	w.Helper()
	for i := range count {
		w.bucket.Store(fmt.Sprintf("%sf%03d", dir, i), make([]byte, size))
	}
	w.ok(w.root.Tree.Scan(w.Context(), dir, index.ForUser, func(_ string, entries []index.Entry) error {
		for _, e := range entries {
			files = append(files, file{dir, e})
		}
		return nil
	}))
	w.bucket.Take()
	return files
}

// readPart reads up to 1 MiB of a file as the namespace would.
func (w *world) readPart(f file, off, length int64) {
	w.Helper()
	if off == 0 {
		w.Began(f.dir, &f.Entry)
	}
	o := Object(w.root.Content, f.dir, &f.Entry)
	var r content.Result
	defer r.Release()
	w.ok(o.Read(w.Context(), make([]byte, length), off, &r))
	w.Served(f.dir, &f.Entry, o, off, off+length, r.Missed)
}

// read reads all of some files, one after another.
func (w *world) read(files ...file) {
	w.Helper()
	for _, f := range files {
		for off := int64(0); off < f.Size; off += mib {
			w.readPart(f, off, min(f.Size-off, mib))
		}
		synctest.Wait()
	}
}

// downloads returns the object of each download that has begun since the last call, sorted.
func (w *world) downloads() (paths []string) {
	synctest.Wait()
	for _, r := range w.bucket.Take() {
		if r.Method == buckettest.Read {
			paths = append(paths, r.Name)
		}
	}
	slices.Sort(paths)
	return paths
}

// downloaded checks that these files and no others have been downloaded since the last call, once each.
func (w *world) downloaded(files ...file) {
	w.Helper()
	var want []string
	for _, f := range files {
		want = append(want, f.path())
	}
	slices.Sort(want)
	got := w.downloads()
	if !slices.Equal(got, want) {
		w.Fatalf("downloaded %d files, %q; want %d, %q", len(got), got, len(want), want)
	}
}

// onlyServe gives a fate to the downloads of all but some files.
func (w *world) onlyServe(files []file, others buckettest.Fate) {
	w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
		if r.Method != buckettest.Read || slices.ContainsFunc(files, func(f file) bool { return f.path() == r.Name }) {
			return buckettest.Fate{}
		}
		return others
	})
}

// scattered returns files in an order in which none closely follows the one before. Their count must be prime to 37.
func scattered(files []file) (mixed []file) {
	for i := range files {
		mixed = append(mixed, files[(i+1)*37%len(files)])
	}
	return mixed
}
