package namespace

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/fs/dirops"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/notify"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestRmdirTakesHiddenObjectsAlongAndLogsThem(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		hidden := []string{"d/../x", "d//y", "d/" + strings.Repeat("n", 300)}
		w.fill(hidden...)
		w.fill("d/shown")
		m := w.mount()
		w.fails(m.remove("d"), bucket.ErrNotEmpty)
		w.want(len(w.bucket.Names()) == 4, "a refused rmdir left %q", w.bucket.Names())
		w.ok(m.remove("d/shown"))
		m.lists("d")
		w.ok(m.remove("d"))
		w.holdsOnly()
		w.want(len(w.bucket.Folders()) == 0, "the folders %q are left", w.bucket.Folders())
		m.lacks("d")
		for _, name := range hidden {
			w.want(strings.Contains(m.log.String(), name), "%q is not in the log", name)
		}
	})
}

func TestRmdirKeepsHiddenObjectsOnRequest(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("d//y")
		m := w.mount(func(s *settings) { s.Hidden = dirops.KeepHidden })
		w.fails(m.remove("d"), bucket.ErrNotEmpty)
		w.holdsOnly("d//y")
	})
}

func TestEmptiedImplicitDirectoryStaysUntilItsRmdir(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("home/u/f")
		m := w.mount()
		w.ok(m.remove("home/u/f"))
		time.Sleep(2 * ttl)
		m.dropCaches()
		m.lists("", "home")
		m.lists("home", "u")
		w.ok(m.writeFile("home/u/new", overwrite, "x"))
		w.ok(m.rename("home/u/new", "out"))
		w.ok(m.rename("home", "away"))
		time.Sleep(2 * ttl)
		m.lacks("home")
		w.fails(m.remove("away"), bucket.ErrNotEmpty)
		w.ok(m.remove("away/u"))
		w.ok(m.remove("away"))
		time.Sleep(2 * ttl)
		m.lists("", "out")
	})
}

func TestImplicitDirectoryThatAnotherClientEmptiesGoes(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("d/f")
		m := w.mount()
		m.stat("d/f")
		w.bucket.Remove("d/f")
		time.Sleep(2 * ttl)
		m.lacks("d")
	})
}

func TestInodeNumberSurvivesForgetting(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		w.fill("plain", "edited", "from", "dir/inner", "still/inner")
		m := w.mount()
		w.ok(m.writeFile("created", overwrite, "x"))
		w.ok(m.writeFile("edited", appending, "x"))
		w.ok(m.rename("from", "to"))
		m.stat("dir/inner")
		w.ok(m.rename("dir", "moved"))
		w.ok(m.mkdir("dir"))
		before, owners := map[string]nodes.Info{}, map[uint64]string{}
		for _, name := range []string{"plain", "edited", "created", "to", "dir", "moved", "moved/inner", "still", "still/inner"} {
			info := m.stat(name)
			w.want(owners[info.Ino] == "", "%s has the number of %s", name, owners[info.Ino])
			before[name], owners[info.Ino] = info, name
		}
		m.dropCaches()
		time.Sleep(2 * ttl)
		for name, old := range before {
			now := m.stat(name)
			w.want(now.ID != old.ID && now.Ino == old.Ino, "%s was %+v, and is %+v", name, old, now)
		}
	})
}

func TestNodeIDIsNeverReused(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("a", "b")
		m := w.mount()
		seen := map[nodes.ID]bool{}
		for i := range 20 {
			id := m.stat([]string{"a", "b"}[i%2]).ID
			for old := range seen {
				w.want(m.ns.Nodes.Get(old) == nil, "the forgotten ID %#x stands for a node", old)
			}
			seen[id] = true
			m.dropCaches()
		}
	})
}

func TestKernelIsAskedToForgetTheOldestNodesPastTheLimit(t *testing.T) {
	inWorld(t, func(w *world) {
		const limit = 8 << 10
		w.fill("open")
		m := w.mount(func(s *settings) { s.NodeBytes = limit })
		f := m.open("open", os.O_RDONLY)
		var ids []nodes.ID
		for i := range 200 {
			w.fill(fmt.Sprint("f", i))
			ids = append(ids, m.stat(fmt.Sprint("f", i)).ID)
			time.Sleep(prunePause)
		}
		synctest.Wait()
		_, bytes := m.ns.Nodes.Usage()
		w.want(bytes <= limit, "the nodes take %d bytes", bytes)
		w.want(m.ns.Nodes.Get(ids[0]) == nil && m.ns.Nodes.Get(ids[190]) != nil, "the oldest were not the ones to go")
		m.readsOpen(f, "open")
	})
}

