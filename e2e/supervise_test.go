package e2e

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

const supervised = "--supervise"

// killServer returns once another server answers.
func (m *mounted) killServer() {
	m.t.Helper()
	m.kills++
	m.ok(m.ReplaceServer(syscall.SIGKILL))
}

// mayKillServer reports false once the supervisor would begin to take the kills for a crash loop.
func (m *mounted) mayKillServer() bool { return m.kills < 5 }

func (m *mounted) upgrade() {
	m.t.Helper()
	m.run(m.command("upgrade", m.Dir))
}

// eitherWay runs a test for both ways in which a server ends.
func eitherWay(t *testing.T, test func(w *world, replace func(*mounted))) {
	t.Helper()
	t.Parallel()
	for name, replace := range map[string]func(*mounted){"killed": (*mounted).killServer, "upgraded": (*mounted).upgrade} {
		t.Run(name, func(t *testing.T) { test(makeWorld(t, false), replace) })
	}
}

func inodeNumber(info os.FileInfo) uint64 { return info.Sys().(*syscall.Stat_t).Ino }

func TestOpenFilesOutliveTheServer(t *testing.T) {
	eitherWay(t, func(w *world, replace func(*mounted)) {
		small, large := w.bucket.PutSynthetic("d/e/small", 3*kib), w.bucket.PutSynthetic("d/large", 3*mib)
		others := w.fill("other%d", 20, 5*kib)
		for _, flags := range []string{"", readOnly, readOnly + " --kernel-read-path=no-open", readOnly + " " + w.cached} {
			cached := strings.Contains(flags, w.cached)
			m := w.mount(supervised, forever, flags)
			m.reads(small, large)
			if cached {
				needPassthrough(w.t)
				m.awaitCached(small, large)
				m.awaitPassthrough(large)
			}
			file, big, dir := m.open(small.Name, os.O_RDONLY), m.open(large.Name, os.O_RDONLY), m.open("d/e", os.O_RDONLY)
			before := inodeNumber(m.stat(small.Name))
			for range 2 {
				replace(m)
				m.reads(others...) // these must not get the IDs of the open files
				mounttest.DropPages(m.Path(small.Name))
				mounttest.DropPages(m.Path(large.Name))
				m.readsAt(file, 0, small.Bytes())
				bypassed := m.bypassedBy(func() {
					m.readsAt(big, 2*mib, large.Range(2*mib, kib))
					m.reads(large) // This opens the file a second time.
				})
				m.want(bypassed || !cached, "the cached file is no longer passed through")
				relative, err := os.ReadFile(fmt.Sprintf("/proc/self/fd/%d/small", dir.Fd()))
				m.ok(err)
				m.same("a file under an open directory", relative, small.Bytes())
				m.want(inodeNumber(m.stat(small.Name)) == before, "the inode number has changed")
			}
		}
	})
}

func TestListingGoesOnWithTheNextServer(t *testing.T) {
	eitherWay(t, func(w *world, replace func(*mounted)) {
		var want []string
		for _, o := range w.fill("f%04d", 900, 1) {
			want = append(want, o.Name)
		}
		m := w.mount(supervised)
		dir := m.open("", os.O_RDONLY)
		got, err := dir.Readdirnames(300)
		m.ok(err)
		w.bucket.PutSynthetic("a", 1) // which moves every position
		replace(m)
		rest, err := dir.Readdirnames(0)
		m.ok(err)
		got = append(got, rest...)
		m.want(slices.Equal(got, want), "listed %d names of %d, or some twice", len(got), len(want))
	})
}

func TestWriterGetsAnErrorForChangesThatWereLostWithTheServer(t *testing.T) {
	w := newWorld(t)
	w.bucket.Put("old", []byte("stored"))
	m := w.mount(supervised)
	changed, synced := m.create("old", []byte("never stored")), m.create("log", []byte("one "))
	m.ok(synced.Sync())
	m.killServer()

	_, err := changed.WriteString("more")
	m.fails(err, syscall.EIO)
	m.fails(changed.Sync(), syscall.EIO)
	m.fails(changed.Close(), syscall.EIO)
	w.stored("old", []byte("stored"))
	m.holds("old", []byte("stored"))

	m.append(synced, []byte("two"))
	m.ok(synced.Close())
	w.stored("log", []byte("one two"))
}

func TestUpgradeKeepsUncommittedChanges(t *testing.T) {
	w := newWorld(t)
	w.bucket.Put("log", []byte("one "))
	w.bucket.Put("removed", []byte("still readable"))
	m := w.mount(supervised)
	data := noise(1, 20*mib)
	large, log, removed := m.create("large", data[:19*mib]), m.open("log", os.O_WRONLY|os.O_APPEND), m.open("removed", os.O_RDONLY)
	m.append(log, []byte("two "))
	m.ok(os.Remove(m.Path("removed")))
	m.upgrade()

	m.append(large, data[19*mib:])
	m.append(log, []byte("three"))
	m.readsAt(removed, 0, []byte("still readable"))
	for _, file := range []*os.File{large, log, removed} {
		m.ok(file.Close())
	}
	w.stored("large", data)
	w.stored("log", []byte("one two three"))
	w.eventually("the removed file's copy is gone", func() bool { return len(w.bucket.Names()) == 2 })
}

