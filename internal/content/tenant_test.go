package content

import (
	"testing"
	"testing/synctest"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/buckettest"
)

func TestTenantIsServedOnlyWhatItMayRead(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		private, open := w.put("private", size), w.put("open", size)
		private.load()
		open.load()
		synctest.Wait()
		w.downloads()

		w.opts.Tenant = "second"
		second := w.beside()
		private, open = private.in(second), open.in(second)
		w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
			if r.Name == "private" {
				return buckettest.Fate{Err: bucket.ErrPermission}
			}
			return buckettest.Fate{}
		})
		open.readAll()
		w.downloaded(map[int]int64{smallSize: smallSize, largeSize: 0}[size])
		w.fails(private.tryRead(w.Context(), 0, 10), bucket.ErrPermission)
		file, _ := private.Pin(w.Context())
		if file != nil {
			w.Fatal("the cache file was handed out")
		}
	}, func(w *world) { w.opts.Tenant = "first" })
}

func TestRightToOneGenerationIsNoRightToTheNext(t *testing.T) {
	inWorld(t, func(w *world) {
		second := w.beside()
		w.put("f", largeSize).in(second).readAll()
		private := w.put("f", largeSize)
		private.load()
		private = private.in(second)
		w.bucket.SetRule(func(buckettest.Request) buckettest.Fate { return buckettest.Fate{Err: bucket.ErrPermission} })
		w.fails(private.tryRead(w.Context(), 0, 10), bucket.ErrPermission)
	}, func(w *world) { w.opts.Tenant = "any" })
}
