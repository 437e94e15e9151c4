package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

func isMounted(dir string) bool { return value(mounttable.Read())[dir].IsFUSE() }

func TestSignalsUnmount(t *testing.T) {
	w := newWorld(t)
	w.bucket.Put("f", nil)
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		m := w.mount()
		if signal == syscall.SIGTERM {
			m.open("f", os.O_RDONLY)
		}
		m.stat("f")
		m.Signal(signal)
		w.ok(m.Wait())
		w.want(!isMounted(m.Dir), "%v left the mount", signal)
	}
}

func TestSIGTERMLetsWritersFinish(t *testing.T) {
	w := newWorld(t)
	m := w.mount()
	closing, open := m.create("closing", []byte("one")), m.create("open", []byte("two"))
	arrived, release := w.hold(gcssim.Write)
	closed := make(chan error)
	go func() { closed <- closing.Close() }()
	<-arrived
	m.Signal(syscall.SIGTERM)
	w.eventually("the mount is hidden", func() bool { return !isMounted(m.Dir) })
	release()
	w.ok(<-closed)
	w.append(open, []byte(" more"))
	w.ok(open.Close())
	w.ok(m.Wait())
	w.stored("closing", []byte("one"))
	w.stored("open", []byte("two more"))
}

func TestSecondSignalKeepsUnfinishedFilesOnDisk(t *testing.T) {
	w := newWorld(t)
	m := w.mount()
	m.create("f", []byte("half"))
	m.Signal(syscall.SIGTERM)
	w.eventually("the mount is hidden", func() bool { return !isMounted(m.Dir) })
	m.Signal(syscall.SIGTERM)
	w.ok(m.Wait())
	w.holdsOnly()
	m.rescued([]byte("half"))
}

func TestUnmountRightAfterTheLastCloseLosesNothing(t *testing.T) {
	w := newWorld(t)
	for _, name := range []string{"mapped", "truncated", "unlinked"} {
		w.bucket.Put(name, []byte("old text"))
	}
	m := w.mount()
	// A mapping that is never touched keeps a file open past its close, and ends without waiting for the mount.
	var mappings [][]byte
	for name, flags := range map[string]int{"mapped": os.O_RDWR, "truncated": os.O_RDWR | os.O_TRUNC, "unlinked": os.O_RDONLY} {
		file := m.open(name, flags)
		mappings = append(mappings, value(unix.Mmap(int(file.Fd()), 0, 1, unix.PROT_READ, unix.MAP_PRIVATE)))
		w.ok(file.Close())
	}
	w.run(exec.Command("mmap-write", m.Path("mapped"), "new"))
	w.ok(os.Remove(m.Path("unlinked")))
	w.ok(mounttable.Unmount(m.Dir, true))
	m.Signal(syscall.SIGSTOP)
	for _, mapping := range mappings {
		w.ok(unix.Munmap(mapping))
	}
	m.Signal(syscall.SIGCONT)
	m.unmount()
	w.stored("mapped", []byte("new text"))
	w.stored("truncated", nil)
	w.holdsOnly("mapped", "truncated")
}

func TestMountThatIsFinishingAnswersNoCommand(t *testing.T) {
	w := newWorld(t)
	w.bucket.Put("f", []byte("old"))
	m := w.mount()
	commands := m.Control()
	arrived, release := w.hold(gcssim.Write)
	w.run(exec.Command("mmap-write", m.Path("f"), "new"))
	<-arrived
	w.ok(mounttable.Unmount(m.Dir, true))
	var answered control.Status
	w.eventually("its socket is free for the device's next mount", func() bool {
		err := commands.Status(t.Context(), control.StatusRequest{}, func(s control.Status) { answered = s })
		return err != nil || answered.MountPoint != m.Dir
	})
	release()
	m.unmount()
	w.stored("f", []byte("new"))
}

func TestForcedUnmountPublishesNothingAndLeavesNoCopy(t *testing.T) {
	t.Parallel()
	needRoot(t)
	for name, flags := range map[string]int{"busy": unix.MNT_FORCE, "detached": unix.MNT_FORCE | unix.MNT_DETACH} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.bucket.Put("f", []byte("old"))
			w.bucket.Put("unlinked", []byte("old"))
			m := w.mount()
			m.open("unlinked", os.O_RDONLY)
			w.ok(os.Remove(m.Path("unlinked")))
			m.create("f", []byte("half"))
			_ = unix.Unmount(m.Dir, flags) // it is busy, but the connection ends
			w.ok(m.Wait())
			w.holdsOnly("f")
			w.stored("f", []byte("old"))
			m.rescued([]byte("half"))
		})
	}
}

