package namespace

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// killAt runs a call, and replaces the server at its step-th moment: before or after the effect of one of its requests.
func (m *mount) killAt(step int, call func() error) (killed bool, err error) {
	gate, seen := make(chan struct{}), 0
	m.bucket.SetRule(func(buckettest.Request) (fate buckettest.Fate) {
		seen += 2
		switch {
		case seen == step+1:
			fate.HoldAfter = gate
		case seen > step+1:
			fate.HoldBefore = gate
		}
		return fate
	})
	wait := begin(call)
	m.bucket.SetRule(nil)
	if seen > step {
		dead := m.ns
		m.crash()
		dead.opts.Spooler.Close()
		dead.stop()
	}
	close(gate)
	return seen > step, wait()
}

func TestFailureAtEveryStepOfAChangeToOpenFiles(t *testing.T) {
	files := []string{"d/a", "d/b", "d/sub/c"}
	for name, c := range map[string]struct {
		call func(m *mount) error
		left map[string]string
	}{
		"unlink":           {func(m *mount) error { return m.remove("d/a") }, map[string]string{"d/b": "d/b", "d/sub/c": "d/sub/c"}},
		"rename":           {func(m *mount) error { return m.rename("d/a", "d/z") }, map[string]string{"d/z": "d/a", "d/b": "d/b", "d/sub/c": "d/sub/c"}},
		"rename over":      {func(m *mount) error { return m.rename("d/a", "d/b") }, map[string]string{"d/b": "d/a", "d/sub/c": "d/sub/c"}},
		"directory rename": {func(m *mount) error { return m.rename("d", "e") }, map[string]string{"e/a": "d/a", "e/b": "d/b", "e/sub/c": "d/sub/c"}},
	} {
		for _, layout := range []gcs.Layout{{}, {Hierarchical: true}, {Hierarchical: true, Zonal: true}} {
			for step, killed := 0, true; killed && !t.Failed(); step++ {
				inSubWorld(t, fmt.Sprintf("%s/%+v/%d", name, layout, step), func(w *world) {
					w.bucket.Hierarchical, w.bucket.Zonal = layout.Hierarchical, layout.Zonal
					w.fill(files...)
					if !layout.Hierarchical {
						w.put("d/", "")
					}
					m := w.mount(supervised)
					var readers []*file
					for _, name := range files {
						readers = append(readers, m.open(name, os.O_RDONLY))
					}
					var err error
					began := time.Now()
					killed, err = m.killAt(step, func() error { return c.call(m) })
					w.ok(err)
					w.want(time.Since(began) < 10*time.Second, "the next server has waited for the dead one's lock")
					for i, reader := range readers {
						m.readsOpen(reader, files[i])
						w.ok(reader.close())
					}
					for name, data := range c.left {
						m.reads(name, data)
					}
					synctest.Wait()
					stored := slices.DeleteFunc(w.bucket.Names(), func(name string) bool { return strings.HasSuffix(name, "/") })
					w.want(len(stored) == len(c.left), "the bucket holds %q", stored)
				})
			}
		}
	}
}

// The kernel keeps a file's locks by its node.
func TestOpenFileKeepsItsNodeThroughADeath(t *testing.T) {
	for _, stored := range []string{"", "stored"} {
		for _, written := range []string{"", "1234"} {
			across(t, func(m *mount, restart func()) {
				if stored != "" {
					m.put("pid", stored)
				}
				holder := m.create("pid", written)
				restart()
				time.Sleep(2 * ttl)
				other := m.open("pid", os.O_RDWR|os.O_CREATE)
				m.want(other.id == holder.id, "with %q stored and %q written, the name has a new node", stored, written)
				if written == "" {
					m.ok(holder.close())
				} else {
					m.readsOpen(other, stored)
					m.fails(m.rename("pid", "published"), openfile.ErrLost)
					m.fails(holder.close(), openfile.ErrLost)
				}
				m.ok(other.writeAt("second", 0))
				m.ok(other.close())
				m.holds("pid", "second")
			}, deaths)
		}
	}
}

