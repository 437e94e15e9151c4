package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

const (
	kib = 1 << 10
	mib = 1 << 20

	forever = "--metadata-cache-ttl-secs=-1"
	// everyCache keeps every kind of metadata for good, in the kernel too.
	everyCache = forever + " --metadata-cache-negative-ttl-secs=-1 --kernel-list-cache-ttl-secs=-1"
	readOnly   = "-o ro"
)

// tester is what testing.T and rapid.T share.
type tester interface {
	Helper()
	Cleanup(func())
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Skipf(format string, args ...any)
	Failed() bool
}

// world is what one test owns: a server with one bucket, and a directory for mounts of it.
type world struct {
	t        tester
	server   *gcssim.Server
	bucket   *gcssim.Bucket
	s3       *s3World // If it is set, mounts use it in place of the simulator.
	dir      string
	cached   string // the flag that turns the file cache on
	protocol string
	env      []string
	user     *syscall.Credential // of the commands that follow; nil is this process's
	mounts   int
}

func newWorld(t *testing.T) *world {
	t.Helper()
	t.Parallel()
	return makeWorld(t, false)
}

// inBothLayouts runs a test on a flat bucket and on a hierarchical one, and on the latter over gRPC too.
func inBothLayouts(t *testing.T, test func(w *world)) {
	t.Helper()
	t.Parallel()
	t.Run("flat", func(t *testing.T) { test(makeWorld(t, false)) })
	t.Run("hierarchical", func(t *testing.T) { test(makeWorld(t, true)) })
	t.Run("grpc", func(t *testing.T) {
		w := makeWorld(t, true)
		w.protocol = "grpc"
		test(w)
	})
}

func makeWorld(t tester, hierarchical bool) *world {
	t.Helper()
	needFUSE(t)
	w := &world{t: t, protocol: *protocol, server: value(gcssim.Start()), dir: value(filepath.EvalSymlinks(value(os.MkdirTemp("", "cistern-test-"))))}
	t.Cleanup(func() {
		w.server.Close()
		w.ok(os.RemoveAll(w.dir))
	})
	must(os.Chmod(w.dir, 0o755))
	if w.cached = "--cache-dir=" + w.path("cache"); hierarchical {
		w.bucket = w.server.HierarchicalBucket("data")
	} else {
		w.bucket = w.server.Bucket("data")
	}
	return w
}

func (w *world) path(name string) string { return filepath.Join(w.dir, name) }

// useClock stops the clock of later mounts, and returns the function that moves it.
func (w *world) useClock() (step func(time.Duration)) {
	ahead := openClock(w.path("clock"))
	w.env = append(w.env, clockVariable+"="+w.path("clock"))
	return func(d time.Duration) { ahead.Add(int64(d)) }
}

// command returns a run of the program. Each of args may hold several words.
func (w *world) command(args ...string) *exec.Cmd {
	// This takes the server's lock. The race detector cannot see that a test's settings come before another process's requests.
	w.server.Bucket(w.bucket.Name)
	cmd := exec.Command("cistern", strings.Fields(strings.Join(args, " "))...)
	cmd.Env = append(append(os.Environ(), "GCE_METADATA_HOST="+w.server.Host, "TMPDIR="+w.dir), w.env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: w.user}
	return cmd
}

// connection is the flags that reach the server.
func (w *world) connection() string {
	if w.s3 != nil {
		return "--max-retry-sleep=5ms"
	}
	return "--anonymous-access --max-retry-sleep=5ms --client-protocol=" + w.protocol + " --custom-endpoint=" + w.server.Endpoint
}

func (w *world) source() string {
	if w.s3 != nil {
		return "s3://" + w.s3.Name
	}
	return "data"
}

// mounted is a mount, with checks that fail its world's test.
type mounted struct {
	*mounttest.Process
	*world
	ended bool
	kills int // of its servers
}

func (w *world) mount(flags ...string) *mounted {
	w.t.Helper()
	dir := w.newMountPoint()
	return w.start(w.command("--foreground", w.connection(), strings.Join(flags, " "), w.source(), dir), dir)
}

func (w *world) newMountPoint() string {
	w.mounts++
	dir := w.path(fmt.Sprint("mount", w.mounts))
	if must(os.Mkdir(dir, 0o755)); w.user != nil {
		must(os.Chown(dir, int(w.user.Uid), int(w.user.Gid)))
	}
	return dir
}

func (w *world) start(cmd *exec.Cmd, dir string) *mounted {
	w.t.Helper()
	p, err := mounttest.Start(cmd, dir, w.server.Host)
	w.ok(err)
	m := &mounted{Process: p, world: w}
	w.t.Cleanup(func() {
		w.server.SetFaults(nil)
		if m.unmount(); w.t.Failed() {
			log := m.Log()
			w.t.Logf("the log of %s:\n%s", dir, log[max(len(log)-20_000, 0):])
		}
	})
	w.server.Take()
	return m
}