func TestNewMountClearsADeadOne(t *testing.T) {
	w := newWorld(t)
	o, dead := w.bucket.Put("f", []byte("x")), w.mount()
	dead.ended = true
	dead.Signal(syscall.SIGKILL)
	<-dead.Exited()
	t.Cleanup(func() { w.run(w.command("unmount", dead.Dir)) })
	w.run(w.command(w.connection(), "data", dead.Dir))
	dead.reads(o)
}

func TestSystemdIsToldOnceTheMountWorks(t *testing.T) {
	w := newWorld(t)
	socket := value(net.ListenPacket("unixgram", w.path("notify")))
	defer socket.Close()
	w.env = []string{"NOTIFY_SOCKET=" + w.path("notify")}
	dir, said := w.newMountPoint(), make([]byte, 100)
	p := value(mounttest.Launch(w.command("--foreground", w.connection(), "data", dir), dir, w.server.Host))
	defer func() { w.ok(p.Unmount()) }()
	n, _, err := socket.ReadFrom(said)
	w.want(err == nil && strings.HasPrefix(string(said[:n]), "READY=1\n") && isMounted(dir), "got %q, %v", said[:n], err)
}

func TestDescriptorAsTheMountPoint(t *testing.T) {
	needRoot(t)
	w := newWorld(t)
	o, dir := w.bucket.PutSynthetic("f", 2*mib), w.newMountPoint()
	device := os.NewFile(uintptr(value(unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0))), "fuse")
	w.ok(unix.Mount("data", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other", device.Fd())))
	must(os.Chmod(w.dir, 0o777|os.ModeSticky))
	w.user = nobody
	cmd := w.command("--foreground", w.connection(), w.cached, "data /dev/fd/3")
	cmd.ExtraFiles = []*os.File{device}
	m := &mounted{Process: value(mounttest.Launch(cmd, dir, w.server.Host)), world: w}
	defer m.unmount()
	w.ok(device.Close())
	m.reads(o)
	m.write("g", []byte("written"))
	w.stored("g", []byte("written"))
	w.want(!strings.Contains(m.Log(), `"path":"no-open"`), "a writable mount was taken for read-only")
}

func TestSidecarFindsOutThatItsMountIsReadOnly(t *testing.T) {
	needRoot(t)
	w := newWorld(t)
	o := w.bucket.PutSynthetic("f", 2*mib)
	must(os.Chmod(w.dir, 0o777|os.ModeSticky))
	w.user = nobody
	for _, late := range []bool{false, true} {
		dir, flags := w.newMountPoint(), uintptr(unix.MS_RDONLY)
		if late { // as for a sidecar that sees no process with the mount until the job starts
			flags = 0
		}
		device := os.NewFile(uintptr(value(unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0))), "fuse")
		options := fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions", device.Fd())
		w.ok(unix.Mount("data", dir, "fuse", flags, options))
		cmd := w.command("--foreground", w.connection(), w.cached, "data /dev/fd/3")
		cmd.ExtraFiles = []*os.File{device}
		m := &mounted{Process: value(mounttest.Launch(cmd, dir, w.server.Host)), world: w}
		t.Cleanup(m.unmount)
		w.ok(device.Close())
		m.stat("f")
		if late {
			w.ok(unix.Mount("", dir, "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
		}
		m.reads(o)
		w.want(strings.Contains(m.Log(), `"path":"no-open"`) && strings.Contains(m.Log(), "turned out") == late, "the log says:\n%s", m.Log())
	}
}

// serveMetrics mounts with metrics on, and returns a function that gets a page from there.
func (w *world) serveMetrics(flags ...string) (*mounted, func(path string) string) {
	free := value(net.Listen("tcp", "127.0.0.1:0"))
	must(free.Close())
	m := w.mount(append(flags, fmt.Sprint("--prometheus-address=127.0.0.1 --prometheus-port=", free.Addr().(*net.TCPAddr).Port))...)
	m.status()
	return m, func(path string) string {
		reply, err := http.Get("http://" + free.Addr().String() + path)
		w.ok(err)
		defer reply.Body.Close()
		return string(value(io.ReadAll(reply.Body)))
	}
}

func TestMetricsAndHealth(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("f", 1000)
	m, get := w.serveMetrics(w.cached)
	m.reads(o)
	m.awaitCached(o)
	m.rereads(o)
	m.lacks("absent")
	page := get("/metrics")
	for _, line := range []string{
		`file_cache_read_count{cache_hit="true",read_type="Sequential"} 1`, `file_cache_read_count{cache_hit="false",read_type="Sequential"} 1`,
		`gcs_download_bytes_count{read_type="Sequential"} 1000`, `gcs_request_count{gcs_method="NewReader"} 1`,
		`fs_ops_count{fs_op="ReadFile"} 2`, `fs_ops_error_count{fs_error_category="NO_FILE_OR_DIR",fs_op="LookUpInode"} 1`,
		"cistern_file_cache_evictions_total 0",
	} {
		w.want(strings.Contains(page, "\n"+line+"\n"), "%s is missing from\n%s", line, page)
	}
	w.want(get("/healthz") == "ok\n", "the mount is not healthy")
}

func TestCredentialsFromTheMetadataServerExpireInMidRead(t *testing.T) {
	w := newWorld(t)
	var issued, revoked atomic.Int32
	metadata := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		out.Header().Set("Metadata-Flavor", "Google")
		if !strings.HasSuffix(r.URL.Path, "/token") {
			http.NotFound(out, r)
			return
		}
		fmt.Fprintf(out, `{"access_token":"SECRET-%d","token_type":"Bearer","expires_in":3600}`, issued.Add(1))
	}))
	defer metadata.Close()
	w.server.RequireToken(func(token string) bool {
		var n int32
		_, err := fmt.Sscanf(token, "SECRET-%d", &n)
		return err == nil && n > revoked.Load()
	})
	o, dir := w.bucket.PutSynthetic("f", 64*mib), w.newMountPoint()
	w.env = []string{"HOME=" + w.dir, "GOOGLE_APPLICATION_CREDENTIALS=", "CLOUDSDK_CONFIG=" + w.dir}
	cmd := w.command("--foreground --log-severity=trace --custom-endpoint="+w.server.Endpoint, "data", dir)
	m := &mounted{Process: value(mounttest.Start(cmd, dir, metadata.Listener.Addr().String())), world: w}
	defer m.unmount()
	file := m.open("f", os.O_RDONLY)
	defer file.Close()
	w.readsAt(file, 0, o.Range(0, 10))
	revoked.Store(issued.Load())
	w.same("the file", value(io.ReadAll(file)), o.Bytes())
	w.want(issued.Load() > revoked.Load() && !strings.Contains(m.Log(), "SECRET"), "no new token was fetched, or one was logged")
}

