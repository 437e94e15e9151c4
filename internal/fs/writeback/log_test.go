package writeback

import (
	"context"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/privatedir"
	"github.com/cistern-fs/cistern/internal/data/rescue"
)

// leave ends a mount with three changes that wait, and returns the queue's directory.
func (w *world) leave() string {
	w.bucket.Store("old", []byte("1"))
	w.outage()
	w.write("new", "content")
	w.write("done", "")
	w.remove("old")
	w.q.Close()
	w.recovery()
	return w.q.dir.path
}

func TestPowerLossLeavesTheStartOfTheLog(t *testing.T) {
	var length int64
	allowed := [][]string{{"old"}, {"new", "old"}, {"done", "new", "old"}, {"done", "new"}}
	for cut := int64(0); cut <= length; cut += 37 {
		inWorld(t, func(w *world) {
			log := filepath.Join(w.leave(), logName)
			info, err := os.Stat(log)
			w.ok(err)
			length = info.Size()
			w.ok(os.Truncate(log, min(cut, length)))
			w.mount()
			w.wantEmpty()
			w.want(slices.ContainsFunc(allowed, func(names []string) bool { return slices.Equal(names, w.bucket.Names()) }), "stored %q", w.bucket.Names())
		})
	}
}

func TestDamagedContentIsNeverStored(t *testing.T) {
	for title, damage := range map[string]func(path string) error{
		"missing": os.Remove,
		"cut":     func(path string) error { return os.Truncate(path, 3) },
		"zeros":   func(path string) error { return os.WriteFile(path, make([]byte, len("content")), 0o600) },
	} {
		t.Run(title, func(t *testing.T) {
			inWorld(t, func(w *world) {
				w.ok(damage(filepath.Join(w.leave(), dataName, "1")))
				w.mount()
				r := w.flush(KeepHeld)
				w.want(len(r.Failures) == 1 && strings.Contains(r.Failures[0].Reason, "damaged") && r.Held == 2, "the report is %+v", r)
				w.holds("old", "1")
			})
		})
	}
}

func TestFilesBehindADamagedLineAreRescued(t *testing.T) {
	inWorld(t, func(w *world) {
		log := filepath.Join(w.leave(), logName)
		text, err := os.ReadFile(log)
		w.ok(err)
		text[20] ^= 1
		w.ok(os.WriteFile(log, text, 0o600))
		w.mount()
		w.wantEmpty()
		w.holds("old", "1")
		kept, err := rescue.Dir(w.opts.TempDir).List()
		w.want(len(kept) == 1 && err == nil, "rescued: %v, %v", kept, err)
	})
}

func TestSmallFilesShareDataFiles(t *testing.T) {
	inWorld(t, func(w *world) {
		const files, size = 20, maxCopied / 10
		content := func(i int) string { return strings.Repeat(string(rune('a'+i)), size) }
		w.outage()
		for i := range files {
			w.write(strconv.Itoa(i), content(i))
		}
		w.extend("3", "3", "tail")
		w.remount()
		onDisk, err := os.ReadDir(w.q.files.dir)
		w.want(len(onDisk) == 3 && err == nil, "%d data files, %v", len(onDisk), err)
		w.want(w.read("3") == content(3)+"tail" && w.read("14") == content(14), "a file reads wrongly")
		w.recovery()
		w.wantEmpty()
		w.want(string(w.bucket.Data("3")) == content(3)+"tail" && string(w.bucket.Data("19")) == content(19), "a file is stored wrongly")
	})
}

func TestTwoMountsNeverShareAQueue(t *testing.T) {
	inWorld(t, func(w *world) {
		left := w.leave()
		w.outage()
		w.opts.Place.Dir = "elsewhere/"
		w.mount()
		w.want(w.q.dir.path != left, "a mount of another directory has taken the queue")
		listed, err := ListLeft(w.opts.TempDir)
		w.want(len(listed) == 1 && listed[0].Changes == 3 && err == nil, "listed %+v, %v", listed, err)

		w.opts.Place.Dir = ""
		w.mount()
		w.want(w.q.dir.path == left && w.read("new") == "content", "the next mount has not taken the queue")
		w.mount()
		w.want(w.q.dir.path != left && w.q.Status().Changes == 0, "two mounts have one queue")
		w.fails(DropLeft(w.opts.TempDir, filepath.Base(left)), ErrInUse)
	})
}

