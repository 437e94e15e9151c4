package gcs_test

import (
	"errors"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/gcstest"
)

func TestEachCallNeedsItsRights(t *testing.T) {
	ctx := t.Context()
	failure := func(_ any, err error) error { return err }
	for name, c := range map[string]struct {
		needs gcstest.Rights
		call  func(bucket.Bucket, *bucket.Object) error
		want  error
	}{
		"stat":         {gcstest.MayGet, func(b bucket.Bucket, o *bucket.Object) error { return failure(b.Stat(ctx, o.Name)) }, nil},
		"stat missing": {gcstest.MayGet | gcstest.MayList, func(b bucket.Bucket, _ *bucket.Object) error { return failure(b.Stat(ctx, "g")) }, bucket.ErrNotFound},
		"list":         {gcstest.MayList, func(b bucket.Bucket, _ *bucket.Object) error { return failure(b.List(ctx, bucket.Query{})) }, nil},
		"delete":       {gcstest.MayDelete, func(b bucket.Bucket, o *bucket.Object) error { return b.Delete(ctx, source(o)) }, nil},
		"read": {gcstest.MayGet, func(b bucket.Bucket, o *bucket.Object) error {
			return failure(tryRead(t, b, bucket.Range{Name: o.Name, Generation: o.Generation, Length: 1}))
		}, nil},
		"create": {gcstest.MayCreate, func(b bucket.Bucket, _ *bucket.Object) error {
			return failure(tryPut(t, b, bucket.Target{Name: "g"}, nil))
		}, nil},
		"replace": {gcstest.MayCreate | gcstest.MayDelete, func(b bucket.Bucket, o *bucket.Object) error {
			return failure(tryPut(t, b, bucket.Target{Name: o.Name, IfGeneration: o.Generation}, nil))
		}, nil},
		"compose": {gcstest.MayGet | gcstest.MayCreate, func(b bucket.Bucket, o *bucket.Object) error {
			return failure(b.Compose(ctx, bucket.Target{Name: "g"}, []bucket.Source{source(o)}, o.Content()))
		}, nil},
		"patch": {gcstest.MayUpdate, func(b bucket.Bucket, o *bucket.Object) error {
			return failure(b.Patch(ctx, bucket.Patch{Source: source(o)}))
		}, nil},
		"move": {gcstest.MayGet | gcstest.MayCreate | gcstest.MayDelete, func(b bucket.Bucket, o *bucket.Object) error {
			return failure(b.Move(ctx, bucket.Move{Name: o.Name, Version: o.Version, To: "g"}))
		}, nil},
	} {
		s := startServer(t)
		stored, b := s.Bucket("data"), anonymous(t, s.Endpoint)
		o := put(t, b, "f", []byte("x"))
		for _, lacking := range []gcstest.Rights{gcstest.MayGet, gcstest.MayList, gcstest.MayCreate, gcstest.MayDelete, gcstest.MayUpdate} {
			if c.needs&lacking == 0 {
				continue
			}
			stored.Allow(gcstest.AllRights &^ lacking)
			if err := c.call(b, o); !errors.Is(err, bucket.ErrPermission) {
				t.Errorf("%s without %05b: got %v", name, lacking, err)
			}
		}
		stored.Allow(c.needs)
		if err := c.call(b, o); !errors.Is(err, c.want) {
			t.Errorf("%s with its rights: got %v", name, err)
		}
	}
}

func TestLayoutNeedsTheRightToListOrToGet(t *testing.T) {
	s := startServer(t)
	stored, b := s.HierarchicalBucket("data"), anonymous(t, s.Endpoint)
	stored.Allow(gcstest.MayGet)
	if layout, err := b.Layout(t.Context(), ""); err != nil || layout.Hierarchical {
		t.Errorf("with only the right to get, got %+v, %v", layout, err)
	}
	for _, allowed := range []gcstest.Rights{0, gcstest.MayCreate} {
		stored.Allow(allowed)
		_, err := b.Layout(t.Context(), "")
		wantErr(t, err, bucket.ErrPermission)
	}
}

func TestLayoutWhereOnlyLookupsAreAnswered(t *testing.T) {
	s := startServer(t)
	s.Bucket("data").Put("d/", nil)
	s.SetFaults(func(r gcstest.Request) gcstest.Fault {
		if r.Kind == gcstest.Stat {
			return gcstest.None
		}
		return gcstest.Forbidden
	})
	for _, prefix := range []string{"", "d/"} {
		_, err := anonymous(t, s.Endpoint).Layout(t.Context(), prefix)
		check(t, err)
	}
}

func TestLayoutTakesNoOutageForALackOfRights(t *testing.T) {
	s := startServer(t)
	s.Bucket("data").Allow(gcstest.MayGet)
	for failing := range 4 { // the layout, a listing, a lookup and the test of permissions
		seen := 0
		s.SetFaults(func(gcstest.Request) gcstest.Fault {
			seen++
			if seen > failing {
				return gcstest.Unavailable
			}
			return gcstest.None
		})
		_, err := anonymous(t, s.Endpoint).Layout(t.Context(), "")
		wantErr(t, err, bucket.ErrUnavailable)
	}
}
