package main

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
)

// downloaded returns a trial, and a directory with a copy of its files.
func downloaded(t *testing.T, s scenario) (*trial, string) {
	t.Helper()
	service, err := startService(s.network)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(service.Close)
	tr, dir := &trial{scenario: s, service: service, objects: s.fill(service.bucket)}, t.TempDir()
	if err := tr.download(dir); err != nil {
		t.Fatal(err)
	}
	return tr, dir
}

func TestDownloadCopiesEveryByteOnce(t *testing.T) {
	for _, n := range []network{overHTTP, overTLS, wideHTTP} {
		tr, dir := downloaded(t, scenario{dataset: dataset{shards, 2, 4<<20 + 512}, network: n})
		for _, o := range tr.objects {
			got, err := os.ReadFile(filepath.Join(dir, o.Name))
			if err != nil || !bytes.Equal(got, o.Bytes()) || !bytes.HasPrefix(got, safetensorsHeader(o.Size)) {
				t.Errorf("on network %d, the copy of %s is wrong: %v", n, o.Name, err)
			}
		}
		if got := tr.service.Take().Downloaded; got != tr.bytes() {
			t.Errorf("on network %d, %d bytes were sent, want %d", n, got, tr.bytes())
		}
	}
}

func TestLoadsCoverTheAmountThatIsExpectedOfThem(t *testing.T) {
	for d, ls := range map[dataset][]load{
		{shards, 2, 12 << 20}:  {tensors, bufferedPieces, readRanges},
		{oneModel, 1, 1 << 20}: {inOrder, copyFile},
		{samples, 201, 100}:    {shuffled8, manifest, statAll},
		{hashed, 3, 1}:         {listNames, writeBig, writeRenamed, writeSmall},
	} {
		tr, dir := downloaded(t, scenario{dataset: d, written: 2 << 20})
		for _, l := range ls {
			if got := loads[l](job{path: filepath.Join(dir, d.top()), files: d.files, written: int(tr.written)}); got != tr.amount(l) {
				t.Errorf("%s covered %d, want %d", l, got, tr.amount(l))
			}
		}
	}
}
