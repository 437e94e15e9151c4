package e2e

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/meta/snapshot"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// snapshot saves a snapshot of a tree, and returns the flag that mounts it.
func (w *world) snapshot(tree, file string, flags ...string) string {
	w.t.Helper()
	w.run(w.command("snapshot create", w.connection(), strings.Join(flags, " "), tree, file))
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

func TestSnapshotIsRefusedOrLeftUnwritten(t *testing.T) {
	w := newWorld(t)
	w.fill("set/f%d", 3, 10)
	flag, dir := w.snapshot("gs://data/set", w.path("v1")), w.newMountPoint()
	good := value(os.ReadFile(w.path("v1")))
	mount := func(args ...string) *exec.Cmd { return w.command(w.connection(), strings.Join(args, " "), dir) }
	w.refuses(mount(flag, "other"), "is of gs://data/set/")
	w.refuses(mount(flag, "--only-dir=elsewhere", "data"), "does not hold gs://data/elsewhere/")
	w.refuses(mount("--offline", "data"), "--offline needs a --snapshot")
	w.refuses(mount("--snapshot=gs://data/none"), "gs://data/none does not exist")
	good[20] ^= 1
	w.ok(os.WriteFile(w.path("bad"), good, 0o644))
	good[20] ^= 1
	w.refuses(mount("--snapshot="+w.path("bad")), w.path("bad"), "damaged")

	w.refuses(w.command("snapshot create", w.connection(), "gs://data/typo", w.path("v1")), "no object under gs://data/typo/")
	w.every(1, gcssim.List, gcssim.Forbidden)
	w.refuses(w.command("snapshot create", w.connection(), "gs://data", w.path("v1")), "permission")
	w.same("the earlier snapshot", value(os.ReadFile(w.path("v1"))), good)
	w.want(!bytes.Contains(w.shell(`ls -a "$1"`, w.dir), []byte(".v1")), "a temporary file is left")

	w.server.SetFaults(nil)
	w.bucket.Allow(gcssim.MayList)
	w.refuses(mount(flag, w.cached), "storage.objectViewer")
}

func TestSnapshotCommandsAndInventories(t *testing.T) {
	w := newWorld(t)
	objects := w.fill("d/f%d", 3, 10)
	w.snapshot("gs://data", w.path("listed"))
	for shard, part := range [][]*gcssim.Object{objects[1:], objects[:1]} {
		report := "name,size,generation,crc32c,updated\r\n"
		for _, o := range part {
			sum := base64.StdEncoding.EncodeToString(binary.BigEndian.AppendUint32(nil, o.CRC32C))
			report += fmt.Sprintf("%s,%d,%d,%s,%s\r\n", o.Name, o.Size, o.Generation, sum, o.Updated.Format(time.RFC3339Nano))
		}
		w.server.Bucket("reports").Put(fmt.Sprint("r/shard", shard, ".csv"), []byte(report))
	}
	w.server.Bucket("reports").Put("r/manifest.json", []byte(`{"report_shards_file_names": ["shard0.csv", "shard1.csv"]}`))
	w.server.Take()
	flag := w.snapshot("gs://data", w.path("reported"), "--from-inventory=gs://reports/r/manifest.json")
	w.want(w.server.Take().Lists == 0, "the bucket was listed")
	w.same("the differences", w.run(w.command("snapshot diff", w.path("listed"), w.path("reported"))), nil)
	w.mount(flag).reads(objects...)

	w.bucket.Delete("d/f0")
	w.bucket.PutSynthetic("d/f1", 11)
	w.bucket.Put("d/\x1b[2J", nil)
	w.snapshot("gs://data", w.path("later"))
	w.same("the differences", w.run(w.command("snapshot diff", w.path("listed"), w.path("later"))), []byte("+ d/\\x1b[2J\n- d/f0\nM d/f1\n"))
	var info snapshot.Info
	w.ok(json.Unmarshal(w.run(w.command("snapshot info --json", w.path("later"))), &info))
	w.want(info.Objects == 3 && info.Bytes == 21 && info.Bucket == "data", "%+v", info)
	listed := string(w.run(w.command("snapshot ls --json", w.path("later"), "d/f1")))
	w.want(strings.HasPrefix(listed, `{"name":"d/f1","size":11,`) && strings.Count(listed, "\n") == 1, "%s", listed)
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
