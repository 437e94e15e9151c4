package upload

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

const threeParts = 2*bucket.PartSize + mib

var sends = []buckettest.Method{buckettest.Put, buckettest.Send, buckettest.Finish, buckettest.SendPart, buckettest.Flush}

func inParallelWorld(t *testing.T, name string, test func(w *world)) {
	t.Helper()
	inSubWorld(t, name, func(w *world) {
		w.spooler.opts.Streams = 4
		test(w)
	})
}

func (f *testFile) write(data []byte, off int) {
	f.world.Helper()
	f.world.ok(f.WriteAt(f.world.Context(), data, int64(off)))
	synctest.Wait()
}

func (f *testFile) renameTo(name string) {
	f.world.Helper()
	release, movable := f.KeepMovable()
	if !movable {
		f.world.Fatal("the file cannot be renamed")
	}
	defer release()
	f.setStored(bucket.Stored{Name: name})
}

func (w *world) hasSent(want int) {
	w.Helper()
	if got := moved(w.bucket.Take(), sends...); got != int64(want) {
		w.Errorf("%d bytes were sent, want %d", got, want)
	}
}

func TestWritersCostOnlyThePartsThatTheyChange(t *testing.T) {
	content := noise(0, threeParts)
	for name, c := range map[string]struct {
		write        func(f *testFile)
		before, rest int // bytes that are sent before the commit, and by it
	}{
		"in order": {func(f *testFile) { f.append(content) }, 2 * bucket.PartSize, mib},
		"sized first, and backwards": {func(f *testFile) {
			f.world.ok(f.Truncate(f.world.Context(), threeParts))
			for off := threeParts - mib; off >= 0; off -= mib {
				f.write(content[off:][:mib], off)
			}
		}, 2 * bucket.PartSize, mib},
		"header patched": {func(f *testFile) {
			f.append(slices.Concat(make([]byte, 100), content[100:]))
			f.write(content[:100], 0)
		}, 2 * bucket.PartSize, bucket.PartSize + mib},
		"each member's header patched": {func(f *testFile) {
			for off := 0; off < threeParts; off += 700_000 {
				f.write(make([]byte, 30), off)
				f.append(content[off+30 : min(off+700_000, threeParts)])
				f.write(content[off:][:30], off)
			}
		}, bucket.PartSize, bucket.PartSize + mib},
		"cut short": {func(f *testFile) {
			f.append(noise(0, 3*bucket.PartSize))
			f.world.ok(f.Truncate(f.world.Context(), threeParts))
		}, 3 * bucket.PartSize, mib},
	} {
		inParallelWorld(t, name, func(w *world) {
			f := w.create("tmp/f", false)
			c.write(f)
			w.hasSent(c.before)
			f.renameTo("g")
			w.ok(f.commit())
			w.hasSent(c.rest)
			w.holds("g", content)
			w.holdsOnly("g")
		})
	}
}

func TestFileBelowTheThresholdMakesOneObjectUnderItsLastName(t *testing.T) {
	inParallelWorld(t, "", func(w *world) {
		w.spooler.largeFrom = bucket.PartsFrom
		f := w.create("f", false)
		f.append(noise(0, threeParts))
		f.renameTo("g")
		w.ok(f.commit())
		for _, r := range w.bucket.Take() {
			if r.Name != "g" {
				w.Errorf("made the request %+v", r)
			}
		}
	})
}

func TestFileThatHasPassedTheSpoolCanBeRenamedWithItsDirectory(t *testing.T) {
	for _, kind := range []string{"hierarchical", "zonal"} {
		inParallelWorld(t, kind, func(w *world) {
			w.bucket.Hierarchical, w.bucket.Zonal, w.spooler.opts.MaxBytes = true, kind == "zonal", 12*mib
			w.reopen()
			w.ok(w.remote.CreateFolder(w.Context(), "a/b/"))
			f, content := w.create("a/b/f", false), noise(0, threeParts)
			f.append(content[:14*mib])
			f.isIn(streamOnly)
			end := w.remote.Temps().BeginDirMove("a/")
			w.ok(w.remote.RenameFolder(w.Context(), "a/", "c/"))
			end("c/")
			f.renameTo("c/b/f")
			f.append(content[14*mib:])
			w.ok(f.commit())
			w.hasSent(threeParts)
			w.holds("c/b/f", content)
			w.holdsOnly("c/b/f")
			if got := w.bucket.Folders(); !slices.Equal(got, []string{"c/", "c/b/"}) {
				w.Errorf("the folders are %q", got)
			}
		})
	}
}

