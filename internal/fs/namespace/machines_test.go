package namespace

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/fs/dirops"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestLockFileHasOneCreatorAtTheOpen(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		here, there := w.mount(), w.mount()
		for _, name := range []string{"job.lock", "LOCK", "x.lck"} {
			release := w.hold(buckettest.Put) // both find the name free
			var winner *file
			create := func(m *mount) func() error {
				return begin(func() error {
					f, err := m.tryOpen(name, exclusive)
					if err == nil {
						winner = f
					}
					return err
				})
			}
			first, second := create(here), create(there)
			release()
			w.fails(errors.Join(first(), second()), bucket.ErrExists)
			w.want(winner != nil, "nobody has got %s", name)
			w.ok(errors.Join(winner.append("pid"), winner.close()))
			w.holds(name, "pid")

			late := w.mount()
			w.ok(errOf(late.list("")))
			late.dropCaches()
			w.bucket.Remove(name)
			w.ok(late.writeFile(name, exclusive, "next"))
		}
		here.open("data", exclusive)
		w.want(w.bucket.Object("data") == nil, "another file has appeared before its commit")
	})
}

func TestCloseCommitsAFileThatHasOnlyBeenEmptied(t *testing.T) {
	inWorld(t, func(w *world) {
		w.put("f", "old")
		m := w.mount()
		f := m.open("f", overwrite)
		w.ok(m.ns.Files.Flush(f.node(), f.process(), func() bool { return true }))
		w.ok(m.ns.Files.Flush(f.node(), openfile.Unseen, func() bool { return false }))
		w.holds("f", "old")
		w.ok(m.ns.Files.Flush(f.node(), f.process(), func() bool { return false }))
		w.holds("f", "")
	})
}

func TestTruncationBeforeAnOpenPublishesNoEmptyObject(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("opened", "truncated")
		m := w.mount()
		w.ok(m.ns.Files.EmptyBeforeOpen(m.ctx, m.node("opened"), 1))
		w.ok(m.ns.Files.EmptyBeforeOpen(m.ctx, m.node("truncated"), 1))
		f := m.open("opened", os.O_RDWR)
		time.Sleep(time.Minute)
		w.holds("opened", "opened")
		w.holds("truncated", "")
		w.ok(errors.Join(f.append("new"), f.close()))
		w.holds("opened", "new")
	})
}

func TestStrongConsistencyHoldsForASymlink(t *testing.T) {
	inWorld(t, func(w *world) {
		writer, reader := w.mount(), w.mount(func(s *settings) { s.caches.CheckSymlinks = true })
		for _, target := range []string{"1", "20"} {
			w.ok(errors.Join(writer.symlink("tmp", target), writer.rename("tmp", "latest")))
			w.want(reader.stat("latest").Size == int64(len(target)), "the link is out of date")
		}
	})
}

func TestOpenForWritingFailsWhereTheBucketHasRefused(t *testing.T) {
	test := func(w *world) {
		w.fill("closed/old", "open/old")
		m := w.mount()
		refuse := func(methods ...buckettest.Method) {
			w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
				if slices.Contains(methods, r.Method) && !strings.HasPrefix(r.Name, "open/") {
					return buckettest.Fate{Err: bucket.ErrPermission}
				}
				return buckettest.Fate{}
			})
		}
		refuse(buckettest.Put, buckettest.Flush, buckettest.Delete)
		w.fails(m.create("closed/first", "x").close(), bucket.ErrPermission)
		for _, name := range []string{"closed/second", "closed/old"} {
			w.fails(errOf(m.tryOpen(name, overwrite)), bucket.ErrPermission)
		}
		m.reads("closed/old", "closed/old")
		m.open("open/new", overwrite)
		m.open("open/old", appending)

		refuse(buckettest.Delete)
		m.open("closed/second", overwrite)
		w.fails(errOf(m.tryOpen("closed/old", overwrite)), bucket.ErrPermission)
		refuse()
		m.open("closed/old", overwrite)
		w.holdsOnly("closed/old", "open/old")
		w.bucket.Take()
		m.open("closed/third", overwrite)
		asked := w.bucket.Take()
		w.want(buckettest.Count(asked, buckettest.Put)+buckettest.Count(asked, buckettest.Flush) == 0, "a confirmed right cost %v", asked)
	}
	inSubWorld(t, "flat", test)
	inAppendableWorld(t, "appendable", test)
}

func TestOverlappingDirectoryRenamesExcludeEachOther(t *testing.T) {
	type side struct{ root, from, to string }
	outer, inner, below := side{"", "top/a", "top/z"}, side{"", "top/a/b", "top/a/c"}, side{"top/a/", "b", "c"}
	for _, pair := range [][2]side{{outer, inner}, {inner, outer}, {outer, below}, {below, outer}, {outer, {"top/", "a", "y"}}} {
		inSubWorld(t, fmt.Sprint(pair), func(w *world) {
			w.fill("top/a/b/1", "top/a/b/2", "top/a/b/3")
			var mounts [2]*mount
			for i, s := range pair {
				mounts[i] = w.mount(func(set *settings) { set.root = s.root })
				mounts[i].stat(s.from)
			}
			gate := make(chan struct{})
			held := false
			w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
				if r.Method != buckettest.Move || held {
					return buckettest.Fate{}
				}
				held = true
				return buckettest.Fate{HoldBefore: gate}
			})
			first := begin(func() error { return mounts[0].rename(pair[0].from, pair[0].to) })
			second := begin(func() error { return mounts[1].rename(pair[1].from, pair[1].to) })
			time.Sleep(time.Minute)
			close(gate)
			w.ok(first())
			w.ok(bucket.Unless(second(), bucket.ErrNotFound))
			names := w.bucket.Names()
			w.want(len(names) == 3 && path.Dir(names[0]) == path.Dir(names[2]), "the tree is split: %q", names)
		})
	}
}

func TestDirectoryRenameStopsOnceItsLockIsBroken(t *testing.T) {
	inWorld(t, func(w *world) {
		for i := range 90 {
			w.fill(fmt.Sprint("a/", i))
		}
		m := w.mount()
		release := w.hold(buckettest.Move)
		renamed := begin(func() error { return m.rename("a", "b") })
		for _, name := range w.bucket.Names() {
			if strings.HasPrefix(name, bucket.TempDir) {
				w.bucket.Remove(name)
			}
		}
		time.Sleep(time.Minute)
		w.bucket.Take()
		release()
		w.fails(renamed(), dirops.ErrMovedInPart)
		moves := buckettest.Count(w.bucket.Take(), buckettest.Move)
		w.want(moves == 0, "%d moves began without the lock", moves)
	})
}
