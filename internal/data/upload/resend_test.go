package upload

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/data/rescue"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// abandon leaves a changed file among the rescued ones, as a mount that is stopped does.
func (w *world) abandon(r route, attrs bucket.Attrs) (content []byte) {
	w.Helper()
	f, content := w.change(r, attrs)
	f.Lose(io.EOF)
	w.holdsOnly("f")
	w.bucket.Take()
	return content
}

// resend uploads the only rescued file, and checks that it is removed exactly if that succeeds.
func (w *world) resend(r Resend) (Resent, error) {
	w.Helper()
	before, _ := w.onlyRescued()
	r.Name = before.Name
	r.Attach = func(context.Context, string) (bucket.Bucket, error) { return w.remote, nil }
	sent, err := w.spooler.Resend(w.Context(), r)
	if left := w.rescued(); err == nil && len(left) > 0 || err != nil && (len(left) != 1 || left[0] != before) {
		w.Fatalf("%+v is left after the error %v", left, err)
	}
	return sent, err
}

func (w *world) resends(r Resend, alreadyThere bool) {
	w.Helper()
	sent, err := w.resend(r)
	w.ok(err)
	if sent.AlreadyThere != alreadyThere {
		w.Errorf("got %+v", sent)
	}
}

func (w *world) refusesToResend(r Resend, want error) {
	w.Helper()
	_, err := w.resend(r)
	w.fails(err, want)
}

func TestResendStoresWhatTheCommitWouldHave(t *testing.T) {
	for _, r := range routes {
		inSubWorld(t, r.name, func(w *world) {
			content := w.abandon(r, bucket.Attrs{CacheControl: "private"})
			w.next(1, damaged, buckettest.Put, buckettest.Finish)
			w.resends(Resend{}, false)
			w.holds("f", content)
			w.holdsOnly("f")
			if o, downloaded := w.bucket.Object("f"), moved(w.bucket.Take(), buckettest.Read); o.CacheControl != "private" || downloaded > 0 {
				w.Errorf("stored with %+v, after downloading %d bytes", o.Attrs, downloaded)
			}
		})
	}
}

func TestResendTakesIdenticalContentForSuccess(t *testing.T) {
	for _, r := range routes {
		inSubWorld(t, r.name, func(w *world) {
			landed := w.bucket.Store("f", w.abandon(r, bucket.Attrs{}))
			w.resends(Resend{}, true)
			if w.bucket.Object("f").VersionID != landed.VersionID {
				w.Error("it was written again")
			}
		})
	}
}

func TestResendKeepsThePreconditionUnlessToldToOverwrite(t *testing.T) {
	link, _ := format.NewSymlink("target", false)
	for name, interfere := range map[string]func(*buckettest.Bucket){
		"replaced":           func(b *buckettest.Bucket) { b.Store("f", []byte("theirs")) },
		"replaced by a link": func(b *buckettest.Bucket) { b.StoreAttrs("f", nil, bucket.Attrs{Metadata: link}) },
		"removed":            func(b *buckettest.Bucket) { b.Remove("f") },
	} {
		inSubWorld(t, name, func(w *world) {
			content := w.abandon(routes[0], bucket.Attrs{})
			interfere(w.bucket)
			w.refusesToResend(Resend{}, bucket.ErrPrecondition)
			w.resends(Resend{Overwrite: true}, false)
			w.holds("f", content)
			if _, isLink := format.Symlink(w.bucket.Object("f")); isLink {
				w.Error("the file is a link")
			}
		})
	}
}

func TestResendLosesARaceWithAnotherWriter(t *testing.T) {
	inWorld(t, func(w *world) {
		w.abandon(routes[0], bucket.Attrs{})
		w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
			if r.Method == buckettest.Put {
				w.bucket.Store("f", []byte("theirs"))
			}
			return buckettest.Fate{}
		})
		w.refusesToResend(Resend{}, bucket.ErrPrecondition)
		w.holds("f", []byte("theirs"))
	})
}

func TestResendKeepsTheFileAfterAFailure(t *testing.T) {
	inWorld(t, func(w *world) {
		w.abandon(routes[0], bucket.Attrs{})
		for want, fate := range map[error]buckettest.Fate{bucket.ErrUnavailable: outage, bucket.ErrPermission: forbidden, bucket.ErrChecksum: damaged} {
			w.always(fate, buckettest.Put)
			w.refusesToResend(Resend{}, want)
		}
		w.always(outage, buckettest.Stat)
		w.refusesToResend(Resend{Overwrite: true}, bucket.ErrUnavailable)
	})
}

func TestResendToAnotherNameOnlyCreates(t *testing.T) {
	for _, r := range []route{routes[0], routes[2]} {
		inSubWorld(t, r.name, func(w *world) {
			content := w.abandon(r, bucket.Attrs{})
			w.bucket.Store("taken", nil)
			w.refusesToResend(Resend{Bucket: "data", Object: "taken"}, bucket.ErrPrecondition)
			w.next(1, damaged, buckettest.Read)
			w.resends(Resend{Bucket: "data", Object: "g"}, false)
			w.holds("g", content)
			w.holds("f", content[:r.base])
		})
	}
}

func TestResendOfAnAppendDownloadsItsStartIfComposingIsRefused(t *testing.T) {
	inWorld(t, func(w *world) {
		content := w.abandon(routes[2], bucket.Attrs{})
		w.always(forbidden, buckettest.Compose)
		w.resends(Resend{}, false)
		w.holds("f", content)
	})
}

func TestResendOfAnAppendNeedsTheGenerationThatItExtends(t *testing.T) {
	inWorld(t, func(w *world) {
		content := w.abandon(routes[2], bucket.Attrs{})
		w.bucket.Store("f", noise(2, len(content)))
		w.refusesToResend(Resend{Overwrite: true}, ErrOnlyEnd)
		w.refusesToResend(Resend{Bucket: "data", Object: "g"}, ErrOnlyEnd)
	})
}

func TestResendNeverGivesAStreamedFileTheOldObjectsStart(t *testing.T) {
	inWorld(t, func(w *world) {
		w.spooler.opts.MaxBytes = 2 * mib
		f := w.edit(w.bucket.Store("f", noise(1, 3*mib)))
		w.ok(f.Truncate(w.Context(), 0))
		f.append(noise(2, 3*mib))
		f.Lose(io.EOF)
		w.refusesToResend(Resend{Overwrite: true}, ErrOnlyEnd)
	})
}

func TestResendOfAFileWithoutARecordNeedsAName(t *testing.T) {
	inWorld(t, func(w *world) {
		w.ok(os.MkdirAll(filepath.Dir(w.dir.Path("old")), 0o700))
		w.ok(os.WriteFile(w.dir.Path("old"), []byte("text"), 0o600))
		w.refusesToResend(Resend{}, ErrNoRecord)
		w.always(forbidden, buckettest.Stat)
		w.resends(Resend{Bucket: "data", Object: "g"}, false)
		w.holds("g", []byte("text"))
	})
}

func TestResendRefusesAFileThatIsStillOpen(t *testing.T) {
	inWorld(t, func(w *world) {
		f, _ := w.reach(dirty)
		f.Preserve(io.EOF)
		w.refusesToResend(Resend{}, rescue.ErrInUse)
	})
}
