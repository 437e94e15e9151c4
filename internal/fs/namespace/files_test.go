package namespace

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/data/rescue"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func (m *mount) rescued() (contents []string) {
	m.Helper()
	files, err := rescue.Dir(m.tempDir).List()
	m.ok(err)
	for _, f := range files {
		data, err := os.ReadFile(f.Path)
		m.ok(err)
		contents = append(contents, string(data))
	}
	return contents
}

func TestOnlyTheCloseOfAProcessThatWroteCommits(t *testing.T) {
	inWorld(t, func(w *world) {
		w.put("f", "old")
		m := w.mount()
		never := func() bool { return false }
		f := m.open("f", overwrite)
		w.ok(m.ns.Files.Flush(f.node(), f.process()+1, never))
		w.ok(f.append("new"))
		w.ok(m.ns.Files.Flush(f.node(), f.process()+1, never))
		w.holds("f", "old")
		m.reads("f", "new")
		w.ok(m.ns.Files.Flush(f.node(), f.process(), never))
		w.holds("f", "new")
	})
}

func TestFailedCommitCanBeTriedAgain(t *testing.T) {
	for name, fate := range map[string]buckettest.Fate{"refused": {Err: bucket.ErrUnavailable}, "landed unseen": {LoseReply: true}} {
		inSubWorld(t, name, func(w *world) {
			m := w.mount()
			f := m.create("f", "one ")
			w.always(buckettest.Put, fate)
			w.fails(f.sync(), bucket.ErrUnavailable)
			w.bucket.SetRule(nil)
			w.ok(m.writeFile("f", appending, "two"))
			w.ok(f.close())
			w.holds("f", "one two")
			w.want(len(m.rescued()) == 0, "%q is still kept for rescue", m.rescued())
		})
	}
}

func TestChangesThatCannotBeStoredAreRescuedAndNoLongerShown(t *testing.T) {
	inWorld(t, func(w *world) {
		w.put("f", "old")
		m := w.mount()
		f := m.create("f", "newer")
		reader := m.open("f", os.O_RDONLY)
		w.always(buckettest.Put, buckettest.Fate{Err: bucket.ErrPermission})
		w.fails(f.close(), bucket.ErrPermission)
		w.fails(errOf(reader.readAll()), nodes.ErrStale)
		size := m.ns.Nodes.Describe(reader.node()).Size
		w.want(size == int64(len("newer")), "a reader of the dropped changes would find their end at %d", size)
		m.reads("f", "old")
		w.want(slices.Equal(m.rescued(), []string{"newer"}), "rescued %q", m.rescued())
	})
}

func TestFailedCloseShowsTheObjectBeforeItsReleaseArrives(t *testing.T) {
	inWorld(t, func(w *world) {
		w.put("f", "old")
		m := w.mount()
		f := m.create("f", "newer")
		w.always(buckettest.Put, buckettest.Fate{Err: bucket.ErrPermission})
		w.fails(m.ns.Files.Flush(f.node(), f.process(), func() bool { return false }), bucket.ErrPermission)
		m.reads("f", "old")
		w.bucket.SetRule(nil)
		w.ok(f.sync()) // A copy of the descriptor can still try again.
		w.holds("f", "newer")
		synctest.Wait()
		m.reads("f", "newer")
	})
}

func TestTruncationCommitsNoByteThatWasDamagedInTransit(t *testing.T) {
	inWorld(t, func(w *world) {
		data := noise(1, 3*mib)
		w.put("f", data)
		m := w.mount()
		damaged := false
		w.bucket.SetRule(func(r buckettest.Request) (fate buckettest.Fate) {
			fate.FlipByte = r.Method == buckettest.Read && r.Offset == 0 && !damaged
			damaged = damaged || fate.FlipByte
			return fate
		})
		w.ok(m.ns.Files.TruncateByName(m.ctx, m.node("f"), 2*mib, 1))
		w.want(damaged, "nothing was downloaded")
		w.holds("f", data[:2*mib])
	})
}

