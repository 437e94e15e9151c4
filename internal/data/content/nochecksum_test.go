package content

import (
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket"
)

func TestObjectWithoutAChecksumIsCachedLikeAnyOther(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		f := w.put("f", size)
		unsummed := bucket.Version{VersionID: f.VersionID, Size: f.Size}
		f.Object = w.source.Object("f", unsummed)
		f.load()
		w.downloaded(int64(size))
		w.remount()
		f.Object = w.source.Object("f", unsummed)
		f.readAll()
		w.downloaded(0)
		held, err := f.Hold(w.Context())
		w.ok(err)
		defer held.Close()
		if passesThrough := held != nil; passesThrough != (size == largeSize) {
			w.Errorf("the cache file can be held: %v", passesThrough)
		}
	})
}
