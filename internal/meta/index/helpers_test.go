package index

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

const (
	ttl         = time.Minute
	negativeTTL = 5 * time.Second
	latency     = 20 * time.Millisecond
)

// world is a Tree and its bucket.
type world struct {
	*testing.T
	bucket *buckettest.Bucket
	tree   *Tree
}

func withListCache(o *Options)       { o.ListTTL = ttl }
func withListAhead(o *Options)       { o.ListAhead = 8 }
func withBursts(o *Options)          { o.BurstEntries = 5000 }
func withoutImplicitDirs(o *Options) { o.ImplicitDirs = false }

// inWorld runs a test under synctest.
func inWorld(t *testing.T, test func(w *world), options ...func(*Options)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		opts := Options{TTL: ttl, NegativeTTL: negativeTTL, StatBytes: math.MaxInt64, TypeBytes: math.MaxInt64, ImplicitDirs: true, Now: time.Now}
		for _, set := range options {
			set(&opts)
		}
		c, b := New(opts), buckettest.New()
		t.Cleanup(c.Close)
		test(&world{T: t, bucket: b, tree: c.Tree(b, TreeOptions{Hidden: bucket.TempDir})})
	})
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

// store writes objects as another client would.
func (w *world) store(names ...string) {
	for _, name := range names {
		w.bucket.Store(name, []byte(name))
	}
}

// put writes a file as this mount would.
func (w *world) put(dir, name string) Entry {
	return w.tree.Put(dir, name, w.tree.StatOf(w.bucket.Store(dir+name, nil)))
}

func numbered(pattern string, count int) (names []string) {
	for i := range count {
		names = append(names, fmt.Sprintf(pattern, i))
	}
	return names
}

// always gives a fate to every request, or to those of some methods.
func (w *world) always(fate buckettest.Fate, methods ...buckettest.Method) {
	w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
		if len(methods) > 0 && !slices.Contains(methods, r.Method) {
			return buckettest.Fate{}
		}
		return fate
	})
}

// holdReplies runs start, and holds the replies to the requests that it causes until release.
func (w *world) holdReplies(start func()) (release func()) {
	hold := make(chan struct{})
	w.always(buckettest.Fate{HoldAfter: hold})
	start()
	synctest.Wait()
	w.bucket.SetRule(nil)
	return func() {
		close(hold)
		synctest.Wait()
	}
}

// requests returns how many have been sent since the last call.
func (w *world) requests() int {
	synctest.Wait()
	return len(w.bucket.Take())
}

func (w *world) sent(want int) {
	w.Helper()
	synctest.Wait()
	got := w.bucket.Take()
	if len(got) != want {
		w.Fatalf("%d requests, want %d: %v", len(got), want, got[:min(len(got), 10)])
	}
}

func (w *world) finds(dir, name string, want Kind) Found {
	w.Helper()
	found, err := w.tree.Lookup(w.Context(), dir, name)
	w.ok(err)
	if found.Kind != want {
		w.Fatalf("%q is of kind %d, want %d", dir+name, found.Kind, want)
	}
	return found
}

// startLookup looks a name up in the background.
func (w *world) startLookup(dir, name string) <-chan Found {
	result := make(chan Found, 1)
	go func() {
		found, err := w.tree.Lookup(w.Context(), dir, name)
		if err != nil && w.Context().Err() == nil {
			w.Error(err)
		}
		result <- found
	}()
	return result
}

// read returns the names in a listing, with a slash after each directory, and closes it.
func (w *world) read(l *Listing) (names []string) {
	w.Helper()
	defer l.Close()
	for {
		entries, err := l.From(w.Context(), len(names))
		w.ok(err)
		if len(entries) == 0 {
			return names
		}
		for _, e := range entries {
			if e.Kind == Dir {
				e.Name += "/"
			}
			names = append(names, e.Name)
		}
	}
}

func (w *world) list(dir string) []string {
	w.Helper()
	return w.read(w.tree.List(dir))
}

func (w *world) same(got []string, want ...string) {
	w.Helper()
	if !slices.Equal(got, want) {
		w.Fatalf("got %d names, %q; want %d, %q", len(got), got[:min(len(got), 10)], len(want), want[:min(len(want), 10)])
	}
}

func namesOf(entries []Entry) (names []string) {
	for _, e := range entries {
		names = append(names, e.Name)
	}
	return names
}
