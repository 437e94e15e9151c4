package content

import (
	"testing"
	"testing/synctest"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// as returns another mount of the same cache, with that identity.
func (w *world) as(identity string) *world {
	other := &world{T: w.T, bucket: w.bucket, opts: w.opts, diskOpts: w.diskOpts, identity: identity}
	other.mount()
	return other
}

func (w *world) refuse(name string) {
	w.bucket.SetRule(func(r buckettest.Request) (fate buckettest.Fate) {
		if r.Name == name {
			fate.Err = bucket.ErrPermission
		}
		return fate
	})
}

func TestAnotherIdentityIsServedOnlyWhatItMayRead(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		private, open := w.put("private", size), w.put("open", size)
		private.load()
		open.load()
		w.downloads()

		second := w.as("second")
		private, open = private.in(second), open.in(second)
		w.refuse("private")
		open.readAll()
		w.downloaded(map[int]int64{smallSize: smallSize, largeSize: 1}[size])
		w.fails(private.tryRead(w.Context(), 0, 10), bucket.ErrPermission)
		w.fails(private.Load(w.Context(), noProgress), bucket.ErrPermission)
		file, _ := private.Hold(w.Context())
		if file != nil {
			w.Fatal("the cache file was handed out")
		}
	})
}

func TestOutageOpensNothingToAnotherIdentity(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		f := w.put("f", size)
		f.load()
		own, others := f.in(w.beside()), f.in(w.as("second"))
		w.bucket.SetRule(func(buckettest.Request) buckettest.Fate { return outage })
		own.readAll()
		w.fails(others.tryRead(w.Context(), 0, 10), bucket.ErrUnavailable)
	})
}

func TestRightToOneGenerationIsNoRightToTheNext(t *testing.T) {
	inWorld(t, func(w *world) {
		second := w.as("second")
		w.put("f", largeSize).in(second).readAll()
		private := w.put("f", largeSize)
		private.load()
		private = private.in(second)
		w.refuse("f")
		w.fails(private.tryRead(w.Context(), 0, 10), bucket.ErrPermission)
	})
}

func TestRestartAsksOnceForADirectory(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		files := []testFile{w.put("d/a", size), w.put("d/b", size), w.put("d/c", size)}
		for _, f := range files {
			f.load()
		}
		w.remount()
		for i := range files {
			files[i] = files[i].in(w)
		}
		for _, f := range files {
			f.readAll()
		}
		if requests := w.bucket.Take(); len(requests) != 1 || requests[0].Method != buckettest.Stat {
			w.Fatalf("the requests were %v", requests)
		}
	})
}

func TestEntryWithoutAnOwnerIsServedAfterAProof(t *testing.T) {
	inWorld(t, func(w *world) {
		private, open := w.put("private", smallSize), w.put("open", smallSize)
		for _, f := range []testFile{private, open} {
			claim, err := w.disk.ClaimSmall(f.keyFor(""), make([]byte, f.Size))
			w.ok(err)
			w.ok(claim.Write(f.data))
			f.hasCached(f.Size)
		}
		w.refuse("private")
		open.readAll()
		w.downloaded(1)
		if left := w.disk.Cached(open.keyFor("")); left > 0 {
			w.Errorf("the entry takes its space twice")
		}
		w.fails(private.tryRead(w.Context(), 0, 10), bucket.ErrPermission)
		w.remount()
		open.in(w).readAll()
		w.downloaded(0)
	})
}

func TestOfflineMountFindsTheEntriesOfEveryIdentity(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		w.disk.NoteIdentity(w.identity)
		f := w.put("f", size)
		f.load()
		synctest.Wait()
		offline := testFile{w.store.Bucket("endpoint", "data", w.bucket, Access{}).Object("f", f.Version), w, f.data}
		w.bucket.Take()
		offline.readAll()
		offline.hasCached(f.Size)
		if requests := w.bucket.Take(); len(requests) > 0 {
			w.Fatalf("the requests were %v", requests)
		}
	})
}
