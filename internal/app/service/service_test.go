package service_test

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/app/service"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/data/prefetch"
	"github.com/cistern-fs/cistern/internal/data/rights"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/fs/notify"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/kernel/readpath"
	"github.com/cistern-fs/cistern/internal/meta/index"
	"github.com/cistern-fs/cistern/internal/meta/snapshot"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/observe/waits"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

const mib = 1 << 20

// noKernel has cached nothing, so it has nothing to drop.
type noKernel struct{ namespace.Kernel }

func (noKernel) Notify(notify.Notice) {}

// fixture is the service of a mount of gs://data/root/ on /mnt, with a file cache of 10 MiB.
type fixture struct {
	*testing.T
	*service.Service
	stored *buckettest.Bucket
}

func run(t *testing.T, test func(*fixture)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		f, log := &fixture{T: t, stored: buckettest.New()}, slog.New(slog.DiscardHandler)
		f.Service = &service.Service{
			Target: service.Target{Bucket: "data", Root: "root/"}, Config: config.Default(), MountPoint: "/mnt", Started: time.Now(), Loads: 4, ListMemory: mib,
			Metrics: metrics.New(), Waits: new(waits.Recorder), Spooler: upload.New(upload.Options{TempDir: t.TempDir(), Log: log, Now: time.Now}),
			ReadPath: func() (readpath.Path, string) { return readpath.PageCache, "" },
			Reentry: func() func(string) (string, bool) {
				return func(p string) (string, bool) { return strings.CutPrefix(p, "/mnt/") }
			},
			Supervisor: func() *control.SupervisorStatus { return nil },
		}
		defer f.Spooler.Close()
		var err error
		f.Config.FileCache.Dir = t.TempDir()
		f.Disk, err = diskcache.Open(diskcache.Options{Dir: f.Config.FileCache.Dir, Limit: 10 * mib, MaxFiles: 64, Log: log})
		f.ok(err)
		defer f.Disk.Close()
		f.Content, err = content.NewStore(content.Options{Disk: f.Disk, Memory: 32 * mib, MaxDownloads: 8, DownloadsPerFile: 2, MaxRequest: mib, Metrics: f.Metrics, Log: log})
		f.ok(err)
		defer f.Content.Close()
		f.Index = index.New(index.Options{TTL: time.Hour, StatBytes: mib, TypeBytes: mib, ImplicitDirs: true, Now: time.Now})
		defer f.Index.Close()
		f.Namespace, err = namespace.New(t.Context(), namespace.Options{Bucket: "data", Attach: f.attach, Index: f.Index, Spooler: f.Spooler, NodeBytes: mib, Log: log})
		f.ok(err)
		defer f.Namespace.Close()
		f.Namespace.Start(noKernel{})
		test(f)
	})
}

func (f *fixture) attach(ctx context.Context, name string, _ *volume.Record) (*volume.Volume, error) {
	v := &volume.Volume{Name: name, Root: f.Root, Bucket: f.stored.Open(f.stored, name, f.Root)}
	proofs := rights.New(ctx, rights.Options{Bucket: v.Bucket, TTL: time.Hour})
	v.Content = f.Content.Bucket("", name, proofs.Observe(v.Bucket), content.Access{Identity: "user", Proofs: proofs})
	v.Tree = f.Index.Tree(v.Content, index.TreeOptions{Hidden: f.Root + bucket.TempDir})
	v.Watcher = prefetch.NewWatcher(ctx, v.Scope(), prefetch.Options{Bucket: name})
	return v, nil
}

func (f *fixture) ok(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f *fixture) want(holds bool, format string, values ...any) {
	f.Helper()
	if !holds {
		f.Errorf(format, values...)
	}
}

func (f *fixture) fails(err error, text string) {
	f.Helper()
	f.want(err != nil && strings.Contains(err.Error(), text), "got %v, without %q", err, text)
}

func (f *fixture) put(size int, paths ...string) {
	for _, path := range paths {
		f.stored.Store(f.Root+path, make([]byte, size))
	}
}

