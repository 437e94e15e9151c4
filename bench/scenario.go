package main

import (
	"fmt"
	"regexp"
	"slices"

	"github.com/cistern-fs/cistern/internal/gcstest"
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
	remounted              // a new process on the same cache directory
)

// step is one timed load. The steps of a scenario run in order on one mount.
type step struct {
	name string
	load
	state
}

type scenario struct {
	files             int // 0 is one file, without a directory
	size              int64
	noCache, writable bool
	cisternFlags      []string // opt-in features that no peer has
	steps             []step
}

var scenarios = []scenario{
	{files: 1600, size: 32 << 10, steps: []step{
		{"epoch-first", shuffled8, cold}, {"epoch-again", shuffled2, warm}, {"epoch-from-disk", shuffled2, onDisk}, {"epoch-remounted", shuffled8, remounted},
	}},
	{files: 1600, size: 32 << 10, cisternFlags: []string{"--file-cache-prefetch=dataset"}, steps: []step{{"epoch-prefetched", shuffled8, cold}}},
	{files: 200, size: 32 << 10, steps: []step{{"copy-tree", inOrder, cold}}},
	{size: 1 << 30, steps: []step{
		{"model-first", readWhole, cold}, {"model-from-disk", readWhole, onDisk}, {"model-mmap", touchPages, onDisk}, {"model-remounted", readWhole, remounted},
	}},
	{size: 1 << 30, noCache: true, steps: []step{{"stream-no-cache", readWhole, cold}}},
	{files: 64, size: 16 << 20, writable: true, steps: []step{{"readers-64-first", shuffled64, cold}, {"readers-64-from-disk", shuffled64, onDisk}}},
	{files: 10_000, noCache: true, steps: []step{{"ls-first", statAll, cold}, {"ls-again", statAll, warm}}},
	{files: 1, noCache: true, writable: true, steps: []step{{"write-big", writeBig, cold}, {"write-small", writeSmall, cold}}},
	{files: 1, noCache: true, writable: true, cisternFlags: []string{"--write-parallel-uploads=8"}, steps: []step{{"write-big-parallel", writeBig, cold}}},
}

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

// top is the file or directory that the loads are given.
const top = "set"

func (s scenario) fill(b *gcstest.Bucket) (objects []*gcstest.Object) {
	if s.files == 0 {
		return append(objects, b.PutSynthetic(top, s.size))
	}
	for i := range s.files {
		objects = append(objects, b.PutSynthetic(fmt.Sprintf("%s/n%05d/sample_%08d.jpg", top, i/filesPerDir, i), s.size))
	}
	return objects
}

// amount is what a load must report, to have done all of its work.
func (s scenario) amount(l load) int64 {
	switch l {
	case statAll:
		return int64(1 + s.files + (s.files+filesPerDir-1)/filesPerDir)
	case writeBig:
		return bigWrite
	case writeSmall:
		return smallWrites * smallWrite
	default:
		return s.size * int64(max(s.files, 1))
	}
}