func TestFileWhoseCommitLandedAsItsServerDiedKeepsItsNode(t *testing.T) {
	inWorld(t, func(w *world) {
		w.put("f", "old")
		m := w.mount(supervised)
		f, reader := m.create("f", "newer"), m.open("f", os.O_RDONLY)
		_, _ = m.killAt(1, f.sync)
		w.fails(errOf(reader.readAll()), nodes.ErrStale)
		w.ok(m.writeFile("f", appending, "!"))
		w.holds("f", "newer!")
		w.want(m.stat("f").ID == f.id, "the name has a new node")
	})
}

func TestListingLosesNoNameWhereverItsServerIsReplaced(t *testing.T) {
	want := []string{"a", "b", "c", "d", "x", "y", "z"}
	for before := 1; before < len(want); before++ {
		across(t, func(m *mount, restart func()) {
			m.fill("d/a", "d/b", "d/c", "d/d")
			drafts := []*file{m.create("d/x", "x"), m.create("d/y", "y"), m.create("d/z", "z")}
			d, err := m.openDir("d")
			m.ok(err)
			var got []string
			for len(got) < before {
				names, err := d.read(1)
				m.ok(err)
				got = append(got, names...)
			}
			for _, f := range drafts {
				m.ok(f.close())
			}
			m.dropCaches()
			restart()
			rest, err := d.readRest()
			got = slices.Sorted(slices.Values(append(got, rest...)))
			m.want(err == nil && slices.Equal(got, want), "after %d names, the listing is %q, with %v", before, got, err)
		}, deaths, upgrades)
	}
}

func TestListingThatTheKernelServedGoesOnWithTheNextServer(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("d/a", "d/b", "d/c")
		m := w.mount(supervised, func(s *settings) { s.caches.ListTTL = ttl })
		m.lists("d", "a", "b", "c")
		d, err := m.openDir("d")
		w.ok(err)
		d.position = 2
		w.bucket.Remove("d/a")
		m.crash()
		rest, err := d.readRest()
		w.want(err == nil && slices.Equal(rest, []string{"c"}), "the rest is %q, with %v", rest, err)
	})
}

func TestJournalStaysSmallWhateverItsRecordsHold(t *testing.T) {
	inWorld(t, func(w *world) {
		for i := range 50 {
			w.bucket.StoreAttrs(fmt.Sprint(i), nil, bucket.Attrs{Metadata: map[string]string{"note": noise(i, 7000)}})
		}
		m := w.mount(supervised, func(s *settings) { s.caches.Xattrs = true })
		for range 40 {
			w.ok(errOf(m.list("")))
			_, content := m.currentJournal()
			w.want(len(content) < 6*mib, "350 kB of metadata take %d bytes", len(content))
		}
	})
}

func TestCopyCannotBeginOnceAHandoverIsAgreed(t *testing.T) {
	inWorld(t, func(w *world) {
		w.put("from", noise(0, 3*mib))
		m := w.mount(supervised)
		from, to := m.open("from", os.O_RDONLY), m.open("to", overwrite)
		release := w.hold(buckettest.Stat)
		copied := begin(func() error { return errOf(m.ns.Files.Copy(m.ctx, from.node(), to.node(), 0, 3*mib, to.process())) })
		w.ok(errOf(m.ns.Files.PrepareHandover()))
		release()
		w.fails(copied(), errors.ErrUnsupported) // so the kernel reads and writes it
		m.ns.HandOver()
		m.startServer()
		w.ok(errors.Join(to.append("written"), to.close()))
		w.holds("to", "written")
	})
}