func (m *mounted) unmount() {
	m.t.Helper()
	if !m.ended {
		m.ended = true
		if err := m.Unmount(); err != nil {
			m.t.Errorf("unmounting: %v\n%s", err, m.Log())
		}
	}
}

func (m *mounted) kill() {
	m.ended = true
	m.Kill()
}

func (w *world) ok(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatalf("%v", err)
	}
}

func (w *world) fails(err, want error) {
	w.t.Helper()
	if !errors.Is(err, want) {
		w.t.Fatalf("got the error %v, want %v", err, want)
	}
}

func (w *world) want(condition bool, format string, args ...any) {
	w.t.Helper()
	if !condition {
		w.t.Fatalf(format, args...)
	}
}

func (w *world) same(what string, got, want []byte) {
	w.t.Helper()
	if !bytes.Equal(got, want) {
		at := 0
		for at < min(len(got), len(want)) && got[at] == want[at] {
			at++
		}
		w.t.Fatalf("%s: got %d bytes, want %d; they differ from offset %d", what, len(got), len(want), at)
	}
}

// eventually waits for work that the mount does in the background.
func (w *world) eventually(what string, done func() bool) {
	w.t.Helper()
	for since := time.Now(); !done(); time.Sleep(2 * time.Millisecond) {
		w.want(time.Since(since) < 30*time.Second, "timed out waiting until %s", what)
	}
}

func (w *world) stored(name string, want []byte) {
	w.t.Helper()
	o := w.bucket.Get(name)
	w.want(o != nil, "%q is not in the bucket, which has %q", name, w.bucket.Names())
	if !hasContent(o, want) {
		w.same(name+" in the bucket", o.Bytes(), want)
	}
}

// expected is a writer that accepts only these bytes, in order.
type expected []byte

func (e *expected) Write(p []byte) (int, error) {
	rest, ok := bytes.CutPrefix(*e, p)
	if !ok {
		return 0, errors.New("the bytes differ")
	}
	*e = rest
	return len(p), nil
}

// hasContent compares an object with data in place, because large copies are slow under the race detector.
func hasContent(o *gcssim.Object, data []byte) bool {
	want := expected(data)
	return o != nil && o.Size == int64(len(data)) && o.WriteRange(&want, 0, o.Size) == nil
}

func (w *world) holdsOnly(names ...string) {
	w.t.Helper()
	w.want(slices.Equal(w.bucket.Names(), names), "the bucket holds %q, want %q", w.bucket.Names(), names)
}

// silent fails if the bucket has had a request since its counts were last taken.
func (w *world) silent(what string) {
	w.t.Helper()
	s := w.server.Take()
	w.want(s.Requests() == 0, "%s cost %v", what, s)
}

// fill stores count objects, named by a pattern with one number.
func (w *world) fill(pattern string, count int, size int64) (objects []*gcssim.Object) {
	for i := range count {
		objects = append(objects, w.bucket.PutSynthetic(fmt.Sprintf(pattern, i), size))
	}
	return objects
}

// every breaks each nth request of a kind, starting with the first.
func (w *world) every(n int, kind gcssim.Kind, fault gcssim.Fault) {
	seen := 0
	w.server.SetFaults(func(r gcssim.Request) gcssim.Fault {
		if r.Kind != kind {
			return gcssim.None
		}
		if seen++; (seen-1)%n != 0 {
			return gcssim.None
		}
		return fault
	})
}

func (w *world) once(kind gcssim.Kind, fault gcssim.Fault) { w.every(1<<30, kind, fault) }

// hold keeps the next request of a kind, and all after it, waiting until release is called.
func (w *world) hold(kind gcssim.Kind) (arrived <-chan struct{}, release func()) {
	here, gate := make(chan struct{}), make(chan struct{})
	var held, released atomic.Bool
	w.server.SetFaults(func(r gcssim.Request) gcssim.Fault {
		if r.Kind == kind && !held.Swap(true) {
			close(here)
			<-gate
		}
		return gcssim.None
	})
	release = func() {
		if !released.Swap(true) {
			close(gate)
		}
	}
	w.t.Cleanup(release)
	return here, release
}

// run returns the output of a command, and fails the test if the command fails.
func (w *world) run(cmd *exec.Cmd) []byte {
	w.t.Helper()
	var stderr strings.Builder
	cmd.Stderr, cmd.SysProcAttr = &stderr, &syscall.SysProcAttr{Credential: w.user}
	out, err := cmd.Output()
	w.want(err == nil, "%v: %v\n%s%s", cmd, err, out, &stderr)
	return out
}

