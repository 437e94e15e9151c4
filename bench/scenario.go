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
	cold      state = iota // nothing
	warm                   // whatever earlier steps left
	onDisk                 // the file cache has the data, but the mount's page cache does not
	onDevice               // the file cache has the data, and no page cache does
	remounted              // a new process on the same cache directory
)

// step is one timed load. The steps of a scenario run in order on one mount.
type step struct {
	name string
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

type scenario struct {
	files             int // 0 is one file, without a directory
	size              int64
	flat              bool // one directory, with names that are spread like hashes
	noCache, writable bool
	noSoftDelete      bool
	access
	cisternFlags []string // opt-in features that no peer has
	steps        []step
}

var scenarios = []scenario{
	{files: 1000, size: 32 << 10, steps: []step{
		{"epoch-first", shuffled8, cold}, {"epoch-again", shuffled2, warm}, {"epoch-python", python, warm},
		{"epoch-from-disk", shuffled2, onDisk}, {"epoch-from-device", shuffled8, onDevice}, {"epoch-remounted", shuffled8, remounted},
	}},
	{files: 1000, size: 32 << 10, cisternFlags: []string{"--file-cache-prefetch=dataset"}, steps: []step{{"epoch-prefetched", shuffled8, cold}}},
	{files: 1000, size: 32 << 10, writable: true, steps: []step{{"rw-manifest-first", manifest, cold}, {"rw-epoch-again", shuffled2, warm}}},
	{files: 100, size: 32 << 10, steps: []step{{"copy-tree", inOrder, cold}}},
	{size: 1 << 30, writable: true, steps: []step{
		{"rw-model-first", readWhole, cold}, {"rw-model-from-disk", readWhole, onDisk}, {"rw-model-remounted", readWhole, remounted},
	}},
	{size: 1 << 30, steps: []step{{"model-mmap-first", touchPages, cold}, {"model-mmap-from-disk", touchPages, onDisk}}},
	{files: 4, size: 256 << 20, steps: []step{{"tensors-first", tensors, cold}}},
	{files: 4, size: 256 << 20, cisternFlags: []string{"--profile=aiml-serving"}, steps: []step{{"serving-tensors-first", tensors, cold}}},
	{files: 64, size: 16 << 20, writable: true, steps: []step{{"readers-64-first", shuffled64, cold}}},
	{size: 4 << 30, steps: []step{{"ranges-first", readRanges, cold}}},
	{size: 1 << 30, noCache: true, steps: []step{{"stream-no-cache", readWhole, cold}}},
	{files: 10_000, noCache: true, steps: []step{{"ls-first", statAll, cold}, {"ls-again", statAll, warm}}},
	{files: 100_000, flat: true, noCache: true, steps: []step{{"ls-flat-first", listNames, cold}}},
	{files: 1, noCache: true, writable: true, steps: []step{{"write-big", writeBig, cold}, {"write-small", writeSmall, cold}}},
	{files: 1, noCache: true, writable: true, noSoftDelete: true, steps: []step{{"write-big-parallel", writeBig, cold}}},
	{size: 256 << 20, noCache: true, writable: true, steps: []step{{"copy-big", copyFile, cold}}},
	{size: 1 << 30, writable: true, access: overGRPC, steps: []step{{"grpc-model-first", readWhole, cold}}},
	{size: 1 << 30, noCache: true, access: overGRPC, steps: []step{{"grpc-stream-no-cache", readWhole, cold}}},
	{files: 1000, size: 32 << 10, access: overGRPC, steps: []step{{"grpc-epoch-first", shuffled8, cold}}},
	{size: 4 << 30, access: overGRPC, steps: []step{{"grpc-ranges-first", readRanges, cold}}},
	{size: 4 << 30, access: zonalOverGRPC, steps: []step{{"zonal-ranges-first", readRanges, cold}}},
	{files: 1, noCache: true, writable: true, access: zonalOverGRPC, steps: []step{{"zonal-appends", appendLog, cold}}},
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

// top is the file or directory that the loads are given. A writable mount passes a file through only if it is a model's.
const top = "set.gguf"

func (s scenario) fill(b *gcssim.Bucket) (objects []*gcssim.Object) {
	if s.files == 0 {
		return append(objects, b.PutSynthetic(top, s.size))
	}
	for i := range s.files {
		name := sampleName(i)
		if s.flat {
			name = fmt.Sprintf("%08x.jpg", uint32(i)*2654435761) // an odd multiplier gives no name twice
		}
		objects = append(objects, b.PutSynthetic(top+"/"+name, s.size))
	}
	return objects
}

func sampleName(i int) string { return fmt.Sprintf("n%05d/sample_%08d.jpg", i/filesPerDir, i) }

// amount is what a load must report, to have done all of its work.
func (s scenario) amount(l load) int64 {
	switch l {
	case statAll:
		return int64(1 + s.files + (s.files+filesPerDir-1)/filesPerDir)
	case listNames:
		return int64(s.files)
	case readRanges:
		return rangeCount * rangeBytes
	case writeBig:
		return bigWrite
	case writeSmall:
		return smallWrites * smallWrite
	case appendLog:
		return appends * appendBytes
	default:
		return s.size * int64(max(s.files, 1))
	}
}