func TestPartThatIsCutOffWhileItWaitsDoesNotEndTheUpload(t *testing.T) {
	inParallelWorld(t, "", func(w *world) {
		w.spooler.opts.Streams = 2
		release := make(chan struct{})
		w.always(buckettest.Fate{HoldAfter: release}, buckettest.SendPart)
		f := w.create("f", false)
		f.append(noise(0, 3*bucket.PartSize))
		w.ok(f.Truncate(w.Context(), threeParts))
		close(release)
		synctest.Wait()
		w.ok(f.commit())
		w.hasSent(threeParts)
		w.holds("f", noise(0, threeParts))
	})
}

func TestHeaderOfAFileThatHasPassedTheSpoolCanBePatched(t *testing.T) {
	inParallelWorld(t, "", func(w *world) {
		w.spooler.opts.MaxBytes = 24 * mib
		f, content := w.create("f", false), noise(0, 25*mib)
		f.append(slices.Concat(make([]byte, 100), content[100:]))
		f.isIn(streamOnly)
		f.write(content[:100], 0)
		w.ok(f.commit())
		w.holds("f", content)
		f.reads(content)
	})
}

func TestConflictOfAFileThatHasPassedTheSpoolKeepsAllOfItInTheBucket(t *testing.T) {
	inParallelWorld(t, "", func(w *world) {
		w.spooler.opts.MaxBytes = 12 * mib
		f := w.create("f", false)
		f.append(noise(0, threeParts))
		w.bucket.Store("f", []byte("theirs"))
		w.fails(f.commit(), bucket.ErrPrecondition)
		w.holds("f", []byte("theirs"))
		kept := w.bucket.Names()[1]
		w.holds(kept, noise(0, threeParts))
		w.holdsOnly("f", kept)
		if bucket.IsTemp(kept) {
			w.Errorf("%s would be swept away", kept)
		}
	})
}

func TestConflictIsFoundBeforeThePartsBecomeAnObject(t *testing.T) {
	inParallelWorld(t, "", func(w *world) {
		f := w.create("f", false)
		f.append(noise(0, bucket.PartSize+1))
		w.bucket.Store("f", []byte("theirs"))
		w.fails(f.commit(), bucket.ErrPrecondition)
		if buckettest.Count(w.bucket.Take(), buckettest.CompleteMultipart) > 0 {
			w.Error("an object was made, which soft delete would bill")
		}
	})
}

func TestPartsAreUsedOnlyWhereTheyLeaveNothingBehind(t *testing.T) {
	for name, prepare := range map[string]func(w *world){
		"may not delete":          func(w *world) { w.always(forbidden, buckettest.Delete) },
		"may not update":          func(w *world) { w.always(forbidden, buckettest.Patch) },
		"may not move":            func(w *world) { w.always(forbidden, buckettest.Move) },
		"may not start":           func(w *world) { w.always(forbidden, buckettest.StartMultipart) },
		"may not write a marker":  func(w *world) { w.always(forbidden, buckettest.Put) },
		"retention":               func(w *world) { w.bucket.Retention = true },
		"retention on the object": func(w *world) { w.bucket.Retention = true; w.always(forbidden, buckettest.Retains) },
	} {
		inParallelWorld(t, name, func(w *world) {
			prepare(w)
			w.bucket.Store("a", nil)
			f := w.create("f", false)
			f.append(noise(0, bucket.PartSize+1))
			w.ok(f.commit())
			w.hasSent(bucket.PartSize + 1)
			w.holds("f", noise(0, bucket.PartSize+1))
			w.holdsOnly("a", "f")
		})
	}
}

