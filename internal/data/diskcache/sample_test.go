package diskcache

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"flag"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/data/privatedir"
)

var writeSample = flag.Bool("write-sample", false, "store a sample of a new format version in testdata")

func sampleItem(identity string, size int, hasCRC bool) item {
	data := make([]byte, size)
	for i := range data {
		data[i] = identity[0] + byte(i/BlockSize)
	}
	if !hasCRC {
		return item{NewKey(identity, int64(size), 0, ByBlock), data}
	}
	return item{NewKey(identity, int64(size), checksum.Of(data), ByStoreSum), data}
}

// sample is what testdata holds: each item's blocks from first to end.
var sample = []struct {
	item
	first, end int64
}{
	{sampleItem("small", 1000, true), 0, 1},
	{sampleItem("whole", largeSize, true), 0, largeBlocks},
	{sampleItem("partial", largeSize, true), 3, largeBlocks},
	{sampleItem("in segments", segmentSize+BlockSize+1, false), segmentBlocks + 1, segmentBlocks + 2},
}

// Every later release must pass this test with the sample as it is.
func TestOpensVersion1(t *testing.T) {
	if *writeSample {
		storeSample(t, filepath.Join("testdata", formatDir+".tar.gz"))
	}
	dir := t.TempDir()
	root := privatedir.Path(dir, "v1")
	unpack(t, "testdata/v1.tar.gz", root)
	raw, err := os.ReadFile(filepath.Join(root, "ledger"))
	check(t, err)
	if b, ok := decodeTotals(raw); !ok || b.used() < largeSize {
		t.Errorf("the ledger reads as %+v, %v", b, ok)
	}
	report, err := Verify(t.Context(), dir)
	check(t, err)
	wantEqual(t, "report", report, Report{Entries: 4, Partial: 2, Bytes: report.Bytes})
	c := start(t, Options{Dir: dir, Limit: roomy})
	for _, s := range sample {
		wantHits(t, c, s.item, s.end-s.first)
	}
	mustStore(t, c, sample[2].item)
	wantCached(t, c, sample[2].item)
}

func storeSample(t *testing.T, path string) {
	c := startRoomy(t)
	mustStore(t, c, sample[0].item, sample[1].item)
	for _, s := range sample[2:] {
		check(t, storeBlocks(c.Object(s.Key), s.item, s.first, s.end))
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644) // a stored sample never changes
	check(t, err)
	zipped := gzip.NewWriter(file)
	archive := tar.NewWriter(zipped)
	check(t, errors.Join(archive.AddFS(os.DirFS(c.root())), archive.Close(), zipped.Close(), file.Close()))
}

func unpack(t *testing.T, path, dir string) {
	raw, err := os.ReadFile(path)
	check(t, err)
	unzipped, err := gzip.NewReader(bytes.NewReader(raw))
	check(t, err)
	for archive := tar.NewReader(unzipped); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return
		}
		check(t, err)
		if header.Typeflag == tar.TypeReg {
			target := filepath.Join(dir, header.Name)
			data, err := io.ReadAll(archive)
			check(t, errors.Join(err, os.MkdirAll(filepath.Dir(target), 0o700), os.WriteFile(target, data, 0o600)))
		}
	}
}
