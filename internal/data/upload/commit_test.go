package upload

import (
	"bytes"
	"context"
	"maps"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestNewFileIsOneWrite(t *testing.T) {
	for name, content := range map[string]string{"empty": "", "written": "text"} {
		inSubWorld(t, name, func(w *world) {
			f := w.create("f.html", false)
			w.ok(f.Truncate(w.Context(), 0))
			f.append([]byte(content))
			_, err := f.Annotate(w.Context(), bucket.Patch{Set: map[string]string{format.KeyMtime: format.MtimeText(7)}})
			w.ok(err)
			w.ok(f.commit())
			w.ok(f.commit())
			if requests := w.bucket.Take(); len(requests) != 1 || requests[0].Method != buckettest.Put {
				w.Errorf("a role that may only create cannot make %v", requests)
			}
			w.holds("f.html", []byte(content))
			if o := w.bucket.Object("f.html"); format.Mtime(o) != 7 || f.Mtime() != 7 || o.ContentType != "text/html; charset=utf-8" {
				w.Errorf("stored with %+v", o.Attrs)
			}
		})
	}
}

func TestStreamedFileIsStoredByARoleThatMayOnlyCreate(t *testing.T) {
	inWorld(t, func(w *world) {
		w.always(forbidden, buckettest.Stat, buckettest.Patch, buckettest.Delete)
		f := w.create("f", false)
		f.append(noise(0, bucket.PartSize))
		w.holdsOnly()
		time.Sleep(time.Second)
		f.append(noise(bucket.PartSize, 5))
		w.ok(f.commit())
		w.holds("f", noise(0, bucket.PartSize+5))
		if sent := moved(w.bucket.Take(), buckettest.Finish); sent != 5 {
			w.Errorf("%d bytes were left for the commit to send", sent)
		}
	})
}

func TestConflictKeepsBothSides(t *testing.T) {
	for _, r := range routes {
		inSubWorld(t, r.name, func(w *world) {
			f, content := w.change(r, bucket.Attrs{})
			base := f.Stored()
			w.bucket.Store("f", []byte("theirs"))
			w.fails(f.commit(), bucket.ErrPrecondition)
			w.holds("f", []byte("theirs"))
			w.holdsOnly("f")
			kept, data := w.onlyRescued()
			if kept.Replaces != base.VersionID || kept.StartLost || kept.Offset > base.Size || !bytes.Equal(data[kept.Offset:], content[kept.Offset:]) {
				w.Errorf("kept %+v", kept)
			}
		})
		inSubWorld(t, r.name+", removed", func(w *world) {
			f, _ := w.change(r, bucket.Attrs{})
			w.bucket.Remove("f")
			w.fails(f.commit(), bucket.ErrPrecondition)
			w.holdsOnly()
		})
	}
}

func TestIdenticalContentIsNoConflict(t *testing.T) {
	for _, r := range routes {
		inSubWorld(t, r.name, func(w *world) {
			f, content := w.change(r, bucket.Attrs{})
			_, err := f.Annotate(w.Context(), bucket.Patch{Set: map[string]string{"ours": "1"}})
			w.ok(err)
			theirs := w.bucket.StoreAttrs("f", content, bucket.Attrs{Metadata: map[string]string{"theirs": "1"}})
			w.ok(f.commit())
			live := w.bucket.Object("f")
			if live.VersionID != theirs.VersionID || f.Stored().VersionID != theirs.VersionID || len(live.Metadata) != 2 {
				w.Errorf("the object is %+v, and the file %+v", live, f.Stored())
			}
			w.holdsOnly("f")
		})
	}
}

func TestContentIsComparedWhereTheStoreHasNoChecksum(t *testing.T) {
	for theirs, want := range map[string]error{"same": nil, "else": bucket.ErrPrecondition} {
		inSubWorld(t, theirs, func(w *world) {
			w.bucket.Plain = true
			w.reopen()
			f := w.create("f", false)
			f.append([]byte("same"))
			w.next(1, buckettest.Fate{Err: bucket.ErrUnavailable}, buckettest.Put)
			w.fails(f.commit(), bucket.ErrUnavailable)
			w.bucket.StoreAttrs("f", []byte(theirs), f.unconfirmed.Attrs) // It has the same size and time, and so looks like that commit's object.
			w.next(1, outage, buckettest.Read)
			w.fails(f.commit(), bucket.ErrUnavailable)

			w.fails(f.commit(), want)
			w.holds("f", []byte(theirs))
		})
	}
}

func TestIdenticalContentIsAConflictForAnExclusiveCreate(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.create("lock", true)
		w.bucket.Store("lock", nil)
		w.fails(f.commit(), bucket.ErrPrecondition)
	})
}

