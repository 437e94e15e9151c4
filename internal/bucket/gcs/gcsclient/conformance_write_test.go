package gcsclient_test

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
)

func startUpload(t *testing.T, b gcs.API, target bucket.Target) gcs.Resumable {
	t.Helper()
	u, err := b.StartUpload(t.Context(), target)
	check(t, err)
	return u
}

func testResumable(t *testing.T, b gcs.API) {
	for _, size := range []int{0, 10, 2 * chunk, 2*chunk + 10} {
		data, name := random(size), fmt.Sprint("a b%/", size)
		u := startUpload(t, b, bucket.Target{Name: name, Attrs: bucket.Attrs{Metadata: map[string]string{"k": "v"}}})
		for end := chunk; end <= size; end += chunk {
			check(t, u.Send(t.Context(), bytes.NewReader(data), int64(end)))
		}
		_, err := b.Stat(t.Context(), name)
		wantErr(t, err, bucket.ErrNotFound)
		o, err := u.Finish(t.Context(), bytes.NewReader(data), content(data))
		check(t, err)
		if o.Name != name || o.Metadata["k"] != "v" {
			t.Errorf("got %+v", o)
		}
		if size > 0 {
			wantContent(t, b, o, data)
		}
	}
}

func testResumableConflict(t *testing.T, b gcs.API) {
	u := startUpload(t, b, bucket.Target{Name: "f"})
	theirs := put(t, b, "f", []byte("theirs"))
	_, err := u.Finish(t.Context(), bytes.NewReader([]byte("mine")), content([]byte("mine")))
	wantErr(t, err, bucket.ErrPrecondition)
	wantContent(t, b, theirs, []byte("theirs"))
}

func testResumableChecksum(t *testing.T, b gcs.API) {
	_, err := startUpload(t, b, bucket.Target{Name: "f"}).Finish(t.Context(), bytes.NewReader([]byte("bad")), content([]byte("fit")))
	wantErr(t, err, bucket.ErrChecksum)
}

func testAbort(t *testing.T, b gcs.API) {
	data, u := random(chunk), startUpload(t, b, bucket.Target{Name: "f"})
	check(t, u.Send(t.Context(), bytes.NewReader(data), chunk))
	u.Abort(t.Context())
	_, err := u.Finish(t.Context(), bytes.NewReader(data), content(data))
	wantErr(t, err, bucket.ErrNotFound)
}

func testCompose(t *testing.T, b gcs.API) {
	sources := []bucket.Ref{put(t, b, "a", []byte("one ")).Ref(), put(t, b, "b", []byte("two")).Ref()}
	target := bucket.Target{Name: "c #", Attrs: bucket.Attrs{Metadata: map[string]string{"k": "v"}}}
	o, err := b.Compose(t.Context(), target, sources, content([]byte("one two")))
	check(t, err)
	wantContent(t, b, o, []byte("one two"))
	if o.Metadata["k"] != "v" {
		t.Errorf("got %+v", o)
	}
	_, err = b.Compose(t.Context(), bucket.Target{Name: "d"}, sources, content([]byte("two one")))
	wantErr(t, err, bucket.ErrChecksum)
}

func testComposeConditions(t *testing.T, b gcs.API) {
	a := put(t, b, "a", []byte("x")).Ref()
	_, err := b.Compose(t.Context(), bucket.Target{Name: "a"}, []bucket.Ref{a}, content([]byte("x")))
	wantErr(t, err, bucket.ErrPrecondition)
	a.VersionID++
	_, err = b.Compose(t.Context(), bucket.Target{Name: "b"}, []bucket.Ref{a}, content([]byte("x")))
	wantErr(t, err, bucket.ErrNotFound)
}

func wantPatched(t *testing.T, b gcs.API, p bucket.Patch, want map[string]string) {
	t.Helper()
	old, err := tryPut(t, b, bucket.Target{Name: p.Name, Attrs: bucket.Attrs{Metadata: map[string]string{"a": "1", "b.c": "2"}}}, nil)
	check(t, err)
	p.Ref = old.Ref()
	o, err := b.Patch(t.Context(), p)
	check(t, err)
	if !maps.Equal(o.Metadata, want) || o.VersionID != old.VersionID {
		t.Errorf("got %+v, want metadata %v in generation %d", o, want, old.VersionID)
	}
}

func testPatch(t *testing.T, b gcs.API) {
	wantPatched(t, b, bucket.Patch{Ref: bucket.Ref{Name: "f?"}, Set: map[string]string{"a": "3"}}, map[string]string{"a": "3", "b.c": "2"})
	wantPatched(t, b, bucket.Patch{Ref: bucket.Ref{Name: "g"}}, map[string]string{"a": "1", "b.c": "2"})
}

func testPatchRemoval(t *testing.T, b gcs.API) {
	wantPatched(t, b, bucket.Patch{Ref: bucket.Ref{Name: "f"}, Remove: []string{"b.c"}}, map[string]string{"a": "1"})
}

func testMove(t *testing.T, b gcs.API) {
	o, other := put(t, b, "f", []byte("x")), put(t, b, "other", nil)
	_, err := b.Move(t.Context(), bucket.Move{Name: o.Name, Version: o.Version, To: "other"})
	wantErr(t, err, bucket.ErrPrecondition)
	_, err = b.Move(t.Context(), bucket.Move{Name: "f", Version: bucket.Version{VersionID: o.VersionID + 1}, To: "g"})
	wantErr(t, err, bucket.ErrPrecondition)
	o, err = b.Move(t.Context(), bucket.Move{Name: o.Name, Version: o.Version, To: "other", IfVersion: other.VersionID})
	check(t, err)
	for _, name := range oddNames {
		o, err = b.Move(t.Context(), bucket.Move{Name: o.Name, Version: o.Version, To: name})
		check(t, err)
		wantContent(t, b, o, []byte("x"))
		if got, _ := listAll(t, b, bucket.Query{}); !slices.Equal(got, []string{name}) {
			t.Errorf("moved to %q and listed %q", name, got)
		}
	}
}

func testDelete(t *testing.T, b gcs.API) {
	s := put(t, b, "f", nil).Ref()
	check(t, b.Delete(t.Context(), s))
	wantErr(t, b.Delete(t.Context(), s), bucket.ErrNotFound)
}

func testChangePreconditions(t *testing.T, b gcs.API) {
	stale := put(t, b, "f", nil).Ref()
	stale.VersionID++
	wantErr(t, b.Delete(t.Context(), stale), bucket.ErrPrecondition)
	_, err := b.Patch(t.Context(), bucket.Patch{Ref: stale, Set: map[string]string{"k": "v"}})
	wantErr(t, err, bucket.ErrPrecondition)
}
