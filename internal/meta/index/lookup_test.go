package index

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestNameThatAFreshListingLacksIsStillAskedFor(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("d/old")
		w.same(w.list("d/"), "old")
		w.store("d/new", "d/sub/f")
		found := w.finds("d/", "new", File)
		if !found.Asked || !found.Contradicts {
			w.Errorf("got %+v, want an answer of the bucket that contradicts the listing", found)
		}
		w.finds("d/", "sub", Dir)
		w.same(w.list("d/"), "new", "old", "sub/")
	}, withListCache)
}

func TestNameThatLeftAListingIsAskedForAndNotDenied(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("f")
		w.same(w.list(""), "f")
		w.bucket.Remove("f")
		w.same(w.list(""))
		_, known := w.tree.Peek("", "f")
		if known {
			w.Error("the index still has an entry")
		}
		w.store("f")
		w.finds("", "f", File)
	})
}

func TestNameInADirectoryThatThisMountMadeIsStillAskedFor(t *testing.T) {
	inWorld(t, func(w *world) {
		w.tree.Put("", "d", w.tree.DirStat(w.bucket.Store("d/", nil)))
		w.store("d/theirs")
		w.finds("d/", "theirs", File)
	})
}

func TestAbsenceIsCachedForTheNegativeTTL(t *testing.T) {
	inWorld(t, func(w *world) {
		w.finds("", "f", Absent)
		w.sent(2)
		w.store("f")
		time.Sleep(negativeTTL - time.Millisecond)
		w.finds("", "f", Absent)
		w.sent(0)
		time.Sleep(2 * time.Millisecond)
		w.finds("", "f", File)
	})
}

func TestListingOverridesAnOlderAbsence(t *testing.T) {
	inWorld(t, func(w *world) {
		w.finds("", "f", Absent)
		w.store("f")
		w.same(w.list(""), "f")
		w.finds("", "f", File)
	})
}

func TestEntryIsCachedForTheTTLAndThenCostsOneRequest(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("f")
		first := w.finds("", "f", File)
		w.store("f")
		w.requests()
		time.Sleep(ttl - time.Millisecond)
		cached := w.finds("", "f", File)
		w.sent(0)
		time.Sleep(2 * time.Millisecond)
		renewed := w.finds("", "f", File)
		w.sent(1)
		if cached.Version != first.Version || renewed.Version != w.bucket.Object("f").Version {
			w.Errorf("versions %d, %d, %d", first.VersionID, cached.VersionID, renewed.VersionID)
		}
		if s := w.tree.Stats(); s.Hits != 1 || s.Misses != 2 {
			w.Errorf("got %+v", s)
		}
	})
}

func TestRefreshUsesNeitherTheCacheNorAnEarlierRequest(t *testing.T) {
	inWorld(t, func(w *world) {
		refresh := func(name string) {
			w.store(name)
			found, err := w.tree.Refresh(w.Context(), "", name)
			w.ok(err)
			if found.Version != w.bucket.Object(name).Version {
				w.Errorf("%s: got %+v", name, found)
			}
		}
		w.finds("", "cached", Absent)
		refresh("cached")

		release := w.holdReplies(func() { w.startLookup("", "asked") })
		refresh("asked")
		release()
		w.finds("", "asked", File) // the older answer came last, and must not win
	})
}

func TestNameCanChangeItsKind(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("x")
		w.finds("", "x", File)
		w.bucket.Remove("x")
		w.store("x/f")
		time.Sleep(2 * ttl)
		w.finds("", "x", Dir)
		w.bucket.Remove("x/f")
		w.store("x")
		time.Sleep(2 * ttl)
		w.finds("", "x", File)
	})
}

func TestFailedRequestIsNotTakenForAbsence(t *testing.T) {
	for _, method := range []buckettest.Method{buckettest.Stat, buckettest.List} {
		for _, failure := range []error{bucket.ErrUnavailable, bucket.ErrPermission} {
			inWorld(t, func(w *world) {
				w.always(buckettest.Fate{Err: failure}, method)
				_, err := w.tree.Lookup(w.Context(), "", "x")
				w.fails(err, failure)
				w.bucket.SetRule(nil)
				w.store("x")
				w.finds("", "x", File)
			})
		}
	}
}

