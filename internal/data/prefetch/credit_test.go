package prefetch

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func shuffled(random *rand.Rand, files []file) []file {
	files = slices.Clone(files)
	random.Shuffle(len(files), func(i, j int) { files[i], files[j] = files[j], files[i] })
	return files
}

func every(nth int, files []file) (some []file) {
	for i := 0; i < len(files); i += nth {
		some = append(some, files[i])
	}
	return some
}

// fillTree stores directories of files whose sizes come from size, and returns the files in order.
func (w *world) fillTree(dirs, each int, size func() int) (files []file) {
	for d := range dirs {
		dir := fmt.Sprintf("set/%03d/", d)
		for i := range each {
			w.bucket.Store(fmt.Sprintf("%sf%03d", dir, i), make([]byte, size()))
		}
		files = append(files, w.fill(dir, 0, 0)...)
	}
	return files
}

func TestDownloadsNeverExceedTwiceWhatHasBeenRead(t *testing.T) {
	patterns := map[string]func(*rand.Rand, []file) []file{
		"a shuffled subset": func(r *rand.Rand, all []file) []file { return shuffled(r, all)[:len(all)/3] },
		"every other file":  func(_ *rand.Rand, all []file) []file { return every(2, all) },
		"one rank's share":  func(r *rand.Rand, all []file) []file { return shuffled(r, every(4, all)) },
		"a few at random":   func(r *rand.Rand, all []file) []file { return shuffled(r, all)[:30] },
		"a run that stops":  func(r *rand.Rand, all []file) []file { return all[:2+r.IntN(len(all)/2)] },
		"a run, and then others": func(r *rand.Rand, all []file) []file {
			return slices.Concat(all[:20], shuffled(r, all)[:30])
		},
		"the same files again": func(r *rand.Rand, all []file) []file {
			some := shuffled(r, all[:len(all)/4])
			return slices.Concat(some, all[:len(some)], some, all[:len(some)+2])
		},
	}
	for title, choose := range patterns {
		for seed := range uint64(6) {
			t.Run(fmt.Sprintf("%s/%d", title, seed), func(t *testing.T) {
				random := rand.New(rand.NewPCG(seed, 0))
				dirs := []int{1, 4, 40}[seed%3]
				size := func() int { return fileSize }
				if seed >= 3 {
					size = func() int { return 1 + random.IntN(1<<random.IntN(19)) }
				}
				inWorld(t, cached, func(w *world) {
					all := w.fillTree(dirs, 160/dirs, size)
					w.checkBound(all, choose(random, all))
				})
			})
		}
	}
}

// checkBound reads files, and checks after each that nothing was downloaded twice, or beyond twice what was read.
func (w *world) checkBound(all, reads []file) {
	sizes, read, downloaded := map[string]int64{}, map[string]bool{}, map[string]bool{}
	for _, f := range all {
		sizes[f.path()] = f.Size
	}
	var readBytes, downloadedBytes int64
	for _, f := range reads {
		w.read(f)
		if !read[f.path()] {
			read[f.path()] = true
			readBytes += f.Size
		}
		for _, path := range w.downloads() {
			if downloaded[path] {
				w.Fatalf("%s was downloaded twice", path)
			}
			downloaded[path] = true
			downloadedBytes += sizes[path]
		}
		if downloadedBytes > 2*readBytes {
			w.Fatalf("reading %d bytes, up to %s, has downloaded %d", readBytes, f.path(), downloadedBytes)
		}
	}
}

func TestShuffledEpochMeetsAboutAThirdOfItsMisses(t *testing.T) {
	inWorld(t, cached, func(w *world) {
		files := shuffled(rand.New(rand.NewPCG(1, 0)), w.fillTree(4, 150, func() int { return fileSize }))
		var downloads, misses int
		for _, f := range files {
			w.read(f)
			got := w.downloads()
			downloads += len(got)
			if slices.Contains(got, f.path()) {
				misses++
			}
		}
		if downloads != len(files) || misses > len(files)*37/100 {
			w.Errorf("%d files took %d downloads, of which %d were waited for", len(files), downloads, misses)
		}
	})
}

func TestFewFilesOutOfOrderFetchNoOthers(t *testing.T) {
	inWorld(t, cached, func(w *world) {
		files := scattered(w.fill("d/", 100, fileSize))
		for few := range slices.Chunk(files[:3*(minUnordered-1)], minUnordered-1) {
			w.read(few...)
			w.downloaded(few...)
			time.Sleep(2 * maxIdle)
		}
	})
}

func TestCreditStaysInItsDirectory(t *testing.T) {
	inWorld(t, cached, func(w *world) {
		files, other := scattered(w.fill("d/", 100, fileSize)), w.fill("d/other/", 50, fileSize)
		w.read(files...)
		w.downloaded(files...)
		w.read(other[20])
		w.downloaded(other[0], other[20])
	})
}

func TestCreditEvictsNothing(t *testing.T) {
	s := cached
	s.Room = func() int64 { return fileSize }
	inWorld(t, s, func(w *world) {
		files := scattered(w.fill("d/", 100, fileSize))[:80]
		w.read(files...)
		w.downloaded(files...)
	})
}

func TestCreditIsNotSpentOnceTheJobIsIdle(t *testing.T) {
	inWorld(t, cached, func(w *world) {
		files := scattered(w.fill("d/", 100, fileSize))[:minUnordered]
		w.onlyServe(files, buckettest.Fate{Before: 2 * maxIdle})
		w.read(files...)
		time.Sleep(time.Hour)
		if got := len(w.downloads()); got != minUnordered+loads {
			w.Errorf("%d files were downloaded", got)
		}
	})
}

func TestCreditReachesAJobThatNeverLists(t *testing.T) {
	inWorld(t, cached, func(w *world) {
		var names []string
		for i := range 100 {
			names = append(names, fmt.Sprintf("f%03d", i*37%100))
			w.bucket.Store("d/"+names[i], make([]byte, fileSize))
		}
		for _, name := range names[:60] {
			found, err := w.root.Tree.Lookup(w.Context(), "d/", name)
			w.ok(err)
			w.read(file{"d/", found.Entry})
		}
		if got := len(w.downloads()); got != len(names) {
			w.Errorf("%d files were downloaded", got)
		}
	})
}

func TestCachedReadsAndOrdinaryOpensTakeNoLock(t *testing.T) {
	s := cached
	s.Datasets, s.Fits = true, datasets.Fits
	inWorld(t, s, func(w *world) {
		files := slices.Concat(w.putShards("m-1-of-1.gguf"), scattered(w.fill("e/", 50, fileSize)))
		awaitsUse := func(f file) bool {
			m := w.marks.get(w.inode(f.dir, &f.Entry))
			return m == demanded || m == prefetched
		}
		// A use can pay for a file that the data set's load had brought, whose next read is then a use too. That happens once for each file.
		for pass := 0; pass == 0 || slices.ContainsFunc(files, awaitsUse) || w.awaitsBegin.Load(); pass++ {
			if pass > len(files) {
				w.Fatal("cached files keep earning credit")
			}
			w.read(files...)
			time.Sleep(time.Second) // The cache finishes its writes.
		}

		cold := w.putShards("video1.mp4")[0]
		w.mu.Lock() // Whatever asks for it now never returns.
		defer w.mu.Unlock()
		w.read(files...)
		w.opens(files[0], true)
		w.opens(cold, false)
	})
}