func TestDemo(t *testing.T) {
	w := newWorld(t)
	w.dropPrivilege()
	out := string(w.run(w.command("demo")))
	for _, row := range strings.Split(strings.TrimSpace(out), "\n")[3:] {
		w.want(strings.HasSuffix(row, " 0 B") != strings.Contains(row, "cold"), "only a cold pass should download:\n%s", out)
		fields := strings.Fields(row)
		w.want(!strings.Contains(row, "warm") || fields[len(fields)-3] == "0", "a warm pass should cost no request:\n%s", out)
	}
	w.want(strings.Count(out, "after a remount") == 2, "got\n%s", out)
	w.want(len(value(os.ReadDir(w.dir))) == 0, "the demo left files")
}

func TestFstabLine(t *testing.T) {
	w := newWorld(t)
	w.bucket.Put("d/f", []byte("content"))
	dir := w.newMountPoint()
	helper := exec.Command("mount.cistern", "data", dir, "-n", "-o",
		"ro,_netdev,noauto,x-systemd.automount,noatime,anonymous_access,implicit_dirs,only_dir=d,file_mode=600,custom_endpoint="+w.server.Endpoint)
	helper.Env = []string{"GCE_METADATA_HOST=" + w.server.Host, "PATH=" + os.Getenv("PATH")}
	w.run(helper)
	t.Cleanup(func() { w.run(w.command("unmount", dir)) })
	again := exec.Command("mount.cistern", helper.Args[1:]...)
	again.Env = helper.Env
	w.run(again)
	w.same("the file", w.shell(`stat -c %a "$1/f"; cat "$1/f"; ! touch "$1/g"`, dir), []byte("600\ncontent"))
}
