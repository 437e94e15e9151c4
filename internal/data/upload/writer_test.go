package upload

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// reach returns a file in a state, and its content.
func (w *world) reach(s state) (*testFile, []byte) {
	w.Helper()
	f, content := w.edit(w.bucket.Store("f", noise(0, 10))), noise(0, 10)
	switch s {
	case dirty:
		content = noise(0, 20)
	case streamOnly:
		w.spooler.opts.MaxBytes, content = 2*mib, noise(0, 3*mib)
	case failed:
		f.Lose(io.ErrShortWrite)
	case closed:
		f.close()
	case clean:
	}
	f.append(content[10:])
	f.isIn(s)
	return f, content
}

func neverFails(call func(*testFile)) func(*testFile) error {
	return func(f *testFile) error {
		call(f)
		return nil
	}
}

func TestEveryTransition(t *testing.T) {
	calls := map[string]func(*testFile) error{
		"append":    func(f *testFile) error { return f.tryAppend([]byte("x")) },
		"overwrite": func(f *testFile) error { return f.WriteAt(f.world.Context(), []byte("x"), 1) },
		"empty":     func(f *testFile) error { return f.Truncate(f.world.Context(), 0) },
		"commit":    (*testFile).commit,
		"conflict": func(f *testFile) error {
			f.world.bucket.Store("f", nil)
			return f.commit()
		},
		"overflow": func(f *testFile) error {
			f.spooler.opts.MaxBytes = 2 * mib
			return f.tryAppend(noise(0, 3*mib))
		},
		"lose":  neverFails(func(f *testFile) { f.Lose(io.ErrShortWrite) }),
		"close": neverFails((*testFile).close),
	}
	type outcome struct {
		state state
		err   error
	}
	wasLost, wasClosed := outcome{failed, io.ErrShortWrite}, outcome{closed, ErrClosed}
	for from, outcomes := range map[state]map[string]outcome{
		clean: {
			"append": {dirty, nil}, "overwrite": {dirty, nil}, "empty": {dirty, nil}, "commit": {clean, nil}, "conflict": {clean, nil},
			"overflow": {streamOnly, nil}, "lose": {failed, nil}, "close": {closed, nil},
		},
		dirty: {
			"append": {dirty, nil}, "overwrite": {dirty, nil}, "empty": {dirty, nil}, "commit": {clean, nil}, "conflict": {dirty, bucket.ErrPrecondition},
			"overflow": {streamOnly, nil}, "lose": {failed, nil}, "close": {closed, nil},
		},
		streamOnly: {
			"append": {streamOnly, nil}, "overwrite": {failed, ErrNoSpace}, "empty": {dirty, nil}, "commit": {clean, nil},
			"conflict": {failed, bucket.ErrPrecondition}, "overflow": {streamOnly, nil}, "lose": {failed, nil}, "close": {closed, nil},
		},
		failed: {"append": wasLost, "empty": wasLost, "commit": wasLost, "lose": {failed, nil}, "close": {failed, nil}},
		closed: {"append": wasClosed, "empty": wasClosed, "commit": wasClosed, "lose": {closed, nil}, "close": {closed, nil}},
	} {
		for call, want := range outcomes {
			inSubWorld(t, fmt.Sprintf("%s in state %d", call, from), func(w *world) {
				f, _ := w.reach(from)
				w.fails(calls[call](f), want.err)
				f.isIn(want.state)
				if f.Dirty() != (want.state != clean && want.state != closed) || f.Movable() != (want.state != streamOnly) {
					w.Errorf("dirty: %v, movable: %v", f.Dirty(), f.Movable())
				}
				f.close()
				if w.spooler.Bytes() != 0 || w.spoolFiles() != 0 {
					w.Errorf("%d bytes in %d spool files are left", w.spooler.Bytes(), w.spoolFiles())
				}
			})
		}
	}
}