// TestFailureAtEveryStepOfAParallelUpload checks that the object is old or new and whole, that the content is
// stored or rescued, and that a later mount's sweeps leave nothing billed within a day.
func TestFailureAtEveryStepOfAParallelUpload(t *testing.T) {
	content, steps := noise(0, bucket.PartSize+1), 0
	play := func(w *world, fateAt func(step int) buckettest.Fate) {
		f := w.edit(w.bucket.Store("f", []byte("old")))
		w.ok(f.Truncate(w.Context(), 0))
		step := 0
		w.bucket.SetRule(func(buckettest.Request) buckettest.Fate {
			step++
			return fateAt(step)
		})
		f.write(content, 0)
		err := f.commit()
		synctest.Wait()
		w.bucket.SetRule(nil)
		steps = max(steps, step)
		if stored := w.bucket.Data("f"); !bytes.Equal(stored, content) {
			if _, rescued := w.onlyRescued(); err == nil || string(stored) != "old" || !bytes.Equal(rescued, content) {
				w.Errorf("the commit gave %v, and left %d bytes stored and %d rescued", err, len(stored), len(rescued))
			}
		}
		w.reopen()
		w.ok(w.remote.Temps().Sweep(w.Context(), time.Now().Add(23*time.Hour)))
		w.holdsOnly("f")
	}
	inParallelWorld(t, "none", func(w *world) { play(w, func(int) buckettest.Fate { return buckettest.Fate{} }) })
	for at, last := 1, steps; at <= last; at++ {
		for name, fate := range map[string]buckettest.Fate{"refused": forbidden, "lost reply": lostReply, "damaged": damaged, "killed": outage} {
			inParallelWorld(t, fmt.Sprint(name, " at ", at), func(w *world) {
				play(w, func(step int) buckettest.Fate {
					return map[bool]buckettest.Fate{true: fate}[step == at || step > at && name == "killed"]
				})
			})
		}
	}
}

func TestUploadThatLastsForDaysIsNotSwept(t *testing.T) {
	inParallelWorld(t, "", func(w *world) {
		f, other := w.create("f", false), w.bucket.Open(w.bucket, "data", "")
		f.append(noise(0, bucket.PartSize+1))
		for range 72 {
			<-time.After(time.Hour)
			w.ok(w.remote.Temps().Sweep(w.Context(), time.Now()))
			w.ok(other.Temps().Sweep(w.Context(), time.Now()))
		}
		w.ok(f.commit())
		w.hasSent(bucket.PartSize + 1)
	})
}

func TestRandomChangesUnderPartsOnTheirWayMatchAModel(t *testing.T) {
	for seed := range uint64(4) {
		inParallelWorld(t, fmt.Sprint("seed ", seed), func(w *world) {
			w.spooler.opts.Streams = []int{4, 4, 4, 1}[seed%4]
			random, slow := rand.New(rand.NewPCG(seed, 1)), rand.New(rand.NewPCG(seed, 2))
			w.bucket.SetRule(func(buckettest.Request) buckettest.Fate {
				return buckettest.Fate{Before: time.Duration(slow.IntN(3)) * time.Second, After: time.Duration(slow.IntN(3)) * time.Second}
			})
			f, model := w.create("f", false), make([]byte, 0, 40*mib)
			resize := func(size int) { model = append(model, make([]byte, max(size-len(model), 0))...)[:size] }
			for step := range 24 {
				<-time.After(time.Second)
				off := min([]int{len(model), len(model), random.IntN(len(model) + mib)}[random.IntN(3)], 24*mib)
				if random.IntN(12) == 0 {
					w.ok(f.Truncate(w.Context(), int64(off)))
					resize(off)
					continue
				}
				data := noise(step, 1+random.IntN(4*mib))
				w.ok(f.WriteAt(w.Context(), data, int64(off)))
				resize(max(len(model), off+len(data)))
				copy(model[off:], data)
			}
			w.ok(f.commit())
			w.holds("f", model)
			<-time.After(time.Minute)
			w.holdsOnly("f")
		})
	}
}

func TestSpansJoin(t *testing.T) {
	var s spans
	for _, sp := range []span{{10, 20}, {40, 50}, {0, 5}, {20, 40}} {
		s.add(sp)
	}
	if !slices.Equal(s, spans{{0, 5}, {10, 50}}) || s.overlaps(span{5, 10}) || !s.overlaps(span{49, 60}) {
		t.Errorf("got %v", s)
	}
}