func (f *fixture) link(path, target string) {
	f.stored.StoreAttrs(f.Root+path, nil, bucket.Attrs{Metadata: map[string]string{"gcsfuse_symlink_target": target}})
}

// warm returns the last report, with all the warnings.
func (f *fixture) warm(r control.WarmRequest, paths ...string) (last control.Progress, err error) {
	r.Paths = paths
	err = f.Warm(f.Context(), r, func(p control.Progress) {
		p.Warning = last.Warning + p.Warning
		last = p
	})
	return last, err
}

func (f *fixture) mustWarm(r control.WarmRequest, paths ...string) control.Progress {
	f.Helper()
	last, err := f.warm(r, paths...)
	f.ok(err)
	return last
}

func (f *fixture) status(r control.StatusRequest) (status control.Status) {
	f.Helper()
	f.ok(f.Status(f.Context(), r, func(s control.Status) { status = s }))
	return status
}

func (f *fixture) cached(path string) int64 {
	f.Helper()
	return f.status(control.StatusRequest{Path: path, List: true}).CachedBytes
}

func (f *fixture) pins(paths ...string) (pins []string) {
	f.Helper()
	f.ok(f.Pins(f.Context(), control.PathsRequest{Paths: paths}, func(p control.Pin) { pins = append(pins, strings.TrimSpace(p.Object+" "+p.Via+p.Owner)) }))
	slices.Sort(pins)
	return pins
}

func (f *fixture) change(command func(context.Context, control.PathsRequest, func(control.Progress)) error, paths ...string) (done control.Progress) {
	f.Helper()
	f.ok(command(f.Context(), control.PathsRequest{Paths: paths}, func(p control.Progress) { done = p }))
	return done
}

var plain, pinned = control.WarmRequest{}, control.WarmRequest{Pin: true}

func TestWarmLoadsEachFileOnce(t *testing.T) {
	run(t, func(f *fixture) {
		f.put(1000, "d/a", "d/sub/b", "other")
		listed := f.mustWarm(control.WarmRequest{MetadataOnly: true}, "d")
		f.want(listed.Files == 2 && f.cached("d") == 0, "listing gave %+v", listed)
		got := f.mustWarm(plain, "d", "d/a", " d / a ")
		f.want(got == control.Progress{Listed: true, Files: 2, Bytes: 2000, LoadedFiles: 2, LoadedBytes: 2000}, "got %+v", got)
		f.mustWarm(plain, "d")
		s := f.status(control.StatusRequest{List: true})
		f.want(s.Files == 3 && s.CachedBytes == 2000 && s.DownloadedBytes == 2000 && s.Complete, "got %+v", s)
	})
}

func TestWarmLoadsWhatTheBucketHasNow(t *testing.T) {
	run(t, func(f *fixture) {
		f.put(1000, "d/a")
		f.mustWarm(plain, "d")
		f.put(7, "d/a", "d/new")
		got := f.mustWarm(plain, "d")
		f.want(got.LoadedBytes == 14 && f.cached("d") == 14, "got %+v", got)
	})
}

func TestShardsAreDisjointAndCoverEverything(t *testing.T) {
	run(t, func(f *fixture) {
		f.put(10, strings.Fields("d/0 d/1 d/2 d/3 d/4 d/5 d/6 d/7 d/8 d/9")...)
		var files []int64
		for shard := range uint32(3) {
			files = append(files, f.mustWarm(control.WarmRequest{Shard: shard, Shards: 3}, "d").LoadedFiles)
		}
		f.want(files[0]+files[1]+files[2] == 10 && slices.Min(files) > 0 && f.cached("d") == 100, "the shards have %v files", files)
		_, err := f.warm(control.WarmRequest{Shard: 3, Shards: 3}, "d")
		f.fails(err, "no shard 3 of 3")
	})
}

func TestWarmLoadsTheRestAndNamesWhatIsWrong(t *testing.T) {
	run(t, func(f *fixture) {
		f.put(10, "d/a", "blob")
		f.put(0, "empty/")
		f.link("d/in", "/mnt/blob")
		f.link("d/out", "/usr/bin/env")
		got, err := f.warm(plain, "d", "absent")
		f.fails(err, `"absent" does not exist`)
		f.want(got.LoadedFiles == 2 && strings.Contains(got.Warning, `skipped the symlink "d/out"`), "got %+v", got)
		_, err = f.warm(plain, "d/out")
		f.fails(err, "cannot be followed")
		_, err = f.warm(plain, "empty")
		f.fails(err, `found no file under "/empty"`)
	})
}

