package gcsclient_test

import (
	"bytes"
	"reflect"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

const kmsKey = "projects/p/locations/us/keyRings/r/cryptoKeys/k"

// writers has each way to write "x" to a target.
var writers = map[string]func(*testing.T, gcs.API, bucket.Target) (*bucket.Object, error){
	"put": func(t *testing.T, b gcs.API, target bucket.Target) (*bucket.Object, error) {
		return tryPut(t, b, target, []byte("x"))
	},
	"upload": func(t *testing.T, b gcs.API, target bucket.Target) (*bucket.Object, error) {
		return startUpload(t, b, target).Finish(t.Context(), bytes.NewReader([]byte("x")), content([]byte("x")))
	},
	"compose": func(t *testing.T, b gcs.API, target bucket.Target) (*bucket.Object, error) {
		part, err := tryPut(t, b, bucket.Target{Name: "part", Attrs: bucket.Attrs{StorageClass: target.StorageClass}}, []byte("x"))
		check(t, err)
		defer func() { check(t, b.Delete(t.Context(), part.Ref())) }()
		return b.Compose(t.Context(), target, []bucket.Ref{part.Ref()}, part.Content())
	},
}

func testClassTimeAndKey(t *testing.T, b gcs.API) {
	attrs := bucket.Attrs{CustomTime: "2020-02-03T04:05:06Z", StorageClass: "NEARLINE", KMSKey: kmsKey}
	for name, write := range writers {
		written, err := write(t, b, bucket.Target{Name: name, Attrs: attrs})
		check(t, err)
		o, err := b.Stat(t.Context(), name)
		check(t, err)
		if !reflect.DeepEqual(written.Attrs, attrs) || !reflect.DeepEqual(o.Attrs, attrs) {
			t.Errorf("%s: wrote %+v, found %+v", name, written.Attrs, o.Attrs)
		}
	}
}

func testComposeClasses(t *testing.T, b gcs.API) {
	cold, err := tryPut(t, b, bucket.Target{Name: "cold", Attrs: bucket.Attrs{StorageClass: "COLDLINE"}}, nil)
	check(t, err)
	sources := []bucket.Ref{cold.Ref(), put(t, b, "standard", nil).Ref()}
	_, err = b.Compose(t.Context(), bucket.Target{Name: "f"}, sources, bucket.Content{})
	wantErr(t, err, bucket.ErrInvalid)
	o, err := b.Compose(t.Context(), bucket.Target{Name: "f"}, sources[:1], bucket.Content{})
	if err != nil || o.StorageClass != "COLDLINE" {
		t.Errorf("got %+v, %v", o, err)
	}
}

func testMetagenerationPrecondition(t *testing.T, b gcs.API) {
	for name, write := range writers {
		old := put(t, b, name, nil)
		edited, err := b.Patch(t.Context(), bucket.Patch{Ref: old.Ref(), Set: map[string]string{"k": "v"}})
		check(t, err)
		_, err = write(t, b, bucket.Target{Name: name, IfVersion: old.VersionID, IfAttrs: old.AttrsID})
		wantErr(t, err, bucket.ErrPrecondition)
		_, err = write(t, b, bucket.Target{Name: name, IfVersion: old.VersionID, IfAttrs: edited.AttrsID})
		check(t, err)
	}
}

func testPatchHeaders(t *testing.T, b gcs.API) {
	o := put(t, b, "f", nil)
	full := bucket.Attrs{
		ContentType: "text/plain", ContentEncoding: "identity", ContentLanguage: "en", ContentDisposition: "inline",
		CacheControl: "no-store", CustomTime: "2020-02-03T04:05:06Z", StorageClass: o.StorageClass, Metadata: map[string]string{"k": "v"},
	}
	cleared := bucket.Attrs{CustomTime: full.CustomTime, StorageClass: full.StorageClass, Metadata: full.Metadata}
	for _, step := range []struct {
		patch bucket.Patch
		want  bucket.Attrs
	}{
		{bucket.Patch{Ref: o.Ref(), Headers: &full, Set: full.Metadata}, full},
		{bucket.Patch{Ref: o.Ref(), Set: full.Metadata}, full},
		{bucket.Patch{Ref: o.Ref(), Headers: &bucket.Attrs{}}, cleared},
	} {
		patched, err := b.Patch(t.Context(), step.patch)
		check(t, err)
		if !reflect.DeepEqual(patched.Attrs, step.want) {
			t.Errorf("got %+v, want %+v", patched.Attrs, step.want)
		}
	}
	_, err := b.Patch(t.Context(), bucket.Patch{Ref: o.Ref(), Headers: &bucket.Attrs{CustomTime: "2019-02-03T04:05:06Z"}})
	wantErr(t, err, bucket.ErrInvalid)
}

func TestManagedKeyHidesChecksumsFromListings(t *testing.T) {
	s, memory := startServer(t), buckettest.New()
	s.Bucket("data").ManagedKey, memory.ManagedKey = true, true
	for _, b := range []gcs.API{anonymous(t, s.Endpoint), memory} {
		put(t, b, "f", []byte("x"))
		o, err := b.Stat(t.Context(), "f")
		check(t, err)
		page, err := b.List(t.Context(), bucket.Query{})
		check(t, err)
		if !o.Holds(content([]byte("x"))) || o.KMSKey == "" || page.Objects[0].HasCRC32C() {
			t.Errorf("found %+v and listed %+v", o, page.Objects)
		}
	}
}

func TestAnotherClientsEditIsSeen(t *testing.T) {
	s := startServer(t)
	old := s.Bucket("data").Put("f", nil)
	s.Bucket("data").Edit("f", func(o *gcssim.Object) { o.Metadata["k"] = "v" })
	o, err := anonymous(t, s.Endpoint).Stat(t.Context(), "f")
	if err != nil || o.VersionID != bucket.VersionID(old.Generation) || o.AttrsID != 2 || o.Metadata["k"] != "v" || old.Metadata != nil {
		t.Errorf("edited %+v and found %+v, %v", old, o, err)
	}
}
