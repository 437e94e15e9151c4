package index

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestFiveThousandNamesCostOneRequestAndAnswerTheirLookups(t *testing.T) {
	inWorld(t, func(w *world) {
		names := numbered("f%04d", 5000)
		w.store(names...)
		w.same(w.list(""), names...)
		w.sent(1)
		for _, name := range names {
			w.finds("", name, File)
		}
		w.sent(0)
	})
}

func TestListingInParallelRangesKeepsItsOrder(t *testing.T) {
	inWorld(t, func(w *world) {
		const pages = 30
		w.bucket.PageSize = 100
		names, delay := numbered("f%05d", pages*w.bucket.PageSize), time.Duration(0)
		w.store(names...)
		w.bucket.SetRule(func(buckettest.Request) buckettest.Fate {
			delay = (delay + 7*time.Millisecond) % latency
			return buckettest.Fate{After: latency + delay}
		})
		start := time.Now()
		w.same(w.list(""), names...)
		if took := time.Since(start); took >= pages*latency {
			w.Errorf("%v is no faster than one page after another", took)
		}
	})
}

func TestReaderThatStopsEarlyDoesNotFetchTheWholeDirectory(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store(numbered("f%05d", 2*bucket.MaxPage+1)...)
		l := w.tree.List("")
		defer l.Close()
		_, err := l.From(w.Context(), 0)
		w.ok(err)
		w.sent(1)
		_, err = l.From(w.Context(), bucket.MaxPage/2)
		w.ok(err)
		w.sent(1) // the next page, before it is needed
		_, done := l.Progress()
		if done {
			w.Error("the listing has ended")
		}
	})
}

func TestConcurrentListingsShareOneCopy(t *testing.T) {
	for title, test := range map[string]struct {
		listTTL time.Duration
		copies  int
	}{
		"with a list cache": {ttl, 1},
		"without one":       {0, 2}, // the first began before the others asked
	} {
		t.Run(title, func(t *testing.T) {
			inWorld(t, func(w *world) {
				w.store("a", "b")
				w.always(buckettest.Fate{After: latency})
				var listings []*Listing
				for range 100 {
					listings = append(listings, w.tree.List(""))
				}
				copies := map[*Entry]bool{}
				for _, l := range listings {
					entries, err := l.From(w.Context(), 0)
					w.ok(err)
					copies[&entries[0]] = true
					w.same(w.read(l), "a", "b")
				}
				w.sent(test.copies)
				if len(copies) != test.copies || len(w.tree.latest)+len(w.tree.watches) > 0 {
					w.Errorf("%d copies; %d listings and %d watches are left", len(copies), len(w.tree.latest), len(w.tree.watches))
				}
			}, func(o *Options) { o.ListTTL = test.listTTL })
		})
	}
}

func TestUncachedListingIsNewerThanItsCallAndOutlastsAHungOne(t *testing.T) {
	inWorld(t, func(w *world) {
		w.holdReplies(func() { w.Cleanup(w.tree.List("").Close) })
		w.store("new")
		start := time.Now()
		w.same(w.list(""), "new")
		if waited := time.Since(start); waited > gatherTime {
			w.Errorf("waited %v", waited)
		}
	})
}

func TestListingUnderWayIsNotSharedAfterAChange(t *testing.T) {
	inWorld(t, func(w *world) {
		w.holdReplies(func() { w.Cleanup(w.tree.List("").Close) })
		w.put("", "new")
		w.same(w.list(""), "new")
	}, withListCache)
}

func TestLateListingDoesNotUndoChanges(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("removed", "replaced")
		var l *Listing
		release := w.holdReplies(func() { l = w.tree.List("") })
		w.bucket.Remove("removed")
		w.tree.Put("", "removed", Stat{})
		w.put("", "created")
		replaced := w.put("", "replaced")
		release()
		w.same(w.read(l), "replaced")
		w.same(w.list(""), "created", "replaced")
		w.finds("", "removed", Absent)
		found := w.finds("", "replaced", File)
		if found.Version != replaced.Version {
			w.Error("the old version is back")
		}
		w.sent(1)
	}, withListCache)
}

func TestListingOfAForgottenDirectoryIsNotKept(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("d/f")
		var l *Listing
		release := w.holdReplies(func() { l = w.tree.List("d/") })
		w.bucket.Remove("d/f")
		w.tree.ForgetDir("d/")
		release()
		w.read(l)
		w.finds("d/", "f", Absent)
		w.same(w.list("d/"))
	}, withListCache)
}

func TestListCacheLastsUntilItsTTLOrAForget(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("a")
		w.list("")
		w.store("b")
		w.same(w.list(""), "a")
		time.Sleep(ttl + time.Millisecond)
		w.same(w.list(""), "a", "b")
		w.store("c")
		w.tree.Forget("", "a")
		w.same(w.list(""), "a", "b", "c")
		w.sent(3)
	}, withListCache)
}

