package writeback

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestChangesThatHaveNotLeftAreFolded(t *testing.T) {
	inWorld(t, func(w *world) {
		w.write("temp", "1")
		w.annotate("temp", "x")
		w.rename("temp", "final")
		w.write("gone", "2")
		w.remove("gone")
		w.wantSent("Put final")
		w.want(w.bucket.Object("final").Metadata["note"] == "x", "the attribute is lost")
		for i := range 10 {
			w.write("final", strconv.Itoa(i))
			w.extend("final", "final", "+")
		}
		w.wantSent("Put final")
		w.holds("final", "9+")
		w.wantEmpty()
	})
}

func TestChangeThatOthersRelyOnIsNotFolded(t *testing.T) {
	inWorld(t, func(w *world) {
		w.bucket.Store("step1", []byte("1"))
		release := make(chan struct{})
		w.changesMeet(buckettest.Fate{HoldBefore: release}, "first")
		w.write("first", "") // it keeps the others from leaving
		w.write("step2", large())
		w.remove("step1")
		w.write("step3", "3")
		w.remove("step2")
		close(release)
		w.sync()
		got := slices.DeleteFunc(w.sent(), func(r string) bool { return r == "Put first" })
		w.want(slices.Equal(got, []string{"Put step2", "Delete step1", "Put step3", "Delete step2"}), "sent %q", got)
	})
}

func TestChangesOfOneKindTravelTogether(t *testing.T) {
	inWorld(t, func(w *world) {
		for i := range 50 {
			w.write(fmt.Sprintf("d%d/", i), "")
			w.write(fmt.Sprintf("d%d/f", i), "content")
		}
		w.changesMeet(buckettest.Fate{Before: latency})
		start := time.Now()
		w.sync()
		for i := range 50 {
			w.remove(fmt.Sprintf("d%d/f", i))
			w.remove(fmt.Sprintf("d%d/", i))
		}
		w.sync()
		w.want(time.Since(start) <= 4*latency, "200 changes took %v", time.Since(start))
		w.holds()
	})
}

func TestFolderGoesAfterWhatIsInIt(t *testing.T) {
	inWorld(t, func(w *world) {
		w.ok(w.q.CreateFolder(w.Context(), "d/"))
		w.ok(w.q.CreateFolder(w.Context(), "d/e/"))
		w.write("d/e/f", "content")
		_, prefixes := w.list(bucket.Query{Prefix: "d/", Shallow: true})
		w.want(slices.Equal(prefixes, []string{"d/e/"}), "listed %q", prefixes)
		w.sync()
		w.changesMeet(buckettest.Fate{Before: latency}, "d/e/f")
		w.remove("d/e/f")
		w.ok(w.q.DeleteFolder(w.Context(), "d/e/"))
		w.ok(w.q.DeleteFolder(w.Context(), "d/"))
		_, err := w.q.StatFolder(w.Context(), "d/")
		w.fails(err, bucket.ErrNotFound)
		_, prefixes = w.list(bucket.Query{Shallow: true})
		w.want(len(prefixes) == 0, "listed %q", prefixes)
		w.wantEmpty()
		w.want(len(w.bucket.Folders()) == 0 && len(w.flush(KeepHeld).Failures) == 0, "left %q", w.bucket.Folders())
	}, hierarchical)
}

func TestLogThatIsReopenedCostsOneUploadAnInterval(t *testing.T) {
	inWorld(t, func(w *world) {
		w.write("log", "start\n")
		for range 300 {
			pass(200 * time.Millisecond)
			w.extend("log", "log", "line\n")
			files, _ := os.ReadDir(w.q.files.dir)
			w.want(len(files) <= 2, "the queue has %d files", len(files))
		}
		composed := slices.DeleteFunc(w.sent(), func(r string) bool { return r != "Compose log" && r != "Put log" })
		w.want(len(composed) >= 5 && len(composed) <= 6, "a minute took %d uploads", len(composed))
		w.sync()
		w.holds("log", "start\n"+strings.Repeat("line\n", 300))
	}, func(w *world) { w.opts.Interval = 10 * time.Second })
}

