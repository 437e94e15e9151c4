package prefetch

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/meta/index"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func shards(when WholeFiles) setup {
	return setup{Options: Options{Siblings: true, WholeFiles: when, Fits: func(int64) bool { return true }}, disk: true, slots: 128}
}

func (w *world) putShards(names ...string) (files []file) {
	for _, name := range names {
		w.bucket.Store("d/"+name, make([]byte, minShardBytes))
	}
	for _, name := range names {
		found, err := w.root.Tree.Lookup(w.Context(), "d/", name)
		w.ok(err)
		files = append(files, file{"d/", found.Entry})
	}
	return files
}

func (w *world) opens(f file, wantWhole bool) {
	w.Helper()
	if got := w.WantsWhole(&f.Entry); got != wantWhole {
		w.Fatalf("%s is wanted whole: %v", f.Name, got)
	}
	w.Opened(f.dir, &f.Entry, Object(w.root.Content, f.dir, &f.Entry).Cached() == f.Size)
	synctest.Wait()
}

func (w *world) mostlyReads(f file) { w.MostlyRead(Object(w.root.Content, f.dir, &f.Entry)) }

func (w *world) fetched(want ...string) {
	w.Helper()
	if got := slices.Compact(w.downloads()); !slices.Equal(got, want) {
		w.Fatalf("fetched %q, want %q", got, want)
	}
}

// numbered returns the names that a pattern gives to the numbers from first to last.
func numbered(pattern string, first, last int) (names []string) {
	for i := first; i <= last; i++ {
		names = append(names, fmt.Sprintf(pattern, i))
	}
	return names
}

func TestWhichFilesAreWantedWhole(t *testing.T) {
	for _, c := range []struct {
		name            string
		size            int64
		weights, always bool
	}{
		{"model.gguf", minShardBytes, true, true},
		{"model.gguf", minShardBytes - 1, false, false},
		{"blob", minShardBytes, false, true},
		{"table.parquet", minShardBytes, false, false},
		{"train.log", minShardBytes, false, false},
	} {
		e := index.Entry{Name: c.name}
		e.Size = c.size
		for when, want := range map[WholeFiles]bool{Weights: c.weights, Always: c.always, Never: false} {
			if got := NewWatcher(t.Context(), Scope{}, Options{WholeFiles: when}).WantsWhole(&e); got != want {
				t.Errorf("%s of %d bytes, under choice %d: got %v", c.name, c.size, when, got)
			}
		}
	}
}

func TestEachOpenedShardOfWeightsPaysForOneMore(t *testing.T) {
	inWorld(t, shards(Weights), func(w *world) {
		files := w.putShards(numbered("m-%d-of-7.safetensors", 1, 7)...)
		w.opens(files[0], true)
		w.fetched(numbered("d/m-%d-of-7.safetensors", 1, 2)...)
		w.opens(files[1], true)
		w.fetched(numbered("d/m-%d-of-7.safetensors", 3, 4)...)
		w.opens(files[0], true) // as another rank does
		w.opens(files[1], true)
		w.mostlyReads(files[0])
		w.fetched()
		w.opens(files[2], true)
		w.fetched(numbered("d/m-%d-of-7.safetensors", 5, 6)...)
	})
}

func TestReadAtTheStartOfWeightsCountsAsTheirOpen(t *testing.T) {
	inWorld(t, shards(Weights), func(w *world) {
		files := w.putShards(numbered("m-%d-of-3.safetensors", 1, 3)...)
		w.readPart(files[0], 0, 8)
		w.fetched(numbered("d/m-%d-of-3.safetensors", 1, 2)...)
	})
}

func TestOtherShardsPayOnceTheyAreHalfReadOrWerePrefetched(t *testing.T) {
	inWorld(t, shards(Weights), func(w *world) {
		files := w.putShards(numbered("t-%d-of-5.tar", 0, 4)...)
		w.opens(files[0], false)
		w.fetched()
		w.mostlyReads(files[0])
		w.fetched(numbered("d/t-%d-of-5.tar", 0, 1)...)
		w.opens(files[1], false)
		w.fetched(numbered("d/t-%d-of-5.tar", 2, 3)...)
	})
}

func TestOneCheckpointOrEveryOtherShardBringsInNoNeighbour(t *testing.T) {
	for _, when := range []WholeFiles{Weights, Always} {
		inWorld(t, shards(when), func(w *world) {
			files := w.putShards(numbered("step%d.pt", 1, 6)...)
			for i := 0; i < len(files); i += 2 {
				w.opens(files[i], true)
			}
			w.fetched()
		})
	}
}

func TestAlwaysLoadsAllTheShardsThatFit(t *testing.T) {
	s := shards(Always)
	s.Fits = func(bytes int64) bool { return bytes < 11*minShardBytes }
	inWorld(t, s, func(w *world) {
		files := w.putShards(numbered("m-%d-of-7", 1, 7)...)
		w.opens(files[0], true)
		w.fetched(numbered("d/m-%d-of-7", 1, 5)...)
	})
}

func TestNextShardIsRequestedBeforeTheCurrentOneHasArrived(t *testing.T) {
	inWorld(t, shards(Weights), func(w *world) {
		files := w.putShards(numbered("m-%d-of-2.gguf", 1, 2)...)
		w.onlyServe(nil, buckettest.Fate{Before: time.Second})
		w.opens(files[0], true)
		w.fetched(numbered("d/m-%d-of-2.gguf", 1, 2)...)
	})
}