func TestDirectoryShadowsItsFileWhereverPagesEnd(t *testing.T) {
	for pageSize := 1; pageSize <= 5; pageSize++ {
		inWorld(t, func(w *world) {
			w.bucket.PageSize = pageSize
			w.store("a", "x", "x-1", "x.2", "x/f", "y", "y-1")
			w.same(slices.Sorted(slices.Values(w.list(""))), "a", "x"+format.ShadowSuffix, "x-1", "x.2", "x/", "y", "y-1")
			w.finds("", "x", Dir)
		})
	}
}

func TestListingLeavesOutTemporaryAndUnmappableNames(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store(bucket.TempDir+"part", "d/", "d//f", "d/../f", "d/.", "d/f")
		w.finds("", bucket.TempDir[:len(bucket.TempDir)-1], Dir)
		w.same(w.list(""), "d/")
		w.same(w.list("d/"), "f")
	}, withListCache)
}

func TestListingGoesOnAfterAFailedPageOrAnInterruptedRead(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("a", "b")
		w.always(buckettest.Fate{Err: bucket.ErrUnavailable})
		l := w.tree.List("")
		_, err := l.From(w.Context(), 0)
		w.fails(err, bucket.ErrUnavailable)

		w.always(buckettest.Fate{After: time.Minute})
		ctx, cancel := context.WithTimeout(w.Context(), time.Second)
		defer cancel()
		_, err = l.From(ctx, 0)
		w.fails(err, context.DeadlineExceeded)
		w.same(w.read(l), "a", "b")
	})
}

func TestDigestChangesOnlyWithTheNames(t *testing.T) {
	inWorld(t, func(w *world) {
		var digests []uint64
		w.tree.OnListed = func(dir string, found Summary) {
			w.tree.Peek(dir, "a") // the lock is free
			digests = append(digests, found.Digest)
		}
		for _, name := range []string{"d/a", "d/a", "d/b"} {
			w.store(name)
			w.list("d/")
		}
		if len(digests) != 3 || digests[0] != digests[1] || digests[1] == digests[2] {
			w.Errorf("got %x", digests)
		}
	})
}

func TestRenewingAListedDirectoryShowsThatItsNamesChanged(t *testing.T) {
	inWorld(t, func(w *world) {
		digests := map[uint64]bool{}
		w.tree.OnListed = func(_ string, found Summary) { digests[found.Digest] = true }
		w.store("d/a")
		w.finds("", "d", Dir)
		w.list("d/")
		w.store("d/b")
		time.Sleep(2 * ttl)
		w.requests()
		w.finds("", "d", Dir)
		w.sent(1)
		if len(digests) != 2 {
			w.Error("another client's file went unnoticed")
		}
		w.bucket.Remove("d/a")
		w.bucket.Remove("d/b")
		time.Sleep(2 * ttl)
		w.finds("", "d", Absent)
	})
}

func TestScanVisitsEveryFileWithBoundedRequests(t *testing.T) {
	inWorld(t, func(w *world) {
		want := numbered("top/d%03d/sub/f", 3*scanWorkers)
		w.store(want...)
		w.store("outside/f")
		w.always(buckettest.Fate{After: latency})
		var mu sync.Mutex
		var got []string
		collect := func(dir string, entries []Entry) error {
			mu.Lock()
			defer mu.Unlock()
			for _, e := range entries {
				if e.Kind == File {
					got = append(got, dir+e.Name)
				}
			}
			return nil
		}
		done := make(chan error)
		go func() { done <- w.tree.Scan(w.Context(), "top/", ForUser, collect) }()
		time.Sleep(latency * 3 / 2)
		w.sent(1 + scanWorkers)
		w.ok(<-done)
		w.same(slices.Sorted(slices.Values(got)), want...)

		w.list("outside/")
		w.requests()
		got = nil
		w.ok(w.tree.ScanKnown("top/", collect))
		w.same(slices.Sorted(slices.Values(got)), want...)
		w.sent(0)
	})
}

func TestScanStopsAtTheFirstError(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("a/b/f")
		stop := errors.New("stop")
		w.fails(w.tree.Scan(w.Context(), "", ForUser, func(string, []Entry) error { return stop }), stop)
		w.sent(1)
	})
}

func TestFilesAnswersOnlyForAWholeListing(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("a", "b/f", "c", "d/f", "e")
		w.finds("", "a", File)
		_, all := w.tree.Files("", 10)
		if all {
			w.Error("one lookup passed for a listing")
		}
		w.list("")
		synctest.Wait()
		listed, _ := w.tree.Files("", 10)
		w.same(namesOf(listed), "a", "c", "e")
		w.same(namesOf(w.tree.Following("", "a", 1)), "c")
		_, all = w.tree.Files("", 2)
		if all {
			w.Error("three files are within a limit of two")
		}
	})
}
