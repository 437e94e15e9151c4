package mount

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/fs/notify"
	"github.com/cistern-fs/cistern/internal/kernel/fusefs"
	"github.com/cistern-fs/cistern/internal/kernel/supervisor"
	"github.com/cistern-fs/cistern/internal/meta/snapshot"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// fixture has a simulated bucket called data, which holds d/f, and a regular file at notDir.
type fixture struct {
	*testing.T
	server      *gcssim.Server
	dir, notDir string
	onWarning   func(string)
	warnings    []string
}

func newFixture(t *testing.T) *fixture {
	t.Helper()
	server, err := gcssim.Start()
	f := &fixture{T: t, server: server, dir: t.TempDir(), onWarning: func(string) {}}
	f.ok(err)
	t.Cleanup(server.Close)
	server.Bucket("data").PutSynthetic("d/f", 100)
	f.notDir = filepath.Join(f.dir, "file")
	f.ok(os.WriteFile(f.notDir, nil, 0o600))
	return f
}

func (f *fixture) ok(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f *fixture) fails(err error, text string) {
	f.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		f.Errorf("got %v, without %q", err, text)
	}
}

func (f *fixture) config(flags ...string) *config.Config {
	f.Helper()
	set := config.NewFlags()
	f.ok(set.Set().Parse(append([]string{"--anonymous-access", "--custom-endpoint=" + f.server.Endpoint, "--temp-dir=" + f.dir}, flags...)))
	cfg, _, err := set.Load()
	f.ok(err)
	return cfg
}

// noKernel has cached nothing, so it has nothing to drop.
type noKernel struct{ namespace.Kernel }

func (noKernel) Notify(notify.Notice) {}

// build makes all of a mount that lies below the kernel.
func (f *fixture) build(bucket string, flags ...string) (*Mount, error) {
	f.Helper()
	m := newMount(Options{Bucket: bucket, Config: f.config(flags...), Log: slog.New(slog.DiscardHandler), ShowWarning: func(text string) {
		f.warnings = append(f.warnings, text)
		f.onWarning(text)
	}})
	f.Cleanup(func() { m.close(context.Background()) })
	err := m.build(f.Context())
	if err == nil {
		m.ns.Start(noKernel{})
	}
	return m, err
}

func (f *fixture) mustBuild(bucket string, flags ...string) *Mount {
	f.Helper()
	m, err := f.build(bucket, flags...)
	f.ok(err)
	return m
}

// snapshot saves gs://data/d/, and returns the file's name.
func (f *fixture) snapshot() string {
	f.Helper()
	storage := NewStorage(f.config(), "", slog.New(slog.DiscardHandler))
	defer storage.Close()
	b, err := storage.Bucket(f.Context(), "data", "d/")
	f.ok(err)
	file, err := os.Create(filepath.Join(f.dir, "snapshot"))
	f.ok(err)
	w := snapshot.NewWriter(file, snapshot.Info{Bucket: "data", Prefix: "d/"})
	f.ok(w.AddListed(f.Context(), b, func(snapshot.Info) {}))
	_, err = w.Finish()
	f.ok(errors.Join(err, file.Close()))
	return file.Name()
}

func (f *fixture) warm(m *Mount, path string) {
	f.Helper()
	f.ok(m.service.Warm(f.Context(), control.WarmRequest{Paths: []string{path}}, func(control.Progress) {}))
}

func TestCommandsReachTheBucketThroughTheCaches(t *testing.T) {
	f := newFixture(t)
	for _, want := range []int64{100, 0} {
		m := f.mustBuild("data", "--only-dir=d", "--cache-dir="+f.dir)
		f.warm(m, "f")
		if got := m.content.Stats().DownloadedBytes; got != want || m.metrics.Requests() == 0 {
			t.Errorf("%d bytes were downloaded in %d requests, want %d", got, m.metrics.Requests(), want)
		}
		m.close(t.Context())
	}
}

func TestStartIsRefusedWithItsCause(t *testing.T) {
	f := newFixture(t)
	_, err := f.build("absent")
	f.fails(err, `the bucket "absent" does not exist`)
	for flags, want := range map[string]string{
		"--cache-dir=" + f.notDir + "/cache":                                  "give --cache-dir a directory",
		"--temp-dir=" + f.notDir + "/spool":                                   "give --temp-dir a directory",
		"--anonymous-access=false --key-file=" + f.dir + "/absent.json":       "absent.json",
		"--anonymous-access=false --fleet-cache=http://" + f.server.Host:      "only over TLS",
		"--cache-dir=" + f.dir + " --file-cache-prefetch-list=gs://data/none": "cannot open --file-cache-prefetch-list",
		"--snapshot=gs://data/none":                                           "gs://data/none does not exist",
		"--snapshot=" + f.dir:                                                 "not a regular file",
		"--snapshot=" + f.snapshot() + " --only-dir=elsewhere":                "is of gs://data/d/, which does not hold gs://data/elsewhere/",
	} {
		_, err = f.build("data", strings.Fields(flags)...)
		f.fails(err, want)
	}
	f.server.Bucket("data").Allow(0)
	_, err = f.build("data")
	f.fails(err, "storage.objectViewer")
}