func TestWarmStaysWithinTheCacheAndTheMemory(t *testing.T) {
	run(t, func(f *fixture) {
		f.put(4*mib, "d/a", "d/b", "d/c")
		got := f.mustWarm(plain, "d")
		f.want(got.LoadedFiles == 2 && strings.Contains(got.Warning, "12 MiB cannot fit in the cache of 10 MiB"), "got %+v", got)
		advice := f.status(control.StatusRequest{List: true}).Advice
		f.want(len(advice) == 1 && strings.Contains(advice[0], "(12 MiB) is larger than the cache"), "got %q", advice)
		_, err := f.warm(pinned, "d")
		f.fails(err, "12 MiB")
		f.want(len(f.pins()) == 0, "a refusal left the pins %q", f.pins())
		f.ListMemory = 300
		_, err = f.warm(plain, "d")
		f.fails(err, "warm them in parts")
	})
}

func TestPinsKeepFilesUntilEveryPathIsUnpinned(t *testing.T) {
	run(t, func(f *fixture) {
		f.put(1000, "blobs/shared", "v1/own")
		f.link("v1/link", "../blobs/shared")
		f.link("v2/link", "../blobs/shared")
		f.mustWarm(pinned, "v1", "v2")
		f.want(slices.Contains(f.pins("v2"), "gs://data/root/blobs/shared gs://data/root/v2/link"), "got %q", f.pins("v2"))
		got := f.change(f.Evict, "v1")
		f.want(got == control.Progress{PinnedFiles: 2}, "evicting pinned files gave %+v", got)
		f.change(f.Unpin, "v1")
		got = f.change(f.Evict, "v1")
		f.want(got == control.Progress{Files: 1, Bytes: 1000, PinnedFiles: 1}, "evicting after one unpin gave %+v", got)
		f.change(f.Unpin, "v2")
		f.change(f.Evict, "v2")
		f.want(len(f.pins()) == 0 && f.cached("") == 0, "%q and %d bytes are left", f.pins(), f.cached(""))
	})
}

func TestKeepPinsRemovesOnlyThoseOfOtherOwners(t *testing.T) {
	run(t, func(f *fixture) {
		f.put(10, "f")
		for _, owner := range []string{"", "gone", "kept"} {
			f.mustWarm(control.WarmRequest{Pin: true, PinOwner: owner}, "f")
		}
		f.ok(f.KeepPins(f.Context(), control.OwnersRequest{Owners: []string{"kept"}}))
		f.want(slices.Equal(f.pins(), []string{"gs://data/root/f", "gs://data/root/f kept"}), "got %q", f.pins())
	})
}

func TestEvictRemovesAFileThatTheBucketHasLost(t *testing.T) {
	run(t, func(f *fixture) {
		f.put(10, "d/a")
		f.mustWarm(plain, "d")
		f.stored.Remove("root/d/a")
		got := f.change(f.Evict, "d")
		f.want(got.Files == 1, "got %+v", got)
		f.fails(f.Evict(f.Context(), control.PathsRequest{Paths: []string{"absent"}}, func(control.Progress) {}), "cistern cache clear")
	})
}

func TestCommandsWithoutAFileCache(t *testing.T) {
	run(t, func(f *fixture) {
		f.Disk, f.Config.FileCache.Dir = nil, ""
		f.put(10, "f")
		_, err := f.warm(plain, "f")
		f.fails(err, "no file cache")
		f.fails(f.Evict(f.Context(), control.PathsRequest{Paths: []string{"f"}}, nil), "no file cache")
		f.mustWarm(control.WarmRequest{MetadataOnly: true}, "f")
		s := f.status(control.StatusRequest{})
		f.want(len(f.pins()) == 0 && s.Files == 1 && !s.Complete && strings.Contains(s.Advice[0], "--cache-dir"), "got %+v", s)
	})
}

