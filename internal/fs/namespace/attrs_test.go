package namespace

import (
	"errors"
	"os"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
)

func (m *mount) mtime(path string) int64 { return m.stat(path).Mtime }

func TestDirectoriesKeepTheirTimesInAnotherMount(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		first, made := w.mount(), map[string]int64{}
		for _, name := range []string{"800", "900", "1000"} {
			w.ok(first.mkdir("tmp"))
			made[name] = first.mtime("tmp")
			time.Sleep(time.Hour)
			w.ok(first.rename("tmp", name))
		}
		listed, lookedUp, withoutStats := w.mount(), w.mount(), w.mount(func(s *settings) { s.caches.StatBytes = 0 })
		listed.lists("", "1000", "800", "900")
		withoutStats.lists("", "1000", "800", "900")
		withoutStats.dropCaches()
		for _, m := range []*mount{first, listed, lookedUp, withoutStats} {
			for name, want := range made {
				w.want(m.mtime(name) == want, "%s is off by %v", name, time.Duration(m.mtime(name)-want))
			}
		}
	})
}

func TestTimeThatIsSetOnADirectoryIsStored(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("implicit/f")
		m := w.mount()
		w.ok(m.mkdir("made"))
		for _, name := range []string{"made", "implicit"} {
			w.ok(m.ns.SetAttr(m.ctx, m.node(name), new(int64(1e9)), format.NoOwner, 1))
			w.want(m.mtime(name) == 1e9 && w.mount().mtime(name) == 1e9, "the time of %s is lost", name)
		}
	})
}

func TestDirectoriesWithoutATimeAreNotOrderedByTheirLookups(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("old/f", "new/f")
		m := w.mount()
		time.Sleep(time.Hour)
		first := m.mtime("new")
		time.Sleep(time.Hour)
		w.want(m.mtime("old") == first, "the later lookup has made a later time")
		w.fill("newest/f")
		w.want(m.mtime("newest") == time.Now().UnixNano(), "a directory that has just been filled looks old")
	})
}

func TestAnotherClientsChangeMovesADirectorysTimeOnceNobodyReadsIt(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("d/", "d/a")
		m := w.mount()
		m.lists("d", "a")
		before := m.mtime("d")
		time.Sleep(time.Second)
		w.fill("d/b")
		changed := time.Now().UnixNano()
		time.Sleep(time.Hour)

		d, err := m.openDir("d")
		w.ok(err)
		w.want(m.mtime("d") == changed, "the time is not that of the new file")
		w.bucket.Remove("d/a")
		w.ok(errOf(d.read(10)))
		w.want(m.mtime("d") == changed, "the time has moved under its reader")
		w.ok(errOf(d.readRest()))
		after := m.mtime("d")
		w.want(after > changed && changed > before, "the time has not moved")
		m.dropCaches()
		w.want(m.mtime("d") == after, "the time has gone back with the kernel's forgetting it")
	})
}

func TestRenameKeepsTheTimeOfAnObjectThatStoresNone(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		w.fill("f", "d/f")
		m := w.mount()
		want := m.mtime("f")
		time.Sleep(time.Hour)
		w.ok(errors.Join(m.rename("f", "g"), m.rename("d", "e")))
		for _, on := range []*mount{m, w.mount()} {
			w.want(on.mtime("g") == want && on.mtime("e/f") == want, "a time has moved")
		}
	})
}

