package namespace

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/fs/notify"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestReaderFollowsAnUnfinalizedObject(t *testing.T) {
	for name, notice := range map[string]func(m *mount, f *file){
		"by fstat": func(m *mount, f *file) { m.ok(errOf(m.ns.GetAttr(m.ctx, f.node()))) },
		"by name":  func(m *mount, f *file) { m.want(m.stat("log").ID == f.id, "the name has left its open file") },
	} {
		inAppendableWorld(t, name, func(w *world) {
			w.bucket.StoreUnfinalized("log", []byte("one\n"))
			m := w.mount()
			f := m.open("log", os.O_RDONLY)
			m.readsOpen(f, "one\n")
			w.bucket.Extend("log", []byte("two\n"))
			time.Sleep(ttl + time.Second)
			notice(m, f)
			w.want(m.told(notify.Notice{Kind: notify.Content, Node: uint64(f.id), Offset: 4}), "the kernel keeps the old last page")
			m.readsOpen(f, "one\ntwo\n")
		})
	}
}

func TestGrowthUnderOneVersionIsSeen(t *testing.T) {
	grown := func(w *world, changes ...func(*settings)) *mount {
		w.bucket.StoreUnfinalized("log", []byte("one\n"))
		m := w.mount(changes...)
		m.reads("log", "one\n")
		w.bucket.Extend("log", []byte("two\n"))
		return m
	}
	inAppendableWorld(t, "after the TTL", func(w *world) {
		m := grown(w)
		time.Sleep(ttl + time.Second)
		m.lists("", "log")
		m.reads("log", "one\ntwo\n")
	})
	inAppendableWorld(t, "by an open that checks", func(w *world) {
		grown(w, func(s *settings) { s.CheckAtOpen = true }).reads("log", "one\ntwo\n")
	})
	inAppendableWorld(t, "by a writer", func(w *world) {
		w.ok(grown(w).writeFile("log", appending, "three\n"))
		w.holds("log", "one\ntwo\nthree\n")
	})
	inAppendableWorld(t, "after a rename", func(w *world) {
		m := grown(w)
		w.ok(m.rename("log", "moved"))
		w.ok(m.writeFile("moved", appending, "three\n"))
		m.reads("moved", "one\ntwo\nthree\n")
	})
}

func TestOpenAppendableFileOutlastsItsName(t *testing.T) {
	for name, c := range map[string]struct {
		remove  func(m *mount) error
		uploads int
	}{
		"unlink": {func(m *mount) error { return m.remove("f") }, 0},
		"rename": {func(m *mount) error { return m.rename("g", "f") }, 1},
	} {
		inAppendableWorld(t, name, func(w *world) {
			data := noise(1, 3*mib)
			w.bucket.StoreUnfinalized("f", []byte(data))
			w.put("g", "new")
			m := w.mount()
			f := m.open("f", os.O_RDONLY)
			w.ok(c.remove(m))
			uploads := buckettest.Count(slices.DeleteFunc(w.bucket.Take(), func(r buckettest.Request) bool { return r.Length == 0 }), buckettest.Flush)
			w.want(uploads == c.uploads, "it took %d uploads", uploads)
			m.readsOpen(f, data)
			w.ok(f.close())
			w.want(len(w.bucket.Names()) == 1, "the bucket holds %q", w.bucket.Names())
		})
	}
}

func TestFileCanBeStoredAsItIsCreated(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.mount(func(s *settings) { s.CreateEmpty = true })
		f := m.create("f", "later")
		w.holds("f", "")
		w.ok(f.close())
		w.holds("f", "later")
		w.always(buckettest.Put, buckettest.Fate{Err: os.ErrPermission})
		w.fails(errOf(m.tryOpen("g", os.O_WRONLY|os.O_CREATE)), os.ErrPermission)
		m.lists("", "f")
	})
}

func TestSizeThatLagsInAListingIsNotUsed(t *testing.T) {
	inAppendableWorld(t, "appendable", func(w *world) {
		w.bucket.SizesLag = true
		w.bucket.StoreUnfinalized("a", []byte("all of a"))
		w.bucket.StoreUnfinalized("b", []byte("all of b"))
		m := w.mount()
		m.lists("", "a", "b")
		m.reads("a", "all of a")
		m.lists("", "a", "b")
		w.want(m.stat("a").Size == 8 && m.stat("b").Size == 8, "a size is short")

		walk := w.mount().ns.NewWalk(WalkOptions{Visit: func(f WalkedFile) error {
			w.want(f.Size == 8, "a walk has %d bytes of %s", f.Size, f.Name)
			return nil
		}})
		w.ok(walk.Path(w.Context(), ""))
	})
}

func TestEditNeverDestroysAnAppendThatCameDuringItsCommit(t *testing.T) {
	for step := range 4 {
		inAppendableWorld(t, fmt.Sprint(step), func(w *world) {
			w.bucket.StoreUnfinalized("f", []byte("old"))
			editor, appender := w.mount(), w.mount()
			edit, log := editor.open("f", os.O_RDWR), appender.open("f", appending)
			w.ok(errors.Join(edit.writeAt("new", 0), log.append("+")))
			gate, seen := make(chan struct{}), 0
			w.bucket.SetRule(func(buckettest.Request) (fate buckettest.Fate) {
				if seen == step {
					fate.HoldBefore = gate
				}
				seen++
				return fate
			})
			edited := begin(edit.close)
			appendErr := log.sync()
			close(gate)
			editErr := edited()
			w.want((appendErr == nil) != (editErr == nil), "the append gave %v, and the edit %v", appendErr, editErr)
			w.holds("f", map[bool]string{true: "old+", false: "new"}[appendErr == nil])
		})
	}
}

func TestReadersOutlastTheFinalizingOfTheirFile(t *testing.T) {
	inAppendableWorld(t, "appendable", func(w *world) {
		m := w.mount(func(s *settings) { s.finalize = true })
		data := noise(0, 3*mib)
		w.bucket.StoreUnfinalized("f", []byte(data))
		writer, reader := m.open("f", appending), m.open("f", os.O_RDONLY)
		w.ok(errors.Join(writer.append("more"), writer.sync()))
		release := w.hold(buckettest.Read)
		read := begin(func() error { return errOf(reader.readAt(mib, 100)) })
		w.ok(writer.close())
		release()
		w.ok(read())
		m.readsOpen(reader, data+"more")
	})
}