func TestUnlinkedFileServesItsDescriptorsAndIsNeverCommitted(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		w.put("f", "old")
		m := w.mount()
		f := m.open("f", appending)
		w.ok(m.remove("f"))
		m.lacks("f")
		w.ok(f.append(" more"))
		m.readsOpen(f, "old more")
		w.want(m.ns.Nodes.Describe(f.node()).Unlinked, "it still counts a link")
		w.ok(f.close())
		w.holdsOnly()
	})
}

func TestFileRenamedBeforeItsFirstCommitReplacesItsTargetThen(t *testing.T) {
	inWorld(t, func(w *world) {
		w.put("f", "old")
		m := w.mount()
		f := m.create("tmp", "new")
		w.ok(m.rename("tmp", "f"))
		m.lists("", "f")
		w.holds("f", "old")
		w.ok(f.close())
		w.holds("f", "new")
		w.holdsOnly("f")
	})
}

func TestOnlyAppendersAreCommittedPeriodically(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.mount(func(s *settings) { s.CommitInterval = time.Second })
		m.create("half", "x")
		w.ok(m.open("log", appending).append("line"))
		time.Sleep(2 * time.Second)
		w.holdsOnly("log")
		w.holds("log", "line")
	})
}

func TestStopCommitsWholeFilesAndKeepsTheRestOnDisk(t *testing.T) {
	inWorld(t, func(w *world) {
		w.put("mapped", "old")
		m := w.mount()
		m.create("half", "first half")
		w.ok(m.open("log", appending).append("line"))
		mapped := m.open("mapped", os.O_RDWR)
		w.ok(m.ns.Files.WriteBack(m.ctx, mapped.node(), []byte("new"), 0, mapped.process()))
		m.ns.Files.Preserve()
		w.want(len(m.rescued()) == 3, "before any request, only %q are safe", m.rescued())
		m.ns.Files.FetchMapped(m.ctx)
		m.ns.Files.SyncWhole()
		m.ns.Files.ReleaseAll()
		m.ns.Close()
		w.holdsOnly("log", "mapped")
		w.holds("mapped", "new")
		w.want(slices.Equal(m.rescued(), []string{"first half"}), "rescued %q", m.rescued())
	})
}

func TestStrongConsistencyAsksAtEveryOpen(t *testing.T) {
	inWorld(t, func(w *world) {
		w.put("f", "old")
		m := w.mount(func(s *settings) { s.CheckAtOpen = true })
		m.reads("f", "old")
		w.put("f", "newer")
		m.reads("f", "newer")
	})
}

func TestOwnersAndExtendedAttributesReachAnotherMount(t *testing.T) {
	inWorld(t, func(w *world) {
		keep := func(s *settings) { s.caches.Owners, s.caches.Xattrs = true, true }
		w.fill("stored", "implicit/f")
		m := w.mount(keep)
		draft := m.create("draft", "x")
		names := []string{"stored", "draft", "implicit"}
		for _, name := range names {
			n := m.node(name)
			w.ok(m.ns.SetAttr(m.ctx, n, nil, format.Owner{Mode: 0o700, UID: 5, GID: -1}, 1))
			w.ok(m.ns.SetXattr(m.ctx, n, "kept", name, 1))
			w.ok(m.ns.SetXattr(m.ctx, n, "dropped", "x", 1))
			w.ok(m.ns.RemoveXattr(m.ctx, n, "dropped", 1))
			w.fails(m.ns.RemoveXattr(m.ctx, n, "dropped", 1), ErrNoAttribute)
			w.fails(m.ns.SetXattr(m.ctx, n, format.KeyMtime, "x", 1), format.ErrBadName)
			w.fails(m.ns.SetXattr(m.ctx, n, "huge", strings.Repeat("x", maxXattrBytes(nil)), 1), ErrTooMuch)
		}
		w.ok(draft.close())
		other := w.mount(keep)
		for _, name := range names {
			info, n := other.stat(name), other.node(name)
			value, _ := other.ns.Xattr(n, "kept")
			w.want(info.Mode == 0o700 && info.UID == 5, "%s is %+v", name, info)
			w.want(value == name && len(other.ns.Xattrs(n)) == 1, "%s has %q, and keeps %q", name, other.ns.Xattrs(n), value)
		}
	})
}

