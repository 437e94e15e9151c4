package csi

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	csi "github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/cistern-fs/cistern/internal/csi/detach"
	"github.com/cistern-fs/cistern/internal/csi/volumespec"
)

// slowBucket is one whose mount neither works nor fails.
const slowBucket = "slow"

// TestMain also stands in for the program that serves a volume. That fails with its arguments as the message.
func TestMain(m *testing.M) {
	if os.Args[0] != detach.Role {
		os.Exit(m.Run())
	}
	if slices.Contains(os.Args, slowBucket) {
		ctx, stop := signal.NotifyContext(context.Background(), unix.SIGTERM)
		<-ctx.Done()
		stop()
	}
	fmt.Fprintln(os.Stderr, strings.Join(os.Args[2:], " "))
	os.Exit(1)
}

func publishRequest(bucket, target string) *csi.NodePublishVolumeRequest {
	return &csi.NodePublishVolumeRequest{
		VolumeId: bucket, TargetPath: target,
		VolumeCapability: &csi.VolumeCapability{AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}}},
		VolumeContext:    map[string]string{"mountOptions": "anonymous-access", volumespec.NamespaceKey: "team", volumespec.PodKey: "job"},
	}
}

func wantStatus(t *testing.T, err error, code codes.Code, texts ...string) {
	t.Helper()
	if status.Code(err) != code || slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(err.Error(), text) }) {
		t.Errorf("got %v, want %v with %q", err, code, texts)
	}
}

func wantNoVolume(t *testing.T, d *driver, target string) {
	t.Helper()
	records, _ := os.ReadDir(d.volumesDir())
	if _, err := os.Stat(target); err == nil || len(records)+len(d.tempDirNames()) > 0 {
		t.Errorf("the target (%v), the records %v or the spools %v are left", err, records, d.tempDirNames())
	}
}

func TestBadRequestsStartNothing(t *testing.T) {
	d, target := testDriver(t, new(bytes.Buffer)), filepath.Join(t.TempDir(), "mount")
	for want, spoil := range map[string]func(*csi.NodePublishVolumeRequest){
		"no volume ID":       func(r *csi.NodePublishVolumeRequest) { r.VolumeId = "" },
		"no absolute target": func(r *csi.NodePublishVolumeRequest) { r.TargetPath = "mount" },
		"mode Filesystem":    func(r *csi.NodePublishVolumeRequest) { r.VolumeCapability = nil },
		"not allowed":        func(r *csi.NodePublishVolumeRequest) { r.VolumeContext["mountOptions"] = "tenant=other" },
	} {
		request := publishRequest("data", target)
		spoil(request)
		_, err := d.NodePublishVolume(t.Context(), request)
		wantStatus(t, err, codes.InvalidArgument, want)
	}
	wantNoVolume(t, d, target)
}

func TestVolumeWithoutAnIdentityIsRefused(t *testing.T) {
	d, target := testDriver(t, new(bytes.Buffer)), filepath.Join(t.TempDir(), "mount")
	request := publishRequest("data", target)
	delete(request.VolumeContext, "mountOptions")
	_, err := d.NodePublishVolume(t.Context(), request)
	wantStatus(t, err, codes.FailedPrecondition, "the volume has no identity")
	wantNoVolume(t, d, target)
}

func TestFailedMountBecomesThePodsEventAndLeavesNothing(t *testing.T) {
	d, target := testDriver(t, new(bytes.Buffer)), filepath.Join(t.TempDir(), "mount")
	var relayed bytes.Buffer
	d.relay = newLogRelay(&relayed)
	request := publishRequest("data", target)
	request.Readonly = true
	_, err := d.NodePublishVolume(t.Context(), request)
	wantStatus(t, err, codes.FailedPrecondition, "cistern mount ", "--o=ro", "--tenant=anonymous", "--supervise", "--mount-id=team/job/", "--cache-dir="+d.opts.cacheDir, "-- data ")
	wantNoVolume(t, d, target)
	if !strings.HasPrefix(relayed.String(), "cistern mount ") {
		t.Errorf("the plugin's log got %q", &relayed)
	}
}