func TestInvalidateShowsAChangeWithinTheTTL(t *testing.T) {
	run(t, func(f *fixture) {
		size := func() int64 { return f.status(control.StatusRequest{Path: "f", List: true}).Bytes }
		f.put(10, "f")
		before := size()
		f.put(7, "f")
		stale := size()
		f.ok(f.Invalidate(f.Context(), control.PathsRequest{Paths: []string{"f"}}))
		f.want(before == 10 && stale == 10 && size() == 7, "the sizes were %d, %d and %d", before, stale, size())
		f.fails(f.Status(f.Context(), control.StatusRequest{Path: "absent", List: true}, nil), `"absent" does not exist`)
	})
}

func TestWatchFollowsTheCacheEachSecond(t *testing.T) {
	run(t, func(f *fixture) {
		f.put(10, "d/f")
		ctx, stop := context.WithTimeout(f.Context(), 2500*time.Millisecond)
		defer stop()
		var cached []int64
		err := f.Status(ctx, control.StatusRequest{Path: "d", List: true, Watch: true}, func(s control.Status) {
			cached = append(cached, s.CachedBytes)
			f.mustWarm(plain, "d")
		})
		f.want(errors.Is(err, context.DeadlineExceeded) && slices.Equal(cached, []int64{0, 10, 10}), "got %v and %v", cached, err)
	})
}

func TestPrefetchListTakesEverySpellingOfAPath(t *testing.T) {
	run(t, func(f *fixture) {
		read := func(text string) (*service.PrefetchList, error) {
			name := filepath.Join(f.TempDir(), "list")
			f.ok(os.WriteFile(name, []byte(text), 0o600))
			opened, err := os.Open(name)
			f.ok(err)
			defer opened.Close()
			file, err := snapshot.Local(opened)
			f.ok(err)
			return service.ReadPrefetchList(f.Context(), file, f.Target, f.MountPoint, mib)
		}
		f.put(10, "a", "b", "d/c", "unlisted")
		list, err := read("./a\n/mnt/b\ngs://data/root/d\nabsent\na\n")
		f.ok(err)
		var mu sync.Mutex
		var visited []string
		f.ok(f.VisitListed(f.Context(), list, f.Namespace.Attached()["data"], func(o *content.Object) error {
			mu.Lock()
			defer mu.Unlock()
			visited = append(visited, o.Name)
			return nil
		}))
		slices.Sort(visited)
		f.want(slices.Equal(visited, []string{"root/a", "root/b", "root/d/c"}), "got %q", visited)
		for _, outside := range []string{"/mnt2/a", "gs://data/a", "gs://other/root/a"} {
			_, err = read(outside)
			f.fails(err, "not in the mount")
		}
	})
}

func TestDifferenceNamesSettingsButNotTheirValues(t *testing.T) {
	describe := func(root string, change func(*config.Config)) control.Description {
		cfg := config.Default()
		cfg.Mount.Options = []string{"noatime", "nodev"}
		change(cfg)
		return service.Describe(service.Target{Bucket: "data", Root: root}, *cfg)
	}
	unchanged := func(*config.Config) {}
	for want, wanted := range map[string]control.Description{
		"":                        describe("d/", func(c *config.Config) { c.Foreground, c.Mount.Options = true, []string{"nodev", "noatime", "nodev"} }),
		"a mount of gs://data/d/": describe("", unchanged),
		"a mount of gs://data/d/ that has other settings (Connection.AppName)": describe("d/", func(c *config.Config) { c.Connection.AppName = "secret" }),
	} {
		if got := service.Difference(describe("d/", unchanged), wanted); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestMountOfAnotherS3ServerDiffers(t *testing.T) {
	describe := func(endpoint string) control.Description {
		t.Setenv("AWS_ENDPOINT_URL", endpoint)
		return service.Describe(service.Target{Bucket: "s3:data"}, *config.Default())
	}
	want := "a mount of s3://data/ that has other settings (AWS_ENDPOINT_URL)"
	if got := service.Difference(describe("http://localhost:1"), describe("http://localhost:2")); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