func TestRoleThatMayNotListFindsFilesAndPlaceholders(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("f", "explicit/", "implicit/f")
		w.always(buckettest.Fate{Err: bucket.ErrPermission}, buckettest.List)
		w.finds("", "f", File)
		w.finds("", "explicit", Dir)
		_, err := w.tree.Lookup(w.Context(), "", "implicit")
		w.fails(err, bucket.ErrPermission)
	})
}

func TestConcurrentLookupsOfANameShareTheirRequests(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("f")
		var results []<-chan Found
		release := w.holdReplies(func() {
			for range 50 {
				results = append(results, w.startLookup("", "f"))
			}
		})
		release()
		for _, result := range results {
			found := <-result
			if found.Kind != File {
				w.Fatalf("got %+v", found)
			}
		}
		w.sent(2)
	})
}

func TestAbsenceThatIsNotRememberedIsNotSharedEither(t *testing.T) {
	inWorld(t, func(w *world) {
		var early, late <-chan Found
		release := w.holdReplies(func() { early = w.startLookup("", "f") })
		w.store("f")
		late = w.startLookup("", "f")
		synctest.Wait()
		release()
		if first, second := <-early, <-late; first.Kind != Absent || second.Kind != File {
			w.Fatalf("got %+v, and then %+v", first, second)
		}
	}, func(o *Options) { o.NegativeTTL = 0 })
}

func TestInterruptedLookupDoesNotFailThoseThatShareIt(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("f")
		ctx, interrupt := context.WithCancel(w.Context())
		w.holdReplies(func() { go func() { _, _ = w.tree.Lookup(ctx, "", "f") }() })
		second := w.startLookup("", "f")
		synctest.Wait()
		interrupt()
		found := <-second
		if found.Kind != File {
			w.Errorf("got %+v", found)
		}
	})
}

func TestLateAnswerDoesNotUndoAChange(t *testing.T) {
	for title, test := range map[string]struct {
		exists bool
		change func(w *world)
		want   Kind
	}{
		"created": {false, func(w *world) { w.put("d/", "f") }, File},
		"removed": {true, func(w *world) {
			w.bucket.Remove("d/f")
			w.tree.Put("d/", "f", Stat{})
		}, Absent},
		"forgotten": {false, func(w *world) {
			w.store("d/f")
			w.tree.Forget("d/", "f")
		}, File},
		"tree renamed": {true, func(w *world) {
			w.bucket.Remove("d/f")
			w.tree.ForgetTree("")
		}, Absent},
	} {
		t.Run(title, func(t *testing.T) {
			inWorld(t, func(w *world) {
				if test.exists {
					w.store("d/f")
				}
				var result <-chan Found
				release := w.holdReplies(func() { result = w.startLookup("d/", "f") })
				test.change(w)
				release()
				found := <-result
				if found.Kind != test.want {
					w.Errorf("the lookup under way found kind %d, want %d", found.Kind, test.want)
				}
				w.finds("d/", "f", test.want)
			})
		})
	}
}

func TestCachesAnswerWhileLookupsAndListingsHang(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("d/f", "other")
		w.list("d/")
		w.holdReplies(func() {
			for _, name := range numbered("n%d", 200) {
				w.startLookup("d/", name)
				w.Cleanup(w.tree.List(name + "/").Close)
			}
		})
		w.sent(1 + 200*3)
		start := time.Now()
		w.finds("d/", "f", File)
		w.same(w.list("d/"), "f")
		w.sent(0)
		w.finds("", "other", File)
		if waited := time.Since(start); waited > 0 {
			w.Errorf("waited %v", waited)
		}
	}, withListCache)
}

func TestDeepPathCostsOneProbe(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("a/b/", "a/b/c/f")
		w.finds("", "a", Dir)
		w.sent(2)
		w.finds("a/", "b", Dir)
		w.finds("a/b/", "c", Dir)
		w.sent(0)
	})
}

func TestLateProbeDoesNotBringARemovedDirectoryBack(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("a/b/")
		release := w.holdReplies(func() { w.startLookup("", "a") })
		w.bucket.Remove("a/b/")
		w.tree.ForgetTree("a/")
		release()
		w.finds("a/", "b", Absent)
	})
}

func TestWithoutImplicitDirsADirectoryNeedsItsPlaceholder(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("explicit/", "implicit/f")
		w.finds("", "explicit", Dir)
		w.finds("", "implicit", Absent)
		w.same(w.list(""), "explicit/")
	}, withoutImplicitDirs)
}

