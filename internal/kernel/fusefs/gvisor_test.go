package fusefs

import (
	"context"
	"log/slog"
	"math"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/observe/waits"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// unmounted returns a file system that takes the test's calls as a kernel's, which has offered those capabilities.
func unmounted(t *testing.T, b *buckettest.Bucket, offered uint64) *fileSystem {
	log, set := slog.New(slog.DiscardHandler), metrics.New()
	store, err := content.NewStore(content.Options{Memory: 16 << 20, MaxDownloads: 4, DownloadsPerFile: 4, MaxRequest: 8 << 20, Metrics: set, Log: log})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(store.Close)
	cache := index.New(index.Options{TTL: time.Minute, NegativeTTL: time.Minute, StatBytes: 1 << 20, TypeBytes: 1 << 20, Now: time.Now})
	spooler := upload.New(upload.Options{TempDir: t.TempDir(), MaxBytes: math.MaxInt64, MaxFiles: 4, Log: log, Now: time.Now})
	t.Cleanup(spooler.Close)
	source := store.Bucket("", "data", b, content.Access{})
	attach := func(context.Context, string, *volume.Record) (*volume.Volume, error) {
		return &volume.Volume{Content: source, Name: "data", Bucket: b.Open(b, "data", "", 1), Tree: cache.Tree(source, index.TreeOptions{})}, nil
	}
	ns, err := namespace.New(t.Context(), namespace.Options{Bucket: "data", Attach: attach, Index: cache, Spooler: spooler, NodeBytes: math.MaxInt64, Log: log})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(ns.Close)
	fs := newFileSystem(MountPoint{}, ns, Options{Metrics: set, Waits: new(waits.Recorder), Log: log})
	fs.offered = offered
	return fs
}

func TestOnlyLinuxGetsNegativeEntries(t *testing.T) {
	for offered, want := range map[uint64]fuse.Status{fuse.CAP_ATOMIC_O_TRUNC: fuse.OK, fuse.CAP_MAX_PAGES: fuse.ENOENT} {
		synctest.Test(t, func(t *testing.T) {
			got := unmounted(t, buckettest.New(), offered).Lookup(nil, &fuse.InHeader{NodeId: fuse.FUSE_ROOT_ID}, "absent", new(fuse.EntryOut))
			if got != want {
				t.Errorf("with the capabilities %#x, an absent name gives %v", offered, got)
			}
		})
	}
}

func TestGVisorsOverwriteKeepsTheOldObjectUntilItsClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := buckettest.New()
		b.Store("f", []byte("old"))
		fs := unmounted(t, b, fuse.CAP_MAX_PAGES)
		wantStored := func(status fuse.Status, want string) {
			t.Helper()
			if got := string(b.Data("f")); status != fuse.OK || got != want {
				t.Fatalf("the call gave %v, and the bucket holds %q, want %q", status, got, want)
			}
		}
		var entry fuse.EntryOut
		wantStored(fs.Lookup(nil, &fuse.InHeader{NodeId: fuse.FUSE_ROOT_ID}, "f", &entry), "old")
		header := fuse.InHeader{NodeId: entry.NodeId, Unique: 2}
		wantStored(fs.SetAttr(nil, &fuse.SetAttrIn{SetAttrInCommon: fuse.SetAttrInCommon{InHeader: header, Valid: fuse.FATTR_SIZE}}, new(fuse.AttrOut)), "old")
		var open fuse.OpenOut
		wantStored(fs.Open(nil, &fuse.OpenIn{InHeader: header, Flags: uint32(os.O_WRONLY)}, &open), "old")
		time.Sleep(time.Minute)
		_, status := fs.Write(nil, &fuse.WriteIn{InHeader: header, Fh: open.Fh}, []byte("n"))
		wantStored(status, "old")
		wantStored(fs.Flush(nil, &fuse.FlushIn{InHeader: header, Fh: open.Fh}), "n")
	})
}
