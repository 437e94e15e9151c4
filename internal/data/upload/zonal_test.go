package upload

import (
	"context"
	"os"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func inZonalWorld(t *testing.T, test func(w *world)) {
	t.Helper()
	inWorld(t, func(w *world) {
		w.bucket.Hierarchical, w.bucket.Zonal, w.spooler.opts.TakeOver = true, true, true
		w.reopen()
		test(w)
	})
}

func (f *testFile) settle() {
	f.Settle(f.world.Context(), func(o *bucket.Object, _ bool) { f.setStored(bucket.Stored{Name: o.Name, Version: o.Version}) })
}

func (w *world) resendRescued(overwrite bool) error {
	kept, _ := w.onlyRescued()
	_, err := w.spooler.Resend(w.Context(), Resend{Name: kept.Name, Overwrite: overwrite, Attach: func(context.Context, string) (bucket.Bucket, error) { return w.remote, nil }})
	return err
}

func TestZonalLogCostsOnlyItsNewBytes(t *testing.T) {
	inZonalWorld(t, func(w *world) {
		f := w.create("log", false)
		for i := range 5 {
			time.Sleep(time.Second)
			f.append(noise(100*i, 100))
			w.ok(f.commit())
			w.holds("log", noise(0, 100*(i+1)))
		}
		f.settle()
		if got := format.Mtime(w.bucket.Object("log")); got != f.Mtime() {
			w.Errorf("the stored time is %d, want %d", got, f.Mtime())
		}
		f.close()
		f = w.edit(w.bucket.Object("log"))
		f.append(noise(500, 100))
		w.ok(f.commit())
		w.holds("log", noise(0, 600))
		requests := w.bucket.Take()
		if sent := moved(requests, buckettest.Flush); sent != 600 || buckettest.Count(requests, buckettest.Read) != 0 {
			w.Errorf("%d bytes were sent, by %v", sent, requests)
		}
		w.holdsOnly("log")
	})
}

func TestZonalOverwriteShowsTheOldObjectUntilItsCommit(t *testing.T) {
	inZonalWorld(t, func(w *world) {
		f := w.edit(w.bucket.StoreUnfinalized("f", []byte("old")))
		w.ok(f.Truncate(w.Context(), 0))
		f.append(noise(0, 2*bucket.PartSize))
		if moved(w.bucket.Take(), buckettest.Flush) == 0 {
			w.Error("nothing was streamed")
		}
		w.holds("f", []byte("old"))
		w.next(1, forbidden, buckettest.Move)
		w.fails(f.commit(), bucket.ErrPermission)
		w.holds("f", []byte("old"))
		w.holdsOnly("f")
		w.next(1, lostReply, buckettest.Move)
		w.fails(f.commit(), bucket.ErrUnavailable)
		w.ok(f.commit())
		w.holds("f", noise(0, 2*bucket.PartSize))
		w.holdsOnly("f")
	})
}

func TestZonalWriterNeverCommitsOverAnotherClientsAppend(t *testing.T) {
	for name, c := range map[string]struct {
		change func(f *testFile)
		want   string
	}{
		"append":              {func(f *testFile) { f.append([]byte("ours")) }, "one ours"},
		"change in the start": {func(f *testFile) { f.world.ok(f.WriteAt(f.world.Context(), []byte("O"), 0)) }, "One "},
	} {
		t.Run(name, func(t *testing.T) {
			inZonalWorld(t, func(w *world) {
				f := w.edit(w.bucket.StoreUnfinalized("log", []byte("one ")))
				c.change(f)
				w.bucket.Extend("log", []byte("theirs"))
				w.fails(f.commit(), bucket.ErrPrecondition)
				f.close()
				w.fails(w.resendRescued(false), bucket.ErrPrecondition)
				w.holds("log", []byte("one theirs"))
				w.ok(w.resendRescued(true))
				w.holds("log", []byte(c.want))
			})
		})
	}
}

func TestZonalWriterThatWasTakenOverHasItsBytesRescued(t *testing.T) {
	inZonalWorld(t, func(w *world) {
		f := w.edit(w.bucket.StoreUnfinalized("log", []byte("one ")))
		f.append([]byte("two "))
		w.ok(f.commit())
		w.bucket.Extend("log", nil)
		f.append([]byte("three"))
		w.fails(f.commit(), bucket.ErrPrecondition)
		f.close()
		if kept, data := w.onlyRescued(); string(data[kept.Offset:]) != "two three" {
			w.Errorf("kept %q from offset %d", data, kept.Offset)
		}
		w.ok(w.resendRescued(false))
		w.holds("log", []byte("one two three"))
	})
}

func TestZonalOptions(t *testing.T) {
	inZonalWorld(t, func(w *world) {
		w.spooler.opts.TakeOver, w.spooler.opts.Finalize = false, true
		before := w.bucket.StoreUnfinalized("log", []byte("one "))
		f := w.edit(before)
		f.append([]byte("two"))
		w.ok(f.commit())
		f.settle()
		w.holds("log", []byte("one two"))
		if o := w.bucket.Object("log"); o.VersionID == before.VersionID || !o.HasCRC32C() || f.Stored().Version != o.Version {
			w.Errorf("the file is %+v, and its object %+v", f.Stored(), o)
		}
	})
}

func TestZonalCommitChecksWhatTheSpoolGaveBack(t *testing.T) {
	inZonalWorld(t, func(w *world) {
		f := w.create("f", false)
		f.append([]byte("right"))
		w.ok(os.WriteFile(f.spool.Name(), []byte("wrong"), 0))
		w.fails(f.commit(), bucket.ErrChecksum)
		w.holdsOnly()
	})
}
