package upload

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/privatedir"
	"github.com/cistern-fs/cistern/internal/data/rescue"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestRescueDoesNotWaitForACommit(t *testing.T) {
	for name, keep := range map[string]func(*Writer, error){"Rescue": (*Writer).Rescue, "Preserve": (*Writer).Preserve} {
		inSubWorld(t, name, func(w *world) {
			f, content := w.reach(dirty)
			w.always(buckettest.Fate{Before: time.Hour}, buckettest.Put)
			committed := make(chan error)
			go func() { committed <- f.commit() }()
			synctest.Wait()
			start := time.Now()
			keep(f.Writer, io.EOF)
			kept, data := w.onlyRescued()
			if time.Since(start) > 0 || !bytes.Equal(data, content) || !kept.InUse || kept.Bucket != "data" || kept.Object != "f" || kept.Reason != "EOF" {
				w.Errorf("kept %+v after %v", kept, time.Since(start))
			}
			w.ok(<-committed)
			keep(f.Writer, io.EOF)
			if len(w.rescued()) > 0 {
				w.Error("a copy of what was stored is still kept")
			}
		})
	}
}

func TestRefusedContentIsKeptBeforeTheCleanUp(t *testing.T) {
	inWorld(t, func(w *world) {
		f, _ := w.change(routes[2], bucket.Attrs{})
		w.bucket.Remove("f")
		w.always(buckettest.Fate{Before: time.Hour}, buckettest.Delete)
		committed := make(chan error)
		go func() { committed <- f.commit() }()
		synctest.Wait()
		w.onlyRescued()
		w.fails(<-committed, bucket.ErrPrecondition)
	})
}

func TestLaterMountRemovesOnlyDeadSpoolFiles(t *testing.T) {
	inWorld(t, func(w *world) {
		lostFile, content := w.reach(dirty)
		lostFile.Lose(io.EOF)
		kept, _ := w.onlyRescued()
		// A mount that was killed leaves both names.
		w.ok(os.Link(kept.Path, filepath.Join(privatedir.Path(string(w.dir), spoolDir), "dead")))
		live, _ := w.reach(dirty)
		old := time.Now().Add(-1000 * time.Hour)
		w.ok(os.Chtimes(kept.Path, old, old))
		w.ok(os.Chtimes(live.spool.Name(), old, old))

		later := New(w.spooler.opts)
		w.ok(later.Prepare())
		later.Close()
		_, err := os.Stat(live.spool.Name())
		w.ok(err)
		if _, data := w.onlyRescued(); !bytes.Equal(data, content) || w.spoolFiles() != 1 {
			w.Errorf("kept %q, and %d spool files", data, w.spoolFiles())
		}
	})
}

func TestRecordFollowsAFileThatChangesAfterItsRescue(t *testing.T) {
	inSubWorld(t, "its start is streamed away", func(w *world) {
		w.spooler.opts.MaxBytes = 2 * mib
		f, _ := w.reach(dirty)
		f.Preserve(io.EOF)
		f.append(noise(20, 3*mib))
		kept, data := w.onlyRescued()
		if !kept.StartLost || kept.Offset == 0 || !bytes.Equal(data[kept.Offset:], noise(0, 20+3*mib)[kept.Offset:]) {
			w.Errorf("kept %+v", kept)
		}
	})
	inSubWorld(t, "its start is rewritten", func(w *world) {
		f, _ := w.change(routes[2], bucket.Attrs{})
		f.Preserve(io.EOF)
		if kept, _ := w.onlyRescued(); kept.Offset != minAppend {
			w.Errorf("kept %+v", kept)
		}
		w.ok(f.WriteAt(w.Context(), []byte("x"), 0))
		if kept, _ := w.onlyRescued(); kept.Offset != 0 {
			w.Errorf("kept %+v", kept)
		}
	})
}

// crash takes the lock off a file's spool file, as the death of its process would.
func (f *testFile) crash() { f.world.ok(unix.Flock(int(f.spool.Fd()), unix.LOCK_UN)) }

func (w *world) recover(minAge time.Duration) []rescue.File {
	w.Helper()
	files, err := w.dir.Recover(minAge)
	w.ok(err)
	return files
}