func TestFileReplacedByRenameFailsNoReader(t *testing.T) {
	prepare := func(w *world) *mount {
		w.put("f", "old")
		m := w.mount()
		m.stat("f")
		w.ok(m.writeFile("tmp", overwrite, "new"))
		return m
	}
	inSubWorld(t, "open before the rename", func(w *world) {
		m := prepare(w)
		f := m.open("f", os.O_RDONLY)
		w.ok(m.rename("tmp", "f"))
		m.readsOpen(f, "old")
		m.reads("f", "new")
		w.ok(f.close())
		w.holdsOnly("f")
	})
	inSubWorld(t, "reading while the reply is on its way", func(w *world) {
		m := prepare(w)
		f := m.open("f", os.O_RDONLY)
		release := w.holdReply(buckettest.Move)
		renamed := begin(func() error { return m.rename("tmp", "f") })
		var got string
		read := begin(func() (err error) {
			got, err = f.readAll()
			return err
		})
		release()
		w.ok(renamed())
		w.ok(read())
		w.same("the replaced file", got, "old")
	})
	inSubWorld(t, "opening while the reply is on its way", func(w *world) {
		m := prepare(w)
		release := w.holdReply(buckettest.Move)
		renamed := begin(func() error { return m.rename("tmp", "f") })
		var f *file
		opened := begin(func() (err error) {
			f, err = m.tryOpen("f", os.O_RDONLY)
			return err
		})
		release()
		w.ok(renamed())
		w.ok(opened())
		m.readsOpen(f, "new")
	})
	inSubWorld(t, "a rename after each lookup", func(w *world) {
		m := prepare(w)
		f, err := m.openSlowly("f", os.O_RDONLY, func() {
			w.ok(m.rename("tmp", "f"))
			w.ok(m.writeFile("tmp", overwrite, "newer"))
		})
		w.ok(err)
		m.readsOpen(f, "new")
		w.ok(f.close())
		time.Sleep(time.Minute)
		w.holdsOnly("f", "tmp")
	})
}

func TestOpenFilesFollowTheRenameOfTheirDirectory(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		w.fill("d/sub/read")
		m := w.mount()
		w.ok(m.mkdir("d/empty"))
		w.ok(m.mkdir("e"))
		reader, writer := m.open("d/sub/read", os.O_RDONLY), m.create("d/sub/draft", "x")
		w.ok(m.rename("d", "e"))
		m.readsOpen(reader, "d/sub/read")
		m.lists("e", "empty", "sub")
		m.lists("e/sub", "draft", "read")
		w.ok(writer.close())
		w.holds("e/sub/draft", "x")
		m.lacks("d")
	})
}

func TestDirectoryRenameThatIsRefusedMovesNothing(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("big/1", "big/2", "big/3", "full/1", "small/1")
		m := w.mount(func(s *settings) { s.RenameDirLimit = 2 })
		w.fails(m.rename("big", "new"), dirops.ErrCannotMove)
		w.fails(m.rename("small", "full"), bucket.ErrNotEmpty)
		w.fails(m.rename("small", "a\nb"), format.ErrBadName)
		root := m.node("")
		w.fails(m.ns.Rename(m.ctx, 0, root, "small", root, "full", false), bucket.ErrExists)
		w.holdsOnly("big/1", "big/2", "big/3", "full/1", "small/1")
	})
}

func TestDirectoryMovedInPartShowsEachFileUnderOneName(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("d/1", "d/2")
		m := w.mount()
		m.lists("d", "1", "2")
		w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
			if r.Method == buckettest.Move && r.Name == "d/2" {
				return buckettest.Fate{Err: bucket.ErrUnavailable}
			}
			return buckettest.Fate{}
		})
		w.fails(m.rename("d", "e"), dirops.ErrMovedInPart)
		synctest.Wait()
		m.lacks("d/1")
		m.reads("e/1", "d/1")
		m.reads("d/2", "d/2")
	})
}

