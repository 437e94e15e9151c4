package main

import (
	"path/filepath"
	"slices"
	"testing"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

func TestWasteCaseCountsTheBytesOfItsParts(t *testing.T) {
	_, dir := downloaded(t, scenario{dataset: dataset{parquet, 6, 100 << 10}})
	for _, c := range []struct {
		wasteCase
		want int64
	}{
		{wasteCase{name: "whole files", choose: atRandom(4), readers: 2, parts: wholeFile}, 400 << 10},
		{wasteCase{name: "both ends", choose: everyNth(3), readers: 1, parts: slices.Concat(header, footer)}, 2 * (68 << 10)},
		{wasteCase{name: "no file", choose: first(0), readers: 1}, 0},
	} {
		if got, err := c.run(filepath.Join(dir, "set")); err != nil || got != c.want {
			t.Errorf("%s: read %d bytes, %v; want %d", c.name, got, err, c.want)
		}
	}
}

func TestWasteRatio(t *testing.T) {
	for _, c := range []struct {
		read, downloaded int64
		want             string
	}{{100, 204, "2.04"}, {4096, 64 << 20, "16000"}, {0, 0, ""}} {
		if got := (waste{c.read, gcssim.Stats{Downloaded: c.downloaded}}).ratio(); got != c.want {
			t.Errorf("%d bytes for %d give %q, want %q", c.downloaded, c.read, got, c.want)
		}
	}
}
