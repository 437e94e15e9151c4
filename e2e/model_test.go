package e2e

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
	"github.com/cistern-fs/cistern/internal/testing/s3test"
)

var (
	names = rapid.SampledFrom([]string{"a", "b.pt", "a.b", "c é?#%"})
	// Sizes lie around the edges of a page, a block, a small file, an append and a streamed file.
	sizes = rapid.OneOf(rapid.IntRange(0, 9000), rapid.IntRange(0, 9000), rapid.IntRange(0, 300*kib),
		rapid.SampledFrom([]int{0, 1, 4096, 128 * kib, mib, mib + 1, 2*mib + 5, 3 * mib, 9 * mib}))
)

// machine runs the same operations on a mount and on a tree. In its actions, Skip is rapid's:
// it draws another action, and does not skip the test.
type machine struct {
	*mounted
	tree           *tree
	flags          []string
	readPaths      []string // of a read-only mount, which takes the next at each remount
	hierarchical   bool
	writesBack     bool
	stepClock      func(time.Duration) // nil if the TTLs are endless
	handles        []*handle
	store          modelStore
	conflicts      int
	queueWasKilled bool
}

func TestModel(t *testing.T) {
	t.Parallel()
	needFUSE(t)
	rapid.Check(t, func(t *rapid.T) {
		m := &machine{tree: newTree(), hierarchical: rapid.Bool().Draw(t, "hierarchical")}
		w := makeWorld(t, m.hierarchical)
		w.bucket.PageSize, w.bucket.Descending = rapid.SampledFrom([]int{0, 2}).Draw(t, "page"), rapid.Bool().Draw(t, "descending")
		w.protocol = rapid.SampledFrom([]string{"http1", "grpc"}).Draw(t, "protocol")
		w.bucket.Zonal = m.hierarchical && rapid.Bool().Draw(t, "appendable")
		w.bucket.SizesLag = w.bucket.Zonal
		m.store = simulatedStore{w, map[*gcssim.Object]*byte{}}
		m.runIn(t, w)
	})
}

func TestModelOnS3(t *testing.T) {
	t.Parallel()
	needFUSE(t)
	needTools(t, s3test.Program())
	rapid.Check(t, func(t *rapid.T) {
		w := makeS3World(t, s3test.Disguise{Nameless: s3test.Program() == "minio" && rapid.Bool().Draw(t, "nameless")})
		m := &machine{tree: newTree(), store: s3Store{w, map[string]*byte{}}}
		m.runIn(t, w)
	})
}

func (m *machine) runIn(t *rapid.T, w *world) {
	choose := func(label string, flags ...string) string {
		m.flags = append(m.flags, rapid.SampledFrom(flags).Draw(t, label))
		return m.flags[len(m.flags)-1]
	}
	if choose("ttl", everyCache, forever, "", "--kernel-list-cache-ttl-secs=60"); !strings.Contains(m.flags[0], forever) {
		m.stepClock = w.useClock()
	} else if m.flags[0] == forever {
		m.flags[0] += " --metadata-cache-negative-ttl-secs=0"
	}
	if size := choose("cache", "--file-cache-max-size-mb=64", "--file-cache-max-size-mb=5", ""); size != "" {
		m.flags = append(m.flags, w.cached, "--writable-passthrough-min-size-mb=1")
	}
	choose("more", "", "", "--stat-cache-max-size-mb=0", "--stat-cache-max-size-mb=0 --type-cache-max-size-mb=0", "--file-cache-prefetch=dataset")
	mode := choose("mode", "", "", writeBack, writeBack, "--enable-streaming-writes=false", "--write-parallel-uploads=4", readOnly, readOnly, readOnly)
	if m.writesBack = mode == writeBack; m.writesBack {
		w.bucket.Zonal, w.bucket.SizesLag = false, false
	}
	supervision := choose("supervision", "", "", "", supervised)
	if mode == readOnly {
		m.readPaths = []string{"passthrough", "no-open", "page-cache"}
	}
	m.mountIn(w)

	actions := map[string]func(*rapid.T){
		"": m.checkBucket, "look": m.look, "walk": m.walk, "open to read": m.openToRead, "pread": m.pread, "close": m.close,
		"put outside": m.putOutside, "delete outside": m.deleteOutside,
		"refresh": m.refresh, "remount": m.remount, "faults": m.setFaults, "evict": m.evict, "lock": m.lock,
	}
	if supervision != "" {
		actions["list across servers"] = m.listAcrossServers
	}
	if mode != readOnly {
		maps.Copy(actions, m.writingActions())
	}
	if m.writesBack {
		m.adaptToWriteBack(actions)
	}
	t.Repeat(actions)
	m.remount(t)
	m.checkBucket(t)
	m.walk(t)
	mayHaveLeftMarker := m.s3 != nil && m.queueWasKilled // A kill can interrupt a queued copy, whose marker waits for a sweep.
	m.want(mayHaveLeftMarker || !slices.ContainsFunc(m.store.names(), isTemporary), "the bucket holds %q", m.store.names())
}

