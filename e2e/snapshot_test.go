package e2e

import (
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// snapshot saves a snapshot of a tree, and returns the flag that mounts it.
func (w *world) snapshot(tree, file string) string {
	w.t.Helper()
	w.run(w.command("snapshot create", w.connection(), tree, file))
	return "--snapshot=" + file
}

func TestSnapshotMountsExactlyThatVersion(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		w.bucket.Versioned = true
		objects := append(w.fill("set/d/f%04d", 1500, 10), w.bucket.PutSynthetic("set/large", 3*mib))
		w.bucket.PutObject(gcssim.Object{Name: "set/link", Metadata: map[string]string{"gcsfuse_symlink_target": "large"}}, nil)
		w.bucket.Put("outside", nil)
		w.server.Bucket("lists")
		flags := []string{w.snapshot("gs://data/set", w.path("v1")), w.snapshot("gs://data/set/", "gs://lists/v1")}
		w.bucket.PutSynthetic("set/large", mib)
		w.bucket.Delete("set/d/f0000")
		w.bucket.Put("set/late", nil)
		for _, flag := range flags {
			m := w.mount(flag, supervised)
			m.lists("", "d", "large", "link")
			m.want(len(m.list("d")) == 1500, "d is not listed in full")
			m.killServer()
			w.server.Take()
			m.holds("d/f0000", objects[0].Bytes())
			m.holds("link", objects[1500].Bytes())
			m.lacks("late")
			m.invalidate("")
			m.holds("large", objects[1500].Bytes())
			m.fails(os.WriteFile(m.Path("new"), nil, 0o644), syscall.EROFS)
			s := w.server.Take()
			w.want(s.Lists == 0 && s.Stats <= 2, "it cost %v, where invalidate checks the rights to two directories", s)
		}
	})
}

func TestSnapshotOfAReplacedObjectIsStaleAndLogged(t *testing.T) {
	w := newWorld(t)
	w.bucket.Put("replaced", []byte("old"))
	m := w.mount(w.snapshot("gs://data", w.path("v1")))
	w.bucket.Put("replaced", []byte("new"))
	_, err := os.ReadFile(m.Path("replaced"))
	m.fails(err, syscall.ESTALE)
	w.want(regexp.MustCompile(`since the snapshot.*"object":"replaced"`).MatchString(m.Log()), "the log does not name the object")
}

func TestSnapshotThatCannotBeMountedIsRefused(t *testing.T) {
	w := newWorld(t)
	w.fill("set/f%d", 3, 10)
	flag, dir := w.snapshot("gs://data/set", w.path("v1")), w.newMountPoint()
	w.refuses(w.command(w.connection(), flag, "other", dir), "is of gs://data/set/")
	damaged := value(os.ReadFile(w.path("v1")))
	damaged[20] ^= 1
	w.ok(os.WriteFile(w.path("bad"), damaged, 0o644))
	w.refuses(w.command(w.connection(), "--snapshot="+w.path("bad"), dir), w.path("bad"), "damaged")
	w.bucket.Allow(gcssim.MayList)
	w.refuses(w.command(w.connection(), flag, w.cached, dir), "storage.objectViewer")
}

func TestOfflineMountNeedsNoNetworkAndNoCredentials(t *testing.T) {
	w := newWorld(t)
	cached := []*gcssim.Object{w.bucket.PutSynthetic("a/small", kib), w.bucket.PutSynthetic("a/large", 3*mib)}
	w.bucket.PutSynthetic("b/unread", 3*mib)
	flag := w.snapshot("gs://data", w.path("v1"))
	first := w.mount(flag, w.cached)
	w.run(w.command("warm", first.Path("a")))
	first.unmount()
	w.server.Take()

	dir := w.newMountPoint()
	m := w.start(w.command("--foreground --offline", flag, w.cached, "--key-file=/missing --custom-endpoint", w.server.Endpoint, dir), dir)
	m.reads(cached...)
	_, err := os.ReadFile(m.Path("b/unread"))
	m.fails(err, syscall.EIO)
	w.want(strings.Contains(m.Log(), "not cached, and the mount is offline"), "the log does not say why")
	w.silent("an offline mount")
}
