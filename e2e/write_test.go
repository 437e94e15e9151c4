package e2e

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// spooled returns the files in one of the directories under --temp-dir.
func (w *world) spooled(dir string) []string {
	return value(filepath.Glob(w.path("cistern-*/" + dir + "/*")))
}

func (m *mounted) rescued(want []byte) {
	m.t.Helper()
	kept := m.spooled("rescued")
	m.want(len(kept) == 1 && strings.Contains(m.Log(), kept[0]), "kept %q, which the log should name", kept)
	m.same("the rescued file", value(os.ReadFile(kept[0])), want)
}

func TestOnlyFsyncAndTheWritersClosePublish(t *testing.T) {
	w := newWorld(t)
	w.bucket.Put("f", []byte("old"))
	m := w.mount()
	file := m.create("f", []byte("first"))
	child := exec.Command("true")
	child.ExtraFiles = []*os.File{file}
	w.run(child)
	w.ok(m.open("f", os.O_RDONLY).Close())
	w.stored("f", []byte("old"))
	w.ok(file.Sync())
	w.stored("f", []byte("first"))
	w.append(file, []byte(", second"))
	w.ok(file.Close())
	w.stored("f", []byte("first, second"))
	w.ok(m.create("_SUCCESS", nil).Close())
	w.stored("_SUCCESS", nil)
}

func TestLargeFileStreamsUnlessToldNotTo(t *testing.T) {
	w := newWorld(t)
	data := bytes.Repeat(noise(1, 5*mib+1), 13)
	for flags, streams := range map[string]bool{"": true, "--write-parallel-uploads=0": true, "--enable-streaming-writes=false": false} {
		w.bucket.Put("f", []byte("old"))
		file, sent := w.mount(flags).create("f", data), int64(0)
		w.eventually("the upload is under way", func() bool {
			sent += w.server.Take().Uploaded
			return streams == (sent > 8*mib)
		})
		w.stored("f", []byte("old"))
		w.ok(file.Close())
		w.stored("f", data)
		w.want(sent+w.server.Take().Uploaded < 66*mib, "with %q a byte was sent twice", flags)
		w.holdsOnly("f")
	}
}

func TestAppendUploadsOnlyTheTail(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		want := w.bucket.PutObject(gcssim.Object{Name: "log", ContentType: "text/x-log", Metadata: map[string]string{"k": "v"}}, noise(1, 3*mib)).Bytes()
		m := w.mount()
		for range 3 {
			w.shell(`echo more >>"$1"`, m.Path("log"))
			want = append(want, "more\n"...)
		}
		w.stored("log", want)
		s, o := w.server.Take(), w.bucket.Get("log")
		w.want(s.Uploaded < 4*kib && s.Downloaded == 0, "three appends cost %v and %d bytes up", s, s.Uploaded)
		w.want(o.ContentType == "text/x-log" && o.Metadata["k"] == "v" && len(w.bucket.Folders()) == 0, "the object is %+v", o)
		w.holdsOnly("log")
	})
}

func TestNewFileCostsOneLookupAndOneWrite(t *testing.T) {
	w := newWorld(t)
	w.useClock()
	m := w.mount()
	w.ok(os.Mkdir(m.Path("d"), 0o755))
	w.server.Take()
	for name := range strings.SplitSeq("abcdefghijklmnopqrst", "") {
		m.write("d/"+name, []byte(name))
	}
	s := w.server.Take()
	w.want(s.Requests() == 60 && s.Lists == 20, "20 files cost %v; want a stat, a probe and a write for each", s)
}

func TestWrittenFileEntersTheCacheAndARenameCarriesIt(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		m := w.mount(w.cached)
		w.ok(os.Mkdir(m.Path("d"), 0o755))
		m.write("d/small.tmp", noise(1, 5000))
		m.write("d/large.tmp", noise(2, 12*mib))
		w.shell(`cd "$1"; mv d/small.tmp d/small; mv d/large.tmp d/large; mv d e`, m.Dir)
		objects := []*gcssim.Object{w.bucket.Get("e/small"), w.bucket.Get("e/large")}
		m.list("e")
		m.awaitCached(objects...)
		m.rereads(objects...)
		w.want(w.server.Take().Downloaded == 0, "what was written was downloaded")
	})
}

