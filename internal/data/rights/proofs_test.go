package rights

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

type world struct {
	*testing.T
	*Proofs
	bucket *buckettest.Bucket

	mu      sync.Mutex
	dropped []string
}

func (w *world) note(dropped string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.dropped = append(w.dropped, dropped)
}

func (w *world) DropFile(name string) { w.note(name) }
func (w *world) DropDir(dir string)   { w.note(dir) }
func (w *world) DropAll()             { w.note("all") }

func inWorld(t *testing.T, test func(w *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{T: t, bucket: buckettest.New()}
		w.Proofs = New(t.Context(), Options{Bucket: w.bucket, TTL: time.Hour})
		w.Start(w)
		test(w)
	})
}

// served stores an object and has a reader read it.
func (w *world) served(name string) Object {
	w.Helper()
	o := Object{name, w.bucket.Store(name, []byte("x")).VersionID}
	w.gives(o, nil)
	return o
}

func (w *world) gives(o Object, want error) {
	w.Helper()
	if err := w.Check(w.Context(), o); !errors.Is(err, want) {
		w.Fatalf("the check of %s gave %v, want %v", o.Name, err, want)
	}
}

func (w *world) failUnder(prefix string, err error) {
	w.bucket.SetRule(func(r buckettest.Request) (fate buckettest.Fate) {
		if strings.HasPrefix(r.Name, prefix) && r.Method != buckettest.List {
			fate.Err = err
		}
		return fate
	})
}

func (w *world) sent(want int) {
	w.Helper()
	synctest.Wait()
	if got := w.bucket.Take(); len(got) != want {
		w.Fatalf("the requests were %v, want %d", got, want)
	}
}

func (w *world) hasDropped(want ...string) {
	w.Helper()
	synctest.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	if !slices.Equal(w.dropped, want) {
		w.Fatalf("the kernel dropped %q, want %q", w.dropped, want)
	}
}

func TestRenewalCostsOneRequestADirectory(t *testing.T) {
	inWorld(t, func(w *world) {
		var files []Object
		for i := range 100 {
			files = append(files, w.served(fmt.Sprintf("d%d/%d", i%2, i)))
		}
		w.sent(2)
		time.Sleep(w.TTL + time.Minute)
		for _, o := range files {
			w.gives(o, nil)
		}
		w.sent(2)
		w.hasDropped()
	})
}

func TestRightEndsWithinTheTTL(t *testing.T) {
	for name, refusal := range map[string]error{"a role": bucket.ErrPermission, "a key": bucket.ErrInvalid} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				secret, open := w.served("secret/f"), w.served("open/f")
				w.failUnder("secret/", refusal)
				time.Sleep(w.TTL)
				w.hasDropped("all")
				w.gives(secret, refusal)
				w.gives(open, nil)
				w.bucket.SetRule(nil)
				w.gives(secret, nil)
			})
		})
	}
}

func TestRefusalEndsEveryProofAtOnce(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b := w.served("a/f"), w.served("b/f")
		w.failUnder("", bucket.ErrPermission)
		_, _ = w.Observe(w.bucket).Stat(w.Context(), "elsewhere")
		w.hasDropped("elsewhere", "all")
		w.gives(a, bucket.ErrPermission)
		w.failUnder("", bucket.ErrUnavailable)
		w.gives(b, bucket.ErrUnavailable)
	})
}

func TestRefusalOfOneObjectSparesItsNeighbours(t *testing.T) {
	inWorld(t, func(w *world) {
		open, private := w.served("d/open"), w.served("d/private")
		w.failUnder(private.Name, bucket.ErrPermission)
		_, _ = w.Observe(w.bucket).Stat(w.Context(), private.Name)
		w.hasDropped(private.Name)
		w.bucket.Take()
		w.gives(open, nil)
		w.sent(0)
		w.gives(private, bucket.ErrPermission)
	})
}

func TestOutageIsNoRefusal(t *testing.T) {
	for name, fate := range map[string]buckettest.Fate{"errors": {Err: bucket.ErrUnavailable}, "silence": {Before: 100 * time.Hour}} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				a, b := w.served("a/f"), w.served("b/f")
				w.bucket.SetRule(func(buckettest.Request) buckettest.Fate { return fate })
				time.Sleep(3 * w.TTL)
				start := time.Now()
				w.gives(a, nil)
				w.gives(b, nil)
				if waited := time.Since(start); waited > answerTimeout {
					w.Errorf("the readers waited %v", waited)
				}
				w.hasDropped()
			})
		})
	}
}

func TestNotFoundProvesNothing(t *testing.T) {
	inWorld(t, func(w *world) {
		gone := Object{"d/gone", 1}
		w.gives(gone, bucket.ErrNotFound)
		w.bucket.Store("d/neighbour", []byte("x"))
		w.gives(gone, nil)
		if err := w.CheckObject(w.Context(), gone); !errors.Is(err, bucket.ErrNotFound) {
			w.Errorf("a neighbour stood for the object itself: %v", err)
		}
	})
}

func TestInvalidateAsksAgain(t *testing.T) {
	inWorld(t, func(w *world) {
		inside := w.served("d/sub/f")
		w.served("other/f")
		w.bucket.Take()
		w.Invalidate(w.Context(), "d")
		w.sent(1)
		w.failUnder("d/", bucket.ErrPermission)
		w.Invalidate(w.Context(), "d")
		w.hasDropped("d", "d", "all")
		w.gives(inside, bucket.ErrPermission)
	})
}

func TestInvalidatedFileNeedsItsOwnProof(t *testing.T) {
	inWorld(t, func(w *world) {
		w.served("d/open")
		private := w.served("d/private")
		w.failUnder(private.Name, bucket.ErrPermission)
		w.Invalidate(w.Context(), private.Name)
		w.gives(private, bucket.ErrPermission)
	})
}

func TestEmptyObjectPutsNoRenewalOff(t *testing.T) {
	inWorld(t, func(w *world) {
		w.served("d/f")
		w.bucket.Store("d/_SUCCESS", nil)
		w.failUnder("d/f", bucket.ErrInvalid)
		for range 6 {
			time.Sleep(w.TTL / 6)
			_, _ = w.Observe(w.bucket).Stat(w.Context(), "d/_SUCCESS")
		}
		w.hasDropped("all")
	})
}

func TestInheritedPagesAreCheckedSoon(t *testing.T) {
	inWorld(t, func(w *world) {
		w.NoteServed(Object{"d/f", 1})
		w.failUnder("", bucket.ErrPermission)
		time.Sleep(firstRoundAfter)
		w.hasDropped("all")
	})
}
