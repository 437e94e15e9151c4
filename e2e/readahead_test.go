package e2e

import (
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"testing"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

func TestReadAheadFetchesEachByteOnceInFewRequests(t *testing.T) {
	t.Parallel()
	const size, chunk = 64 * mib, 128 * kib
	stretch := func(m *mounted, o *gcssim.Object, file *os.File, from, to, step int64) {
		for off := from; off < to; off += step {
			m.readsAt(file, off, o.Range(off, chunk))
		}
	}
	readers := map[string]func(*mounted, *gcssim.Object, *os.File){
		"sequential": func(m *mounted, o *gcssim.Object, f *os.File) { stretch(m, o, f, 0, size, chunk) },
		"interleaved": func(m *mounted, o *gcssim.Object, f *os.File) {
			for off := int64(0); off < size/2; off += chunk {
				stretch(m, o, f, off, size, size/2)
			}
		},
		"threads": func(m *mounted, o *gcssim.Object, f *os.File) {
			var threads sync.WaitGroup
			for i := range int64(4) {
				threads.Go(func() { stretch(m, o, f, i*size/4, (i+1)*size/4, chunk) })
			}
			threads.Wait()
		},
		"processes": func(m *mounted, o *gcssim.Object, _ *os.File) {
			m.shell(`for i in 0 32; do dd if="$1" of=/dev/null bs=1M skip=$i count=32 & done; wait`, m.Path(o.Name))
		},
		"mmap": func(m *mounted, o *gcssim.Object, _ *os.File) {
			m.same("mmap", waysToRead["mmap"](m, o.Name), o.Bytes())
		},
	}
	for name, read := range readers {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			o := w.bucket.PutSynthetic("f", size)
			for _, flags := range []string{"", w.cached} {
				m := w.mount(flags)
				read(m, o, m.open("f", os.O_RDONLY))
				s := w.server.Take()
				w.want(s.Downloaded <= size+size/20 && s.Reads <= 110, "with %q, 512 reads of 64 MiB cost %v", flags, s)
			}
		})
	}
}

func TestRandomReadsFetchLittleMoreThanWasAskedFor(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("f", 1<<30)
	file, offsets := w.mount(w.cached).open("f", os.O_RDONLY), rand.New(rand.NewPCG(1, 1))
	for range 50 {
		off := mib + offsets.Int64N(1000*mib)
		w.readsAt(file, off, o.Range(off, 100*kib))
	}
	s := w.server.Settle()
	w.want(s.Downloaded <= 50*512*kib, "50 reads of 100 KiB cost %v", s)
}

func TestSmallBuffersSlowManyReadersButDoNotStopThem(t *testing.T) {
	w := newWorld(t)
	m := w.mount(w.cached, "--buffer-memory-mb=16")
	var readers sync.WaitGroup
	for i := range int64(48) {
		o := w.bucket.PutSynthetic(fmt.Sprint(i), 900*kib+i%2*2*mib)
		readers.Go(func() { m.reads(o) })
	}
	readers.Wait()
}

func TestSiblingsAreFetchedOnlyWhileFilesAreReadInOrder(t *testing.T) {
	w := newWorld(t)
	objects := w.fill("d/%03d", 300, 10*kib)
	for _, tc := range []struct {
		script, flags string
		least, most   int
	}{
		{`find . -type f -size +1`, "", 0, 0},
		{`ls; cat 000`, "", 1, 1},
		{`ls; cat 2?7 1?3 0?5`, "", 30, 30},
		{`cat 00?`, "", 11, 20},
		{`cat 00?`, "--file-cache-prefetch=off", 10, 10},
		{`cat *`, "", 300, 300},
	} {
		w.shell(`cd "$1"; `+tc.script, w.mount(tc.flags).Path("d"))
		s := w.server.Settle()
		w.want(s.Reads >= tc.least && s.Reads <= tc.most, "%s %s cost %v", tc.script, tc.flags, s)
	}

	m := w.mount()
	m.list("d")
	m.reads(objects[:10]...)
	w.server.Settle()
	w.every(1, gcssim.Read, gcssim.Forbidden)
	m.reads(objects[10:20]...) // they are here already
}

func TestDatasetPrefetchLoadsTheTreeThatIsBeingRead(t *testing.T) {
	w := newWorld(t)
	var train []*gcssim.Object
	for class := range 20 {
		train = append(train, w.fill(fmt.Sprintf("train/%d/%%02d", class), 8, 10*kib)...)
	}
	w.fill("other/%02d", 30, 10*kib)
	m := w.mount(w.cached, "--profile=aiml-training")
	w.shell(`ls -R "$1"`, m.Dir)
	for _, i := range rand.New(rand.NewPCG(1, 1)).Perm(len(train))[:60] {
		m.reads(train[i])
	}
	m.awaitCached(train...)
	s := w.server.Settle()
	w.want(s.Reads == len(train), "160 files cost %v", s)
}

func TestShuffledReadsDownloadUpToTwiceWhatTheyRead(t *testing.T) {
	w := newWorld(t)
	objects := w.fill("d/%03d", 200, 1000)
	m := w.mount(w.cached)
	m.list("d")
	read := func(from, to int) {
		for i := from; i < to; i++ {
			m.reads(objects[i*37%len(objects)])
		}
	}
	read(0, 50)
	first := w.server.Settle().Reads
	w.want(first > 75 && first <= 100, "50 files cost %d downloads", first)
	read(50, 200)
	w.want(first+w.server.Settle().Reads == len(objects), "files were fetched twice")
}
