package prefetch

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/meta/index"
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
	if got := w.WantsWhole(f.dir, &f.Entry, func() bool { return false }); got != wantWhole {
		w.Fatalf("%s is wanted whole: %v", f.Name, got)
	}
	synctest.Wait()
}

func (w *world) mostlyReads(f file) { w.MostlyRead(Object(w.root.Content, f.dir, &f.Entry)) }

func (w *world) fetched(want ...string) {
	w.Helper()
	if got := slices.Compact(w.downloads()); !slices.Equal(got, want) {
		w.Fatalf("fetched %q, want %q", got, want)
	}
}

func TestReadShardOfAModelBringsInTheNext(t *testing.T) {
	inWorld(t, shards(OnEvidence), func(w *world) {
		files := w.putShards("m-1-of-4.st", "m-2-of-4.st", "m-3-of-4.st", "m-4-of-4.st", "other.bin")
		w.opens(files[0], false)
		w.fetched()
		w.mostlyReads(files[0])
		w.fetched("d/m-1-of-4.st", "d/m-2-of-4.st", "d/m-3-of-4.st")
		w.opens(files[1], true)
		w.fetched("d/m-4-of-4.st")
		w.opens(files[4], false)
	})
}

func TestOneCheckpointOrEveryOtherShardBringsInNoNeighbour(t *testing.T) {
	inWorld(t, shards(OnEvidence), func(w *world) {
		files := w.putShards("s1", "s2", "s3", "s4", "s5")
		w.mostlyReads(files[0])
		w.opens(files[2], true)
		w.opens(files[4], true)
		w.fetched()
	})
}

func TestTrustInASetRunsOut(t *testing.T) {
	inWorld(t, shards(OnEvidence), func(w *world) {
		files := w.putShards("s1", "s3", "s5", "s7", "s9")
		w.mostlyReads(files[0])
		for i, f := range files[1:] {
			w.opens(f, i < trustPerProof)
		}
	})
}

func TestServingLoadsAtOpenButNotForAPeek(t *testing.T) {
	inWorld(t, shards(Always), func(w *world) {
		files := w.putShards("s1", "s2", "t1.parquet", "t2.parquet")
		if w.WantsWhole("d/", &files[0].Entry, func() bool { return true }) {
			t.Error("head would wait for the whole file")
		}
		w.opens(files[2], false)
		w.opens(file{"d/", index.Entry{Name: "small"}}, false)
		w.fetched()
		w.opens(files[0], true)
		w.fetched("d/s1", "d/s2")
	})
}

func TestAListBoundsWhatIsLoadedOfADataSet(t *testing.T) {
	var wanted []file
	s := datasets
	var source *content.Bucket
	s.Wanted = func(_ context.Context, visit func(*content.Object) error) (err error) {
		for i := 0; i < len(wanted) && err == nil; i++ {
			err = visit(Object(source, wanted[i].dir, &wanted[i].Entry))
		}
		return err
	}
	inWorld(t, s, func(w *world) {
		source, wanted = w.root.Content, w.fill("d/", 100, fileSize)[:2*datasetReads]
		w.read(wanted[0])
		w.downloaded(wanted...)
		w.read(wanted...)
		w.downloaded()
	})
}