func TestEditIsNotFailedByThisMountsMoveOfItsFile(t *testing.T) {
	for name, move := range map[string]func(m *mount) error{
		"rename of the file":      func(m *mount) error { return m.rename("d/f", "d/g") },
		"rename of its directory": func(m *mount) error { return m.rename("d", "e") },
		"unlink":                  func(m *mount) error { return m.remove("d/f") },
	} {
		inSubWorld(t, name, func(w *world) {
			w.put("d/f", "0123456789")
			m := w.mount()
			f := m.open("d/f", os.O_RDWR)
			// A part of an object is downloaded twice, and the move comes between the two.
			gate, reads := make(chan struct{}), 0
			w.bucket.SetRule(func(r buckettest.Request) (fate buckettest.Fate) {
				if r.Method == buckettest.Read {
					reads++
				}
				if r.Method == buckettest.Read && reads == 2 {
					fate.HoldBefore = gate
				}
				return fate
			})
			truncated := begin(func() error { return m.ns.Files.Truncate(m.ctx, f.node(), 5, f.process()) })
			moved := begin(func() error { return move(m) })
			close(gate)
			w.ok(moved())
			w.ok(truncated())
			m.readsOpen(f, "01234")
			w.ok(f.close())
		})
	}
}

// A hierarchical bucket keeps versions, so after both renames nothing shows that the file was ever away.
func TestRenameOfADirectoryThereAndBackFailsNoCallInIt(t *testing.T) {
	for name, use := range map[string]func(m *mount, f *file, d *dir) error{
		"read": func(_ *mount, f *file, _ *dir) error { return errOf(f.readAll()) },
		"fstat": func(m *mount, f *file, _ *dir) error {
			<-m.ns.Reader.Check(f.node())
			return errOf(m.ns.GetAttr(m.ctx, f.node()))
		},
		"open": func(m *mount, f *file, _ *dir) error {
			return m.ns.Files.Open(m.ctx, 1000, f.node(), openfile.Access{}, 1)
		},
		"list": func(_ *mount, _ *file, d *dir) error {
			names, err := d.readRest()
			if err == nil && len(names) != 1 {
				return fmt.Errorf("it lists %q", names)
			}
			return err
		},
	} {
		inSubWorld(t, name, func(w *world) {
			w.bucket.Hierarchical = true
			w.fill("d/f")
			m := w.mount(func(s *settings) { s.CheckAtOpen = true })
			f := m.open("d/f", os.O_RDONLY)
			d, err := m.openDir("d")
			w.ok(err)
			// The call's requests arrive while the directory is away, and are answered when it is on its way back.
			away, back := make(chan struct{}), make(chan struct{})
			w.bucket.SetRule(func(buckettest.Request) buckettest.Fate { return buckettest.Fate{HoldBefore: away, HoldAfter: back} })
			used := begin(func() error { return use(m, f, d) })
			w.bucket.SetRule(nil)
			w.ok(m.rename("d", "e"))
			close(away)
			synctest.Wait()
			release := w.hold(buckettest.RenameFolder)
			renamed := begin(func() error { return m.rename("e", "d") })
			close(back)
			synctest.Wait()
			release()
			w.ok(renamed())
			w.ok(used())
			w.want(m.ns.Nodes.View(f.node()).Attached, "the file has lost its name")
			m.readsOpen(f, "d/f")
		})
	}
}