func TestRandomChangesUnderFaultsMatchAModel(t *testing.T) {
	for seed := range uint64(16) {
		inSubWorld(t, fmt.Sprint("seed ", seed), func(w *world) {
			random := rand.New(rand.NewPCG(seed, 0))
			model := bytes.Clone(noise(0, []int{0, 5000, 70_000, minAppend}[seed%4]))
			f := w.edit(w.bucket.Store("f", model))
			resize := func(size int) { model = append(model, make([]byte, max(size-len(model), 0))...)[:size] }
			for step := range 30 {
				near := max(len(model)+100-random.IntN(3000), 0)
				off := []int{len(model), len(model), len(model), near, random.IntN(len(model) + 1)}[random.IntN(5)]
				switch random.IntN(8) {
				case 0:
					w.ok(f.Truncate(w.Context(), int64(off)))
					resize(off)
				case 1:
					f.reads(model)
				case 2, 3:
					w.next(1, []buckettest.Fate{{}, outage, lostReply, damaged}[random.IntN(4)], writes[random.IntN(3)])
					err := f.commit()
					w.bucket.SetRule(nil)
					if errors.Is(err, bucket.ErrUnavailable) {
						err = f.commit()
					}
					w.ok(err)
					w.holds("f", model)
				default:
					data := noise(step, 1+random.IntN(2000))
					w.next(random.IntN(2), damaged, buckettest.Read)
					w.ok(f.WriteAt(w.Context(), data, int64(off)))
					w.bucket.SetRule(nil)
					resize(max(len(model), off+len(data)))
					copy(model[off:], data)
				}
			}
			w.ok(f.commit())
			w.holds("f", model)
			w.holdsOnly("f")
		})
	}
}

func TestWritesOutsideAnObjectsBoundsChangeNothing(t *testing.T) {
	inWorld(t, func(w *world) {
		f, content := w.reach(clean)
		w.fails(f.WriteAt(w.Context(), []byte("x"), bucket.MaxObjectBytes), ErrTooLarge)
		w.fails(f.Truncate(w.Context(), bucket.MaxObjectBytes+1), ErrTooLarge)
		w.ok(f.WriteAt(w.Context(), nil, 1000))
		f.isIn(clean)
		f.reads(content)
	})
}

func TestFileLargerThanTheSpoolIsStreamedThroughIt(t *testing.T) {
	for name, base := range map[string]int{"new": 0, "appended": minAppend} {
		inSubWorld(t, name, func(w *world) {
			w.spooler.opts.MaxBytes = 2 * mib
			f := w.edit(w.bucket.Store("f", noise(0, base)))
			for f.Size() < 8*mib {
				f.append(noise(int(f.Size()), mib))
				if used := w.spooler.Bytes(); used > 2*mib {
					w.Fatalf("the spool has %d bytes", used)
				}
			}
			_, err := f.ReadAt(w.Context(), make([]byte, 1), int64(base))
			w.fails(err, ErrNoSpace)
			w.ok(f.commit())
			w.holds("f", noise(0, 8*mib))
			f.reads(noise(0, 8*mib))
			if f.SelfContained() || f.Close() != nil {
				w.Error("a file with holes passes for the whole content")
			}
		})
	}
}

func TestSpoolLimitFailsAFileThatCannotBeStreamed(t *testing.T) {
	for name, prepare := range map[string]func(*world){
		"streaming is off": func(w *world) { w.spooler.opts.Streaming = false },
		"in an outage":     func(w *world) { w.always(outage, buckettest.StartUpload) },
		"refused":          func(w *world) { w.always(forbidden, buckettest.Send) },
	} {
		inSubWorld(t, name, func(w *world) {
			w.spooler.opts.MaxBytes = 2 * mib
			prepare(w)
			f := w.create("f", false)
			w.fails(f.tryAppend(noise(0, 3*mib)), ErrNoSpace)
			w.fails(f.commit(), ErrNoSpace)
			w.holdsOnly()
			w.create("g", false).append(noise(0, mib))
		})
	}
}