func TestOverwriteKeepsAttributes(t *testing.T) {
	attrs := bucket.Attrs{
		ContentType: "a/b", ContentLanguage: "cy", ContentDisposition: "inline", CacheControl: "no-store",
		CustomTime: "2020-01-02T03:04:05Z", StorageClass: "COLDLINE", KMSKey: "key", Metadata: map[string]string{"k": "v"},
	}
	for _, r := range routes {
		inSubWorld(t, r.name, func(w *world) {
			f, content := w.change(r, attrs)
			w.ok(f.commit())
			w.holds("f", content)
			got := w.bucket.Object("f").Attrs
			delete(got.Metadata, format.KeyMtime)
			if !reflect.DeepEqual(got, attrs) {
				w.Errorf("got %+v", got)
			}
			if downloaded := moved(w.bucket.Take(), buckettest.Read); downloaded >= minAppend {
				w.Errorf("an append downloaded %d bytes", downloaded)
			}
		})
	}
}

func TestOutsideEditsOfMetadataSurvive(t *testing.T) {
	for _, r := range routes {
		inSubWorld(t, r.name, func(w *world) {
			f, content := w.change(r, bucket.Attrs{Metadata: map[string]string{"they remove": "1", "we remove": "1", "both set": "1"}})
			for _, p := range []bucket.Patch{{Remove: []string{"we remove", "both set"}}, {Set: map[string]string{"both set": "ours"}}} {
				_, err := f.Annotate(w.Context(), p)
				w.ok(err)
			}
			w.bucket.Edit("f", func(a *bucket.Attrs) {
				delete(a.Metadata, "they remove")
				a.Metadata["they add"], a.Metadata["both set"], a.CacheControl = "1", "theirs", "private"
			})
			w.ok(f.commit())
			w.holds("f", content)
			got := w.bucket.Object("f")
			want := map[string]string{"they add": "1", "both set": "ours", format.KeyMtime: format.MtimeText(f.Mtime())}
			if !maps.Equal(got.Metadata, want) || got.CacheControl != "private" {
				w.Errorf("got %+v", got.Attrs)
			}
		})
	}
}

func TestEditOfMetadataSurvivesARenameOfTheOpenFile(t *testing.T) {
	inWorld(t, func(w *world) {
		o := w.bucket.Store("f", []byte("one"))
		f := w.edit(o)
		w.bucket.Edit("f", func(a *bucket.Attrs) { a.Metadata["k"] = "v" })
		renamed, err := w.bucket.Move(w.Context(), bucket.Move{Name: "f", Version: o.Version, To: "g"})
		w.ok(err)
		f.setStored(bucket.Stored{Name: "g", Version: renamed.Version})
		f.append([]byte(" two"))
		w.ok(f.commit())
		w.holds("g", []byte("one two"))
		if got := w.bucket.Object("g").Metadata; got["k"] != "v" {
			w.Errorf("got %v", got)
		}
	})
}

func TestEndlessEditsOfMetadataEndACommit(t *testing.T) {
	inWorld(t, func(w *world) {
		f, _ := w.change(routes[0], bucket.Attrs{})
		w.bucket.SetRule(func(buckettest.Request) buckettest.Fate {
			w.bucket.Edit("f", func(*bucket.Attrs) {})
			return buckettest.Fate{}
		})
		w.fails(f.commit(), bucket.ErrPrecondition)
	})
}

func TestNoDamagedByteIsCommitted(t *testing.T) {
	old := noise(0, 1000)
	for name, c := range map[string]struct {
		change func(*testFile) error
		want   []byte
	}{
		"truncation": {func(f *testFile) error { return f.Truncate(f.world.Context(), 600) }, old[:600]},
		"extension":  {func(f *testFile) error { return f.Truncate(f.world.Context(), 1001) }, slices.Concat(old, []byte{0})},
		"overwrite":  {func(f *testFile) error { return f.WriteAt(f.world.Context(), []byte("x"), 0) }, slices.Concat([]byte("x"), old[1:])},
		"append":     {func(f *testFile) error { return f.tryAppend([]byte("x")) }, slices.Concat(old, []byte("x"))},
	} {
		inSubWorld(t, name, func(w *world) {
			f := w.edit(w.bucket.Store("f", old))
			w.next(1, damaged, buckettest.Read)
			w.ok(c.change(f))
			w.ok(f.commit())
			w.holds("f", c.want)
			if f.damages != 1 {
				w.Errorf("the damaged copy was reported %d times", f.damages)
			}
		})
	}
}

func TestChangeFailsIfEveryDownloadIsDamaged(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.edit(w.bucket.Store("f", noise(0, 1000)))
		w.always(damaged, buckettest.Read)
		w.fails(f.tryAppend([]byte("x")), bucket.ErrChecksum)
		f.isIn(clean)
		w.bucket.SetRule(nil)
		f.append(noise(1000, 1))
		w.ok(f.commit())
		w.holds("f", noise(0, 1001))
	})
}