// adaptToWriteBack looks at the bucket only after a flush, and lets other clients act only in turn with the mount.
func (m *machine) adaptToWriteBack(actions map[string]func(*rapid.T)) {
	delete(actions, "")
	delete(actions, "conflict")
	actions["flush"] = func(t *rapid.T) {
		m.flush()
		m.checkBucket(t)
	}
	actions["kill"] = func(*rapid.T) {
		m.closeAll()
		m.eventually("every close has arrived", func() bool { return m.status().UncommittedFiles == 0 })
		m.queueWasKilled = true
		if slices.Contains(m.flags, supervised) && m.mayKillServer() {
			m.killServer()
			return
		}
		m.kill()
		m.mountIn(m.world)
		m.tree.refresh()
	}
	for _, name := range []string{"put outside", "delete outside"} {
		change := actions[name]
		actions[name] = func(t *rapid.T) {
			m.flush()
			change(t)
			m.invalidate("")
			m.tree.refresh()
		}
	}
}

func (m *machine) closeAll() {
	for len(m.handles) > 0 {
		m.closeHandle(m.handles[0])
	}
}

func (m *machine) mountIn(w *world) {
	if m.readPaths == nil {
		m.mounted = w.mount(m.flags...)
		return
	}
	readPath := m.readPaths[w.mounts%len(m.readPaths)]
	m.mounted = w.mount(strings.Join(m.flags, " "), "--kernel-read-path="+readPath)
	if readPath == "passthrough" && slices.Contains(m.flags, w.cached) && passthroughObstacle() == nil {
		m.usesReadPath(readPath)
	}
}

func isTemporary(name string) bool {
	return strings.HasPrefix(name, bucket.TempDir) || bucket.IsTemp(name)
}

func drawData(t *rapid.T) []byte {
	start := rapid.IntRange(0, mib).Draw(t, "seed")
	return payload()[start:][:sizes.Draw(t, "size")]
}

func pick[T string | *handle](t *rapid.T, label string, from []T) T {
	if len(from) == 0 {
		t.Skip("there is no", label)
	}
	return from[rapid.IntRange(0, len(from)-1).Draw(t, label)]
}

// drawPath returns a name, free or not, in a directory that the mount is sure of.
func (m *machine) drawPath(t *rapid.T) string {
	dirs := m.tree.paths(func(name string, n *inode) bool {
		return n.kind == isDir && strings.Count(name, "/") < 2 && m.tree.reachable(name)
	})
	name := path.Join(pick(t, "directory", dirs), names.Draw(t, "name"))
	t.Logf("path: %s", name)
	return name
}

func (m *machine) drawFile(t *rapid.T, wanted func(string, *inode) bool) string {
	name := pick(t, "file", m.tree.paths(func(name string, n *inode) bool { return n.kind == isFile && wanted(name, n) }))
	t.Logf("file: %s", name)
	return name
}

// checkBucket runs after every step.
func (m *machine) checkBucket(*rapid.T) {
	want := slices.Collect(maps.Keys(m.tree.objects))
	for _, dir := range m.tree.paths(func(name string, n *inode) bool { return n.kind == isDir && !n.implicit && name != "." }) {
		want = append(want, dir+"/")
	}
	got := slices.DeleteFunc(m.store.names(), isTemporary)
	slices.Sort(want)
	slices.Sort(got)
	m.want(slices.Equal(got, want), "the bucket holds %q, want %q", got, want)
	for name, data := range m.tree.objects {
		m.want(m.store.has(name, data), "%q is wrong in the bucket", name)
	}
}

func (m *machine) look(t *rapid.T) { m.compare(m.drawPath(t)) }

func (m *machine) walk(*rapid.T) {
	for _, name := range m.tree.paths(func(string, *inode) bool { return true }) {
		m.compare(name)
	}
}

