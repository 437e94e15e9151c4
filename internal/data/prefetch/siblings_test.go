package prefetch

import (
	"cmp"
	"slices"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

const latency = 20 * time.Millisecond

// roundTrips returns how many it takes to read files.
func (w *world) roundTrips(files []file) int {
	w.bucket.SetRule(func(buckettest.Request) buckettest.Fate { return buckettest.Fate{After: latency} })
	start := time.Now()
	w.read(files...)
	return int(time.Since(start) / latency)
}

func (w *world) inInodeOrder(files []file) []file {
	return slices.SortedFunc(slices.Values(files), func(a, b file) int { return cmp.Compare(w.inode(a.dir, &a.Entry), w.inode(b.dir, &b.Entry)) })
}

func TestFilesReadInOrderAreFetchedAheadOnceEach(t *testing.T) {
	for title, order := range map[string]func(*world, []file) []file{
		"by name":         func(_ *world, files []file) []file { return files },
		"by inode number": (*world).inInodeOrder,
		"by threads that overtake each other": func(_ *world, files []file) []file {
			for i := 10; i+1 < len(files); i += 2 {
				files[i], files[i+1] = files[i+1], files[i]
			}
			return files
		},
	} {
		t.Run(title, func(t *testing.T) {
			inWorld(t, siblings, func(w *world) {
				files := order(w, w.fill("d/", 200, fileSize))
				trips := w.roundTrips(files)
				if trips > len(files)/8 {
					w.Errorf("%d round trips for %d files", trips, len(files))
				}
				w.downloaded(files...)
			})
		})
	}
}

func TestReadsThatShowNoOrderFetchNothingAhead(t *testing.T) {
	for title, choose := range map[string]func([]file) []file{
		"scattered": func(files []file) []file { return scattered(files)[:40] },
		"short steps back": func(files []file) []file {
			return []file{files[50], files[45], files[90], files[80], files[78], files[20], files[19]}
		},
		"every other file": func(files []file) (some []file) {
			for i := 0; i < len(files); i += 2 {
				some = append(some, files[i])
			}
			return some
		},
	} {
		t.Run(title, func(t *testing.T) {
			inWorld(t, siblings, func(w *world) {
				files := choose(w.fill("d/", 100, fileSize))
				w.read(files...)
				w.downloaded(files...)
			})
		})
	}
}

func TestNothingIsFetchedAheadWhenPrefetchIsOff(t *testing.T) {
	inWorld(t, setup{slots: 8}, func(w *world) {
		files := w.fill("d/", 50, fileSize)[:20]
		w.read(files...)
		w.downloaded(files...)
	})
}

func TestReaderThatStopsWastesABoundedNumberOfFiles(t *testing.T) {
	inWorld(t, siblings, func(w *world) {
		files := w.fill("d/", 400, fileSize)
		w.read(files[:200]...)
		time.Sleep(time.Minute)
		w.downloaded(files[:200+maxSiblings]...)
	})
}

func TestRunGoesOnIntoTheNextDirectory(t *testing.T) {
	for _, byInode := range []bool{false, true} {
		inWorld(t, siblings, func(w *world) {
			first, second := w.fill("a/", 30, fileSize), w.fill("b/", 20, fileSize)
			if byInode {
				first, second = w.inInodeOrder(first), w.inInodeOrder(second)
			}
			w.read(first...)
			w.downloads()
			w.Began(second[0].dir, &second[0].Entry)
			w.downloaded(second[1:]...)
		})
	}
}

func TestHungPrefetchesDelayNoReadAndSkippedFilesAreFetchedLater(t *testing.T) {
	s := siblings
	s.slots = 2
	inWorld(t, s, func(w *world) {
		files, other := w.fill("d/", 40, fileSize), w.fill("other/", 1, fileSize)
		hold := make(chan struct{})
		w.onlyServe(slices.Concat(files[:5], other), buckettest.Fate{HoldBefore: hold})
		start := time.Now()
		w.read(files[:5]...)
		w.read(other...)
		w.downloaded(slices.Concat(files[:5+s.slots], other)...)
		if waited := time.Since(start); waited > 0 {
			w.Errorf("waited %v", waited)
		}
		close(hold)
		w.downloaded()
		w.read(files[5])
		got := w.downloads()
		if len(got) == 0 || got[0] != files[7].path() {
			w.Errorf("went on with %q", got)
		}
	})
}

func TestFilesOnDiskAreNotFetchedAhead(t *testing.T) {
	inWorld(t, cached, func(w *world) {
		files := w.fill("d/", 30, fileSize)
		for _, f := range files[:10] {
			w.ok(Object(w.root.Content, f.dir, &f.Entry).Load(w.Context(), func(int64) {}))
		}
		w.downloads()
		w.read(files[:10]...)
		w.downloaded()
	})
}

func TestWindowIsNoLongerThanTheRun(t *testing.T) {
	inWorld(t, siblings, func(w *world) {
		files := w.fill("d/", 50, fileSize)
		w.read(files[0])
		w.downloaded(files[0])
		w.read(files[1])
		w.downloaded(files[1:4]...)
		w.read(files[2])
		w.downloaded(files[4:6]...)
	})
}

func TestSecondPassWithoutACacheIsFetchedAheadToo(t *testing.T) {
	inWorld(t, siblings, func(w *world) {
		files := w.fill("d/", 200, fileSize)
		w.read(files...)
		if trips := w.roundTrips(files); trips > len(files)/8 {
			w.Errorf("%d round trips for %d files", trips, len(files))
		}
	})
}

func TestLookAtBothEndsOfLargeFilesFetchesNothingAhead(t *testing.T) {
	inWorld(t, siblings, func(w *world) {
		files := w.fill("d/", 6, 2*mib)
		for _, f := range files[:4] {
			w.readPart(f, 0, 100)
			w.readPart(f, f.Size-100, 100)
		}
		w.fetched("d/f000", "d/f001", "d/f002", "d/f003")
	})
}

func TestLargeFilesAreFetchedAheadOnlyInPartAndUpToALimit(t *testing.T) {
	inWorld(t, siblings, func(w *world) {
		read := w.fill("a/", 12, siblingHead)
		large := w.fill("b/", 12, 0)
		for i := range large { // the downloads never get as far as the bucket's content
			large[i].Size = 100 * mib
			w.root.Tree.Put("b/", large[i].Name, large[i].Stat)
		}
		w.read(read...)
		w.downloads()
		w.onlyServe(nil, buckettest.Fate{Before: time.Hour})
		w.Began("b/", &large[0].Entry)
		time.Sleep(time.Second)
		var total int64
		for _, r := range w.bucket.Take() {
			total += r.Length
			if r.Offset != 0 || r.Length != siblingHead {
				w.Errorf("sent %+v", r)
			}
		}
		if total != siblingBytes {
			w.Errorf("%d bytes were fetched ahead", total)
		}
	})
}

func TestFileThatIsStillOnItsWayEarnsAsAPrefetchedOne(t *testing.T) {
	inWorld(t, siblings, func(w *world) {
		files := w.fill("d/", 50, fileSize)
		w.roundTrips(files[:20])
		w.downloaded(files[:40]...)
	})
}
