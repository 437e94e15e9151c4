package gcs_test

import (
	"bytes"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func holdsOnly(t *testing.T, b *buckettest.Bucket, names ...string) {
	t.Helper()
	if slices.Sort(names); !slices.Equal(b.Names(), names) {
		t.Errorf("the bucket holds %q, want %q", b.Names(), names)
	}
}

func TestMorePartsThanOneRequestTakesAreJoined(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, data, target := buckettest.New(), []byte(strings.Repeat("abc", gcs.MaxComposeSources)), bucket.Target{Name: "f"}
		upload := b.Open(b, "data", "", 2).NewUpload(bucket.UploadSpec{Target: target, Data: bytes.NewReader(data), Streams: 2})
		for end := range data {
			check(t, upload.Send(t.Context(), int64(end)))
		}
		_, err := upload.Commit(t.Context(), target, b.Store("model", data).Content())
		check(t, err)
		upload.Close(t.Context())
		if !bytes.Equal(b.Data("f"), data) {
			t.Errorf("the object holds %q", b.Data("f"))
		}
		holdsOnly(t, b, "f", "model")
	})
}

func TestSweepRemovesOnlyAbandonedTemporaryObjects(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := buckettest.New()
		b.PageSize = 1
		live, dead := b.Open(b, "data", "", 1).Temps(), b.Open(b, "data", "", 1).Temps()
		own := bucket.NewTempName("f")
		for name, temps := range map[string]*bucket.Temps{own: live, bucket.NewTempName("dir/g"): dead} {
			temps.Mark(t.Context(), name)
			temps.Add(b.Store(name, []byte("text")).Ref())
		}
		abandoned, recent, foreign := bucket.TempDir+"0123456789abcdef", bucket.TempDir+"fedcba9876543210", bucket.TempDir+"notes"
		b.Store(abandoned, nil)
		b.Store(foreign, nil)
		time.Sleep(24 * time.Hour)
		b.Store(recent, nil)
		check(t, live.Sweep(t.Context(), time.Now()))
		_, id := bucket.SplitTemp(own)
		holdsOnly(t, b, own, bucket.TempDir+id, recent, foreign)
	})
}