func TestSyncOfOneFileLeavesLaterChangesWaiting(t *testing.T) {
	inWorld(t, func(w *world) {
		w.write("d/", "")
		w.write("d/wanted", "1")
		w.write("other", "2")
		w.ok(w.q.Sync(w.Context(), "d/wanted"))
		w.holds("d/", "", "d/wanted", "1")
		pass(quietTime)
		w.holds("d/", "", "d/wanted", "1", "other", "2")
	})
}

// duringUpload runs change while the upload of d/f is on its way.
func (w *world) duringUpload(change func()) {
	release := make(chan struct{})
	w.changesMeet(buckettest.Fate{HoldBefore: release}, "d/f")
	w.write("d/f", "content")
	pass(quietTime)
	change()
	close(release)
	w.wantEmpty()
}

func TestRenameDuringTheUpload(t *testing.T) {
	inWorld(t, func(w *world) {
		w.duringUpload(func() {
			w.rename("d/f", "e/f")
			w.want(w.read("e/f") == "content", "the file cannot be read under its new name")
		})
		w.holds("e/f", "content")
	})
}

func TestFileThatIsRemovedDuringItsUploadStaysAway(t *testing.T) {
	inWorld(t, func(w *world) {
		w.duringUpload(func() {
			w.rename("d/f", "e/f")
			w.remove("e/f")
		})
		w.holds()
	})
}

func TestAttributesThatAreSetDuringTheUpload(t *testing.T) {
	inWorld(t, func(w *world) {
		w.duringUpload(func() { w.annotate("d/f", "late") })
		w.want(w.bucket.Object("d/f").Metadata["note"] == "late", "the attribute is lost")
	})
}

func TestListingThatIsOlderThanAChangeStillShowsIt(t *testing.T) {
	inWorld(t, func(w *world) {
		w.bucket.Store("old", []byte("1"))
		w.write("new", "2")
		w.remove("old")
		w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
			if r.Method == buckettest.List {
				return buckettest.Fate{After: time.Minute}
			}
			return buckettest.Fate{Before: latency}
		})
		objects, _ := w.list(bucket.Query{})
		w.want(slices.Equal(objects, []string{"new"}), "listed %q", objects)
		w.wantEmpty()
	})
}

func TestCopyForReadersStaysInTheQueue(t *testing.T) {
	inWorld(t, func(w *world) {
		w.write("f", "content")
		temp := bucket.NewTempName("f")
		_, err := w.q.Copy(w.Context(), bucket.Stored{Name: "f", Version: w.shown("f").Version}, nil, temp)
		w.ok(err)
		w.remove("f")
		w.wantSent()
		w.want(w.read(temp) == "content", "the copy cannot be read")
		w.q.Temps().Remove(w.Context(), temp)
		w.wantEmpty()
	})
}

func TestVeryLargeFileGoesInParts(t *testing.T) {
	inWorld(t, func(w *world) {
		data := strings.Repeat(large(), bucket.PartsFrom/bucket.PartSize) + "end"
		w.write("f", data)
		w.sync()
		parts := slices.DeleteFunc(w.sent(), func(r string) bool { return !strings.HasPrefix(r, "SendPart") })
		w.want(len(parts) == 9, "it went in %d parts", len(parts))
		w.holds("f", data)
	})
}

func TestAppendIsSentWholeWhereComposingIsRefused(t *testing.T) {
	inWorld(t, func(w *world) {
		w.bucket.Store("f", []byte("start"))
		w.bucket.SetRule(func(r buckettest.Request) (fate buckettest.Fate) {
			if r.Method == buckettest.Compose {
				fate.Err = bucket.ErrPermission
			}
			return fate
		})
		w.extend("f", "f", " and end")
		w.wantEmpty()
		w.holds("f", "start and end")
	})
}
