package e2e

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

var waysToRead = map[string]func(m *mounted, name string) []byte{
	"read": func(m *mounted, name string) []byte { return m.run(exec.Command("cat", m.Path(name))) },
	"mmap": func(m *mounted, name string) []byte { return m.run(exec.Command("mmap-read", m.Path(name))) },
	"O_DIRECT": func(m *mounted, name string) []byte {
		return m.run(exec.Command("dd", "if="+m.Path(name), "iflag=direct", "bs=1M", "status=none"))
	},
}

func (m *mounted) awaitSealed() {
	m.eventually("every entry is sealed", func() bool {
		r, err := diskcache.Usage(context.Background(), m.path("cache"))
		return err == nil && r.Entries > 0 && r.Partial == 0
	})
}

// bypassedBy reports whether an action sends no read to the mount.
func (m *mounted) bypassedBy(action func()) bool {
	before := m.status().FileCache
	action()
	after := m.status().FileCache
	return after.Hits+after.Misses == before.Hits+before.Misses
}

// passesThrough reports whether the kernel reads an object that is not in the mount's page cache without asking the mount.
func (m *mounted) passesThrough(o *gcssim.Object) bool {
	return m.bypassedBy(func() { m.rereads(o) })
}

func (m *mounted) awaitPassthrough(o *gcssim.Object) {
	m.t.Helper()
	m.eventually(o.Name+" is passed through", func() bool { return m.passesThrough(o) })
}

func (m *mounted) usesReadPath(want string) {
	m.t.Helper()
	s := m.status()
	m.want(s.ReadPath == want, "the read path is %s, want %s: %s", s.ReadPath, want, s.ReadPathReason)
}

// mountWithPassthrough returns a mount with a file cache, and fails unless that has chosen passthrough.
func (w *world) mountWithPassthrough(flags ...string) *mounted {
	w.t.Helper()
	needPassthrough(w.t)
	m := w.mount(append(flags, w.cached, forever)...)
	m.usesReadPath("passthrough")
	return m
}

func TestEveryWayToReadOnEveryKernelPath(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ flags, path string }{
		"writable":    {},
		"direct":      {flags: "-o ro --experimental-o-direct"},
		"passthrough": {"-o ro --kernel-read-path=passthrough", "passthrough"},
		"no-open":     {"-o ro --kernel-read-path=no-open", "no-open"},
		"page-cache":  {"-o ro --kernel-read-path=page-cache", "page-cache"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			if c.path == "passthrough" {
				needPassthrough(t)
			}
			m := w.mount(w.cached, c.flags)
			for way, read := range waysToRead {
				for _, size := range []int64{1, mib, 3*mib + 17} {
					o := w.bucket.PutSynthetic(fmt.Sprint(way, size), size)
					w.same(way+", cold", read(m, o.Name), o.Bytes())
					m.awaitSealed()
					// Direct reads go to the mount, since the cache's file system may refuse them.
					passedThrough := c.path == "passthrough" && size > diskcache.SmallSize && way != "O_DIRECT"
					if passedThrough {
						m.awaitPassthrough(o)
					}
					mounttest.DropPages(m.Path(o.Name))
					bypassed := m.bypassedBy(func() { w.same(way+", cached", read(m, o.Name), o.Bytes()) })
					w.want(bypassed || !passedThrough, "%s was not passed through", way)
				}
			}
			if c.path != "" {
				m.usesReadPath(c.path)
				w.says(w.run(w.command("status", m.Dir)), "Kernel path  "+c.path+": ")
			}
		})
	}
}

func TestPassthroughServesSealedFilesAndOutlivesTheirEviction(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("f", 4*mib)
	m := w.mountWithPassthrough(readOnly)
	early := m.open("f", os.O_RDONLY)
	m.reads(o)
	m.awaitSealed()
	w.want(!m.passesThrough(o), "a file with a cached handle cannot be passed through")
	w.ok(early.Close())
	m.awaitPassthrough(o)

	file := m.open("f", os.O_RDONLY)
	value(diskcache.Clear(context.Background(), w.path("cache")))
	m.reads(o, w.bucket.PutSynthetic("other", 2*mib))
	bypassed := m.bypassedBy(func() { w.same("an evicted file", value(io.ReadAll(file)), o.Bytes()) })
	w.want(bypassed, "the evicted file is no longer passed through")
}