// refuses checks that a command fails, with a message that contains each of words.
func (w *world) refuses(cmd *exec.Cmd, words ...string) {
	w.t.Helper()
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: w.user}
	out, err := cmd.CombinedOutput()
	w.want(err != nil, "%v succeeded: %s", cmd, out)
	for _, word := range words {
		w.want(bytes.Contains(out, []byte(word)), "%v said %q, without %q", cmd, out, word)
	}
}

// shell runs a script in which $1 and so on are args. It changes directory itself, since a child
// that did so before exec would wait for the mount while this process cannot serve the bucket.
func (w *world) shell(script string, args ...string) []byte {
	w.t.Helper()
	return w.run(exec.Command("sh", append([]string{"-ec", script, "sh"}, args...)...))
}

func (m *mounted) holds(name string, want []byte) {
	m.t.Helper()
	got, err := os.ReadFile(m.Path(name))
	m.ok(err)
	m.same(name, got, want)
}

func (m *mounted) reads(objects ...*gcssim.Object) {
	m.t.Helper()
	for _, o := range objects {
		got, err := os.ReadFile(m.Path(o.Name))
		m.ok(err)
		if !hasContent(o, got) {
			m.same(o.Name, got, o.Bytes())
		}
	}
}

// rereads drops each object from the mount's page cache, and then reads it.
func (m *mounted) rereads(objects ...*gcssim.Object) {
	m.t.Helper()
	for _, o := range objects {
		m.eventually("the kernel drops its pages", func() bool { return mounttest.DropPages(m.Path(o.Name)) == 0 })
		m.reads(o)
	}
}

func (m *mounted) open(name string, flags int) *os.File {
	m.t.Helper()
	file, err := os.OpenFile(m.Path(name), flags, 0o644)
	m.ok(err)
	m.t.Cleanup(func() { _ = file.Close() })
	return file
}

func (m *mounted) create(name string, data []byte) *os.File {
	m.t.Helper()
	file := m.open(name, os.O_RDWR|os.O_CREATE|os.O_TRUNC)
	m.append(file, data)
	return file
}

func (w *world) append(file *os.File, data []byte) {
	w.t.Helper()
	_, err := file.Write(data)
	w.ok(err)
}

func (m *mounted) write(name string, data []byte) {
	m.t.Helper()
	m.ok(os.WriteFile(m.Path(name), data, 0o644))
}

func (w *world) readsAt(file *os.File, off int64, want []byte) {
	w.t.Helper()
	got := make([]byte, len(want))
	_, err := file.ReadAt(got, off)
	w.ok(err)
	w.same(fmt.Sprint(file.Name(), " at ", off), got, want)
}

func (m *mounted) readsRange(o *gcssim.Object, off, n int64) {
	m.t.Helper()
	file := m.open(o.Name, os.O_RDONLY)
	m.readsAt(file, off, o.Range(off, n))
	m.ok(file.Close())
}

func (m *mounted) stat(name string) os.FileInfo {
	m.t.Helper()
	info, err := os.Lstat(m.Path(name))
	m.ok(err)
	return info
}

func (m *mounted) lacks(name string) {
	m.t.Helper()
	_, err := os.Lstat(m.Path(name))
	m.fails(err, os.ErrNotExist)
}

func (m *mounted) list(dir string) (names []string) {
	m.t.Helper()
	entries, err := os.ReadDir(m.Path(dir))
	m.ok(err)
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

func (m *mounted) lists(dir string, want ...string) {
	m.t.Helper()
	got := m.list(dir)
	m.want(slices.Equal(got, want), "%q lists %q, want %q", dir, got, want)
}

// status sends no request to the bucket.
func (m *mounted) status() (s control.Status) {
	m.t.Helper()
	m.ok(m.Control().Status(context.Background(), control.StatusRequest{}, func(got control.Status) { s = got }))
	return s
}

func (m *mounted) awaitCached(objects ...*gcssim.Object) {
	m.t.Helper()
	var bytes int64
	for _, o := range objects {
		bytes += o.Size
	}
	m.eventually("the files are cached", func() bool { return m.status().CachedBytes >= bytes })
}

func (m *mounted) invalidate(paths ...string) {
	m.t.Helper()
	m.ok(m.Control().Invalidate(context.Background(), control.PathsRequest{Paths: paths}))
}

// payload is random bytes that no test may change. They are made once, because that is slow under the race detector.
var payload = sync.OnceValue(func() []byte {
	// The length is prime, so that a block at a wrong offset never compares equal where the bytes repeat.
	data := make([]byte, 10_485_767)
	value(rand.NewChaCha8([32]byte{}).Read(data))
	return data
})

// noise returns n random bytes, which differ for each seed.
func noise(seed byte, n int) []byte {
	data := make([]byte, n)
	done := copy(data, payload()[int(seed)*4099:])
	for done < n {
		done += copy(data[done:], payload())
	}
	return data
}
