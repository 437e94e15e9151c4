package gcs_test

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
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

func TestSweepRemovesOnlyAbandonedTemporaryObjects(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := buckettest.New()
		b.PageSize = 1
		live, dead := b.Open(b, "data", "").Temps(), b.Open(b, "data", "").Temps()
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
