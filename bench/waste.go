package main

import (
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// wasteCase is a workload that no prefetch rule was designed for. It lists its data, and reads some parts of some files.
type wasteCase struct {
	name    string
	data    []dataset
	choose  choice
	readers int
	parts   []part
}

// choice returns the files to read, in order. It is given all files, sorted by name.
type choice func(files []string) []string

func first(n int) choice { return func(files []string) []string { return files[:n] } }

func everyNth(n int) choice {
	return func(files []string) (chosen []string) {
		for group := range slices.Chunk(files, n) {
			chosen = append(chosen, group[n-1])
		}
		return chosen
	}
}

// atRandom makes the same choice in each run.
func atRandom(n int) choice {
	return func(files []string) (chosen []string) {
		for _, i := range rand.New(rand.NewPCG(1, 2)).Perm(len(files))[:n] {
			chosen = append(chosen, files[i])
		}
		return chosen
	}
}

// part is a range of a file. A negative offset counts from the file's end.
type part struct{ offset, length int64 }

var (
	wholeFile = []part{{0, 1 << 40}}
	header    = []part{{0, 8}, {8, headerBytes - 8}}
	footer    = []part{{-64 << 10, 64 << 10}}

	sampleSet  = []dataset{{samples, 800, 32 << 10}}
	largeTree  = []dataset{{samples, 10_000, 32 << 10}}
	labelled   = []dataset{{samples, 200, 512 << 10}, {labels, 200, 4 << 10}}
	weights    = []dataset{{shards, 8, 64 << 20}}
	archiveSet = []dataset{{archives, 32, 16 << 20}}
	tableParts = []dataset{{parquet, 16, 32 << 20}}
)

var wasteCases = []wasteCase{
	{"Small files: one rank's eighth, shuffled", sampleSet, atRandom(100), 8, wholeFile},
	{"Small files: half of them, shuffled", sampleSet, atRandom(400), 8, wholeFile},
	{"Small files: every other one, in order", sampleSet, everyNth(2), 4, wholeFile},
	{"Small files: the first 50, in order", sampleSet, first(50), 1, wholeFile},
	{"Small files: 20 at random, of 10,000", largeTree, atRandom(20), 1, wholeFile},
	{"Small files: only the labels beside larger images", labelled, everyNth(2), 4, wholeFile},
	{"Small files: only a listing", sampleSet, first(0), 1, nil},
	{"Weights: the header of one shard", weights, first(1), 1, header},
	{"Weights: the header of every shard", weights, everyNth(1), 1, header},
	{"Weights: one shard of 8", weights, first(1), 1, wholeFile},
	{"Weights: one rank's eighth of every shard", weights, everyNth(1), 1, slices.Concat(header, []part{{24 << 20, 8 << 20}})},
	{"Archives: every 8th of 32", archiveSet, everyNth(8), 1, wholeFile},
	{"Archives: the first 3 of 32", archiveSet, first(3), 1, wholeFile},
	{"Archives: the first 512 bytes of each", archiveSet, everyNth(1), 1, []part{{0, 512}}},
	{"Parquet: the footer of each file", tableParts, everyNth(1), 4, footer},
	{"Parquet: the footer and one column of each file", tableParts, everyNth(1), 4, slices.Concat(footer, []part{{8 << 20, 2 << 20}})},
}

var noPrefetch = []string{"--file-cache-prefetch=off", "--enable-metadata-prefetch=false"}

// waste is what a workload read, and the traffic that this caused.
type waste struct {
	read int64
	gcssim.Stats
}

func (w waste) ratio() string {
	if w.read == 0 {
		return ""
	}
	ratio := float64(w.Downloaded) / float64(w.read)
	if ratio < 10 {
		return hundredths(ratio)
	}
	return rounded(ratio)
}

// printWaste prints each workload's traffic with and without prefetching.
func printWaste(w io.Writer, cases []wasteCase) error {
	printHeader(w, "Workload", "MiB read", "MiB downloaded", "Downloaded ÷ read", "The same, prefetch off", "Requests", "Requests, prefetch off")
	for _, c := range cases {
		on, err := c.measure(nil)
		if err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
		off, err := c.measure(noPrefetch)
		if err != nil {
			return fmt.Errorf("%s, with prefetch off: %w", c.name, err)
		}
		printCells(w, c.name, inMiB(on.read), inMiB(on.Downloaded), on.ratio(), off.ratio(), strconv.Itoa(on.Requests()), strconv.Itoa(off.Requests()))
	}
	return nil
}

func inMiB(bytes int64) string {
	mib := float64(bytes) / (1 << 20)
	if mib < 1 {
		return rounded(mib)
	}
	return strconv.FormatFloat(mib, 'f', 1, 64)
}

// measure runs the workload on a new mount, and waits until that has stopped downloading.
func (c wasteCase) measure(flags []string) (waste, error) {
	service, err := startService(overHTTP)
	if err != nil {
		return waste{}, err
	}
	defer service.Close()
	for _, d := range c.data {
		d.fill(service.bucket)
	}
	scratch, err := os.MkdirTemp("", "cistern-bench")
	if err != nil {
		return waste{}, err
	}
	defer os.RemoveAll(scratch)
	m, err := contender{program: cistern}.mount(scenario{cisternFlags: flags}, service, options{}, filepath.Join(scratch, "mnt"))
	if err != nil {
		return waste{}, err
	}
	defer m.Close()
	service.Take()
	read, err := c.run(m.Path(c.data[0].top()))
	return waste{read, service.Settle()}, err
}

// run returns the number of bytes that it read.
func (c wasteCase) run(dir string) (int64, error) {
	var total atomic.Int64
	var reading errgroup.Group
	reading.SetLimit(c.readers)
	for _, path := range c.choose(walk(dir)) {
		reading.Go(func() error {
			n, err := readParts(path, c.parts)
			total.Add(n)
			return err
		})
	}
	err := reading.Wait()
	return total.Load(), err
}

func readParts(path string, parts []part) (total int64, err error) {
	file, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return 0, err
	}
	for _, p := range parts {
		if p.offset < 0 {
			p.offset += info.Size()
		}
		n, err := io.Copy(io.Discard, io.NewSectionReader(file, p.offset, p.length))
		if err != nil {
			return 0, err
		}
		total += n
	}
	return total, nil
}
