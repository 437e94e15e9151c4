package e2e

import (
	"io"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

func TestMkdirRevealsWhatHadNoPlaceholder(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("d/f", 10)
	m := w.mount(everyCache, "--implicit-dirs=false")
	w.ok(os.Mkdir(m.Path("d"), 0o755))
	m.reads(o)
	m.lists("d", "f")
}

func TestListingKeepsItsNamesWhenAnotherIsInvalidated(t *testing.T) {
	w := newWorld(t)
	w.bucket.Put("other", nil)
	m := w.mount(everyCache)
	m.stat("other")
	m.lacks("new")
	w.bucket.Put("new", nil)
	arrived, release := w.hold(gcssim.List)
	var both sync.WaitGroup
	var got []os.DirEntry
	both.Go(func() { got, _ = os.ReadDir(m.Dir) })
	<-arrived
	both.Go(func() { _ = m.Control().Invalidate(t.Context(), control.PathsRequest{Paths: []string{"other"}}) })
	w.eventually("the name is forgotten", func() bool { return m.status().Files == 0 })
	release()
	both.Wait()
	w.want(len(got) == 2, "the listing has %v", got)
}

func TestRenameDoesNotPassForTheEndOfAListing(t *testing.T) {
	t.Parallel()
	w := makeWorld(t, true)
	w.bucket.PageSize = 100
	w.fill("a/%04d", 4000, 0)
	m := w.mount()
	dir := m.open("a", os.O_RDONLY)
	value(dir.Readdirnames(1))
	w.ok(os.Rename(m.Path("a"), m.Path("b")))
	_, err := dir.Readdirnames(0)
	w.fails(err, syscall.ESTALE)
	w.want(len(m.list("b")) == 4000, "names are missing")
}

func TestReaderOfACachedListingMissesNothingWhenAnotherListsAgain(t *testing.T) {
	w := newWorld(t)
	w.fill("d/%04d", 3000, 0)
	m := w.mount(everyCache)
	want := m.list("d")
	slow, fast := m.open("d", os.O_RDONLY), m.open("d", os.O_RDONLY)
	got := value(slow.Readdirnames(1))
	w.ok(os.Remove(m.Path("d/0000")))
	w.want(len(value(fast.Readdirnames(0))) == 2999, "the removal does not show")
	got = append(got, value(slow.Readdirnames(0))...)
	w.want(slices.Equal(got, want), "%d of %d names were read", len(got), len(want))
}

func TestReaderThatRewindsSeesTheListTTLEnd(t *testing.T) {
	w := newWorld(t)
	w.bucket.Put("d/old", nil)
	dir := w.mount("--kernel-list-cache-ttl-secs=1").open("d", os.O_RDONLY)
	value(dir.Readdirnames(0))
	w.bucket.Put("d/new", nil)
	w.eventually("the new name shows", func() bool {
		value(dir.Seek(0, io.SeekStart))
		return len(value(dir.Readdirnames(0))) == 2
	})
}

func TestVanishedWorkingDirectoryReturnsWithItsNextFile(t *testing.T) {
	w := newWorld(t)
	step := w.useClock()
	w.bucket.Put("out/old", nil)
	m := w.mount()
	dir, before := m.open("out", os.O_RDONLY), m.stat("out")
	w.bucket.Delete("out/old")
	step(2 * time.Minute)
	m.lacks("out")
	w.ok(syscall.Close(value(syscall.Openat(int(dir.Fd()), "f", syscall.O_WRONLY|syscall.O_CREAT|syscall.O_CLOEXEC, 0o644))))
	m.holds("out/f", nil)
	w.want(os.SameFile(before, m.stat("out")), "the directory has two inodes")
}
