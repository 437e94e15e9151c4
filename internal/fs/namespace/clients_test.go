package namespace

import (
	"errors"
	"os"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/notify"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestNameIsAbsentOnlyIfTheBucketSaidSo(t *testing.T) {
	for name, learn := range map[string]func(m *mount){
		"after a listing":        func(m *mount) { m.fill("d/old"); m.lists("d", "old") },
		"in a new directory":     func(m *mount) { m.ok(m.mkdir("d")) },
		"after another's lookup": func(m *mount) { m.fill("d/old"); m.lacks("d/other") },
	} {
		inSubWorld(t, name, func(w *world) {
			m := w.mount()
			learn(m)
			w.fill("d/new", "d/sub/deep")
			m.reads("d/new", "d/new")
			m.reads("d/sub/deep", "d/sub/deep")
		})
	}
}

func TestFailedLookupIsNotTakenForAbsence(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("f")
		m := w.mount()
		w.always(buckettest.Stat, buckettest.Fate{Err: bucket.ErrUnavailable})
		w.fails(errOf(m.tryStat("f")), bucket.ErrUnavailable)
		w.bucket.SetRule(nil)
		m.reads("f", "f")
	})
}

func TestAbsenceIsCachedForTheNegativeTTL(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.mount()
		m.lacks("f")
		w.fill("f")
		m.lacks("f")
		time.Sleep(ttl + time.Second)
		m.reads("f", "f")
	})
}

func TestOpenForWritingGoesByTheBucket(t *testing.T) {
	inSubWorld(t, "a replaced file", func(w *world) {
		w.put("log", "old ")
		m := w.mount()
		m.reads("log", "old ")
		w.put("log", "theirs ")
		w.ok(m.writeFile("log", appending, "ours"))
		w.holds("log", "theirs ours")
	})
	inSubWorld(t, "a removed file", func(w *world) {
		w.put("log", "old ")
		m := w.mount()
		m.stat("log")
		w.bucket.Remove("log")
		w.ok(m.writeFile("log", appending, "ours"))
		w.holds("log", "ours")
	})
	inSubWorld(t, "a file that has a writer", func(w *world) {
		w.put("log", "old ")
		m := w.mount()
		idle := m.open("log", appending)
		w.put("log", "theirs ")
		w.ok(m.writeFile("log", appending, "ours"))
		w.ok(idle.close())
		w.holds("log", "theirs ours")
	})
}

func TestCreationGoesByTheBucket(t *testing.T) {
	// The second lookup is the one that the kernel keeps.
	for name, lookups := range map[string]int{"absent in the index": 1, "absent in the kernel": 2} {
		inSubWorld(t, name, func(w *world) {
			m := w.mount()
			for range lookups {
				m.lacks("log")
				m.lacks("lock")
			}
			w.put("log", "theirs ")
			w.put("lock", "theirs")
			w.ok(m.writeFile("log", appending, "ours"))
			w.holds("log", "theirs ours")
			w.fails(errOf(m.tryOpen("lock", exclusive)), bucket.ErrExists)
			synctest.Wait()
			m.reads("lock", "theirs")
		})
	}
}

func TestExclusiveCreationSucceedsAfterAnotherClientsDelete(t *testing.T) {
	inWorld(t, func(w *world) {
		w.put("lock", "theirs")
		m := w.mount()
		m.stat("lock")
		w.bucket.Remove("lock")
		w.ok(m.writeFile("lock", exclusive, "ours"))
		w.holds("lock", "ours")
	})
}

func TestIdenticalContentIsAConflictOnlyUnderExclusiveCreation(t *testing.T) {
	for name, c := range map[string]struct {
		flags  int
		theirs string
		want   error
	}{
		"identical": {overwrite, "same", nil},
		"exclusive": {exclusive, "same", bucket.ErrPrecondition},
		"different": {overwrite, "else", bucket.ErrPrecondition},
	} {
		inSubWorld(t, name, func(w *world) {
			m := w.mount()
			f := m.open("f", c.flags)
			w.ok(f.append("same"))
			theirs := w.bucket.Store("f", []byte(c.theirs))
			w.fails(f.close(), c.want)
			w.want(w.bucket.Object("f").VersionID == theirs.VersionID, "the other client's object was replaced")
			m.reads("f", c.theirs)
		})
	}
}

