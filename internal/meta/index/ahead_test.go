package index

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// startWalk stores count directories of one file, lists the first few in order, and returns the rest.
func (w *world) startWalk(count int) (rest []string) {
	dirs := numbered("d%03d/", count)
	for _, dir := range dirs {
		w.store(dir + "f")
	}
	w.list("")
	for _, dir := range dirs[:4] {
		w.list(dir)
	}
	synctest.Wait()
	return dirs[4:]
}

func (w *world) walk(dir string) (files int) {
	for _, name := range w.list(dir) {
		if name[len(name)-1] == '/' {
			files += w.walk(dir + name)
		} else {
			files++
		}
	}
	return files
}

func TestWalkIsListedAheadAndNothingTwice(t *testing.T) {
	inWorld(t, func(w *world) {
		const tops, dirs = 40, 1 + 40*3
		w.store(numbered("d%02d/a/f", tops)...)
		w.store(numbered("d%02d/b/f", tops)...)
		w.always(buckettest.Fate{After: latency})
		start := time.Now()
		files := w.walk("")
		if took := time.Since(start); files != 2*tops || took > dirs*latency/3 {
			w.Errorf("%d files in %d round trips", files, int(took/latency))
		}
		w.sent(dirs)
	}, withListAhead)
}

func TestDirectoriesEnteredOutOfOrderAreNotListedAhead(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store(numbered("d%02d/f", 100)...)
		for _, dir := range []string{"", "d50/", "d10/", "d80/", "d30/", "d60/"} {
			w.list(dir)
			w.sent(1)
		}
	}, withListAhead)
}

func TestAbandonedWalkCostsBoundedRequestsAndKeepsNoListing(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startWalk(200)
		ahead := w.requests() - 5
		if ahead == 0 || ahead > w.tree.Options().ListAhead+2 {
			w.Errorf("%d directories were listed ahead", ahead)
		}
		time.Sleep(2 * maxAheadLife)
		synctest.Wait()
		if len(w.tree.walk.listed)+len(w.tree.watches) > 0 {
			w.Errorf("%d listings and %d watches are left", len(w.tree.walk.listed), len(w.tree.watches))
		}
	}, withListAhead)
}

func TestListingMadeAheadIsNotUsedOnceOutOfDate(t *testing.T) {
	for title, outdate := range map[string]func(w *world, dir string){
		"by this mount": func(w *world, dir string) { w.put(dir, "new") },
		"by a lookup": func(w *world, dir string) {
			w.store(dir + "new")
			w.finds(dir, "new", File)
		},
		"by age": func(w *world, dir string) {
			w.store(dir + "new")
			time.Sleep(uncachedAheadLife + time.Millisecond)
		},
	} {
		t.Run(title, func(t *testing.T) {
			inWorld(t, func(w *world) {
				next := w.startWalk(20)[0]
				_, listed := w.tree.Peek(next, "f")
				if !listed {
					w.Fatal("the next directory was not listed ahead")
				}
				outdate(w, next)
				w.same(w.list(next), "f", "new")
			}, withListAhead)
		})
	}
}

func TestHungListingsAheadDelayNoOtherCall(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("other/f")
		w.bucket.SetRule(func(r buckettest.Request) (fate buckettest.Fate) {
			if r.Name >= "d004/" && r.Name < "e" && r.Method == buckettest.List && len(r.Name) == len("d004/") {
				fate.HoldBefore = make(chan struct{})
			}
			return fate
		})
		start := time.Now()
		next := w.startWalk(100)[0]
		requests := w.bucket.Take()
		if !slices.Contains(requests, buckettest.Request{Method: buckettest.List, Name: next}) {
			w.Fatal("the next directory was not listed ahead")
		}
		w.finds("d000/", "f", File)
		w.finds(next, "f", File)
		w.same(w.list("other/"), "f")
		if waited := time.Since(start); waited > 0 {
			w.Errorf("waited %v", waited)
		}
	}, withListAhead)
}

func TestBurstOfLookupsListsTheDirectoryOnce(t *testing.T) {
	inWorld(t, func(w *world) {
		names := numbered("f%03d", 200)
		w.store(names...)
		for _, name := range names {
			w.finds("", name, File)
			synctest.Wait()
		}
		w.sent(2*burstLookups + 1)
		w.store("new")
		w.finds("", "new", File)
	}, withBursts)
}

func TestBurstListsNoMoreThanItsLimit(t *testing.T) {
	inWorld(t, func(w *world) {
		w.bucket.PageSize = 50
		names := numbered("f%03d", 500)
		w.store(names...)
		for _, name := range names[:burstLookups] {
			w.finds("", name, File)
		}
		w.sent(2*burstLookups + 2)
	}, func(o *Options) { o.BurstEntries = 90 })
}

func TestLookupsDoNotWaitForTheListingOfABurst(t *testing.T) {
	inWorld(t, func(w *world) {
		names := numbered("f%02d", 20)
		w.store(names...)
		w.bucket.SetRule(func(r buckettest.Request) (fate buckettest.Fate) {
			if r.Name == "" {
				fate.Before = time.Hour
			}
			return fate
		})
		start := time.Now()
		for _, name := range names {
			w.finds("", name, File)
		}
		w.sent(2*len(names) + 1)
		if waited := time.Since(start); waited > 0 {
			w.Errorf("waited %v", waited)
		}
	}, withBursts)
}

func TestProbeDuringABurstRecordsFilesButNoShadowedOne(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("d/a", "d/x", "d/x-1", "d/x/f")
		for _, name := range numbered("f%d", burstLookups) {
			w.store(name)
			w.finds("", name, File)
		}
		synctest.Wait()
		w.tree.Forget("", "d")
		w.bucket.PageSize = 3
		w.finds("", "d", Dir)
		w.requests()
		w.finds("d/", "a", File)
		w.sent(0)
		w.finds("d/", "x", Dir)
	}, withBursts)
}