func (m *machine) compare(name string) {
	n := m.tree.nodes[name]
	if n != nil && path.Ext(name) == ".pt" {
		n.weights = true
	}
	switch earlier := m.tree.earlier[name]; {
	case earlier != nil || !m.tree.reachable(name):
		// Out of date is allowed, and so is failing for that reason. A mixture is not.
		got, err := os.ReadFile(m.Path(name))
		if err == nil {
			current := n != nil && bytes.Equal(got, n.data)
			m.want(current || slices.ContainsFunc(earlier, func(old []byte) bool { return old != nil && bytes.Equal(got, old) }), "%q never had these %d bytes", name, len(got))
		} else if earlier != nil && !errors.Is(err, syscall.ESTALE) && (m.tree.reachable(name) || !errors.Is(err, syscall.ENOENT) && !errors.Is(err, syscall.EISDIR)) {
			m.ok(err)
		}
	case n == nil:
		m.lacks(name)
	case n.kind == isFile:
		info := m.stat(name)
		m.want(info.Mode().IsRegular() && info.Size() == int64(len(n.data)), "%q is %v with %d bytes, want %d", name, info.Mode(), info.Size(), len(n.data))
		m.holds(name, n.data)
	case n.kind == isLink:
		target, err := os.Readlink(m.Path(name))
		m.ok(err)
		m.same(name, []byte(target), n.data)
	default:
		var got []string
		for _, child := range m.list(name) {
			got = append(got, path.Join(name, child))
		}
		unsure := func(child string) bool { return m.tree.unsure[child] }
		got, want := slices.DeleteFunc(got, unsure), slices.DeleteFunc(m.tree.children(name), unsure)
		m.want(slices.Equal(got, want), "%q lists %q, want %q", name, got, want)
	}
}

func (m *machine) putOutside(t *rapid.T) {
	name := path.Join(rapid.SliceOfN(names, 1, 3).Draw(t, "path")...)
	for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
		if n := m.tree.nodes[dir]; n != nil && n.kind != isDir || m.tree.earlier[dir] != nil {
			t.Skip("a file is in the way")
		}
	}
	if n := m.tree.nodes[name]; n != nil && (n.kind != isFile || n.writers > 0) {
		t.Skip("the name is taken")
	}
	data := drawData(t)
	m.store.put(name, data)
	// SeaweedFS has real directories, as a hierarchical bucket does.
	m.tree.changeOutside(name, data, !m.hierarchical && (m.s3 == nil || s3test.Program() == "minio"))
}

func (m *machine) deleteOutside(t *rapid.T) {
	name := m.drawFile(t, func(_ string, n *inode) bool { return n.writers == 0 })
	m.store.remove(name)
	m.tree.changeOutside(name, nil, false)
}

func (m *machine) refresh(t *rapid.T) {
	switch how := rapid.IntRange(0, 2).Draw(t, "how"); {
	case how == 0 && m.stepClock != nil:
		m.stepClock(61 * time.Second)
	case how == 1 && len(m.tree.hollow()) == 0:
		m.invalidate(slices.Sorted(maps.Keys(m.tree.earlier))...)
	default:
		m.invalidate("")
	}
	m.tree.refresh()
}

func (m *machine) remount(*rapid.T) {
	m.closeAll()
	m.unmount()
	m.mountIn(m.world)
	m.tree.refresh()
}

// setFaults starts or ends failures that no call may show.
func (m *machine) setFaults(t *rapid.T) {
	seed := rapid.Uint64Range(0, 8).Draw(t, "seed")
	random := rand.New(rand.NewPCG(seed, 0))
	faults := []gcssim.Fault{gcssim.Unavailable, gcssim.Throttled, gcssim.CutBody, gcssim.LoseReply, gcssim.EmptyPage, gcssim.FlipByte}
	m.store.setFaults(func(r gcssim.Request) gcssim.Fault {
		fault := faults[random.IntN(len(faults))]
		if seed == 0 || random.IntN(5) > 0 || fault == gcssim.FlipByte && (r.Kind == gcssim.Read || random.IntN(4) > 0) {
			return gcssim.None
		}
		return fault
	})
}

func (m *machine) evict(t *rapid.T) {
	if rapid.Bool().Draw(t, "from disk") {
		_, _ = diskcache.Clear(context.Background(), m.path("cache"))
	}
	for _, name := range m.tree.paths(func(_ string, n *inode) bool { return n.kind == isFile }) {
		mounttest.DropPages(m.Path(name))
	}
}