func TestConflictLosesNeitherSide(t *testing.T) {
	t.Parallel()
	for name, size := range map[string]int{"small": 100, "streamed": 20 * mib} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			m := w.mount(everyCache)
			file := m.create("f", noise(1, size))
			theirs := w.bucket.PutSynthetic("f", 50)
			w.fails(file.Close(), syscall.ESTALE)
			w.stored("f", theirs.Bytes())
			m.rescued(noise(1, size))
			m.reads(theirs)
		})
	}
}

func TestRefusedUploadFailsTheCallAndCanBeTriedAgain(t *testing.T) {
	w := newWorld(t)
	m := w.mount()
	file := m.create("f", []byte("precious"))
	w.every(1, gcssim.Write, gcssim.Forbidden)
	w.fails(file.Sync(), syscall.EACCES)
	m.rescued([]byte("precious"))
	w.server.SetFaults(nil)
	w.ok(file.Close())
	w.stored("f", []byte("precious"))
	w.want(len(w.spooled("rescued")) == 0, "a copy of what was stored is still kept")
}

func TestSharedMappingIsCommitted(t *testing.T) {
	w := newWorld(t)
	w.bucket.Put("f", []byte("0123456789"))
	m := w.mount()
	w.run(exec.Command("mmap-write", m.Path("f"), "abcd", "msync"))
	w.stored("f", []byte("abcd456789"))
	w.run(exec.Command("mmap-write", m.Path("f"), "XY"))
	w.eventually("the mapping's end commits", func() bool { return string(w.bucket.Get("f").Bytes()) == "XYcd456789" })
}

func TestFallocateLocksAndStatfs(t *testing.T) {
	w := newWorld(t)
	m := w.mount()
	file, other := m.create("f", []byte("a")), m.open("f", os.O_RDWR)
	fd := int(file.Fd())
	w.ok(unix.Fallocate(fd, 0, 0, 4))
	w.ok(unix.Fallocate(fd, unix.FALLOC_FL_KEEP_SIZE, 0, 100))
	w.fails(unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, 1), unix.ENOTSUP)
	w.ok(unix.Flock(fd, unix.LOCK_EX))
	w.fails(unix.Flock(int(other.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK)
	w.ok(unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}))
	w.fails(unix.FcntlFlock(other.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}), unix.EAGAIN)
	w.ok(file.Close())
	w.stored("f", []byte("a\x00\x00\x00"))
	w.ok(m.open("", os.O_RDONLY).Sync())
	var fs unix.Statfs_t
	w.ok(unix.Statfs(m.Dir, &fs))
	w.want(int64(fs.Bavail)*fs.Bsize == 1<<50 && fs.Namelen == 255, "statfs gives %+v", fs)
}

func TestWhatABucketCannotHoldIsRefusedAtOnce(t *testing.T) {
	w := newWorld(t)
	m := w.mount()
	m.write("f", nil)
	m.write("g", nil)
	for _, name := range []string{"a\nb", "a\rb", "\xff", "f\n"} {
		_, err := os.Create(m.Path(name))
		w.fails(err, unix.EINVAL)
		w.fails(os.Mkdir(m.Path(name), 0o755), unix.EINVAL)
		w.fails(os.Rename(m.Path("f"), m.Path(name)), unix.EINVAL)
	}
	w.fails(os.Link(m.Path("f"), m.Path("link")), unix.EPERM)
	w.fails(unix.Mkfifo(m.Path("fifo"), 0o644), unix.EPERM)
	w.fails(unix.Mknod(m.Path("null"), unix.S_IFCHR, int(unix.Mkdev(1, 3))), unix.EPERM)
	w.fails(unix.Renameat2(unix.AT_FDCWD, m.Path("f"), unix.AT_FDCWD, m.Path("g"), unix.RENAME_EXCHANGE), unix.EINVAL)
	w.fails(unix.Setxattr(m.Path("f"), "user.k", nil, 0), unix.ENOTSUP)
	w.holdsOnly("f", "g")
}

