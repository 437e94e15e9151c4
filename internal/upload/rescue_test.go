package upload

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/buckettest"
	"github.com/cistern-fs/cistern/internal/privatedir"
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
