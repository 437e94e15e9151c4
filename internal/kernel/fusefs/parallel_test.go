package fusefs

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/fs/journal"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
)

const datasetFiles, sampleBytes = 2048, 4096

// sample is a file of a dataset.
type sample struct {
	dir, node uint64
	name      string
}

// caller is one thread of a benchmark.
type caller struct {
	*kernel
	buf []byte
}

// benchmark calls request from all cores at once, for random files of a dataset that the index knows. It does so with and
// without a journal, and with the files in one directory and in many.
func benchmark(b *testing.B, prepare, request func(caller, sample)) {
	for _, dirs := range []int{1, 64} {
		for _, supervised := range []bool{false, true} {
			b.Run(fmt.Sprintf("dirs=%d/journal=%t", dirs, supervised), func(b *testing.B) {
				k := newKernel(b, readOnly, withDisk(b), withJournal(b, supervised))
				samples := k.storeDataset(dirs)
				for _, s := range samples {
					prepare(caller{k, make([]byte, sampleBytes)}, s)
				}
				var threads atomic.Uint64
				b.ReportAllocs()
				b.ResetTimer()
				b.RunParallel(func(pb *testing.PB) {
					c := caller{&kernel{TB: b, fs: k.fs, unique: threads.Add(1) << 40}, make([]byte, sampleBytes)}
					for pb.Next() {
						request(c, samples[rand.IntN(len(samples))])
					}
				})
			})
		}
	}
}

func withDisk(b *testing.B) func(*setup) {
	return func(s *setup) {
		disk, err := diskcache.Open(diskcache.Options{Dir: b.TempDir(), Limit: 1 << 30, Log: s.Log})
		if err != nil {
			b.Fatal(err)
		}
		b.Cleanup(disk.Close)
		s.disk = disk
	}
}

func withJournal(b *testing.B, wanted bool) func(*setup) {
	return func(s *setup) {
		if !wanted {
			return
		}
		files, err := journal.NewFiles()
		if err == nil {
			b.Cleanup(func() { _ = errors.Join(files[0].Close(), files[1].Close()) })
			s.journal, err = namespace.OpenJournal(files)
		}
		if err != nil {
			b.Fatal(err)
		}
	}
}

// storeDataset returns files that have each been looked up once.
func (k *kernel) storeDataset(dirs int) []sample {
	samples := make([]sample, datasetFiles)
	for i := range samples {
		dir, s := fmt.Sprint("class", i%dirs), &samples[i]
		s.name = fmt.Sprintf("%08d.jpg", i)
		k.bucket.Store(dir+"/"+s.name, make([]byte, sampleBytes))
		s.dir = k.lookup(dir).NodeId
		s.node = caller{kernel: k}.lookUp(*s)
	}
	return samples
}

// succeeds is ok without the call of Helper, which takes a lock.
func (c caller) succeeds(status fuse.Status) {
	if status != fuse.OK {
		c.Errorf("the call gave %v", status)
	}
}

func (c caller) lookUp(s sample) (node uint64) {
	var entry fuse.EntryOut
	c.succeeds(c.fs.Lookup(nil, c.header(s.dir), s.name, &entry))
	return entry.NodeId
}

func (c caller) forget(s sample) { c.fs.Forget(s.node, 1) }

func (c caller) openAndRelease(s sample) {
	f := file{kernel: c.kernel, node: s.node}
	c.succeeds(c.fs.Open(nil, &fuse.OpenIn{InHeader: *c.header(s.node)}, &f.OpenOut))
	f.release()
}

func (c caller) read(s sample) {
	result, status := c.fs.Read(nil, &fuse.ReadIn{InHeader: *c.header(s.node)}, c.buf)
	c.succeeds(status)
	if status == fuse.OK {
		result.Done()
	}
}

func BenchmarkLookupOfKnownNode(b *testing.B) {
	benchmark(b, func(caller, sample) {}, func(c caller, s sample) { c.lookUp(s) })
}

func BenchmarkFirstLookupAndForget(b *testing.B) {
	benchmark(b, caller.forget, func(c caller, s sample) { c.fs.Forget(c.lookUp(s), 1) })
}

func BenchmarkOpenAndRelease(b *testing.B) {
	benchmark(b, func(caller, sample) {}, caller.openAndRelease)
}

func BenchmarkCachedRead(b *testing.B) {
	benchmark(b, caller.read, caller.read)
}