func TestFullSpoolDisk(t *testing.T) {
	needRoot(t)
	w := newWorld(t)
	w.mountTmpfs("spool", "24m")
	data := noise(1, 60*mib)
	w.mount("--temp-dir="+w.path("spool")).write("streamed", data)
	w.stored("streamed", data)

	m := w.mount("--temp-dir="+w.path("spool"), "--enable-streaming-writes=false")
	file := m.create("streamed", nil)
	_, err := file.Write(data)
	w.fails(err, unix.ENOSPC)
	m.write("next", data[:20*mib]) // the space is free while the failed file is still open
	w.fails(file.Close(), unix.ENOSPC)
	w.stored("streamed", data)
	m.holds("streamed", data)
}

func TestTimesAreStored(t *testing.T) {
	w := newWorld(t)
	m, then := w.mount(), time.Date(2001, 2, 3, 4, 5, 6, 7, time.UTC)
	for name, size := range map[string]int{"small": 1, "streamed": 20 * mib} {
		file := m.create(name, noise(1, size))
		w.ok(os.Chtimes(m.Path(name), then, then))
		w.ok(file.Close())
	}
	w.bucket.Put("closed", nil)
	w.ok(os.Chtimes(m.Path("closed"), then, then))
	for _, m := range []*mounted{m, w.mount()} {
		for _, name := range []string{"small", "streamed", "closed"} {
			w.want(m.stat(name).ModTime().Equal(then), "%s has the time %v", name, m.stat(name).ModTime())
		}
	}
}

func TestOwnersAndAttributesAreStoredOnRequest(t *testing.T) {
	needRoot(t)
	w := newWorld(t)
	const flags = "--posix-metadata --enable-xattrs"
	m := w.mount(flags)
	w.ok(os.Mkdir(m.Path("d"), 0o755))
	m.write("closed", nil)
	open := m.create("open", []byte("x"))
	for _, name := range []string{"d", "closed", "open"} {
		w.ok(os.Chmod(m.Path(name), 0o751))
		w.ok(os.Chown(m.Path(name), 7, 8))
		w.ok(unix.Setxattr(m.Path(name), "user.kept", []byte("é"), 0))
		w.ok(unix.Setxattr(m.Path(name), "user.dropped", []byte("x"), unix.XATTR_CREATE))
		w.ok(unix.Removexattr(m.Path(name), "user.dropped"))
		w.fails(unix.Setxattr(m.Path(name), "user.binary", []byte{0xff}, 0), unix.EINVAL)
		w.fails(unix.Setxattr(m.Path(name), "user.huge", []byte(strings.Repeat("x", 9000)), 0), unix.ENOSPC)
	}
	w.ok(open.Close())
	for _, m := range []*mounted{m, w.mount(flags)} {
		for _, name := range []string{"d", "closed", "open"} {
			info, buf := m.stat(name), make([]byte, 100)
			owner := info.Sys().(*syscall.Stat_t)
			w.want(info.Mode().Perm() == 0o751 && owner.Uid == 7 && owner.Gid == 8, "%s is %v %d:%d", name, info.Mode(), owner.Uid, owner.Gid)
			w.same("the names", buf[:value(unix.Listxattr(m.Path(name), buf))], []byte("user.kept\x00"))
			w.same("the value", buf[:value(unix.Getxattr(m.Path(name), "user.kept", buf))], []byte("é"))
		}
	}
	w.want(w.mount().stat("closed").Mode() == 0o644, "a stored mode shows without the flag")
}

func TestOnlyAppendersAreCommittedPeriodically(t *testing.T) {
	w := newWorld(t)
	m := w.mount("--write-commit-interval=1s")
	m.create("checkpoint", []byte("half"))
	w.append(m.open("log", os.O_WRONLY|os.O_CREATE|os.O_APPEND), []byte("step 1\n"))
	w.eventually("the log is committed", func() bool { return slices.Contains(w.bucket.Names(), "log") })
	m.kill()
	w.stored("log", []byte("step 1\n"))
	w.holdsOnly("log")
}
