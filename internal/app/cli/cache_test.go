package cli

import (
	"bytes"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/mount"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

const largeFile = 3 << 20

// fillCache stores a large object under each name, and loads it into a cache directory.
func (sh *shell) fillCache(dir string, names ...string) {
	sh.Helper()
	cfg, log := config.Default(), slog.New(slog.DiscardHandler)
	cfg.Auth.Anonymous, cfg.Connection.Endpoint = true, sh.server.Endpoint
	storage := mount.NewStorage(cfg, "", log)
	defer storage.Close()
	b, err := storage.Bucket(sh.Context(), "data", "")
	sh.ok(err)
	disk, err := diskcache.Open(diskcache.Options{Dir: dir, Limit: 10 * largeFile, MaxFiles: 16, Log: log})
	sh.ok(err)
	defer disk.Close()
	store, err := content.NewStore(content.Options{Disk: disk, Memory: 32 << 20, MaxDownloads: 4, DownloadsPerFile: 1, MaxRequest: largeFile, Metrics: metrics.New(), Log: log})
	sh.ok(err)
	defer store.Close()
	objects := store.Bucket("", "data", b, content.Access{})
	for _, name := range names {
		sh.bucket.PutSynthetic(name, largeFile)
		o, err := b.Stat(sh.Context(), name)
		sh.ok(err)
		sh.ok(objects.Object(name, o.Version).Load(sh.Context(), func(int64) {}))
	}
}

func TestCacheIsMeasuredVerifiedAndCleared(t *testing.T) {
	sh := newShell(t)
	sh.fillCache("cache", "a", "b")
	sh.succeeds("cache usage cache", ` in 2 entries, 0 partial$`)
	sh.succeeds("cache verify cache", `0 damaged, 0 removed$`)
	sh.ok(filepath.WalkDir("cache", func(path string, _ fs.DirEntry, err error) error {
		if data, _ := os.ReadFile(path); len(data) >= largeFile {
			sh.write(path, string(bytes.Repeat([]byte{1}, 16))+string(data[16:]))
			return fs.SkipAll
		}
		return err
	}))
	sh.succeeds("cache verify cache", `1 damaged, 1 removed$`)
	sh.write("cache/own", "")
	sh.succeeds("cache clear --json cache", `"removed_entries":1`)
	_, err := os.Stat("cache/own")
	sh.ok(err)
	sh.fails("cache usage absent", `absent: no such file`)
}