func TestDamagedUploadIsSentAgain(t *testing.T) {
	for _, r := range routes {
		inSubWorld(t, r.name, func(w *world) {
			w.next(1, damaged, buckettest.Put, buckettest.Send)
			f, content := w.change(r, bucket.Attrs{})
			w.ok(f.commit())
			w.holds("f", content)
			w.holdsOnly("f")
		})
	}
}

func TestDamageInTheSpoolIsNotCommitted(t *testing.T) {
	for _, r := range routes {
		inSubWorld(t, r.name, func(w *world) {
			f, content := w.change(r, bucket.Attrs{})
			last := len(content) - 1
			_, err := f.spool.WriteAt([]byte{^content[last]}, int64(last))
			w.ok(err)
			w.fails(f.commit(), bucket.ErrChecksum)
			w.holds("f", content[:r.base])
		})
	}
}

// loseFinalReply loses the reply to the write of the object itself.
func (w *world) loseFinalReply() {
	w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
		return buckettest.Fate{LoseReply: r.Name == "f" && slices.Contains(writes, r.Method) || r.Method == buckettest.Move}
	})
}

func TestCommitWhoseReplyWasLostIsRecognised(t *testing.T) {
	for _, r := range routes {
		inSubWorld(t, r.name, func(w *world) {
			f, content := w.change(r, bucket.Attrs{})
			w.loseFinalReply()
			w.fails(f.commit(), bucket.ErrUnavailable)
			landed := w.bucket.Object("f")
			if !f.MayHaveWritten(w.Context(), landed) || f.MayHaveWritten(w.Context(), w.bucket.Store("other", content)) {
				w.Error("the file cannot tell its own object from another")
			}
			w.always(forbidden, writes...)
			w.ok(f.commit())
			if f.Stored().VersionID != landed.VersionID || len(w.rescued()) > 0 {
				w.Errorf("the file is at %+v, and %v is kept", f.Stored(), w.rescued())
			}
		})
		inSubWorld(t, r.name+", then changed", func(w *world) {
			f, content := w.change(r, bucket.Attrs{})
			w.loseFinalReply()
			w.fails(f.commit(), bucket.ErrUnavailable)
			w.bucket.SetRule(nil)
			f.append([]byte("more"))
			w.ok(f.commit())
			w.holds("f", slices.Concat(content, []byte("more")))
			w.holdsOnly("f")
		})
	}
}

func TestExclusiveCreateRecognisesItsOwnObject(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.create("f", true)
		w.next(1, lostReply, buckettest.Put)
		w.fails(f.commit(), bucket.ErrUnavailable)
		w.ok(f.commit())
	})
}

func TestCommitThatWasCutShortIsRecognised(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.create("f", true)
		w.next(1, buckettest.Fate{After: time.Hour}, buckettest.Put)
		ctx, cancel := context.WithTimeout(w.Context(), time.Second)
		defer cancel()
		w.fails(f.Commit(ctx, nil), context.DeadlineExceeded)
		w.ok(f.commit())
	})
}

func TestRoleThatMayNotGetCanCommitAfterAnOutage(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.create("f", false)
		w.always(outage, buckettest.Put)
		w.fails(f.commit(), bucket.ErrUnavailable)
		w.always(forbidden, buckettest.Stat)
		w.ok(f.commit())
		w.holds("f", nil)
	})
}

func TestAppendIsSentWholeIfComposingIsRefused(t *testing.T) {
	inWorld(t, func(w *world) {
		w.always(forbidden, buckettest.Compose)
		f, content := w.change(routes[2], bucket.Attrs{})
		w.ok(f.commit())
		w.bucket.Take()
		f.append([]byte("more"))
		w.ok(f.commit())
		w.holds("f", slices.Concat(content, []byte("more")))
		w.holdsOnly("f")
		if requests := w.bucket.Take(); len(requests) != 1 {
			w.Errorf("the second commit made %v", requests)
		}
	})
}

func TestCommitDoesNotWaitLongForItsCleanUp(t *testing.T) {
	inWorld(t, func(w *world) {
		w.always(buckettest.Fate{Before: time.Hour}, buckettest.Delete)
		f, _ := w.change(routes[2], bucket.Attrs{})
		start := time.Now()
		w.ok(f.commit())
		f.close()
		w.spooler.Close()
		if took := time.Since(start); took > 2*bucket.CleanUpTimeout {
			w.Errorf("the commit and the unmount took %v", took)
		}
	})
}

func TestPartWhoseReplyWasLostIsRemoved(t *testing.T) {
	inWorld(t, func(w *world) {
		f, _ := w.change(routes[2], bucket.Attrs{})
		w.next(1, lostReply, buckettest.Put)
		w.fails(f.commit(), bucket.ErrUnavailable)
		w.holdsOnly("f")
	})
}