func TestOutsideEditOfMetadataSurvivesACommit(t *testing.T) {
	edit := func(w *world) {
		w.bucket.Edit("f", func(a *bucket.Attrs) { a.Metadata["label"], a.CacheControl = "theirs", "no-store" })
	}
	for name, change := range map[string]func(m *mount){
		"before the open": func(m *mount) { edit(m.world); m.ok(m.writeFile("f", overwrite, "new")) },
		"while it is open": func(m *mount) {
			f := m.create("f", "new")
			edit(m.world)
			m.ok(f.close())
		},
		"before a change of time": func(m *mount) {
			edit(m.world)
			m.ok(m.ns.SetAttr(m.ctx, m.node("f"), new(int64(1)), format.NoOwner, 1))
		},
	} {
		inSubWorld(t, name, func(w *world) {
			w.bucket.StoreAttrs("f", []byte("old"), bucket.Attrs{ContentType: "text/x-own", StorageClass: "NEARLINE"})
			m := w.mount()
			m.stat("f")
			change(m)
			o := w.bucket.Object("f")
			w.want(o.Metadata[format.KeyMtime] != "", "nothing was stored")
			w.want(o.Metadata["label"] == "theirs" && o.CacheControl == "no-store", "the edit is lost: %+v", o.Attrs)
			w.want(o.ContentType == "text/x-own" && o.StorageClass == "NEARLINE", "older attributes are lost: %+v", o.Attrs)
		})
	}
}

func TestDirectoryTimeMovesWithItsNames(t *testing.T) {
	for name, c := range map[string]struct {
		change func(m *mount)
		moves  bool
	}{
		"create":          {func(m *mount) { m.ok(m.writeFile("d/new", overwrite, "x")) }, true},
		"mkdir":           {func(m *mount) { m.ok(m.mkdir("d/sub")) }, true},
		"unlink":          {func(m *mount) { m.ok(m.remove("d/a")) }, true},
		"rename out":      {func(m *mount) { m.ok(m.rename("d/a", "a")) }, true},
		"rename in":       {func(m *mount) { m.ok(m.rename("outside", "d/new")) }, true},
		"theirs, listed":  {func(m *mount) { m.fill("d/c"); m.lists("d", "a", "b", "c") }, true},
		"theirs, found":   {func(m *mount) { m.fill("d/c"); m.stat("d/c") }, true},
		"theirs, removed": {func(m *mount) { m.bucket.Remove("d/a"); m.lacks("d/a") }, true},
		"nothing":         {func(m *mount) { m.lists("d", "a", "b") }, false},
		"overwrite":       {func(m *mount) { m.ok(m.writeFile("d/a", overwrite, "x")) }, false},
	} {
		inSubWorld(t, name, func(w *world) {
			w.fill("d/a", "d/b", "outside")
			m := w.mount()
			m.lists("d", "a", "b")
			before := m.stat("d").Mtime
			time.Sleep(2 * ttl)
			c.change(m)
			synctest.Wait()
			moved := m.stat("d").Mtime > before
			w.want(moved == c.moves, "the time has moved: %v", moved)
		})
	}
}

func TestOpenFileFollowsAProvenAppend(t *testing.T) {
	for name, notice := range map[string]func(m *mount, f *file){
		"by fstat": func(m *mount, f *file) { m.ok(errOf(m.ns.GetAttr(m.ctx, f.node()))) },
		"by name":  func(m *mount, f *file) { m.want(m.stat("log").ID == f.id, "the name has left its open file") },
	} {
		for suffix, managedKey := range map[string]bool{"": false, ", listed without checksums": true} {
			inSubWorld(t, name+suffix, func(w *world) {
				w.bucket.ManagedKey = managedKey
				w.put("log", "one\n")
				m := w.mount()
				m.lists("", "log")
				f := m.open("log", os.O_RDONLY)
				m.readsOpen(f, "one\n")
				w.put("log", "one\ntwo\n")
				time.Sleep(ttl + time.Second)
				notice(m, f)
				w.want(f.size() == 8, "the size is %d", f.size())
				w.want(m.told(notify.Notice{Kind: notify.Content, Node: uint64(f.id), Offset: 4}), "the kernel keeps the old last page")
				m.readsOpen(f, "one\ntwo\n")
			})
		}
	}
}

func TestReadOfAnObjectThatIsGoneGoesOnInItsAppendedSuccessor(t *testing.T) {
	inWorld(t, func(w *world) {
		w.put("log", "one\n")
		m := w.mount()
		f := m.open("log", os.O_RDONLY)
		w.put("log", "one\ntwo\n")
		m.readsOpen(f, "one\ntwo\n")
	})
}