func TestMakingANameThatAnotherClientHasTakenFails(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		m := w.mount()
		m.lacks("d")
		m.lacks("link")
		w.put("d/", "")
		w.fill("link")
		w.fails(m.mkdir("d"), bucket.ErrExists)
		w.fails(m.symlink("link", "target"), bucket.ErrExists)
		synctest.Wait()
		m.lists("d")
		m.reads("link", "link")
	})
}

func TestSymlinkIsReadByAnotherMount(t *testing.T) {
	for name, standard := range map[string]bool{"in metadata": false, "standard": true} {
		inSubWorld(t, name, func(w *world) {
			w.ok(w.mount(func(s *settings) { s.StandardSymlinks = standard }).symlink("link", "a/b"))
			m := w.mount()
			target, err := m.ns.Reader.Readlink(m.ctx, m.node("link"))
			w.ok(err)
			w.same("the target", string(target), "a/b")
		})
	}
}

func TestRootOfADynamicMountHoldsOnlyBuckets(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("f")
		m := w.mount(func(s *settings) { s.Bucket = "" })
		m.lists("")
		m.lacks("unknown")
		w.fails(m.rename("data/f", "data2/g"), dirops.ErrCannotMove)
		m.lists("", "data", "data2")
		w.fails(m.mkdir("new"), ErrBucketRoot)
		w.fails(m.remove("data"), ErrBucketRoot)
		w.fails(m.rename("data", "other"), ErrBucketRoot)
		w.same("the URL", m.ns.URL(m.node("data/f")), "gs://data/f")
	})
}

func TestInvalidateShowsEveryChangeUnderAPathAndNoOther(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("d/sub/changed", "d/gone", "other")
		m := w.mount()
		m.stat("d/sub/changed")
		m.stat("d/gone")
		m.stat("other")
		for range 2 {
			m.lacks("d/sub/new")
			m.lacks("e")
		}
		w.put("d/sub/changed", "changed")
		w.put("other", "changed")
		w.fill("d/sub/new", "e/deep/f")
		w.bucket.Remove("d/gone")
		m.ns.Invalidate(m.ctx, "d")
		m.ns.Invalidate(m.ctx, "e/deep/f")
		w.want(m.stat("d/sub/changed").Size == 7 && m.stat("other").Size == 5, "the wrong file was looked at again")
		m.stat("d/sub/new")
		m.stat("e/deep/f")
		m.lacks("d/gone")
	})
}

func TestAttributesOfAnInvalidatedDirectoryThatIsGoneAreStale(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("gone/f", "kept/f")
		m := w.mount()
		gone, kept := m.node("gone"), m.node("kept")
		w.bucket.Remove("gone/f")
		m.ns.Invalidate(m.ctx, "")
		w.fails(errOf(m.ns.GetAttr(m.ctx, gone)), nodes.ErrStale)
		w.ok(errOf(m.ns.GetAttr(m.ctx, kept)))
	})
}

func TestKernelKeepsAListingUntilItExpiresOrItsDirectoryChanges(t *testing.T) {
	for name, outdate := range map[string]func(m *mount){
		"expiry": func(*mount) { time.Sleep(2 * ttl) },
		"change": func(m *mount) { m.ok(m.remove("a")) },
	} {
		inSubWorld(t, name, func(w *world) {
			w.fill("a", "b", "c")
			m := w.mount(func(s *settings) { s.caches.ListTTL = ttl })
			dropped := notify.Notice{Kind: notify.Content, Node: uint64(nodes.RootID), Urgent: true}
			m.lists("", "a", "b", "c")
			w.bucket.Take()

			// The kernel serves the first name itself, and then loses its copy.
			d, err := m.openDir("")
			w.ok(err)
			d.position = 1
			rest, err := d.readRest()
			w.want(err == nil && strings.Join(rest, "") == "bc", "the rest is %q, with %v", rest, err)
			w.want(d.cached && !m.told(dropped) && len(w.bucket.Take()) == 0, "a fresh listing was not kept")

			outdate(m)
			w.ok(errOf(m.list("")))
			w.want(m.told(dropped), "the kernel keeps the old listing")
		})
	}
}
