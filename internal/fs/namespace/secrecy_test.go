package namespace

import (
	"os"
	"reflect"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

var secret = bucket.Attrs{KMSKey: "key", ACL: []bucket.Grant{{Entity: "user-owner", Role: "OWNER"}}}

func inEveryLayout(t *testing.T, test func(w *world)) {
	inBothLayouts(t, test)
	inAppendableWorld(t, "appendable", test)
}

// keepsSecret wants every object with content to lie under a prefix, with the key and list of secret.
func (w *world) keepsSecret(prefix string) (count int) {
	w.Helper()
	for _, name := range w.bucket.Names() {
		if o := w.bucket.Object(name); o.Size > 0 {
			w.want(strings.HasPrefix(name, prefix) && o.KMSKey == secret.KMSKey && reflect.DeepEqual(o.ACL, secret.ACL), "the bucket holds %+v", o)
			count++
		}
	}
	return count
}

func TestRemovedOpenFileStaysAsSecretAsItWas(t *testing.T) {
	inEveryLayout(t, func(w *world) {
		w.bucket.StoreAttrs("d/f", []byte("content"), secret)
		m := w.mount()
		f := m.open("d/f", os.O_RDONLY)
		w.ok(m.remove("d/f"))
		w.want(w.keepsSecret("d/f") == 1, "no copy was kept")
		m.lists("d")
		w.ok(m.rename("d", "e"))
		w.keepsSecret("e/f")
		m.readsOpen(f, "content")
		w.ok(f.close())
		synctest.Wait()
		w.holdsOnly()
	})
}

func TestDirectoryOfARemovedOpenFileCanBeRemoved(t *testing.T) {
	inEveryLayout(t, func(w *world) {
		w.bucket.StoreAttrs("d/f", []byte("content"), secret)
		m := w.mount()
		f := m.open("d/f", os.O_RDONLY)
		w.ok(m.remove("d/f"))
		w.ok(m.remove("d"))
		w.holdsOnly()
		m.lists("")
		m.readsOpen(f, "content")
	})
}

func TestDirectoryWithAnotherMountsUploadIsNotEmpty(t *testing.T) {
	inWorld(t, func(w *world) {
		w.put(bucket.NewTempName("d/f"), "part")
		m := w.mount()
		w.fails(m.remove("d"), bucket.ErrNotEmpty)
		time.Sleep(time.Hour)
		w.ok(m.remove("d"))
		w.holdsOnly()
	})
}

func TestNameOfATemporaryObjectCannotBeMade(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fails(w.mount().symlink(bucket.NewTempName("f"), "target"), format.ErrBadName)
	})
}