func TestSupervisorKeepsItsQueueBetweenServers(t *testing.T) {
	inWorld(t, func(w *world) {
		left := w.leave()
		w.opts.Supervisor = 0
		w.mount()
		w.want(w.q.dir.path != left, "another mount has taken the queue")
		w.opts.Inherit, w.opts.Supervisor = filepath.Base(left), os.Getpid()
		w.mount()
		w.sync()
		w.holds("done", "", "new", "content")
	}, func(w *world) { w.opts.Supervisor = os.Getpid() })
}

func TestNextServerDoesNotWaitForOneThatIsStuck(t *testing.T) {
	opts := Options{TempDir: t.TempDir(), Supervisor: os.Getpid(), Log: slog.New(slog.DiscardHandler)}
	stuck, err := claimDir(t.Context(), opts) // not under synctest, since a goroutine waits in the kernel
	if err != nil {
		t.Fatal(err)
	}
	defer stuck.release()
	opts.Inherit = filepath.Base(stuck.path)
	next, err := claimDir(t.Context(), opts)
	if err != nil || next.path != stuck.path {
		t.Fatalf("the next server has %+v, %v", next, err)
	}
	next.release()
}

func TestLeftQueueCanBeSentWithoutAMount(t *testing.T) {
	inWorld(t, func(w *world) {
		left := w.leave()
		w.opts.Inherit = filepath.Base(left)
		r, err := SendLeft(w.Context(), w.opts, KeepHeld, func(context.Context, Place) (bucket.Bucket, error) {
			return w.bucket.Open(w.bucket, "data", ""), nil
		})
		w.want(len(r.Failures) == 0 && err == nil, "%+v, %v", r, err)
		w.holds("done", "", "new", "content")
		_, err = os.Stat(left)
		w.fails(err, fs.ErrNotExist)
	})
}

func TestLaterFormatIsLeftAlone(t *testing.T) {
	inWorld(t, func(w *world) {
		w.ok(os.WriteFile(filepath.Join(w.leave(), headerName), []byte(`{"format":2,"bucket":"data"}`), 0o600))
		_, err := Open(w.Context(), w.bucket.Open(w.bucket, "data", ""), w.opts)
		w.want(err != nil && strings.Contains(err.Error(), "later release"), "got %v", err)
	})
}

func TestLogDoesNotGrowWithChangesThatAreGone(t *testing.T) {
	inWorld(t, func(w *world) {
		w.outage()
		w.write("kept", "content")
		note := strings.Repeat("x", 4<<10)
		for range 3 * minCompaction / len(note) {
			w.annotate("kept", note)
		}
		w.want(w.q.log.size <= minCompaction+8<<10, "the log has %d bytes", w.q.log.size)
		w.recovery()
		w.remount()
		w.sync()
		w.holds("kept", "content")
	})
}

// The sample has every kind of entry. Later releases must send it as this one does.
func TestFormat1IsSent(t *testing.T) {
	inWorld(t, func(w *world) {
		w.q.Close()
		w.bucket.Store("old", []byte("old"))
		w.bucket.Store("log", []byte("one\n"))
		w.bucket.Store("from", []byte("moved"))
		w.ok(os.CopyFS(filepath.Join(privatedir.Path(w.opts.TempDir, queuesDir), "sample"), os.DirFS("testdata/v1")))
		w.mount()
		w.wantEmpty()
		w.holds("d/", "", "d/new", "content", "done", "", "log", "one\ntwo\n", "to", "moved")
		w.want(w.bucket.Object("to").Metadata["note"] == "x" && w.bucket.Object("d/new").Metadata["note"] == "y", "attributes are lost")
	})
}
