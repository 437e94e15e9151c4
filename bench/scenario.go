package main

import (
	"regexp"
	"slices"
)

// state is what the caches hold when a step begins.
type state int

const (
	cold      state = iota // All caches are empty.
	warm                   // The caches hold whatever earlier steps left.
	onDisk                 // The file cache has the data, but the mount's page cache does not.
	onDevice               // The file cache has the data, and no page cache does.
	remounted              // A new process uses the same cache directory.
)

// step is one timed workload, and one row of the results. The steps of a scenario run in order on one mount.
type step struct {
	name string // The name labels the row in the table and the chart.
	load
	state
}

// repeatable reports whether the step leaves the caches as it needs them.
func (st step) repeatable() bool { return st.state != cold && st.state != remounted }

// scenario is a data set, the way to mount it, and the steps to time on that mount.
type scenario struct {
	dataset
	network
	written           int64 // This is the size of a large file that a step writes.
	noCache, writable bool
	cisternFlags      []string // These flags turn on features that the other programs do not have.
	steps             []step
}

var (
	smallFiles   = dataset{samples, 1000, 32 << 10}
	model        = dataset{oneModel, 1, 1 << 30}
	shardedModel = dataset{shards, 4, 256 << 20}
	hugeTable    = dataset{parquet, 1, 4 << 30}
	// outputDir holds one empty file, which makes the directory exist.
	outputDir = dataset{hashed, 1, 0}
)

var scenarios = []scenario{
	{dataset: smallFiles, steps: []step{
		{"Small files: first epoch", shuffled8, cold},
		{"Small files: later epoch", shuffled2, warm},
		{"Small files: later epoch, read by Python", python, warm},
		{"Small files: later epoch, mount's page cache dropped", shuffled2, onDisk},
		{"Small files: later epoch, all page caches dropped", shuffled8, onDevice},
		{"Small files: epoch after a remount", shuffled8, remounted},
	}},
	{dataset: smallFiles, cisternFlags: []string{"--file-cache-prefetch=dataset"}, steps: []step{
		{"Small files: first epoch, with data set prefetch", shuffled8, cold},
	}},
	{dataset: smallFiles, writable: true, steps: []step{
		{"Small files: first epoch with no listing, writable mount", manifest, cold},
		{"Small files: later epoch, writable mount", shuffled2, warm},
	}},
	{dataset: dataset{samples, 100, 32 << 10}, steps: []step{
		{"Small files: first read of 100 in order", inOrder, cold},
	}},
	{dataset: model, writable: true, steps: []step{
		{"Model: first read, writable mount", inOrder, cold},
		{"Model: later read, writable mount", inOrder, onDisk},
		{"Model: read after a remount, writable mount", inOrder, remounted},
	}},
	{dataset: model, noCache: true, steps: []step{
		{"Model: read with no file cache", inOrder, cold},
	}},
	{dataset: model, network: overGRPC, writable: true, steps: []step{
		{"Model: first read, writable mount, gRPC", inOrder, cold},
	}},
	{dataset: shardedModel, steps: []step{
		{"Sharded model: first load", tensors, cold},
		{"Sharded model: later load", tensors, onDisk},
	}},
	{dataset: shardedModel, network: overTLS, steps: []step{
		{"Sharded model: first load, TLS", tensors, cold},
	}},
	{dataset: shardedModel, network: wideHTTP, steps: []step{
		{"Sharded model: first load, wide network", tensors, cold},
	}},
	{dataset: shardedModel, steps: []step{
		{"Sharded model: first load, parallel O_DIRECT reads", directPieces, cold},
	}},
	{dataset: dataset{samples, 64, 16 << 20}, writable: true, steps: []step{
		{"64 large files at once: first read, writable mount", shuffled64, cold},
	}},
	{dataset: hugeTable, steps: []step{
		{"Random reads: first time", readRanges, cold},
	}},
	{dataset: hugeTable, network: zonalOverGRPC, steps: []step{
		{"Random reads: first time, zonal bucket", readRanges, cold},
	}},
	{dataset: dataset{samples, 10_000, 0}, noCache: true, steps: []step{
		{"Listing: 10,000 files with attributes, first time", statAll, cold},
		{"Listing: 10,000 files with attributes, again", statAll, warm},
	}},
	{dataset: dataset{hashed, 100_000, 0}, noCache: true, steps: []step{
		{"Listing: 100,000 names in one directory", listNames, cold},
	}},
	{dataset: outputDir, written: 512 << 20, noCache: true, writable: true, steps: []step{
		{"Writing: one large file", writeBig, cold},
		{"Writing: one large file that is sized first and renamed while open", writeRenamed, cold},
		{"Writing: 50 small files", writeSmall, cold},
	}},
	{dataset: dataset{oneModel, 1, 256 << 20}, noCache: true, writable: true, steps: []step{
		{"Copying a large file within the mount", copyFile, cold},
	}},
	{dataset: outputDir, network: zonalOverGRPC, noCache: true, writable: true, steps: []step{
		{"Appends with fsync, zonal bucket", appendLog, cold},
	}},
}

// readsLargeFiles reports whether the first step reads files that are worth several streams each.
func (s scenario) readsLargeFiles() bool {
	large := s.size >= 16<<20 || s.layout == oneModel || s.layout == shards
	return large && !s.steps[0].writes()
}

// selected returns the scenarios that have a matching row, each up to its last such row. The rows before that one fill the caches.
func selected(all []scenario, pattern *regexp.Regexp) (chosen []scenario) {
	for _, s := range all {
		for i, st := range slices.Backward(s.steps) {
			if pattern.MatchString(st.name) {
				s.steps = s.steps[:i+1]
				chosen = append(chosen, s)
				break
			}
		}
	}
	return chosen
}

func (s scenario) scaled(by float64) scenario {
	s.dataset = s.dataset.scaled(by)
	if s.written > 0 {
		s.written = scaledSize(s.written, by)
	}
	return s
}

// amount returns the bytes or entries that a load reports when it has done all of its work.
func (s scenario) amount(l load) int64 {
	switch l {
	case statAll:
		return int64(1 + s.files + (s.files+filesPerDir-1)/filesPerDir)
	case listNames:
		return int64(s.files)
	case readRanges:
		return rangeCount * rangeBytes
	case writeBig, writeRenamed, torchSave, safetensorsSave:
		return s.written
	case writeSmall:
		return smallWrites * smallWrite
	case appendLog:
		return appends * appendBytes
	case torchLoad:
		return s.bytes() - int64(s.files)*headerBytes
	default:
		return s.bytes()
	}
}
