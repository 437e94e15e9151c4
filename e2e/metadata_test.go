package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

func TestChangeShowsOnlyAfterTheTTL(t *testing.T) {
	w := newWorld(t)
	step := w.useClock()
	old, kept := w.bucket.PutSynthetic("changed", 5000), w.bucket.PutSynthetic("kept", 2*mib)
	m := w.mount(w.cached)
	m.reads(old, kept)
	m.awaitCached(old, kept)
	fresh := w.bucket.PutSynthetic("changed", 5000)

	step(59 * time.Second)
	w.server.Take()
	m.rereads(old, kept)
	w.silent("reading within the TTL")

	step(2 * time.Second)
	m.rereads(kept)
	s := w.server.Take()
	w.want(s.Stats == 1 && s.Requests() == 1, "an unchanged file cost %v after the TTL, want one stat", s)
	m.reads(fresh)
}

func TestTTLOfZeroAsksAtEveryOpen(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"", readOnly, readOnly + " --kernel-read-path=no-open"} {
		t.Run(mode, func(t *testing.T) {
			w := newWorld(t)
			m := w.mount(w.cached, mode, "--metadata-cache-ttl-secs=0")
			for range 3 {
				o := w.bucket.PutSynthetic("d/f", 3000)
				m.reads(o)
				m.awaitCached(o)
				w.server.Take()
				m.rereads(o)
				s := w.server.Take()
				w.want(s.Stats > 0 && s.Reads == 0, "an unchanged file cost %v", s)
			}
		})
	}
}

func TestStrongConsistencyOnOpen(t *testing.T) {
	w := newWorld(t)
	m := w.mount(w.cached, everyCache, readOnly, "--strong-consistency-on-open")
	for range 3 {
		m.reads(w.bucket.PutSynthetic("f", 3000))
	}
}

func TestEndlessTTLLooksAgainOnlyForDataThatIsGone(t *testing.T) {
	w := newWorld(t)
	step := w.useClock()
	w.bucket.PutSynthetic("f", 100)
	m := w.mount(forever)
	m.stat("f")
	fresh := w.bucket.PutSynthetic("f", 200)
	step(1000 * time.Hour)
	w.want(m.stat("f").Size() == 100, "the old size was forgotten")
	_, _ = os.ReadFile(m.Path("f")) // ESTALE, if it was opened as the old version
	m.reads(fresh)
}

func TestAbsenceIsRememberedForTheNegativeTTL(t *testing.T) {
	w := newWorld(t)
	step := w.useClock()
	m, eager := w.mount(readOnly), w.mount()
	m.lacks("f")
	eager.lacks("f")
	o := w.bucket.PutSynthetic("f", 10)
	eager.reads(o)
	step(4 * time.Second)
	w.server.Take()
	m.lacks("f")
	w.silent("a name that is known to be absent")
	step(2 * time.Second)
	m.reads(o)
}

func TestListingLastsForTheListTTL(t *testing.T) {
	w := newWorld(t)
	step := w.useClock()
	w.bucket.Put("empty/", nil)
	w.bucket.Put("full/a", nil)
	m, uncached := w.mount("--kernel-list-cache-ttl-secs=30"), w.mount()
	for range 2 {
		m.lists("empty")
		m.lists("full", "a")
		uncached.lists("full", "a")
	}
	w.bucket.Put("empty/b", nil)
	w.bucket.Put("full/b", nil)
	uncached.lists("full", "a", "b")
	step(29 * time.Second)
	w.server.Take()
	m.lists("empty")
	m.lists("full", "a")
	w.silent("a cached listing")
	step(2 * time.Second)
	m.lists("empty", "b")
	m.lists("full", "a", "b")
}

func TestLookupThatContradictsAListingDropsIt(t *testing.T) {
	w := newWorld(t)
	w.bucket.Put("d/a", nil)
	m := w.mount(forever, "--kernel-list-cache-ttl-secs=-1", "--metadata-cache-negative-ttl-secs=0")
	m.lists("d", "a")
	m.reads(w.bucket.Put("d/b", nil))
	m.lists("d", "a", "b")
}

