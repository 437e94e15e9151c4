package gcsclient_test

import (
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

func TestFolders(t *testing.T) {
	overBoth(t, func(t *testing.T, grpc bool) { testFolders(t, gcssimBucket(t, true, grpc)) })
	t.Run("memory", func(t *testing.T) { testFolders(t, memoryBucket(true)) })
}

func testFolders(t *testing.T, b gcs.API) {
	ctx := t.Context()
	_, err := b.StatFolder(ctx, "a/")
	wantErr(t, err, bucket.ErrNotFound)
	check(t, b.CreateFolder(ctx, "a/e #%/"))
	created, err := b.StatFolder(ctx, "a/")
	check(t, err)
	page, err := b.List(ctx, bucket.Query{Shallow: true})
	check(t, err)
	if created.IsZero() || !page.FoldersCreated["a/"].Equal(created) {
		t.Errorf("the folder was made at %v, and a listing says %v", created, page.FoldersCreated)
	}
	wantErr(t, b.CreateFolder(ctx, "a/"), bucket.ErrExists)
	wantErr(t, b.DeleteFolder(ctx, "a/"), bucket.ErrNotEmpty)
	o := put(t, b, "a/full/f", []byte("x"))
	put(t, b, "a/f", nil)
	wantErr(t, b.DeleteFolder(ctx, "a/full/"), bucket.ErrNotEmpty)

	check(t, b.CreateFolder(ctx, "taken/"))
	wantErr(t, b.RenameFolder(ctx, "a/", "taken/"), bucket.ErrExists)
	wantErr(t, b.RenameFolder(ctx, "absent/", "b/"), bucket.ErrNotFound)
	check(t, b.RenameFolder(ctx, "a/", "b?/"))
	_, err = b.StatFolder(ctx, "a/")
	wantErr(t, err, bucket.ErrNotFound)
	o.Name = "b?/full/f"
	wantContent(t, b, o, []byte("x"))
	for _, limit := range []int{0, 1} {
		names, prefixes := listAll(t, b, bucket.Query{Prefix: "b?/", Shallow: true, Limit: limit})
		if !slices.Equal(names, []string{"b?/f"}) || !slices.Equal(prefixes, []string{"b?/e #%/", "b?/full/"}) {
			t.Errorf("got objects %q and prefixes %q", names, prefixes)
		}
	}
	check(t, b.DeleteFolder(ctx, "b?/e #%/"))
	wantErr(t, b.DeleteFolder(ctx, "b?/e #%/"), bucket.ErrNotFound)
}

func TestRenameFolderRidesOutFailedPolls(t *testing.T) {
	s := startServer(t)
	s.HierarchicalBucket("data").PutFolder("a/")
	failures := 2
	s.SetFaults(func(r gcssim.Request) gcssim.Fault {
		if strings.Contains(r.Path, "/operations/") && failures > 0 {
			failures--
			return gcssim.Unavailable
		}
		return gcssim.None
	})
	check(t, anonymous(t, s.Endpoint).RenameFolder(t.Context(), "a/", "b/"))
	if stats := s.Take(); stats.Writes != 1 || stats.Others != 3 {
		t.Errorf("got %d renames and %d polls, want 1 and 3", stats.Writes, stats.Others)
	}
}

func TestRenameFolderReportsAFailedOperation(t *testing.T) {
	url := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `{"name":"operations/1","done":true,"error":{"code":6,"message":"taken"}}`)
	})
	wantErr(t, anonymous(t, url).RenameFolder(t.Context(), "a/", "b/"), bucket.ErrExists)
}

func TestThrottledPollsLeaveARenameInDoubt(t *testing.T) {
	t.Parallel() // the client pauses between polls
	s := startServer(t)
	s.HierarchicalBucket("data").PutFolder("a/")
	s.SetFaults(func(r gcssim.Request) gcssim.Fault {
		if strings.Contains(r.Path, "/operations/") {
			return gcssim.Throttled
		}
		return gcssim.None
	})
	err := anonymous(t, s.Endpoint).RenameFolder(t.Context(), "a/", "b/")
	if !errors.Is(err, bucket.ErrUnavailable) || errors.Is(err, bucket.ErrNotApplied) {
		t.Errorf("got %v", err)
	}
}