func TestWriterThatOpensWhileAReaderFollowsAnAppendKeepsThatAppend(t *testing.T) {
	inWorld(t, func(w *world) {
		w.put("log", "one\n")
		m := w.mount()
		tail := m.open("log", os.O_RDONLY)
		release := w.holdReply(buckettest.Stat)
		appended := begin(func() error { return m.writeFile("log", appending, "ours\n") })
		w.bucket.SetRule(nil)
		w.put("log", "one\ntheirs\n")
		<-m.ns.Reader.Check(tail.node())
		release()
		w.ok(appended())
		w.holds("log", "one\ntheirs\nours\n")
		m.readsOpen(tail, "one\ntheirs\nours\n")
	})
}

// The kernel appends at the size that it was last given.
func TestFileThatGrewGetsNoWriterUntilTheKernelHasItsSize(t *testing.T) {
	for name, tell := range map[string]func(m *mount, n *nodes.Node) (nodes.Info, error){
		"by fstat": func(m *mount, n *nodes.Node) (nodes.Info, error) { return m.ns.GetAttr(m.ctx, n) },
		"by name":  func(m *mount, _ *nodes.Node) (nodes.Info, error) { return m.ns.Lookup(m.ctx, m.node(""), "log") },
	} {
		inSubWorld(t, name, func(w *world) {
			w.put("log", "one\n")
			m := w.mount()
			n := m.open("log", os.O_RDONLY).node()
			w.put("log", "one\ntheirs\n")
			<-m.ns.Reader.Check(n)
			w.fails(m.ns.Files.Open(m.ctx, 1000, n, openfile.Access{Write: true}, 1), nodes.ErrStale)
			info, err := tell(m, n)
			w.want(err == nil && info.ID == n.ID() && info.Size == 11, "got %+v and %v", info, err)
			w.ok(m.ns.Files.Open(m.ctx, 1001, n, openfile.Access{Write: true}, 1))
		})
	}
}

func TestOpenFileNeverFollowsAReplacement(t *testing.T) {
	for name, replacement := range map[string]string{"longer": "ONE\ntwo\n", "as long": "ONE\n", "shorter": "on"} {
		inSubWorld(t, name, func(w *world) {
			w.put("log", "one\n")
			m := w.mount()
			f := m.open("log", os.O_RDONLY)
			w.put("log", replacement)
			time.Sleep(ttl + time.Second)
			info, err := m.ns.GetAttr(m.ctx, f.node())
			w.want(err == nil && info.Size == 4, "fstat gives the size %d and %v", info.Size, err)
			w.fails(errOf(f.readAll()), nodes.ErrStale)
			m.reads("log", replacement)
		})
	}
}

func TestRacingDirectoryRenamesDoNotMergeTrees(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		w.fill("a/1", "a/2", "b/3", "b/4")
		one, two := w.mount(), w.mount()
		gate := make(chan struct{})
		w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
			if r.Method == buckettest.Move || r.Method == buckettest.RenameFolder {
				return buckettest.Fate{HoldBefore: gate}
			}
			return buckettest.Fate{}
		})
		first := begin(func() error { return one.rename("a", "new") })
		second := begin(func() error { return two.rename("b", "new") })
		time.Sleep(time.Minute) // longer than a lock lives unless it is renewed
		close(gate)
		firstErr, secondErr := first(), second()
		if firstErr == nil {
			w.fails(secondErr, bucket.ErrNotEmpty)
			w.holdsOnly("b/3", "b/4", "new/1", "new/2")
		} else {
			w.ok(secondErr)
			w.holdsOnly("a/1", "a/2", "new/3", "new/4")
		}
	})
}

func TestRacingRenamesOfOneDirectoryDoNotSplitIt(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("a/1", "a/2")
		one, two := w.mount(), w.mount()
		gate, held := make(chan struct{}), false
		w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
			if r.Method != buckettest.Move || held {
				return buckettest.Fate{}
			}
			held = true
			return buckettest.Fate{HoldBefore: gate}
		})
		first := begin(func() error { return one.rename("a", "x") })
		second := begin(func() error { return two.rename("a", "y") })
		close(gate)
		w.ok(first())
		w.fails(second(), bucket.ErrNotFound)
		w.holdsOnly("x/1", "x/2")
	})
}