func TestDeletionThatABackgroundListingFindsIsBelieved(t *testing.T) {
	w := newWorld(t)
	step, objects := w.useClock(), w.fill("d/%d", 5, 1)
	m := w.mount("--metadata-cache-ttl-secs=2")
	m.lists("d", "0", "1", "2", "3", "4")
	step(time.Second)
	w.bucket.Delete("d/4")
	step(2 * time.Second)
	w.server.Settle()
	for _, o := range objects[:4] {
		m.stat(o.Name)
	}
	w.want(w.server.Settle().Lists == 1, "want one listing, which also shows that the directory exists")
	m.lacks("d/4")
}

func TestWalkFillsTheCachesInBulkAndListsEachDirectoryOnce(t *testing.T) {
	w := newWorld(t)
	w.useClock()
	var objects []*gcssim.Object
	for d := range 30 {
		objects = append(objects, w.fill(fmt.Sprintf("top/%02d/%%03d", d), 40, 1)...)
	}
	m := w.mount()
	w.shell(`ls -R "$1"`, m.Dir)
	s := w.server.Take()
	w.want(s.Lists == 32 && s.Stats == 0, "ls -R of 32 directories cost %v", s)
	for _, o := range objects {
		m.stat(o.Name)
	}
	w.silent("stat after ls -R")
}

func TestFirstNameOfAHugeDirectoryNeedsFewPages(t *testing.T) {
	w := newWorld(t)
	w.fill("%05d", 20_000, 0)
	first, err := w.mount().open(".", os.O_RDONLY).Readdirnames(1)
	s := w.server.Take()
	w.want(err == nil && first[0] == "00000" && s.Lists <= 3, "got %q and %v for %v", first, err, s)
}

func TestDeepPathResolvesInAFewRequests(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.Put(strings.Repeat("d/", 40)+"f", nil)
	w.mount().stat(o.Name)
	s := w.server.Take()
	w.want(s.Requests() <= 4, "40 levels cost %v", s)
}

func TestDirectoryLargerThanTheStatCache(t *testing.T) {
	w := newWorld(t)
	w.fill("d/%05d", 15_000, 0)
	m := w.mount("--stat-cache-max-size-mb=1", "--type-cache-max-size-mb=0")
	lines := strings.Count(string(w.shell(`ls -l "$1"`, m.Path("d"))), "\n")
	s, status := w.server.Take(), m.status()
	w.want(lines == 15_001 && s.Stats <= 1, "ls -l gave %d lines for %v", lines, s)
	w.want(status.Metadata.UsedBytes <= mib && status.Metadata.Evictions > 0, "the cache is %+v", status.Metadata)
}

func TestSlowListingDoesNotUndoAChange(t *testing.T) {
	w := newWorld(t)
	w.bucket.PageSize = 50
	w.fill("d/%04d", 2500, 0)
	m := w.mount(everyCache)
	dir := m.open("d", os.O_RDONLY)
	value(dir.Readdirnames(1))
	w.ok(os.Remove(m.Path("d/0900")))
	m.write("d/0000x", nil)
	value(dir.Readdirnames(0))
	m.lacks("d/0900")
	names := m.list("d")
	w.want(len(names) == 2500 && names[1] == "0000x" && names[901] == "0901", "got %d names", len(names))
}

func TestMetadataPrefetchOnMount(t *testing.T) {
	w := newWorld(t)
	w.fill("a/b/%d", 5, 1)
	w.mount("--experimental-metadata-prefetch-on-mount=sync").stat("a/b/3")
	w.silent("a stat after the bucket was listed")
}

func TestInvalidateReachesTheKernel(t *testing.T) {
	t.Parallel()
	for _, path := range []string{"", "d", "d/sub"} {
		t.Run(path, func(t *testing.T) {
			w := newWorld(t)
			m := w.mount(w.cached, everyCache, readOnly)
			kept := w.bucket.PutSynthetic("d/sub/kept", 100)
			m.reads(kept, w.bucket.PutSynthetic("d/sub/changed", 100), w.bucket.PutSynthetic("d/sub/gone/f", 100))
			m.lacks("d/sub/late")
			m.lists("d/sub", "changed", "gone", "kept")
			m.awaitCached(kept, kept, kept)
			changed, late := w.bucket.PutSynthetic("d/sub/changed", 100), w.bucket.PutSynthetic("d/sub/late", 100)
			w.bucket.Delete("d/sub/gone/f")
			m.invalidate(path)
			w.server.Take()
			m.reads(changed, late, kept)
			w.want(w.server.Take().Reads == 2, "an unchanged file was downloaded again")
			m.lacks("d/sub/gone")
			m.lists("d/sub", "changed", "kept", "late")
		})
	}
}