func TestSlowMountOutlastsItsCall(t *testing.T) {
	d, target := testDriver(t, new(bytes.Buffer)), resolveTarget(filepath.Join(t.TempDir(), "mount"))
	d.relay = newLogRelay(new(bytes.Buffer))
	ended, end := context.WithCancel(t.Context())
	end()
	request := publishRequest(slowBucket, target)
	for range 2 {
		_, err := d.NodePublishVolume(ended, request)
		wantStatus(t, err, codes.DeadlineExceeded)
	}
	request.Readonly = true
	_, err := d.NodePublishVolume(ended, request)
	wantStatus(t, err, codes.AlreadyExists)

	unpublish := &csi.NodeUnpublishVolumeRequest{VolumeId: slowBucket, TargetPath: target}
	_, err = d.NodeUnpublishVolume(ended, unpublish)
	wantStatus(t, err, codes.Unavailable, "still storing")
	d.volumeAt(target).signal(unix.SIGTERM)
	for range 2 {
		_, err = d.NodeUnpublishVolume(t.Context(), unpublish)
		must(t, err)
	}
	wantNoVolume(t, d, target)
}

func TestVolumeWhoseTargetHasGoneIsRemoved(t *testing.T) {
	d, target := testDriver(t, new(bytes.Buffer)), filepath.Join(t.TempDir(), "mount")
	v := d.volumeAt(target)
	must(t, os.MkdirAll(v.dir, 0o700), v.makeTempDir("team"), v.writeRecord(&record{Target: target, State: published}))
	d.maintainVolume(t.Context(), v)
	wantNoVolume(t, d, target)
}

func TestOperationsOnOneVolumeTakeTurns(t *testing.T) {
	d := testDriver(t, new(bytes.Buffer))
	synctest.Test(t, func(t *testing.T) {
		lock := func(target string) (func(), error) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			return d.lock(ctx, d.volumeAt(target))
		}
		unlock, err := lock("/a")
		_, otherErr := lock("/b")
		must(t, err, otherErr)
		_, err = lock("/a")
		wantStatus(t, err, codes.Aborted)
		time.AfterFunc(time.Second, unlock)
		_, err = lock("/a")
		must(t, err)
	})
}

func TestProbesAndMetrics(t *testing.T) {
	d := testDriver(t, new(bytes.Buffer))
	get := func(path string) *httptest.ResponseRecorder {
		reply := httptest.NewRecorder()
		d.httpHandler().ServeHTTP(reply, httptest.NewRequest(http.MethodGet, path, http.NoBody))
		return reply
	}
	unregistered := get("/readyz").Code
	_, err := (&registrar{driver: d}).NotifyRegistrationStatus(t.Context(), &registration.RegistrationStatus{PluginRegistered: true})
	if registered := get("/readyz").Code; unregistered != http.StatusServiceUnavailable || registered != http.StatusOK {
		t.Errorf("readiness went from %d to %d", unregistered, registered)
	}
	dead := &record{Target: t.TempDir(), Namespace: "team", Pod: "job", Name: "in", Bucket: "data", State: published}
	v := d.volumeAt(dead.Target)
	must(t, err, os.MkdirAll(v.dir, 0o700), v.writeRecord(dead))
	if text := get("/metrics").Body.String(); !strings.Contains(text, `cistern_csi_volume_up{bucket_name="data",namespace_name="team",pod_name="job",volume_name="in"} 0`) {
		t.Errorf("got\n%s", text)
	}
}

func TestRelayCopiesEachWholeLineOnce(t *testing.T) {
	var out bytes.Buffer
	relay, v := newLogRelay(&out), volume{dir: t.TempDir()}
	for _, log := range []string{"one\ntw", "one\ntwo\n", "new\n"} {
		must(t, os.WriteFile(v.logFile(), []byte(log), 0o600))
		relay.follow(v)
	}
	relay.drain(v)
	if out.String() != "one\ntwo\nnew\n" || len(relay.positions) > 0 {
		t.Errorf("got %q, and %d positions are left", &out, len(relay.positions))
	}
}