func TestSlowRenameKeepsALockWhoseRenewalChangesItsVersion(t *testing.T) {
	inWorld(t, func(w *world) {
		w.bucket.Plain = true
		w.fill("a/", "a/1")
		m := w.mount()
		gate := make(chan struct{})
		w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
			if r.Method == buckettest.Put && r.Name == "b/1" {
				return buckettest.Fate{HoldBefore: gate}
			}
			return buckettest.Fate{}
		})
		renamed := begin(func() error { return m.rename("a", "b") })
		time.Sleep(time.Minute + time.Second)
		close(gate)
		w.ok(renamed())
		w.holdsOnly("b/", "b/1")
	})
}

func TestReaderOutlivesAPatchThatReplacesItsVersion(t *testing.T) {
	inWorld(t, func(w *world) {
		w.bucket.Plain = true
		w.bucket.Store("f", []byte("content"))
		m := w.mount()
		f := m.open("f", os.O_RDONLY)
		w.always(buckettest.Put, buckettest.Fate{After: time.Second})
		touched := begin(func() error { return m.ns.SetAttr(m.ctx, f.node(), new(int64(1)), format.NoOwner, 1) })
		synctest.Wait()
		m.readsOpen(f, "content")
		w.ok(touched())
	})
}

func TestRenameTakesOverTheLockOfADeadMount(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("a/1")
		dead, live := w.mount(), w.mount()
		w.always(buckettest.Delete, buckettest.Fate{Err: bucket.ErrUnavailable})
		w.ok(dead.rename("a", "b"))
		w.want(len(w.bucket.Names()) == 2, "the lock was not left: %q", w.bucket.Names())
		w.bucket.SetRule(nil)
		w.ok(live.rename("b", "a"))
		w.holdsOnly("a/1")
	})
}

func TestShellRedirectionMakesOneObjectWithOneWrite(t *testing.T) {
	for name, c := range map[string]struct {
		data string
		use  func(m *mount, f *file) error
	}{
		"> new":        {"", func(*mount, *file) error { return nil }},
		"echo x > new": {"x\n", func(_ *mount, f *file) error { return f.append("x\n") }},
		"touch new": {"", func(m *mount, f *file) error {
			return m.ns.SetAttr(m.ctx, f.node(), new(int64(1)), format.NoOwner, f.process())
		}},
	} {
		inSubWorld(t, name, func(w *world) {
			m := w.mount()
			f := m.open("new", overwrite)
			w.bucket.Take()
			// The shell closes the descriptor that it has just copied with dup2.
			w.ok(m.ns.Files.Flush(f.node(), f.process(), func() bool { return true }))
			w.ok(errors.Join(c.use(m, f), f.close()))
			requests := w.bucket.Take()
			w.want(len(requests) == 1 && requests[0].Method == buckettest.Put, "it cost %v", requests)
			w.holds("new", c.data)
		})
	}
}

func TestUnlinkAndRenameActOnWhatAnotherClientHasPutThere(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("a", "b", "c")
		m := w.mount()
		m.lists("", "a", "b", "c")
		w.put("a", "new a")
		w.put("b", "new b")
		w.ok(m.remove("a"))
		w.ok(m.rename("b", "c"))
		w.holdsOnly("c")
		m.reads("c", "new b")
	})
}

func TestRmdirRevealsWhatAnotherClientHasPutInItsWay(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		m := w.mount(func(s *settings) { s.caches.ListTTL = ttl })
		w.ok(m.mkdir("d"))
		m.lists("d")
		w.fill("d/theirs")
		w.fails(m.remove("d"), bucket.ErrNotEmpty)
		m.lists("d", "theirs")
	})
}

func TestBucketIsAttachedOnceWhenLookupsRace(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("f")
		m := w.mount(func(s *settings) { s.Bucket = "" })
		release := w.hold(buckettest.Layout)
		ids, waits := make([]nodes.ID, 8), []func() error{}
		for i := range ids {
			waits = append(waits, begin(func() error {
				info, err := m.tryStat("data")
				ids[i] = info.ID
				return err
			}))
		}
		release()
		for _, wait := range waits {
			w.ok(wait())
		}
		attached := buckettest.Count(w.bucket.Take(), buckettest.Layout)
		w.want(attached == 1 && len(slices.Compact(ids)) == 1, "%d attachments gave the nodes %v", attached, ids)
		m.reads("data/f", "f")
	})
}
