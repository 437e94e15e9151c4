package upload

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

type testOrigin struct {
	File
	open bool
}

func (o *testOrigin) Close() { o.open = false }

func (w *world) origin(data []byte, attrs bucket.Attrs) *testOrigin {
	o := w.bucket.StoreAttrs("origin", data, attrs)
	return &testOrigin{File: &testFile{world: w, stored: bucket.Stored{Name: o.Name, Version: o.Version}}}
}

func (f *testFile) copyFrom(o *testOrigin, off, length int) error {
	return f.CopyFrom(f.world.Context(), o.Stored(), int64(off), int64(length), func() (Origin, error) {
		o.open = true
		return o, nil
	})
}

func TestWholeCopyMovesNoBytes(t *testing.T) {
	inWorld(t, func(w *world) {
		data := noise(1, 5*mib)
		o, f := w.origin(data, bucket.Attrs{ContentType: "model/weights"}), w.create("copy", false)
		w.ok(f.copyFrom(o, 0, 2*mib))
		w.ok(f.copyFrom(o, 2*mib, 3*mib))
		f.append([]byte("and more"))
		w.ok(f.commit())
		if bytes := moved(w.bucket.Take(), buckettest.Read, buckettest.Put, buckettest.Send, buckettest.Finish); bytes != int64(len("and more")) {
			t.Errorf("%d bytes travelled", bytes)
		}
		w.holds("copy", slices.Concat(data, []byte("and more")))
		w.holdsOnly("copy", "origin")
		if o.open {
			t.Error("the origin is still open")
		}
	})
}

func TestCopyCanBeChangedLikeAnyFile(t *testing.T) {
	data := noise(1, 3*mib)
	for name, change := range map[string]func(w *world, f *testFile, o *testOrigin) (want []byte){
		"in part": func(w *world, f *testFile, o *testOrigin) []byte {
			w.ok(f.copyFrom(o, 0, mib))
			return data[:mib]
		},
		"overwritten": func(w *world, f *testFile, o *testOrigin) []byte {
			w.ok(f.copyFrom(o, 0, len(data)))
			w.ok(f.WriteAt(w.Context(), []byte("new"), 0))
			return slices.Concat([]byte("new"), data[3:])
		},
		"cut": func(w *world, f *testFile, o *testOrigin) []byte {
			w.ok(f.copyFrom(o, 0, len(data)))
			w.ok(f.Truncate(w.Context(), 10))
			return data[:10]
		},
		"its origin replaced": func(w *world, f *testFile, o *testOrigin) []byte {
			w.ok(f.copyFrom(o, 0, len(data)))
			f.FetchCopy(w.Context())
			w.bucket.Store("origin", []byte("other"))
			return data
		},
		"compose refused": func(w *world, f *testFile, o *testOrigin) []byte {
			w.ok(f.copyFrom(o, 0, len(data)))
			w.always(forbidden, buckettest.Compose)
			return data
		},
	} {
		inSubWorld(t, name, func(w *world) {
			o, f := w.origin(data, bucket.Attrs{}), w.edit(w.bucket.Store("copy", noise(2, 4*mib)))
			w.ok(f.Truncate(w.Context(), 0))
			want := change(w, f, o)
			f.reads(want)
			w.ok(f.commit())
			w.holds("copy", want)
			f.reads(want)
			if synctest.Wait(); o.open {
				w.Error("the origin is still open")
			}
		})
	}
}

func TestCopyThatCannotStayInTheBucketIsLeftToTheCaller(t *testing.T) {
	inWorld(t, func(w *world) {
		data := noise(1, 3*mib)
		w.fails(w.create("a", false).copyFrom(w.origin(data, bucket.Attrs{StorageClass: "COLDLINE"}), 0, mib), errors.ErrUnsupported)
		o, f := w.origin(data, bucket.Attrs{}), w.create("b", false)
		f.append(data[:1])
		w.fails(f.copyFrom(o, 1, mib), errors.ErrUnsupported)
		w.fails(f.copyFrom(o, 0, mib), errors.ErrUnsupported)
	})
}

func TestCopyFailsIfAnotherClientReplacesItsOrigin(t *testing.T) {
	inWorld(t, func(w *world) {
		o, f := w.origin(noise(1, 3*mib), bucket.Attrs{}), w.create("copy", false)
		w.ok(f.copyFrom(o, 0, 3*mib))
		w.bucket.Store("origin", noise(2, 3*mib))
		w.fails(f.commit(), bucket.ErrPrecondition)
		w.holdsOnly("origin")
		if kept, _ := w.onlyRescued(); !kept.StartLost {
			t.Errorf("the rescued file passes for an append: %+v", kept)
		}
	})
}