func TestAttributesThatFollowFromTheNameOrTheBytesChangeWithThem(t *testing.T) {
	const png, gzip, text = "\x89PNG\r\n\x1a\n", "\x1f\x8b\x08", "text/plain; charset=utf-8"
	rename := func(from, to string) func(*mount) error { return func(m *mount) error { return m.rename(from, to) } }
	write := func(flags int, data string) func(*mount) error {
		return func(m *mount) error { return m.writeFile("f", flags, data) }
	}
	for name, c := range map[string]struct {
		from, data string
		attrs      bucket.Attrs
		change     func(*mount) error
		to         string
		want       [2]string // type and encoding
	}{
		"a temporary name":            {"f", "{}", bucket.Attrs{ContentType: text}, rename("f", "f.json"), "f.json", [2]string{"application/json"}},
		"another extension":           {"f.json", "{}", bucket.Attrs{ContentType: "application/json"}, rename("f.json", "f.png"), "f.png", [2]string{"image/png"}},
		"no extension":                {"f.png", "{}", bucket.Attrs{ContentType: "image/png"}, rename("f.png", "f"), "f", [2]string{text}},
		"a chosen type, renamed":      {"f", "{}", bucket.Attrs{ContentType: "x/chosen"}, rename("f", "f.json"), "f.json", [2]string{"x/chosen"}},
		"a sniffed type, overwritten": {"f", png, bucket.Attrs{ContentType: "image/png"}, write(overwrite, "words"), "f", [2]string{text}},
		"a chosen type, overwritten":  {"f", png, bucket.Attrs{ContentType: "x/chosen"}, write(overwrite, "words"), "f", [2]string{"x/chosen"}},
		"plain over gzip":             {"f", gzip, bucket.Attrs{ContentType: "x/chosen", ContentEncoding: "gzip"}, write(overwrite, "words"), "f", [2]string{"x/chosen"}},
		"gzip over gzip":              {"f", gzip, bucket.Attrs{ContentType: text, ContentEncoding: "gzip"}, write(overwrite, gzip+"new"), "f", [2]string{text, "gzip"}},
		"an append to gzip":           {"f", gzip + noise(0, 3*mib), bucket.Attrs{ContentType: text, ContentEncoding: "gzip"}, write(appending, gzip), "f", [2]string{text, "gzip"}},
	} {
		inSubWorld(t, name, func(w *world) {
			w.bucket.StoreAttrs(c.from, []byte(c.data), c.attrs)
			w.ok(c.change(w.mount()))
			o := w.bucket.Object(c.to)
			w.want([2]string{o.ContentType, o.ContentEncoding} == c.want, "it has %q and %q, want %q", o.ContentType, o.ContentEncoding, c.want)
		})
	}
}

func TestOtherToolsTimesDoNotOutliveAChange(t *testing.T) {
	inWorld(t, func(w *world) {
		theirs := bucket.Attrs{Metadata: map[string]string{format.KeyUnixMtime: "1000", "mtime": "2001-02-03T04:05:06Z", "owner": "them"}}
		w.bucket.StoreAttrs("written", nil, theirs)
		w.bucket.StoreAttrs("touched", nil, theirs)
		m := w.mount()
		w.ok(m.writeFile("written", overwrite, "new"))
		w.ok(m.ns.SetAttr(m.ctx, m.node("touched"), new(int64(5)), format.NoOwner, 1))
		written, touched := w.bucket.Object("written").Metadata, w.bucket.Object("touched").Metadata
		w.want(len(written) == 2 && written["owner"] == "them" && touched[format.KeyUnixMtime] == "", "they have %v and %v", written, touched)
	})
}

func TestMakerOwnsWhatTheyHaveMade(t *testing.T) {
	across(t, func(m *mount, restart func()) {
		root, user := m.node(""), format.Owner{Mode: 0o600, UID: 1234, GID: 1234}
		m.ok(errOf(m.ns.Mkdir(m.ctx, root, "dir", user)))
		m.ok(errOf(m.ns.Symlink(m.ctx, root, "link", "dir", user)))
		m.ok(errOf(m.ns.Create(m.ctx, openfile.NewFile{Handle: 1000, Parent: root, Name: "file"}, user)))
		m.ok(m.ns.Files.Release(1000))
		m.ok(m.writeFile("roots", overwrite, "x"))
		m.ok(m.rename("file", "moved"))
		restart()
		for name, want := range map[string]uint32{"dir": 1234, "link": 1234, "moved": 1234, "roots": 0} {
			m.want(m.stat(name).UID == want, "%s belongs to %d", name, m.stat(name).UID)
		}
	}, deaths)
}

func TestLinkThatAnotherClientHasMadeAFileCanBeRenamed(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.mount(func(s *settings) { s.StandardSymlinks = true })
		w.ok(errors.Join(m.symlink("a", "target"), m.symlink("b", "target")))
		for _, name := range []string{"a", "b"} {
			w.bucket.Edit(name, func(a *bucket.Attrs) { clear(a.Metadata) })
		}
		a, b := m.node("a"), m.node("b")
		w.ok(m.rename("a", "moved"))
		w.ok(m.ns.SetAttr(m.ctx, b, new(int64(5)), format.NoOwner, 1))
		w.want(m.ns.Nodes.Describe(a).Size == 6 && m.ns.Nodes.Describe(b).Size == 6, "a link has lost its target")
		time.Sleep(time.Second)
		for _, name := range []string{"moved", "b"} {
			m.readsOpen(m.open(name, os.O_RDONLY), "target")
		}
	})
}