func TestCrashLeavesChangesToBeRescued(t *testing.T) {
	for _, r := range routes {
		inSubWorld(t, r.name, func(w *world) {
			f, content := w.change(r, bucket.Attrs{})
			if len(w.recover(0)) > 0 {
				w.Fatal("a living mount's file was taken")
			}
			f.crash()
			w.ok(w.spooler.Prepare())
			kept, data := w.onlyRescued()
			if !kept.Incomplete || kept.Bucket != "data" || kept.Object != "f" || kept.Replaces != f.Stored().VersionID ||
				!bytes.Equal(data[kept.Offset:], content[kept.Offset:]) || w.spoolFiles() != 0 {
				w.Fatalf("kept %+v", kept)
			}
			_, err := w.spooler.Resend(w.Context(), Resend{Name: kept.Name, Attach: func(context.Context, string) (bucket.Bucket, error) { return w.remote, nil }})
			w.ok(err)
			w.holds("f", content)
		})
	}
}

func TestWhatACrashLeavesFollowsTheFile(t *testing.T) {
	rename := func(f *testFile, name string) {
		f.setStored(bucket.Stored{Name: name})
		f.NameChanged()
	}
	for name, c := range map[string]struct {
		then func(*testFile)
		want string
	}{
		"renamed":   {func(f *testFile) { rename(f, "g") }, "g"},
		"removed":   {func(f *testFile) { rename(f, "") }, ""},
		"committed": {func(f *testFile) { f.world.ok(f.commit()) }, ""},
		"changed again": {func(f *testFile) {
			f.world.ok(f.commit())
			f.append([]byte("more"))
		}, "a longer name"},
	} {
		inSubWorld(t, name, func(w *world) {
			f := w.create("a longer name", false)
			f.append([]byte("changes"))
			c.then(f)
			f.crash()
			var got rescue.File
			if files := w.recover(0); len(files) > 0 {
				got, _ = w.onlyRescued()
			}
			if got.Object != c.want || got.Incomplete != (c.want != "") || c.want != "" && got.Replaces != f.Stored().VersionID || w.spoolFiles() != 0 {
				w.Errorf("kept %+v, and %d spool files", got, w.spoolFiles())
			}
		})
	}
}

func TestFileThatIsBeingHandedOverIsNoOrphanYet(t *testing.T) {
	inWorld(t, func(w *world) {
		f, content := w.reach(dirty)
		h, err := f.HandOver()
		w.ok(err)
		if len(w.recover(rescue.OrphanAge)) > 0 {
			w.Fatal("it was taken from the next server")
		}
		f.Writer, err = w.spooler.TakeOver(w.remote, f, &h)
		w.ok(err)
		_, err = f.HandOver()
		w.ok(err)
		time.Sleep(2 * rescue.OrphanAge)
		w.recover(rescue.OrphanAge)
		if kept, data := w.onlyRescued(); kept.Object != "f" || !bytes.Equal(data, content) {
			w.Errorf("kept %+v", kept)
		}
	})
}

func TestRescuedFilesCountAgainstTheSpool(t *testing.T) {
	inWorld(t, func(w *world) {
		w.spooler.opts.MaxBytes = 7 * mib
		write := func(name string) error {
			f := w.create(name, false)
			defer f.close()
			return cmp.Or(f.tryAppend(noise(0, 2*mib)), f.commit())
		}
		w.always(forbidden, writes...)
		for _, name := range []string{"a", "b", "c"} {
			w.fails(write(name), bucket.ErrPermission)
		}
		w.bucket.SetRule(nil)
		for range 2 { // also after a remount
			err := write("d")
			if !errors.Is(err, ErrNoSpace) || !strings.Contains(err.Error(), "cistern rescue") || len(w.rescued()) != 3 {
				w.Fatalf("got %v, and kept %+v", err, w.rescued())
			}
			w.spooler = New(w.spooler.opts)
			w.Cleanup(w.spooler.Close)
			w.ok(w.spooler.Prepare())
		}
		w.ok(w.dir.Drop(w.rescued()[0].Name))
		w.ok(write("d"))
	})
}