// atEveryKill runs a test for each moment at which killAt can replace the server.
func atEveryKill(t *testing.T, test func(m *mount, killDuring func(call func() error) error)) {
	for _, hierarchical := range []bool{false, true} {
		for step, killed := 0, true; killed && !t.Failed(); step++ {
			inSubWorld(t, fmt.Sprint(hierarchical, step), func(w *world) {
				w.bucket.Hierarchical = hierarchical
				m := w.mount(supervised)
				test(m, func(call func() error) (err error) {
					killed, err = m.killAt(step, call)
					return err
				})
			})
		}
	}
}

func TestCreatorOfALockFileWinsWhereverItsServerDies(t *testing.T) {
	atEveryKill(t, func(m *mount, killDuring func(func() error) error) {
		m.lacks("job.lock")
		var f *file
		err := killDuring(func() (err error) {
			f, err = m.tryOpen("job.lock", exclusive)
			return err
		})
		if errors.Is(err, context.Canceled) { // the kill came in the lookup, which this kernel does not resend
			return
		}
		m.ok(err)
		m.ok(errors.Join(f.append("pid"), f.close()))
		m.holds("job.lock", "pid")
	})
}

func TestLostFileGoesBackToItsObjectUnderARenamedDirectory(t *testing.T) {
	atEveryKill(t, func(m *mount, killDuring func(func() error) error) {
		m.put("d/log", "stored")
		m.lacks("e")
		m.ok(m.open("d/log", appending).append(" and more"))
		id := m.stat("d/log").ID
		lost := false
		m.ok(killDuring(func() error {
			before := m.server()
			err := m.rename("d", "e")
			lost = m.server() != before
			return err
		}))
		m.reads("e/log", map[bool]string{true: "stored", false: "stored and more"}[lost])
		m.want(m.stat("e/log").ID == id, "the file has a new node")
	})
}

func TestKernelHearsOfARenameThatTheNextServerFinished(t *testing.T) {
	inWorld(t, func(w *world) {
		w.bucket.StoreAttrs("a", nil, bucket.Attrs{Metadata: map[string]string{format.KeyMtime: format.MtimeText(1)}})
		m := w.mount(supervised)
		root, dead := m.node(""), m.ns
		m.stat("a")
		_, _ = m.killAt(1, func() error { return dead.Rename(m.ctx, 1000, root, "a", root, "b", true) })
		synctest.Wait()
		m.lacks("a")
	})
}

func TestResumedDirectoryRenameDoesNotWaitForThoseThatWaitForIt(t *testing.T) {
	for try := range 8 { // the order of the locks' names is random
		inSubWorld(t, fmt.Sprint(try), func(w *world) {
			w.fill("d/sub/f")
			m, other := w.mount(supervised), w.mount()
			other.stat("d/sub")
			release := w.hold(buckettest.Move)
			first := begin(func() error { return m.rename("d", "e") })
			second := begin(func() error { return other.rename("d/sub", "f") })
			dead := m.ns
			m.crash()
			dead.opts.Spooler.Close()
			dead.stop()
			release()
			w.ok(first())
			w.fails(second(), bucket.ErrNotFound)
			w.holdsOnly("e/sub/f")
		})
	}
}

func TestLostFileIsNotPublishedByAWriterThatChangesNothing(t *testing.T) {
	across(t, func(m *mount, restart func()) {
		f := m.create("checkpoint", "weights")
		restart()
		m.ok(m.open("checkpoint", os.O_RDWR).close())
		m.fails(f.close(), openfile.ErrLost)
		m.holdsOnly()
		m.lacks("checkpoint")
	}, deaths)
}

func TestLostFileLeavesWithItsLastCloseWhileTheBucketIsSlow(t *testing.T) {
	across(t, func(m *mount, restart func()) {
		f := m.create("checkpoint", "weights")
		first := true
		m.bucket.SetRule(func(r buckettest.Request) (fate buckettest.Fate) {
			if r.Method == buckettest.Stat && first { // the next server's, which asks what the file goes back to
				first, fate.Before = false, time.Hour
			}
			return fate
		})
		restart()
		m.fails(f.close(), openfile.ErrLost)
		m.lacks("checkpoint")
	}, deaths)
}
