package e2e

import (
	"bytes"
	"context"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

func TestFileCacheIsOffWithoutADirectoryOrASize(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("f", 5000)
	for _, flags := range []string{"", w.cached + " --file-cache-max-size-mb=0"} {
		m := w.mount(flags)
		for range 2 {
			m.rereads(o) // its pages and its block outlast the read until the reply is done, hence Settle
			w.want(w.server.Settle().Reads == 1, "with %q a read was served from a cache", flags)
		}
	}
}

func TestWhichReadsLoadTheWholeFile(t *testing.T) {
	w := newWorld(t)
	o, other := w.bucket.PutSynthetic("f", 20*mib), w.bucket.PutSynthetic("g", 20*mib)
	m := w.mount(w.cached)
	m.readsRange(o, 10*mib, 4096)
	s := w.server.Settle()
	w.want(s.Downloaded <= 512*kib, "4 KiB from the middle cost %v", s)
	mounttest.DropPages(m.Path("f"))
	m.readsRange(o, 10*mib, 4096)
	w.silent("the same range again")

	m.readsRange(o, 0, 1)
	m.awaitCached(o)
	w.want(w.server.Take().Downloaded+s.Downloaded == o.Size, "a byte was fetched twice")

	m = w.mount(w.cached, "--file-cache-cache-file-for-range-read")
	m.readsRange(other, 10*mib, 1)
	m.awaitCached(other)
}

func TestParallelDownloadsKeepTheirLimits(t *testing.T) {
	w := newWorld(t)
	w.server.SetShape(gcssim.Regional)
	for flags, most := range map[string]int{"--file-cache-parallel-downloads-per-file=4": 5, "--file-cache-enable-parallel-downloads=false": 2} {
		o := w.bucket.PutSynthetic("f", 24*mib)
		m := w.mount(w.cached, flags, "--file-cache-download-chunk-size-mb=2")
		m.readsRange(o, 0, 1)
		m.awaitCached(o)
		s := w.server.Take() // a waiting reader's request comes on top of the limit
		w.want(s.PeakReads >= most-2 && s.PeakReads <= most && s.Reads >= 12, "%s: %v, %d at once", flags, s, s.PeakReads)
	}
}

func TestRegexesChooseWhatIsCached(t *testing.T) {
	w := newWorld(t)
	in, out, both := w.bucket.PutSynthetic("in/a", 100), w.bucket.PutSynthetic("out/a", 200), w.bucket.PutSynthetic("in/a.tmp", 400)
	m := w.mount(w.cached, "--file-cache-include-regex=^data/in/", `--file-cache-exclude-regex=\.tmp$`)
	m.reads(out, both, in)
	m.awaitCached(in)
	w.want(m.status().CachedBytes == in.Size, "%d bytes are cached", m.status().CachedBytes)
}

func TestCacheSurvivesUnmountAndKill(t *testing.T) {
	w := newWorld(t)
	objects := append(w.fill("small%d", 3, 40*kib), w.bucket.PutSynthetic("large", 5*mib))
	m := w.mount(w.cached)
	m.reads(objects...)
	m.unmount()
	m = w.mount(w.cached)
	m.reads(objects...)
	w.want(w.server.Take().Downloaded == 0, "a remount downloaded again")

	partial := w.bucket.PutSynthetic("partial", 8*mib)
	m.readsRange(partial, 4*mib, mib)
	w.eventually("the range is cached", func() bool { return m.status().CachedBytes >= 6*mib+120*kib })
	m.kill()
	changed := w.bucket.PutSynthetic("small0", 40*kib)
	w.mount(w.cached).reads(partial, changed, objects[3])
	s := w.server.Take()
	w.want(s.Downloaded <= 7*mib+changed.Size, "after a kill: %v", s)
}

func TestMountsShareDownloads(t *testing.T) {
	w := newWorld(t)
	objects := append(w.fill("small%d", 20, 40*kib), w.bucket.PutSynthetic("large", 24*mib))
	var readers sync.WaitGroup
	for _, m := range []*mounted{w.mount(w.cached), w.mount(w.cached, readOnly), w.mount(w.cached)} {
		readers.Go(func() { m.reads(objects...) })
	}
	readers.Wait()
	s := w.server.Settle()
	w.want(s.Downloaded == 24*mib+800*kib, "three mounts cost %v", s)
}

func TestCacheIsNotServedWithoutTheRightToRead(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("f", 2*mib)
	m := w.mount(w.cached)
	m.reads(o)
	m.unmount()
	m = w.mount(w.cached, readOnly)
	w.server.SetFaults(func(r gcssim.Request) gcssim.Fault {
		if r.Kind == gcssim.List {
			return gcssim.None
		}
		return gcssim.Forbidden
	})
	m.lists("", "f")
	_, err := os.ReadFile(m.Path("f"))
	w.fails(err, unix.EACCES)
}

func TestFileLargerThanTheCache(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("f", 100*mib)
	m := w.mount(w.cached, "--file-cache-max-size-mb=40")
	m.reads(o)
	m.unmount()
	used := mounttest.DiskUse(w.path("cache"))
	w.want(used > 8*mib && used <= 40*mib, "the cache takes %d bytes", used)
	w.want(w.server.Take().Downloaded == o.Size, "a byte was fetched twice")
}

func TestBrokenCacheCostsOnlySpeed(t *testing.T) {
	w := newWorld(t)
	objects := append(w.fill("small%d", 3, 40*kib), w.bucket.PutSynthetic("large", 5*mib))
	m := w.mount(w.cached)
	for _, script := range []string{`find "$1" -type f -exec truncate -s 1000 {} +`, `rm -rf "$1"/*`, `rm -rf "$1"`} {
		w.eventually("caching resumes", func() bool {
			m.rereads(objects...)
			r, _ := diskcache.Verify(context.Background(), w.path("cache"))
			return r.Entries == 4 && r.Partial+r.Damaged == 0
		})
		w.shell(script+" || :", w.path("cache"))
		m.rereads(objects...)
	}
}

func TestFullCacheDiskCostsOnlySpeed(t *testing.T) {
	needRoot(t)
	w := newWorld(t)
	w.mountTmpfs("cache", "8m")
	m := w.mount(w.cached, "--file-cache-max-size-mb=1000")
	must(os.WriteFile(filepath.Join(w.path("cache"), "own"), make([]byte, 7*mib+900*kib), 0o600))
	m.rereads(w.fill("f%d", 4, 3*mib)...)
	w.want(strings.Count(m.Log(), "WARNING") <= 1, "more than one warning")
	must(os.Remove(filepath.Join(w.path("cache"), "own")))
	o := w.bucket.PutSynthetic("later", 2*mib)
	w.eventually("caching resumes", func() bool {
		m.rereads(o)
		return m.status().CachedBytes >= o.Size
	})
}

func (w *world) mountTmpfs(name, size string) {
	must(os.Mkdir(w.path(name), 0o755))
	w.ok(unix.Mount("tmpfs", w.path(name), "tmpfs", 0, "size="+size))
	w.t.Cleanup(func() { w.ok(unix.Unmount(w.path(name), unix.MNT_DETACH)) })
}

// A reader that has had a damaged byte must fail, however slow it is, and whoever else has read the file since.
func TestDamageFailsEveryOpenDescriptorAndNoLaterOne(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("f", 12*mib)
	for _, flags := range []string{"", readOnly + " --kernel-read-path=no-open", w.cached + " --file-cache-max-size-mb=10"} {
		m := w.mount(flags)
		slow, got := m.open("f", os.O_RDONLY), make([]byte, o.Size)
		w.every(math.MaxInt, gcssim.Read, gcssim.FlipByte) // only the first
		_, err := slow.ReadAt(got[mib:mib+4*kib], mib)
		w.ok(err)
		_, err = os.ReadFile(m.Path("f"))
		w.fails(err, syscall.EIO)
		w.eventually("the file reads right", func() bool {
			again, err := os.ReadFile(m.Path("f"))
			return err == nil && bytes.Equal(again, o.Bytes())
		})
		_, err = slow.ReadAt(got[2*mib:], 2*mib)
		w.fails(err, syscall.EIO)
	}
}
