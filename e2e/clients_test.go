package e2e

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

func TestShellAndTouchMakeOneObjectWithOneWrite(t *testing.T) {
	w := newWorld(t)
	needTools(t, "touch")
	m := w.mount()
	scripts := map[string]string{`> "$1"`: "", `: > "$1"`: "", `echo x > "$1"`: "x\n", `echo x >> "$1"`: "x\n", `touch "$1"`: ""}
	made := 0
	for script, content := range scripts {
		made++
		name := fmt.Sprint("new", made)
		w.shell(script, m.Path(name))
		w.stored(name, []byte(content))
		s := w.server.Settle()
		w.want(s.Writes == 1 && s.Others == 0 && w.bucket.Get(name).Metageneration == 1, "%s cost %v", script, s)
	}
}

func TestCloseStoresAnEmptyFileThatIsStillOpenForReading(t *testing.T) {
	w := newWorld(t)
	m := w.mount()
	writer := m.open("new", os.O_WRONLY|os.O_CREATE)
	m.open("new", os.O_RDONLY)
	w.every(1, gcssim.Write, gcssim.Forbidden)
	w.fails(writer.Close(), syscall.EACCES)
}

func TestTailFollowsAnotherClientsAppend(t *testing.T) {
	w := newWorld(t)
	needTools(t, "tail")
	log := "one\n"
	w.bucket.Put("log", []byte(log))
	m := w.mount("--metadata-cache-ttl-secs=0")
	out := value(os.Create(w.path("out")))
	defer out.Close()
	tail := exec.Command("tail", "-f", "-s", "0.02", m.Path("log"))
	tail.Stdout, tail.Stderr = out, out
	w.ok(tail.Start())
	defer func() { _, _ = tail.Process.Kill(), tail.Wait() }()
	shows := func() {
		w.eventually("tail has caught up", func() bool { return value(out.Stat()).Size() >= int64(len(log)) })
		w.same("what tail printed", value(os.ReadFile(out.Name())), []byte(log))
	}
	shows()
	// The first ends in the page that the kernel has cached, and the second beyond it.
	for _, more := range []string{"two\n", strings.Repeat("three\n", 1000)} {
		log += more
		w.bucket.Put("log", []byte(log))
		shows()
	}
}

func TestMountTypeFollowsTheNameOfTheProgram(t *testing.T) {
	w := newWorld(t)
	for _, program := range []string{"cistern", "gcsfuse"} {
		dir := w.newMountPoint()
		cmd := w.command("--foreground", w.connection(), "data", dir)
		cmd.Args[0] = program
		w.start(cmd, dir)
		got := value(mounttable.Read())[dir].Type
		w.want(got == "fuse."+program, "as %s, the type is %q", program, got)
		w.run(w.command("status", dir))
	}
}

func TestExclusiveCreationGoesByTheBucket(t *testing.T) {
	const flags = os.O_WRONLY | os.O_CREATE | os.O_EXCL
	w := newWorld(t)
	theirs := w.bucket.Put("lock", []byte("theirs"))
	m := w.mount(everyCache)
	m.reads(theirs)
	w.bucket.Delete("lock")
	file := m.open("lock", flags)
	w.append(file, []byte("ours"))
	w.ok(file.Close())
	w.stored("lock", []byte("ours"))

	w.ok(os.Remove(m.Path("lock")))
	m.lacks("lock")
	m.lacks("lock")
	w.bucket.Put("lock", []byte("theirs"))
	_, err := os.OpenFile(m.Path("lock"), flags, 0o644)
	w.fails(err, os.ErrExist)
}

// passedThrough returns a descriptor that the kernel serves from a cache file of a writable mount.
func (w *world) passedThrough(o *gcssim.Object) (*mounted, *os.File) {
	w.t.Helper()
	m := w.mountWithPassthrough("--writable-passthrough-min-size-mb=1")
	m.awaitPassthrough(o)
	mounttest.DropPages(m.Path(o.Name))
	file := m.open(o.Name, os.O_RDONLY)
	w.want(m.bypassedBy(func() { w.readsAt(file, mib, o.Range(mib, kib)) }), "the descriptor is not passed through")
	return m, file
}

// openCacheFile returns the one file in the cache that can hold so many bytes. It stays readable after its eviction.
func (w *world) openCacheFile(size int64) (file *os.File) {
	w.ok(filepath.WalkDir(w.path("cache"), func(path string, e fs.DirEntry, err error) error {
		if err == nil && e.Type().IsRegular() && value(e.Info()).Size() >= size {
			w.want(file == nil, "the cache holds a second large file, %s", path)
			file = value(os.Open(path))
		}
		return err
	}))
	w.want(file != nil, "the cache holds no large file")
	w.t.Cleanup(func() { _ = file.Close() })
	return file
}

func digestOf(file *os.File, size int64) [sha256.Size]byte {
	return sha256.Sum256(value(io.ReadAll(io.NewSectionReader(file, 0, size))))
}

func TestReadersOfAPassedThroughFileSeeWholeVersionsWhileItIsReplaced(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("f.pt", 2*mib)
	m, early := w.passedThrough(o)
	versions := [][]byte{o.Bytes()}
	for seed := range byte(4) {
		versions = append(versions, noise(seed, 2*mib))
	}
	var readers sync.WaitGroup
	var done atomic.Bool
	defer readers.Wait()
	defer done.Store(true)
	for range 2 {
		readers.Go(func() {
			for !done.Load() {
				got, err := exec.Command("cat", m.Path(o.Name)).CombinedOutput()
				if err != nil || !slices.ContainsFunc(versions, func(v []byte) bool { return bytes.Equal(v, got) }) {
					t.Errorf("a reader got %v, and %d bytes that end in %q", err, len(got), got[max(len(got)-80, 0):])
					return
				}
			}
		})
	}
	for _, version := range versions[1:] {
		w.ok(os.WriteFile(w.path("next"), version, 0o644))
		w.shell(`cp "$1" "$2.tmp"; mv "$2.tmp" "$2"`, w.path("next"), m.Path(o.Name))
		m.holds(o.Name, version)
	}
	w.readsAt(early, 0, versions[0])
}
