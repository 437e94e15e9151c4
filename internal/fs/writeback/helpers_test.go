package writeback

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

const latency = 20 * time.Millisecond

// world is a bucket, and the queue of its present mount.
type world struct {
	*testing.T
	bucket  *buckettest.Bucket
	q       *Queue
	opts    Options
	paths   chan struct{} // stands for the mount's path locks
	dropped []string
	writes  int
}

func inWorld(t *testing.T, test func(w *world), options ...func(*world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		w := &world{T: t, bucket: buckettest.New(), paths: make(chan struct{}, 1)}
		w.opts = Options{TempDir: t.TempDir(), Place: Place{Bucket: "data"}, PartsPerFile: -1, Log: slog.New(slog.DiscardHandler)}
		for _, set := range options {
			set(w)
		}
		w.mount()
		test(w)
	})
}

func hierarchical(w *world) { w.bucket.Hierarchical = true }

func (w *world) mount() {
	w.Helper()
	q, err := Open(w.Context(), w.bucket.Open(w.bucket, "data", ""), w.opts)
	w.ok(err)
	w.Cleanup(q.Close)
	w.q = q
	q.Start(w)
}

// remount leaves on the disk what a kill would.
func (w *world) remount() {
	w.Helper()
	w.q.Close()
	w.mount()
}

func (w *world) lock() (unlock func()) {
	w.paths <- struct{}{}
	return func() { <-w.paths }
}

func (w *world) Stored(_ context.Context, _ bucket.VersionID, _ *bucket.Object, show func() bool) {
	defer w.lock()()
	show()
}

func (w *world) Dropped(name string) {
	defer w.lock()()
	w.dropped = append(w.dropped, name)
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

// shown returns an object of version 0 for an absent name.
func (w *world) shown(name string) *bucket.Object {
	w.Helper()
	o, err := w.q.Stat(w.Context(), name)
	if errors.Is(err, bucket.ErrNotFound) {
		return &bucket.Object{Name: name}
	}
	w.ok(err)
	return o
}

func (w *world) target(name string) bucket.Target {
	w.writes++
	t := format.Stamped(name, map[string]string{"write": strconv.Itoa(w.writes)}, time.Now())
	t.IfVersion = w.shown(name).VersionID
	return t
}

func (w *world) tryWrite(name, data string) error {
	defer w.lock()()
	_, err := bucket.Put(w.Context(), w.q, w.target(name), strings.NewReader(data), bucket.Content{Size: int64(len(data)), CRC32C: checksum.Of([]byte(data))})
	return err
}

func (w *world) write(name, data string) {
	w.Helper()
	w.ok(w.tryWrite(name, data))
}

// tailAt holds only the end of some content.
type tailAt struct {
	text string
	off  int64
}

func (t tailAt) ReadAt(p []byte, off int64) (int, error) {
	return strings.NewReader(t.text).ReadAt(p, off-t.off)
}

// extend writes name as the content of from, and then tail.
func (w *world) extend(name, from, tail string) {
	w.Helper()
	defer w.lock()()
	base, t := w.shown(from), w.target(name)
	u := w.q.NewUpload(bucket.UploadSpec{Target: t, Data: tailAt{tail, base.Size}, Base: func() bucket.Stored { return bucket.Stored{Name: from, Version: base.Version} }})
	_, err := u.Commit(w.Context(), t, bucket.Content{Size: base.Size + int64(len(tail)), CRC32C: checksum.Extend(base.Checksum, []byte(tail))})
	w.ok(err)
}

func (w *world) rename(from, to string) {
	w.Helper()
	defer w.lock()()
	_, err := w.q.Move(w.Context(), bucket.Move{Name: from, Version: w.shown(from).Version, To: to, IfVersion: w.shown(to).VersionID})
	w.ok(err)
}

func (w *world) remove(name string) {
	w.Helper()
	defer w.lock()()
	w.ok(w.q.Delete(w.Context(), w.shown(name).Ref()))
}

func (w *world) annotate(name, value string) {
	w.Helper()
	defer w.lock()()
	_, err := w.q.Patch(w.Context(), bucket.Patch{Ref: w.shown(name).Ref(), Set: map[string]string{"note": value}})
	w.ok(err)
}

func (w *world) readRange(name string, off, length int64) string {
	w.Helper()
	if length == 0 {
		return ""
	}
	defer w.lock()()
	body, err := w.q.Read(w.Context(), bucket.Range{Name: name, VersionID: w.shown(name).VersionID, Offset: off, Length: length})
	w.ok(err)
	defer body.Close()
	data, err := io.ReadAll(body)
	w.ok(err)
	return string(data)
}

func (w *world) read(name string) string {
	w.Helper()
	return w.readRange(name, 0, w.shown(name).Size)
}

// list returns the objects, and then the prefixes.
func (w *world) list(q bucket.Query) (objects, prefixes []string) {
	w.Helper()
	for {
		page, err := w.q.List(w.Context(), q)
		w.ok(err)
		for i := range page.Objects {
			objects = append(objects, page.Objects[i].Name)
		}
		prefixes, q.PageToken = append(prefixes, page.Prefixes...), page.NextToken
		if q.PageToken == "" {
			return objects, prefixes
		}
	}
}

func (w *world) sync() {
	w.Helper()
	w.ok(w.q.Settle(w.Context()))
}

func (w *world) flush(held Held) Report {
	w.Helper()
	r, err := w.q.Flush(w.Context(), []string{""}, held)
	w.ok(err)
	return r
}

// holds compares the bucket with pairs of names and contents.
func (w *world) holds(pairs ...string) {
	w.Helper()
	var got []string
	for _, name := range w.bucket.Names() {
		got = append(got, name, string(w.bucket.Data(name)))
	}
	w.want(slices.Equal(got, pairs), "the bucket holds %.40q, want %.40q", got, pairs)
}

func isChange(r buckettest.Request) bool {
	return !slices.Contains([]buckettest.Method{buckettest.Stat, buckettest.List, buckettest.Read, buckettest.StatFolder}, r.Method)
}

// changesMeet gives a fate to the changes of some names, or of all.
func (w *world) changesMeet(fate buckettest.Fate, names ...string) {
	w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
		if isChange(r) && (len(names) == 0 || slices.Contains(names, r.Name)) {
			return fate
		}
		return buckettest.Fate{}
	})
}

