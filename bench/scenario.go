package main

import (
	"fmt"
	"regexp"
	"slices"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

const (
	bucketName  = "data"
	filesPerDir = 200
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

// access is the protocol and the kind of bucket.
type access int

const (
	overHTTP access = iota
	overGRPC
	zonalOverGRPC
)

// scenario is a data set, the way to mount it, and the steps to time on that mount.
type scenario struct {
	files             int // With 0, there is a single file and no directory.
	size              int64
	flat              bool // All files are in one directory, and their names look like hashes.
	noCache, writable bool
	access
	cisternFlags []string // These flags turn on features that the other programs do not have.
	steps        []step
}

var scenarios = []scenario{
	{files: 1000, size: 32 << 10, steps: []step{
		{"Small files: first epoch", shuffled8, cold},
		{"Small files: later epoch", shuffled2, warm},
		{"Small files: later epoch, read by Python", python, warm},
		{"Small files: later epoch, mount's page cache dropped", shuffled2, onDisk},
		{"Small files: later epoch, all page caches dropped", shuffled8, onDevice},
		{"Small files: epoch after a remount", shuffled8, remounted},
	}},
	{files: 1000, size: 32 << 10, cisternFlags: []string{"--file-cache-prefetch=dataset"}, steps: []step{
		{"Small files: first epoch, with data set prefetch", shuffled8, cold},
	}},
	{files: 1000, size: 32 << 10, writable: true, steps: []step{
		{"Small files: first epoch with no listing, writable mount", manifest, cold},
		{"Small files: later epoch, writable mount", shuffled2, warm},
	}},
	{files: 100, size: 32 << 10, steps: []step{
		{"Small files: first read of 100 in order", inOrder, cold},
	}},
	{size: 1 << 30, writable: true, steps: []step{
		{"Model: first read, writable mount", readWhole, cold},
		{"Model: later read, writable mount", readWhole, onDisk},
		{"Model: read after a remount, writable mount", readWhole, remounted},
	}},
	{size: 1 << 30, steps: []step{
		{"Model: first mmap", touchPages, cold},
		{"Model: later mmap", touchPages, onDisk},
	}},
	{files: 4, size: 256 << 20, steps: []step{
		{"Sharded model: first load", tensors, cold},
	}},
	{files: 4, size: 256 << 20, cisternFlags: []string{"--profile=aiml-serving"}, steps: []step{
		{"Sharded model: first load, with the serving profile", tensors, cold},
	}},
	{files: 64, size: 16 << 20, writable: true, steps: []step{
		{"64 large files at once: first read, writable mount", shuffled64, cold},
	}},
	{size: 4 << 30, steps: []step{
		{"Random reads: first time", readRanges, cold},
	}},
	{size: 1 << 30, noCache: true, steps: []step{
		{"Model: read with no file cache", readWhole, cold},
	}},
	{files: 10_000, noCache: true, steps: []step{
		{"Listing: 10,000 files with attributes, first time", statAll, cold},
		{"Listing: 10,000 files with attributes, again", statAll, warm},
	}},
	{files: 100_000, flat: true, noCache: true, steps: []step{
		{"Listing: 100,000 names in one directory", listNames, cold},
	}},
	{files: 1, noCache: true, writable: true, steps: []step{
		{"Writing: one large file", writeBig, cold},
		{"Writing: one large file that is sized first and renamed while open", writeRenamed, cold},
		{"Writing: 50 small files", writeSmall, cold},
	}},
	{size: 256 << 20, noCache: true, writable: true, steps: []step{
		{"Copying a large file within the mount", copyFile, cold},
	}},
	{size: 1 << 30, writable: true, access: overGRPC, steps: []step{
		{"Model: first read, writable mount, gRPC", readWhole, cold},
	}},
	{size: 1 << 30, noCache: true, access: overGRPC, steps: []step{
		{"Model: read with no file cache, gRPC", readWhole, cold},
	}},
	{files: 1000, size: 32 << 10, access: overGRPC, steps: []step{
		{"Small files: first epoch, gRPC", shuffled8, cold},
	}},
	{size: 4 << 30, access: overGRPC, steps: []step{
		{"Random reads: first time, gRPC", readRanges, cold},
	}},
	{size: 4 << 30, access: zonalOverGRPC, steps: []step{
		{"Random reads: first time, zonal bucket", readRanges, cold},
	}},
	{files: 1, noCache: true, writable: true, access: zonalOverGRPC, steps: []step{
		{"Appends with fsync, zonal bucket", appendLog, cold},
	}},
}

func (s scenario) large() bool { return s.size >= 16<<20 }

func (s scenario) matches(pattern *regexp.Regexp) bool {
	return slices.ContainsFunc(s.steps, func(st step) bool { return pattern.MatchString(st.name) })
}

func (s scenario) scaled(by float64) scenario {
	if s.files == 0 {
		s.size = int64(float64(s.size) * by)
	} else {
		s.files = max(int(float64(s.files)*by), 1)
	}
	return s
}

// top is the file or directory that the loads are given. It is named like model weights, because a writable
// mount uses passthrough only for those.
const top = "set.gguf"

func (s scenario) fill(b *gcssim.Bucket) (objects []*gcssim.Object) {
	if s.files == 0 {
		return append(objects, b.PutSynthetic(top, s.size))
	}
	for i := range s.files {
		name := sampleName(i)
		if s.flat {
			name = fmt.Sprintf("%08x.jpg", uint32(i)*2654435761) // An odd multiplier never repeats a name.
		}
		objects = append(objects, b.PutSynthetic(top+"/"+name, s.size))
	}
	return objects
}

func sampleName(i int) string { return fmt.Sprintf("n%05d/sample_%08d.jpg", i/filesPerDir, i) }

// amount returns the bytes or entries that a load reports when it has done all of its work.
func (s scenario) amount(l load) int64 {
	switch l {
	case statAll:
		return int64(1 + s.files + (s.files+filesPerDir-1)/filesPerDir)
	case listNames:
		return int64(s.files)
	case readRanges:
		return rangeCount * rangeBytes
	case writeBig, writeRenamed:
		return bigWrite
	case writeSmall:
		return smallWrites * smallWrite
	case appendLog:
		return appends * appendBytes
	default:
		return s.size * int64(max(s.files, 1))
	}
}