func TestUpgradesFailNobody(t *testing.T) {
	w := newWorld(t)
	m := w.mount(supervised, w.cached)
	var stop atomic.Bool
	var users sync.WaitGroup
	for user := range 4 {
		users.Go(func() {
			for round := 0; !stop.Load() && !t.Failed(); round++ {
				dir, data := m.Path(fmt.Sprint("user", user, "-", round)), noise(byte(round), 300*kib)
				var got []byte
				for _, step := range []func() error{
					func() error { return os.Mkdir(dir, 0o755) },
					func() error { return os.WriteFile(dir+"/new", data, 0o644) },
					func() error { return os.Rename(dir+"/new", dir+"/final") },
					func() (err error) { got, err = os.ReadFile(dir + "/final"); return err },
					func() error { return os.RemoveAll(dir) },
				} {
					if err := step(); err != nil {
						t.Error(err)
					}
				}
				if !slices.Equal(got, data) {
					t.Errorf("%s/final is wrong", dir)
				}
			}
		})
	}
	defer users.Wait()
	defer stop.Store(true)
	for range 5 {
		m.upgrade()
	}
	m.want(m.status().Supervisor.Restarts == 0, "a server has died")
}

func TestCallUnderWayIsAnsweredByTheNextServer(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("f", 10*kib)
	m := w.mount(supervised)
	file := m.open("f", os.O_RDONLY|syscall.O_DIRECT)
	arrived, release := w.hold(gcssim.Read)
	read := make(chan []byte)
	go func() {
		got, _ := io.ReadAll(file)
		read <- got
	}()
	<-arrived
	m.killServer()
	release()
	m.same("f", <-read, o.Bytes())
}

func TestCachedFilesOutliveTheServerInAnOutage(t *testing.T) {
	w := newWorld(t)
	objects := []*gcssim.Object{w.bucket.PutSynthetic("d/small", 3*kib), w.bucket.PutSynthetic("d/large", 6*mib)}
	m := w.mount(supervised, w.cached, forever, "--retry-deadline=1s")
	m.reads(objects...)
	m.awaitCached(objects...)
	w.server.SetFaults(func(gcssim.Request) gcssim.Fault { return gcssim.Unavailable })
	m.killServer()
	m.rereads(objects...)
}

func TestBadUpgradeLeavesTheMountAlone(t *testing.T) {
	w := newWorld(t)
	m := w.mount(supervised)
	file, server := m.create("f", []byte("kept")), m.status().PID
	w.refuses(w.command("upgrade --binary", w.path("missing"), m.Dir), "no such file")
	w.refuses(w.command("upgrade --binary", value(exec.LookPath("false")), m.Dir), "cannot take the mount over", "status 1")
	w.refuses(w.command("upgrade --binary", m.Dir+".log", m.Dir), "permission denied")
	m.want(m.status().PID == server, "the server has been replaced")
	m.ok(file.Close())
	w.stored("f", []byte("kept"))
	w.refuses(w.command("upgrade", w.mount().Dir), "--supervise")
}

func TestCrashLoopEndsWithAMessage(t *testing.T) {
	w := newWorld(t)
	m := w.mount(supervised)
	m.ended = true
	defer m.Kill()
	for range 9 {
		m.ok(m.ReplaceServer(syscall.SIGABRT))
	}
	m.ok(syscall.Kill(m.status().PID, syscall.SIGABRT))
	m.want(m.Wait() != nil, "the supervisor has exited as if all were well")
	m.want(strings.Contains(m.Log(), "cistern: the mount's server keeps failing: 10 in a row"), "the log does not say why")
	m.fails(unix.Statfs(m.Dir, new(unix.Statfs_t)), syscall.ENOTCONN)
}

func TestSupervisedMountStopsAndFailsLikeAnother(t *testing.T) {
	w := newWorld(t)
	w.refuses(w.command("--foreground", supervised, w.connection(), "missing", w.newMountPoint()), "cistern: ", "missing")
	w.refuses(w.command(supervised, w.connection(), "missing", w.newMountPoint()), "cistern: ", "missing")

	m := w.mount(supervised)
	m.killServer()
	log := m.open("log", os.O_WRONLY|os.O_CREATE|os.O_APPEND)
	m.append(log, []byte("whole at any time"))
	m.Signal(syscall.SIGTERM)
	m.ok(m.Wait())
	w.stored("log", []byte("whole at any time"))
	m.lacks("log")
}

func TestSupervisedMountGoesToTheBackground(t *testing.T) {
	w := newWorld(t)
	o, dir := w.bucket.PutSynthetic("f", kib), w.newMountPoint()
	w.ok(os.WriteFile(w.path("config.yaml"), []byte("supervise: true\n"), 0o644))
	w.run(w.command("--config-file", w.path("config.yaml"), w.connection(), "data", dir))
	defer w.run(w.command("unmount", dir))
	w.ok(os.Remove(w.path("config.yaml"))) // the settings are those of the start
	w.run(w.command("upgrade", dir))
	w.same("f", value(os.ReadFile(dir+"/f")), o.Bytes())
}