func TestDirectoriesInsideTheMountPointAreRefused(t *testing.T) {
	f := newFixture(t)
	point, err := filepath.EvalSymlinks(t.TempDir())
	f.ok(err)
	for _, flag := range []string{"--cache-dir", "--temp-dir", "--log-file"} {
		f.fails(checkDirs(f.config(flag+"="+point+"/inside"), point), flag+" "+point+"/inside lies inside the mount point")
	}
	f.ok(checkDirs(f.config("--temp-dir="+point, "-o=ro", "--cache-dir="+point+"2"), point))
}

func TestOnlyAnEmptyOnlyDirIsWarnedOf(t *testing.T) {
	f := newFixture(t)
	f.server.Bucket("data").Put("empty/", nil)
	for _, dir := range []string{"d", "typo", "empty"} {
		f.mustBuild("data", "--only-dir="+dir)
	}
	if want := []string{"--only-dir names gs://data/typo/, which holds nothing", "--only-dir names gs://data/empty/, which holds nothing"}; !slices.Equal(f.warnings, want) {
		t.Errorf("got %q", f.warnings)
	}
}

func TestMountRetriesWaitForTheBucket(t *testing.T) {
	f := newFixture(t)
	flags := []string{"--enable-mount-retries", "--max-retry-sleep=1ms", "--max-retry-attempts=2"}
	_, err := f.build("late", flags...)
	f.fails(err, "does not exist")
	f.onWarning = func(string) { f.server.Bucket("late") }
	f.mustBuild("late", flags...)
}

func TestSnapshotDecidesTheTargetAndNeedsNoNetworkOffline(t *testing.T) {
	f := newFixture(t)
	f.server.Bucket("data").PutSynthetic("d/unread", 100)
	flags := []string{"--snapshot=" + f.snapshot(), "--cache-dir=" + f.dir}
	first := f.mustBuild("", flags...)
	f.warm(first, "f")
	first.close(t.Context())
	f.server.Settle()

	m := f.mustBuild("", append(flags, "--offline", "--anonymous-access=false", "--key-file="+f.dir+"/absent.json")...)
	f.warm(m, "f")
	f.fails(m.service.Warm(t.Context(), control.WarmRequest{Paths: []string{"unread"}}, func(control.Progress) {}), "offline")
	if sent := f.server.Settle(); m.target.URL() != "gs://data/d/" || sent.Requests() > 0 {
		t.Errorf("a mount of %s sent %v", m.target.URL(), sent)
	}
}

func TestListOnMountFillsTheMetadataCache(t *testing.T) {
	f := newFixture(t)
	for when, want := range map[string]bool{"disabled": false, "sync": true} {
		m := f.mustBuild("data", "--experimental-metadata-prefetch-on-mount="+when)
		f.server.Settle()
		f.ok(m.listOnMount(t.Context()))
		if sent := f.server.Settle(); sent.Lists > 0 != want || want && m.index.Stats().StatBytes == 0 {
			t.Errorf("%s sent %v", when, sent)
		}
	}
}

func TestTakeoverGoesOnWithoutACacheThatCannotBeOpened(t *testing.T) {
	f := newFixture(t)
	m := newMount(Options{Config: f.config("--cache-dir=" + f.notDir + "/cache"), Log: slog.New(slog.DiscardHandler), Supervisor: &supervisor.Server{Connection: new(fusefs.Connection)}})
	if disk, err := m.openDisk(); disk != nil || err != nil {
		t.Errorf("got %v, %v", disk, err)
	}
}

func TestKernelIsToldWhyPassthroughIsOff(t *testing.T) {
	f := newFixture(t)
	for flags, want := range map[string]string{"": "needs a file cache", "--cache-dir=" + f.dir + " --writable-passthrough-min-size-mb=-1": "turns passthrough off"} {
		if got := f.mustBuild("data", strings.Fields(flags)...).kernelOptions().NoPassthrough; !strings.Contains(got, want) {
			t.Errorf("%q gave %q", flags, got)
		}
	}
}

func TestHealthFollowsThePhase(t *testing.T) {
	m := newFixture(t).mustBuild("data")
	get := func(path string) *httptest.ResponseRecorder {
		reply := httptest.NewRecorder()
		m.metricsHandler().ServeHTTP(reply, httptest.NewRequest(http.MethodGet, path, http.NoBody))
		return reply
	}
	for now, want := range map[phase]int{starting: http.StatusServiceUnavailable, serving: http.StatusOK, stopping: http.StatusServiceUnavailable} {
		m.phase.Store(int32(now))
		if got := get("/healthz"); got.Code != want {
			t.Errorf("phase %d gave %d %s", now, got.Code, got.Body)
		}
	}
	if text := get("/metrics").Body.String(); !strings.Contains(text, "\ncistern_spool_bytes 0\n") {
		t.Errorf("got\n%s", text)
	}
}

func TestUploadReplacesAnObjectInEveryKindOfBucket(t *testing.T) {
	f := newFixture(t)
	storage := NewStorage(f.config(), "", slog.New(slog.DiscardHandler))
	defer storage.Close()
	for _, b := range []*gcssim.Bucket{f.server.Bucket("data"), f.server.ZonalBucket("appendable")} {
		for _, text := range []string{"first", "second"} {
			f.ok(storage.Upload(t.Context(), config.ObjectURL{Bucket: b.Name, Name: "list"}, strings.NewReader(text), int64(len(text))))
			if got := b.Get("list").Bytes(); string(got) != text {
				t.Errorf("%s holds %q", b.Name, got)
			}
		}
	}
}
