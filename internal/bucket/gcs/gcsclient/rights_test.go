package gcsclient_test

import (
	"errors"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

func TestEachCallNeedsItsRights(t *testing.T) {
	ctx := t.Context()
	failure := func(_ any, err error) error { return err }
	for name, c := range map[string]struct {
		needs gcssim.Rights
		call  func(gcs.API, *bucket.Object) error
		want  error
	}{
		"stat":         {gcssim.MayGet, func(b gcs.API, o *bucket.Object) error { return failure(b.Stat(ctx, o.Name)) }, nil},
		"stat missing": {gcssim.MayGet | gcssim.MayList, func(b gcs.API, _ *bucket.Object) error { return failure(b.Stat(ctx, "g")) }, bucket.ErrNotFound},
		"list":         {gcssim.MayList, func(b gcs.API, _ *bucket.Object) error { return failure(b.List(ctx, bucket.Query{})) }, nil},
		"delete":       {gcssim.MayDelete, func(b gcs.API, o *bucket.Object) error { return b.Delete(ctx, o.Ref()) }, nil},
		"read": {gcssim.MayGet, func(b gcs.API, o *bucket.Object) error {
			return failure(tryRead(t, b, bucket.Range{Name: o.Name, VersionID: o.VersionID, Length: 1}))
		}, nil},
		"create": {gcssim.MayCreate, func(b gcs.API, _ *bucket.Object) error {
			return failure(tryPut(t, b, bucket.Target{Name: "g"}, nil))
		}, nil},
		"replace": {gcssim.MayCreate | gcssim.MayDelete, func(b gcs.API, o *bucket.Object) error {
			return failure(tryPut(t, b, bucket.Target{Name: o.Name, IfVersion: o.VersionID}, nil))
		}, nil},
		"compose": {gcssim.MayGet | gcssim.MayCreate, func(b gcs.API, o *bucket.Object) error {
			return failure(b.Compose(ctx, bucket.Target{Name: "g"}, []bucket.Ref{o.Ref()}, o.Content()))
		}, nil},
		"patch": {gcssim.MayUpdate, func(b gcs.API, o *bucket.Object) error {
			return failure(b.Patch(ctx, bucket.Patch{Ref: o.Ref()}))
		}, nil},
		"move": {gcssim.MayGet | gcssim.MayCreate | gcssim.MayDelete, func(b gcs.API, o *bucket.Object) error {
			return failure(b.Move(ctx, bucket.Move{Name: o.Name, Version: o.Version, To: "g"}))
		}, nil},
	} {
		s := startServer(t)
		stored, b := s.Bucket("data"), anonymous(t, s.Endpoint)
		o := put(t, b, "f", []byte("x"))
		for _, lacking := range []gcssim.Rights{gcssim.MayGet, gcssim.MayList, gcssim.MayCreate, gcssim.MayDelete, gcssim.MayUpdate} {
			if c.needs&lacking == 0 {
				continue
			}
			stored.Allow(gcssim.AllRights &^ lacking)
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
	stored.Allow(gcssim.MayGet)
	if layout, err := b.Layout(t.Context(), ""); err != nil || layout.Hierarchical {
		t.Errorf("with only the right to get, got %+v, %v", layout, err)
	}
	for _, allowed := range []gcssim.Rights{0, gcssim.MayCreate} {
		stored.Allow(allowed)
		_, err := b.Layout(t.Context(), "")
		wantErr(t, err, bucket.ErrPermission)
	}
}

func TestLayoutWhereOnlyLookupsAreAnswered(t *testing.T) {
	s := startServer(t)
	s.Bucket("data").Put("d/", nil)
	s.SetFaults(func(r gcssim.Request) gcssim.Fault {
		if r.Kind == gcssim.Stat {
			return gcssim.None
		}
		return gcssim.Forbidden
	})
	for _, prefix := range []string{"", "d/"} {
		_, err := anonymous(t, s.Endpoint).Layout(t.Context(), prefix)
		check(t, err)
	}
}

func TestLayoutTakesNoOutageForALackOfRights(t *testing.T) {
	s := startServer(t)
	s.Bucket("data").Allow(gcssim.MayGet)
	for failing := range 4 { // the layout, a listing, a lookup and the test of permissions
		seen := 0
		s.SetFaults(func(gcssim.Request) gcssim.Fault {
			seen++
			if seen > failing {
				return gcssim.Unavailable
			}
			return gcssim.None
		})
		_, err := anonymous(t, s.Endpoint).Layout(t.Context(), "")
		wantErr(t, err, bucket.ErrUnavailable)
	}
}
