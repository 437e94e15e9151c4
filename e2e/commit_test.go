package e2e

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// oneAttempt turns any transient fault into an outage that the mount gives up on.
const oneAttempt = "--max-retry-attempts=1"

func TestRenameOfAChangedFileDoesNotPublishItsOldObject(t *testing.T) {
	w := newWorld(t)
	w.bucket.Put("tmp", []byte("stale"))
	w.bucket.Put("final", []byte("good"))
	m := w.mount()
	w.append(m.open("tmp", os.O_WRONLY|os.O_TRUNC), []byte("new"))
	w.ok(os.Rename(m.Path("tmp"), m.Path("final")))
	w.stored("final", []byte("new"))
	w.holdsOnly("final")
}

func TestFailedWriteBackLosesTheWholeChange(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("f", 5000)
	m := w.mount()
	m.reads(o)
	file := m.open("f", os.O_RDWR)
	w.every(1, gcssim.Read, gcssim.Forbidden)
	w.want(exec.Command("mmap-write", m.Path("f"), "abcd", "msync").Run() != nil, "msync succeeded")
	w.server.SetFaults(nil)
	_, err := file.WriteAt([]byte("later"), 4096)
	w.want(err != nil && file.Close() != nil, "the file was changed without a page that was lost")
	w.stored("f", o.Bytes())
	m.reads(o)
}

func TestCommitThatLandedUnseenIsNoConflictForTheNext(t *testing.T) {
	t.Parallel()
	for _, size := range []int{10, 3 * mib} {
		w := makeWorld(t, false)
		old := w.bucket.Put("log", noise(1, size)).Bytes()
		file := w.mount(oneAttempt).open("log", os.O_WRONLY|os.O_APPEND)
		w.append(file, []byte("one"))
		w.server.SetFaults(func(r gcssim.Request) gcssim.Fault {
			if r.Kind == gcssim.Write && (size < mib || strings.HasSuffix(r.Path, "/compose")) {
				return gcssim.LoseReply
			}
			return gcssim.None
		})
		w.fails(file.Sync(), syscall.EIO)
		w.stored("log", slices.Concat(old, []byte("one")))
		w.server.SetFaults(nil)
		w.append(file, []byte("two"))
		w.ok(file.Close())
		w.stored("log", slices.Concat(old, []byte("onetwo")))
	}
}

func TestStreamGoesOnAfterAnOutage(t *testing.T) {
	w := newWorld(t)
	data := noise(1, 20*mib)
	w.every(1, gcssim.Write, gcssim.Unavailable)
	file := w.mount(oneAttempt).create("f", nil)
	w.ok(file.Truncate(64 * mib))
	w.append(file, data[:9*mib])
	w.eventually("the stream fails", func() bool { return w.server.Take().Writes > 0 })
	w.server.SetFaults(nil)
	w.append(file, data[9*mib:])
	w.eventually("the stream goes on", func() bool { return w.server.Take().Uploaded > 0 })
	w.ok(file.Truncate(20 * mib))
	w.ok(file.Close())
	w.stored("f", data)
}

func TestAppendIsSentWholeIfTheBucketRefusesToJoinObjects(t *testing.T) {
	w := newWorld(t)
	old := w.bucket.Put("log", noise(1, 3*mib)).Bytes()
	m := w.mount()
	w.server.SetFaults(func(r gcssim.Request) gcssim.Fault {
		if strings.HasSuffix(r.Path, "/compose") {
			return gcssim.Forbidden
		}
		return gcssim.None
	})
	w.shell(`echo more >>"$1"`, m.Path("log"))
	w.stored("log", slices.Concat(old, []byte("more\n")))
	w.holdsOnly("log")
}

func TestDamagedDownloadIsNeverCommitted(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("f", 3*mib)
	m := w.mount(w.cached)
	w.once(gcssim.Read, gcssim.FlipByte)
	w.shell(`dd if="$1" of=/dev/null bs=4k skip=256 count=1`, m.Path("f"))
	m.unmount()
	file := w.mount(w.cached).open("f", os.O_WRONLY)
	want := o.Bytes()
	if _, err := file.WriteAt([]byte("x"), 0); err == nil {
		want = slices.Concat([]byte("x"), want[1:])
	}
	w.ok(file.Close())
	w.stored("f", want)
}
