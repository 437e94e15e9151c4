package csi

import (
	"bytes"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/cistern-fs/cistern/internal/data/rescue"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func testDriver(t *testing.T, log *bytes.Buffer) *driver {
	t.Helper()
	dir := t.TempDir()
	d, err := newDriver(t.Context(), options{
		program: os.DevNull, runDir: dir + "/run", tempDir: dir + "/temp", cacheDir: dir + "/cache", cacheMB: 400, metadataMB: 64,
		shares: shares{spool: 7, rescued: 1}, minFreePercent: 15, rightsTTL: time.Minute,
	}, slog.New(slog.NewTextHandler(log, nil)))
	must(t, err)
	return d
}

func TestShares(t *testing.T) {
	node := capacity{cache: 10240, tempDisk: 96000, memory: 32000}
	got, err := shares{}.resolve(node)
	if want := (shares{pins: 2560, spool: 24000, rescued: 12000, memory: 4000}); got != want || err != nil {
		t.Errorf("the defaults are %+v, %v", got, err)
	}
	for _, bad := range []shares{{pins: -2}, {memory: 10}, {spool: 1 << 60}} {
		if _, err := bad.resolve(node); err == nil {
			t.Errorf("%+v was taken", bad)
		}
	}
	flags := testDriver(t, new(bytes.Buffer)).node.Flags
	for _, flag := range []string{"--file-cache-max-pinned-mb=100", "--write-spool-max-size-mb=7", "--min-free-percent=15", "--rights-ttl=1m0s"} {
		if !slices.Contains(flags, flag) {
			t.Errorf("mounts get %q, without %s", flags, flag)
		}
	}
}

func TestUnreadableRecordIsNotNone(t *testing.T) {
	d := testDriver(t, new(bytes.Buffer))
	target := filepath.Join(t.TempDir(), "mount")
	v := d.volumeAt(target)
	must(t, os.MkdirAll(v.dir, 0o700), v.makeTempDir("team"), os.WriteFile(v.recordFile(), []byte("{"), 0o600))

	err := (&publication{driver: d, volume: v, target: target}).run(t.Context())
	if status.Code(err) != codes.Unavailable {
		t.Errorf("publishing gave %v", err)
	}
	d.maintainVolume(t.Context(), v)
	d.sweep(t.Context(), true)
	if owners, err := d.pinOwners(); err != nil || !slices.Equal(owners, []string{v.id()}) {
		t.Errorf("the pins of %q are kept: %v", owners, err)
	}
	_, err = os.Stat(v.namespaceFile())
	must(t, err, d.remove(t.Context(), v, target))
	if r, err := v.readRecord(); r != nil || err != nil {
		t.Errorf("unpublishing left %v, %v", r, err)
	}
}

func TestUnreadableLockIsNotADeadMount(t *testing.T) {
	v := volume{dir: t.TempDir()}
	must(t, os.Symlink("lock", v.lockFile()))
	if !v.isRunning() {
		t.Error("the volume would be mounted again")
	}
}

func TestRescuedFilesStopOnlyTheirNamespacesWriters(t *testing.T) {
	var log bytes.Buffer
	d := testDriver(t, &log)
	v, spool := d.volumeAt("/ended"), filepath.Join(d.opts.tempDir, "spool")
	must(t, v.makeTempDir("team"), os.WriteFile(spool, bytes.Repeat([]byte("x"), mib), 0o600))
	name, err := rescue.Dir(v.tempDir).Link(spool, "checkpoint")
	must(t, err, os.Remove(spool))

	d.sweep(t.Context(), true)
	err = d.admitWriter("team")
	if status.Code(err) != codes.ResourceExhausted || !strings.Contains(err.Error(), v.tempDir) || !strings.Contains(log.String(), "kept on the node") {
		t.Errorf("a writer got %v, and the log is %q", err, &log)
	}
	must(t, d.admitWriter("others"), rescue.Dir(v.tempDir).Drop(name), d.admitWriter("team"))
	d.sweep(t.Context(), false)
	if left := d.tempDirNames(); len(left) > 0 {
		t.Errorf("%q is left", left)
	}
}