func TestEmptyFolderOfAHierarchicalBucketIsADirectory(t *testing.T) {
	inWorld(t, func(w *world) {
		w.bucket.Hierarchical, w.tree.Hierarchical = true, true
		w.ok(w.bucket.CreateFolder(w.Context(), "d/"))
		w.finds("", "d", Dir)
		w.finds("", "e", Absent)
		w.same(w.list(""), "d/")
	}, withoutImplicitDirs)
}

func TestFileIsShadowedOnlyWhileADirectoryHasItsName(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("x", "x/f", "y")
		w.finds("", "x", Dir)
		w.finds("", "x"+format.ShadowSuffix, File)
		w.finds("", "y"+format.ShadowSuffix, Absent)
		shadowed := w.tree.RemoveDir("", "x")
		if !shadowed {
			w.Error("RemoveDir did not report the file")
		}
	})
}

func TestNameThatNoObjectCanHaveCostsNoRequest(t *testing.T) {
	inWorld(t, func(w *world) {
		w.finds("", "not UTF-8 \xff", Absent)
		w.finds(strings.Repeat("d/", bucket.MaxNameBytes/2), "f", Absent)
		w.sent(0)
	})
}

func TestEntryHasItsTargetOwnerAndAttributes(t *testing.T) {
	inWorld(t, func(w *world) {
		metadata, _ := format.NewSymlink("target", false)
		w.bucket.StoreAttrs("link", nil, bucket.Attrs{Metadata: metadata})
		w.bucket.StoreAttrs("f", nil, bucket.Attrs{Metadata: map[string]string{format.KeyUID: "7", "colour": "red"}})
		link, file := w.finds("", "link", Symlink).Extra, w.finds("", "f", File).Extra
		if link.Target != "target" || file.Owner.UID != 7 || file.Xattrs["colour"] != "red" {
			w.Errorf("got %+v and %+v", link, file)
		}
	}, func(o *Options) { o.Owners, o.Xattrs = true, true })
}

func TestChecksumOutlastsListingsThatLackIt(t *testing.T) {
	inWorld(t, func(w *world) {
		w.bucket.ManagedKey = true
		w.store("f")
		old := w.bucket.Object("f").Version
		wantChecksum := func(when string, want bool) {
			w.Helper()
			v := w.finds("", "f", File).Version
			if v.HasCRC32C() != want || want && v != old {
				w.Errorf("%s: got %+v", when, v)
			}
		}
		w.list("")
		wantChecksum("listed", false)
		w.tree.AddChecksum("", "f", old)
		w.list("")
		wantChecksum("added, and listed again", true)
		w.store("f")
		w.list("")
		wantChecksum("replaced", false)
		w.tree.AddChecksum("", "f", old)
		wantChecksum("added too late", false)
	})
}

func TestEvictedEntriesAreAskedForAgain(t *testing.T) {
	const statBytes, typeBytes = 16 << 10, 8 << 10
	inWorld(t, func(w *world) {
		names := numbered("f%04d", 1000)
		w.store(names...)
		w.same(w.list(""), names...)
		w.same(w.list(""), names...)
		for i := range 200 {
			name := names[i*37%len(names)]
			found := w.finds("", name, File)
			if found.Version != w.bucket.Object(name).Version {
				w.Fatalf("%s has another's attributes", name)
			}
		}
		if s := w.tree.Stats(); s.StatBytes > statBytes || s.TypeBytes > typeBytes || s.Evictions == 0 {
			w.Errorf("got %+v", s)
		}
	}, withListCache, func(o *Options) { o.StatBytes, o.TypeBytes = statBytes, typeBytes })
}

func TestExpiredAbsencesDoNotPileUp(t *testing.T) {
	inWorld(t, func(w *world) {
		for _, name := range numbered("f%04d", 1000) {
			w.finds("", name, Absent)
			time.Sleep(time.Second)
		}
		if s := w.tree.Stats(); s.StatBytes > 10<<10 {
			w.Errorf("%d bytes are held for a few live entries", s.StatBytes)
		}
	})
}

func TestResumedCacheCountsTheTimeThatHasPassed(t *testing.T) {
	inWorld(t, func(w *world) {
		const last = Stamp(time.Hour)
		w.tree.Resume(last, 10*time.Second)
		left, next := w.tree.Left(last, ttl), w.tree.Stamp()
		if left.Round(time.Second) != ttl-10*time.Second || next <= last {
			w.Errorf("%v is left, and the next stamp is %d", left, next)
		}
	})
}
