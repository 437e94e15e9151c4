package writeback

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/rescue"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// conflict queues a new checkpoint that loses its name to another client, its marker, and the removal of the old one.
func (w *world) conflict() {
	w.bucket.Store("old", []byte("1"))
	w.write("new", "ours")
	w.write("beside", "2")
	w.bucket.Store("new", []byte("theirs"))
	w.write("done", "")
	w.remove("old")
}

func (w *world) wantKept(f Failure, want string) {
	w.Helper()
	kept, err := os.ReadFile(f.Kept)
	w.ok(err)
	w.want(string(kept) == want, "%s holds %q, want %q", f.Kept, kept, want)
}

func TestConflictHoldsLaterChangesBack(t *testing.T) {
	inWorld(t, func(w *world) {
		w.conflict()
		w.fails(w.q.Sync(w.Context(), "done"), ErrNotStored)
		w.ok(w.q.Sync(w.Context(), "beside"))
		for range 2 {
			r := w.flush(KeepHeld)
			w.want(len(r.Failures) == 1 && r.Failures[0].Object == "new" && r.Held == 2, "the report is %+v", r)
			w.wantKept(r.Failures[0], "ours")
			w.holds("beside", "2", "new", "theirs", "old", "1")
			w.remount()
		}
		kept, err := rescue.Dir(w.opts.TempDir).List()
		w.want(len(kept) == 1 && err == nil, "rescued: %v, %v", kept, err)
	})
}

func TestHeldChangesCanBeSent(t *testing.T) {
	inWorld(t, func(w *world) {
		w.conflict()
		w.rename("new", "renamed") // it must not take the other client's object
		r := w.flush(SendHeld)
		w.want(len(r.Failures) == 2 && r.Held == 0, "the report is %+v", r)
		w.holds("beside", "2", "done", "", "new", "theirs")
		w.want(w.read("new") == "theirs" && slices.Contains(w.dropped, "renamed"), "dropped %q", w.dropped)
		w.wantEmpty()
	})
}

func TestHeldChangesCanBeRescued(t *testing.T) {
	inWorld(t, func(w *world) {
		w.conflict()
		w.write("later", "3")
		r := w.flush(RescueHeld)
		w.want(len(r.Failures) == 4, "the report is %+v", r)
		w.wantKept(r.Failures[3], "3")
		w.holds("beside", "2", "new", "theirs", "old", "1")
		w.wantEmpty()
	})
}

func TestFailureThatHoldsNothingIsReportedOnce(t *testing.T) {
	inWorld(t, func(w *world) {
		w.changesMeet(buckettest.Fate{Err: bucket.ErrPermission}, "refused")
		w.write("refused", "ours")
		r := w.flush(KeepHeld)
		w.want(len(r.Failures) == 1 && r.Held == 0, "the report is %+v", r)
		w.wantKept(r.Failures[0], "ours")
		w.want(w.shown("refused").VersionID == 0, "the mount still shows the file")
		w.want(len(w.flush(KeepHeld).Failures) == 0, "it is reported again")
		w.wantEmpty()
	})
}

func TestRefusedChangeGoesOnceItIsAllowed(t *testing.T) {
	inWorld(t, func(w *world) {
		w.changesMeet(buckettest.Fate{Err: bucket.ErrPermission})
		w.write("f", "content")
		w.write("done", "")
		pass(2 * quietTime)
		w.want(w.q.Status().Held == 1, "the status is %+v", w.q.Status())
		w.recovery()
		pass(retryInterval)
		w.holds("done", "", "f", "content")
		kept, err := rescue.Dir(w.opts.TempDir).List()
		w.want(len(kept) == 0 && err == nil, "rescued: %v, %v", kept, err)
	})
}

func TestRemovalSparesAnotherClientsObject(t *testing.T) {
	inWorld(t, func(w *world) {
		w.bucket.Store("f", []byte("1"))
		w.remove("f")
		w.bucket.Store("f", []byte("theirs"))
		w.want(len(w.flush(KeepHeld).Failures) == 1, "no failure is reported")
		w.holds("f", "theirs")
	})
}

func TestRefusedAttributesHoldNothingBack(t *testing.T) {
	inWorld(t, func(w *world) {
		w.bucket.Store("f", []byte("1"))
		w.changesMeet(buckettest.Fate{Err: bucket.ErrPermission}, "f")
		w.annotate("f", "x")
		w.write("done", "")
		r := w.flush(KeepHeld)
		w.want(len(r.Failures) == 1 && !r.Failures[0].Holds, "the report is %+v", r)
		w.holds("done", "", "f", "1")
		w.wantEmpty()
	})
}

func TestOverwriteKeepsAnotherClientsEdit(t *testing.T) {
	inWorld(t, func(w *world) {
		o := w.bucket.Store("f", []byte("1"))
		target := bucket.Target{Name: "f", IfVersion: o.VersionID, IfAttrs: o.AttrsID}
		_, err := bucket.Put(w.Context(), w.q, target, strings.NewReader(""), bucket.Content{})
		w.ok(err)
		w.bucket.Edit("f", func(a *bucket.Attrs) { a.Metadata = map[string]string{"label": "theirs"} })
		w.sync()
		w.holds("f", "")
		w.want(w.bucket.Object("f").Metadata["label"] == "theirs", "the edit is lost")
	})
}

func TestFullQueueSlowsWritersAndInAnOutageFails(t *testing.T) {
	inWorld(t, func(w *world) {
		w.changesMeet(buckettest.Fate{Before: latency})
		for i := range 20 {
			w.write(strconv.Itoa(i), "content")
			w.want(w.q.Status().Changes <= 4, "%d changes wait", w.q.Status().Changes)
		}
		w.sync()
		w.outage()
		for i := range 4 {
			w.write(fmt.Sprint("more", i), "content")
		}
		w.fails(w.tryWrite("last", "content"), ErrFull)
		w.want(!Queues{w.q}.AwaitRoom(w.Context()), "there is room in an outage")
		w.fails(w.q.Sync(w.Context(), ""), bucket.ErrUnavailable)
		w.recovery()
		w.wantEmpty()
		w.want(len(w.bucket.Names()) == 24, "stored %q", w.bucket.Names())
	}, func(w *world) { w.opts.Memory = 4 * changeBytes })
}

func TestFullDiskRefusesAChangeAndStillDrains(t *testing.T) {
	for _, call := range []string{"queue-log", "queue-data"} {
		var full atomic.Bool
		inWorld(t, func(w *world) {
			w.write("f", "first")
			full.Store(true)
			w.fails(w.tryWrite("f", "second"), ErrFull)
			w.want(w.read("f") == "first", "the earlier content is gone")
			w.wantEmpty()
			w.remount()
			w.wantSent("Put f")
			w.holds("f", "first")
		}, func(w *world) {
			w.opts.Fail = func(label string) error {
				if label == call && full.Load() {
					return unix.ENOSPC
				}
				return nil
			}
		})
	}
}
