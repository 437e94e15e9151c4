package e2e

import (
	"bytes"
	"compress/gzip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

func TestNamesStayText(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		names := []string{" ", "#", "%2F", "%", "*", "+", "-rf", "...", "?a=b&c", `\`, "a\x1b[2Jb", "a\tb", "e\u0301", "é", "日本", strings.Repeat("x", 255)}
		slices.Sort(names)
		m := w.mount(w.cached, "--log-severity=trace", "--log-format=text")
		for _, name := range names {
			w.ok(os.Mkdir(m.Path(name), 0o755))
			m.write(name+"/f", []byte(name))
			w.ok(os.Rename(m.Path(name+"/f"), m.Path(name+"/"+name)))
			w.stored(name+"/"+name, []byte(name))
		}
		w.want(!strings.ContainsAny(m.Log(), "\x1b\t"), "a control character reached the log")
		m = w.mount()
		for _, name := range names {
			m.holds(name+"/"+name, []byte(name))
		}
		m.lists("", names...)
	})
}

func TestUnmappableNamesAreHiddenAndFollowTheirDirectory(t *testing.T) {
	w := newWorld(t)
	hidden := []string{"d/../up", "d/./here", "d//double", "d/" + strings.Repeat("x", 256)}
	for _, name := range append(hidden, "d/plain", "/lead") {
		w.bucket.Put(name, []byte(name))
	}
	m := w.mount()
	m.lists("", "d")
	m.lists("d", "plain")
	w.ok(os.Rename(m.Path("d"), m.Path("e")))
	for _, name := range hidden {
		w.stored("e"+name[1:], []byte(name))
	}
	w.ok(os.Remove(m.Path("e/plain")))
	w.fails(syscall.Rmdir(w.mount("--enable-unsupported-path-support=false").Path("e")), syscall.ENOTEMPTY)
	w.ok(syscall.Rmdir(m.Path("e")))
	w.holdsOnly("/lead")
	w.want(strings.Contains(m.Log(), "e//double"), "the log does not name what went with the directory")
}

func TestFileAndDirectoryOfOneName(t *testing.T) {
	w := newWorld(t)
	w.bucket.PageSize = 1
	for _, name := range []string{"x", "x.1", "x.2", "x/inner"} {
		w.bucket.Put(name, []byte(name))
	}
	w.mount().lists("", "x", "x\n", "x.1", "x.2")
	m := w.mount()
	m.holds("x/inner", []byte("x/inner"))
	m.holds("x\n", []byte("x"))
	m.lacks("x.1\n")
	w.ok(os.RemoveAll(m.Path("x")))
	w.eventually("the file has its name back", func() bool { return slices.Equal(m.list(""), []string{"x", "x.1", "x.2"}) })
	m.holds("x", []byte("x"))
}

func TestImplicitDirectoriesCanBeHidden(t *testing.T) {
	w := newWorld(t)
	w.bucket.Put("implicit/f", nil)
	w.bucket.Put("explicit/", nil)
	w.mount().lists("", "explicit", "implicit")
	m := w.mount("--implicit-dirs=false")
	m.lacks("implicit")
	m.lists("", "explicit")
}

func TestGzipEncodedObjectReadsAsStored(t *testing.T) {
	w := newWorld(t)
	var packed bytes.Buffer
	packer := gzip.NewWriter(&packed)
	value(packer.Write(noise(1, 2*mib)))
	must(packer.Close())
	o := w.bucket.PutObject(gcssim.Object{Name: "f", ContentEncoding: "gzip"}, packed.Bytes())
	m := w.mount()
	m.readsRange(o, mib, 100)
	m.reads(o)
}

func TestOwnersAndModesComeFromTheFlags(t *testing.T) {
	w := newWorld(t)
	w.bucket.Put("d/f", nil)
	m := w.mount("--uid=12 --gid=34 --file-mode=604 --dir-mode=0705")
	for name, mode := range map[string]os.FileMode{"": os.ModeDir | 0o705, "d": os.ModeDir | 0o705, "d/f": 0o604} {
		info := m.stat(name)
		owner := info.Sys().(*syscall.Stat_t)
		w.want(info.Mode() == mode && owner.Uid == 12 && owner.Gid == 34, "%q is %v %d:%d", name, info.Mode(), owner.Uid, owner.Gid)
	}
	w.want(time.Since(m.stat("d/f").ModTime()).Abs() < time.Minute, "a file without a stored time lacks its object's")
}

func TestOnlyDirKeepsEverythingInsideIt(t *testing.T) {
	w := newWorld(t)
	for _, name := range []string{"a/b/../secret", "a/b/f", "a/bb", "a/secret"} {
		w.bucket.Put(name, []byte(name))
	}
	m := w.mount("--only-dir=a/b/")
	w.server.SetFaults(func(r gcssim.Request) gcssim.Fault {
		if r.Object != "" && !strings.HasPrefix(r.Object, "a/b/") {
			t.Errorf("%s reached %q", r.Method, r.Object)
		}
		return gcssim.None
	})
	m.lists("", "f")
	m.lacks("secret")
	m.lacks("..%2Fsecret")
	m.write("g", noise(1, 3*mib))
	w.shell(`echo tail >>"$1"`, m.Path("g"))
	w.holdsOnly("a/b/../secret", "a/b/f", "a/b/g", "a/bb", "a/secret")
}

func TestDynamicMountShowsTheBucketsVisited(t *testing.T) {
	w := newWorld(t)
	w.bucket.Put("f", []byte("one"))
	w.server.HierarchicalBucket("other").Put("f", []byte("two"))
	w.server.ZonalBucket("appendable")
	dir := w.newMountPoint()
	m := w.start(w.command("--foreground", w.connection(), w.cached, dir), dir)
	m.lists("")
	m.holds("other/f", []byte("two"))
	m.holds("data/f", []byte("one"))
	m.lacks("absent")
	m.lacks("Not A Bucket")
	m.write("appendable/f", []byte("four"))
	m.holds("appendable/f", []byte("four"))
	m.lists("", "appendable", "data", "other")
	w.fails(os.Mkdir(m.Path("new"), 0o755), syscall.EPERM)
	w.fails(os.Rename(m.Path("data/f"), m.Path("other/g")), syscall.EXDEV)
	m.write("data/g", []byte("three"))
	w.stored("g", []byte("three"))
}