func TestPassthroughToACacheOnAnOverlay(t *testing.T) {
	needRoot(t)
	w := newWorld(t)
	w.mountTmpfs("layers", "32m")
	w.shell(`cd "$1"; mkdir cache layers/lower layers/upper layers/work
		mount -t overlay overlay -o lowerdir=layers/lower,upperdir=layers/upper,workdir=layers/work cache`, w.dir)
	t.Cleanup(func() { w.ok(unix.Unmount(w.path("cache"), unix.MNT_DETACH)) })
	o, m := w.bucket.PutSynthetic("f", 4*mib), w.mountWithPassthrough(readOnly)
	m.awaitPassthrough(o)
}

func TestSmallFilesSwitchToNoOpenOnceNothingIsPassedThrough(t *testing.T) {
	w := newWorld(t)
	small, large := w.fill("s%03d", 300, 100), w.bucket.PutSynthetic("large", 2*mib)
	m := w.mountWithPassthrough(readOnly)
	m.awaitPassthrough(large)
	held := m.open("large", os.O_RDONLY)
	m.reads(small...)
	m.reads(large)
	w.want(m.status().ReadPath == "passthrough", "switched under a passthrough handle")
	w.ok(held.Close())

	var readers sync.WaitGroup
	readers.Go(func() { m.rereads(large, large, large, large) })
	w.eventually("opens end", func() bool {
		m.reads(small...)
		return m.status().ReadPath == "no-open"
	})
	readers.Wait()
	m.rereads(large)
}

func TestWithoutPrivilegeTheNextBestPathIsTakenAndLogged(t *testing.T) {
	w := newWorld(t)
	objects := []*gcssim.Object{w.bucket.PutSynthetic("small", 100), w.bucket.PutSynthetic("large", 3*mib)}
	w.dropPrivilege()
	m := w.mount(w.cached, readOnly)
	for _, o := range objects {
		for way, read := range waysToRead {
			w.same(way, read(m, o.Name), o.Bytes())
		}
	}
	s := m.status()
	w.want(s.ReadPath == "no-open" && strings.Contains(m.Log(), s.ReadPathReason), "the path is %s, since %s", s.ReadPath, s.ReadPathReason)
}

func TestDirectReadsAlwaysReachTheMountAndSeeItsWrites(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("f", 2*mib)
	need(t, "mmap of files that are read directly", olderThan(6, 6))
	m := w.mount(w.cached, "--experimental-o-direct")
	reader := m.open("f", os.O_RDONLY)
	for want := range int64(3) {
		s := m.status().FileCache
		w.want(s.Hits+s.Misses == want, "%d of %d reads arrived", s.Hits+s.Misses, want)
		w.readsAt(reader, mib, o.Range(mib, 10))
	}
	value(m.open("f", os.O_WRONLY).WriteAt([]byte("changed"), mib))
	w.readsAt(reader, mib, []byte("changed"))
}

func TestReadNeverMixesVersions(t *testing.T) {
	t.Parallel()
	for _, flags := range []string{"", "-o ro --kernel-read-path=no-open"} {
		t.Run(flags, func(t *testing.T) {
			w := newWorld(t)
			old := w.bucket.PutSynthetic("f", 40*mib)
			m := w.mount(flags, "--metadata-cache-ttl-secs=0")
			file := m.open("f", os.O_RDONLY)
			w.readsAt(file, 20*mib, old.Range(20*mib, 10))
			m.reads(w.bucket.PutSynthetic("f", 40*mib))
			w.readsAt(file, 20*mib, old.Range(20*mib, 10))
			_, err := file.ReadAt(make([]byte, 10), 30*mib)
			w.fails(err, unix.ESTALE)
		})
	}
}

func TestReadOnlyMountRefusesChanges(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("f", 10)
	m := w.mount(readOnly)
	m.reads(o)
	for _, err := range []error{os.WriteFile(m.Path("f"), nil, 0), os.Remove(m.Path("f")), os.Mkdir(m.Path("d"), 0), os.Truncate(m.Path("f"), 0)} {
		w.fails(err, unix.EROFS)
	}
}