func TestSpoolLimitsItsFiles(t *testing.T) {
	inWorld(t, func(w *world) {
		var f *testFile
		for range w.spooler.opts.MaxFiles {
			f = w.create("f", false)
			f.append([]byte("x"))
		}
		w.fails(w.create("g", false).tryAppend([]byte("x")), ErrTooMany)
		f.close()
		w.create("g", false).append([]byte("x"))
	})
}

func TestFileThatLostAWriteIsNeverCommitted(t *testing.T) {
	for _, call := range []string{"spool-create", "spool-write", "spool-size"} {
		for cause, want := range map[error]error{unix.ENOSPC: ErrNoSpace, unix.EIO: ErrSpool} {
			inSubWorld(t, fmt.Sprint(call, " ", cause), func(w *world) {
				w.spooler.opts.Fail = func(failing string) error { return map[string]error{call: cause}[failing] }
				f := w.create("f", false)
				w.fails(errors.Join(f.tryAppend([]byte("text")), f.Truncate(w.Context(), 2)), want)
				w.fails(f.commit(), want)
				w.holdsOnly()
			})
		}
	}
}

func TestStreamOutlastsAnOutage(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.create("f", false)
		w.next(1, outage, buckettest.Send)
		f.append(noise(0, bucket.PartSize+2*mib))
		w.ok(f.commit())
		w.holds("f", noise(0, bucket.PartSize+2*mib))
		if started := buckettest.Count(w.bucket.Take(), buckettest.StartUpload); started != 1 {
			w.Errorf("%d uploads were started", started)
		}
	})
}

func TestStreamIsAbandonedWhenItNoLongerFitsTheFile(t *testing.T) {
	content := noise(0, bucket.PartSize+mib)
	inSubWorld(t, "rewritten", func(w *world) {
		f := w.create("f", false)
		f.append(content)
		w.ok(f.WriteAt(w.Context(), []byte("header"), 0))
		w.ok(f.commit())
		w.holds("f", slices.Concat([]byte("header"), content[6:]))
		synctest.Wait()
		if aborted := buckettest.Count(w.bucket.Take(), buckettest.Abort); aborted != 1 {
			w.Errorf("%d uploads were aborted", aborted)
		}
	})
	inSubWorld(t, "renamed", func(w *world) {
		f := w.create("f", false)
		f.append(content)
		f.setStored(bucket.Stored{Name: "g"})
		w.ok(f.commit())
		w.holds("g", content)
		w.holdsOnly("g")
	})
	inSubWorld(t, "unlinked", func(w *world) {
		f := w.create("f", false)
		f.append(content)
		f.setStored(bucket.Stored{})
		w.ok(f.commit())
		f.Rescue(io.EOF)
		f.reads(content)
		w.holdsOnly()
		if len(w.rescued()) > 0 {
			w.Error("a removed file was rescued")
		}
	})
}

func TestSpoolIsNotFreedUnderARename(t *testing.T) {
	inWorld(t, func(w *world) {
		w.spooler.opts.MaxBytes = 2 * mib
		f := w.create("f", false)
		w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
			if r.Method == buckettest.Send && r.Name == "f" {
				release, _ := f.KeepMovable()
				f.setStored(bucket.Stored{Name: "g"})
				release()
			}
			return buckettest.Fate{}
		})
		f.append(noise(0, 3*mib))
		if _, movable := f.KeepMovable(); movable {
			w.Error("a file whose start is only in the stream can be renamed")
		}
		w.ok(f.commit())
		w.holds("g", noise(0, 3*mib))
		w.holdsOnly("g")
	})
}

func TestCloseHandsOverOnlyCommittedContent(t *testing.T) {
	inWorld(t, func(w *world) {
		uncommitted, _ := w.reach(dirty)
		if uncommitted.Close() != nil {
			w.Error("uncommitted content was handed over")
		}
		f, content := w.reach(dirty)
		w.ok(f.commit())
		file := f.Close()
		defer file.Close()
		got, err := io.ReadAll(file)
		if err != nil || !bytes.Equal(got, content) {
			w.Errorf("got %q, %v", got, err)
		}
	})
}