func (w *world) outage() { w.changesMeet(buckettest.Fate{Err: bucket.ErrUnavailable}) }

// recovery returns once the requests that have met the last rule have ended.
func (w *world) recovery() {
	w.bucket.SetRule(nil)
	synctest.Wait()
}

// sent returns the changes that the bucket has been asked for since the last call.
func (w *world) sent() (requests []string) {
	for _, r := range w.bucket.Take() {
		if isChange(r) {
			requests = append(requests, string(r.Method)+" "+r.Name)
		}
	}
	return requests
}

func (w *world) wantSent(want ...string) {
	w.Helper()
	w.sync()
	got := w.sent()
	w.want(slices.Equal(got, want), "sent %q, want %q", got, want)
}

// pass lets time go by.
func pass(d time.Duration) {
	<-time.After(d)
	synctest.Wait()
}

var large = sync.OnceValue(func() string { return strings.Repeat("01234567", bucket.PartSize/8) })

// wantEmpty checks that a queue which has sent everything keeps nothing.
func (w *world) wantEmpty() {
	w.Helper()
	w.sync()
	synctest.Wait()
	q := w.q
	files, err := os.ReadDir(q.files.dir)
	w.ok(err)
	q.mu.Lock()
	defer q.mu.Unlock()
	w.want(len(files)+len(q.bySeq)+q.names.tree.Len()+q.runs.Len()+q.sending == 0 && q.files.bytes.Load() == 0,
		"left: %d files, %d changes, %d slots, %d runs, %d bytes", len(files), len(q.bySeq), q.names.tree.Len(), q.runs.Len(), q.files.bytes.Load())
}
