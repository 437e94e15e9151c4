package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

// A cached file must behave as it did before it was cached.

func tryLock(file *os.File) error { return unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) }

func TestCachedFileHasOneLockAndOneContentOnAWritableMount(t *testing.T) {
	w := newWorld(t)
	m, _ := w.passedThrough(w.bucket.PutSynthetic("model.safetensors", 2*mib))
	for name, head := range map[string]string{"data.mdb": "", "model.bin": "SQLite format 3\x00", "last.ckpt": "\x89HDF\r\n\x1a\n"} {
		w.bucket.Put(name, append([]byte(head), noise(1, 2*mib)...))
		w.run(w.command("warm", m.Path(name)))
		reader := m.open(name, os.O_RDONLY)
		w.ok(tryLock(reader))
		writer := m.open(fmt.Sprint("../../../../../../../../proc/self/fd/", reader.Fd()), os.O_RDWR)
		w.fails(tryLock(m.open(name, os.O_RDWR)), unix.EWOULDBLOCK)
		value(writer.WriteAt([]byte("edit"), mib))
		w.readsAt(reader, mib, []byte("edit"))
	}
}

func TestWriterOfWeightsIsRefusedUntilTheirLastMappingHasGone(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("model.safetensors", 2*mib)
	m, reader := w.passedThrough(o)
	cacheFile := w.openCacheFile(o.Size)
	before := digestOf(cacheFile, o.Size)
	w.fails(os.WriteFile(m.Path(o.Name), nil, 0), unix.ETXTBSY)
	w.ok(reader.Close())

	// The mapping is another process's, since a fork of this one would copy it.
	mapper := exec.Command("mmap-hold", m.Path(o.Name))
	release, mapped := value(mapper.StdinPipe()), value(mapper.StdoutPipe())
	w.ok(mapper.Start())
	defer release.Close()
	value(io.ReadFull(mapped, make([]byte, 1)))
	w.fails(os.Truncate(m.Path(o.Name), 0), unix.ETXTBSY)
	w.ok(errors.Join(release.Close(), mapper.Wait()))

	want := o.Bytes()
	copy(want, "mapped")
	w.run(exec.Command("mmap-write", m.Path(o.Name), "mapped", "msync"))
	w.stored(o.Name, want)
	m.holds(o.Name, want)
	w.want(digestOf(cacheFile, o.Size) == before, "the cache file has changed")
}

// mmapHold maps a file, closes it, writes a byte, and keeps the mapping until its input ends.
func mmapHold() int {
	file := value(os.Open(os.Args[1]))
	data := value(unix.Mmap(int(file.Fd()), 0, os.Getpagesize(), unix.PROT_READ, unix.MAP_SHARED))
	must(file.Close())
	value(os.Stdout.Write(data[:1]))
	value(io.Copy(io.Discard, os.Stdin))
	return 0
}

func TestUnalignedDirectReadOfAFileThatIsPassedThrough(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("model.gguf", 2*mib)
	m, _ := w.passedThrough(o)
	direct := m.open(o.Name, os.O_RDONLY|syscall.O_DIRECT)
	before := m.status().FileCache.Hits
	w.readsAt(direct, 8, o.Range(8, 1000))
	w.want(m.status().FileCache.Hits > before, "the read went to the cache's file system, which may refuse it")
}

func TestReadAloneFollowsAnotherClientsAppendToACachedLog(t *testing.T) {
	w := newWorld(t)
	log := bytes.Repeat([]byte("a line\n"), 200_000)
	w.bucket.Put("log", log)
	m := w.mountWithPassthrough(readOnly, "--kernel-read-path=passthrough")
	w.run(w.command("warm", m.Path("log")))
	reader := m.open("log", os.O_RDONLY)
	w.same("the log", value(io.ReadAll(reader)), log)
	for _, more := range [][]byte{[]byte("one more\n"), bytes.Repeat([]byte("many\n"), 2000)} {
		log = append(log, more...)
		w.bucket.Put("log", log)
		m.invalidate("log")
		got := make([]byte, 64*kib)
		n, _ := reader.Read(got)
		w.same("the first read after the append", got[:n], more)
	}
	mounttest.DropPages(m.Path("log"))
	m.holds("log", log)
}

func TestTarFindsNoChangeInATreeAtRest(t *testing.T) {
	w := newWorld(t)
	needTools(t, "tar")
	w.bucket.Put("t/b/1", nil)
	m := w.mount()
	for _, name := range []string{"t/b/2", "t/b/3", "t/4"} {
		w.shell(`tar -C "$1" -cf "$2" t`, m.Dir, w.path("out.tar"))
		w.bucket.Put(name, nil)
	}
	w.shell(`tar -C "$1" -cf "$2" t`, m.Dir, w.path("out.tar"))
}

func TestAnotherUserMayChmodWhatTheyHaveMade(t *testing.T) {
	needRoot(t)
	w := newWorld(t)
	w.bucket.Put("theirs", nil)
	m := w.mount("-o allow_other --dir-mode=777 --file-mode=666")
	w.dropPrivilege()
	w.shell(`cd "$1"; mkdir d; echo x >d/f; chmod 700 d d/f; touch -d 2020-01-01 d d/f; ! chmod 600 theirs`, m.Dir)
}

func TestLockOutlivesAKillWhateverItsHolderHasWritten(t *testing.T) {
	w := newWorld(t)
	w.bucket.Put("stored", []byte("old"))
	m := w.mount(supervised)
	contents := map[string]string{"stored": "pid", "new": "pid", "empty": ""}
	for name, content := range contents {
		w.ok(tryLock(m.create(name, []byte(content))))
	}
	m.killServer()
	for name := range contents {
		w.fails(tryLock(m.open(name, os.O_RDWR|os.O_CREATE)), unix.EWOULDBLOCK)
	}
	m.holds("stored", []byte("old"))
}
