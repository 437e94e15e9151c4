package main

import (
	"fmt"
	"io/fs"
	"log"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

type load string

const (
	shuffled2      load = "shuffled-2"
	shuffled8      load = "shuffled-8"
	shuffled64     load = "shuffled-64"
	inOrder        load = "in-order"
	directPieces   load = "direct-pieces"
	bufferedPieces load = "buffered-pieces"
	statAll        load = "stat"
	manifest       load = "manifest"
	python         load = "python"
	tensors        load = "tensors"
	readRanges     load = "ranges"
	listNames      load = "names"
	copyFile       load = "copy"
	writeBig       load = "write-big"
	writeRenamed   load = "write-renamed"
	writeSmall     load = "write-small"
	appendLog      load = "append"

	pieceBytes, pieceReaders             = 8 << 20, 16
	smallWrite                           = 16 << 10
	smallWrites                          = 50
	appends, appendBytes                 = 1000, 4 << 10
	bufferSize                           = 1 << 20
	tensorBytes                          = 4 << 20
	rangeBytes, rangeCount, rangeReaders = 128 << 10, 200, 4
)

func (l load) writes() bool {
	return slices.Contains([]load{copyFile, writeBig, writeRenamed, writeSmall, appendLog, torchSave, safetensorsSave}, l)
}

// seeks reports whether the load reads a file out of order.
func (l load) seeks() bool { return l.maps() || l == readRanges || l == directPieces }

// maps reports whether the load uses mmap.
func (l load) maps() bool { return l == tensors || l == torchLoad }

// pythonEpoch reads as a data loader does, and prints what runLoad would.
const pythonEpoch = `
import os, random, sys, time
files = [os.path.join(d, n) for d, _, names in os.walk(sys.argv[1]) for n in names]
random.shuffle(files)
start, total = time.perf_counter(), 0
for path in files:
    with open(path, "rb") as f:
        total += len(f.read())
print(time.perf_counter() - start, total)`

// job is the file or directory that a load works on.
type job struct {
	path    string
	files   int
	written int // This is the size of a large file that the load writes.
}

// loads return the bytes, or the entries, that they covered.
var loads = map[load]func(job) int64{
	shuffled2:      func(j job) int64 { return readAll(shuffle(walk(j.path)), 2) },
	shuffled8:      func(j job) int64 { return readAll(shuffle(walk(j.path)), 8) },
	shuffled64:     func(j job) int64 { return readAll(shuffle(walk(j.path)), 64) },
	inOrder:        func(j job) int64 { return readAll(walk(j.path), 1) },
	directPieces:   func(j job) int64 { return readInPieces(walk(j.path), syscall.O_DIRECT) },
	bufferedPieces: func(j job) int64 { return readInPieces(walk(j.path), 0) },
	tensors:        func(j job) int64 { return copyTensors(j.path) },
	readRanges:     func(j job) int64 { return readAtRandom(walk(j.path)[0]) },
	listNames:      func(j job) int64 { return int64(len(must(os.ReadDir(j.path)))) },
	manifest: func(j job) int64 {
		names := make([]string, j.files)
		for i := range names {
			names[i] = filepath.Join(j.path, sampleName(i))
		}
		return readAll(shuffle(names), 8)
	},
	statAll: func(j job) (entries int64) {
		check(filepath.Walk(j.path, func(_ string, _ fs.FileInfo, err error) error { entries++; return err }))
		return entries
	},
	copyFile: func(j job) int64 {
		check(exec.Command("cp", j.path, j.path+".copy").Run())
		return must(os.Stat(j.path + ".copy")).Size()
	},
	appendLog:    func(j job) int64 { return appendAndSync(j.path + "/log") },
	writeBig:     func(j job) int64 { return writeFile(j.path+"/big", j.written) },
	writeRenamed: func(j job) int64 { return writeAsSafetensors(j.path+"/renamed", j.written) },
	writeSmall: func(j job) (bytes int64) {
		for i := range smallWrites {
			bytes += writeFile(fmt.Sprintf("%s/f%03d", j.path, i), smallWrite)
		}
		return bytes
	},
}

// runLoad prints a load's seconds and its amount. It runs in its own process, because a page fault
// on a mount could pause the Go runtime that also serves the bucket.
func runLoad(l load, j job) {
	start := time.Now()
	amount := loads[l](j)
	fmt.Println(time.Since(start).Seconds(), amount)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func walk(dir string) (files []string) {
	check(filepath.WalkDir(dir, func(path string, e fs.DirEntry, err error) error {
		if err == nil && !e.IsDir() {
			files = append(files, path)
		}
		return err
	}))
	return files
}

func shuffle(files []string) []string {
	rand.Shuffle(len(files), func(i, j int) { files[i], files[j] = files[j], files[i] })
	return files
}

// open avoids os.Open, whose poller sends a request that other languages' programs do not.
func open(path string) (fd int, size int64) {
	fd = must(syscall.Open(path, syscall.O_RDONLY, 0))
	var st syscall.Stat_t
	check(syscall.Fstat(fd, &st))
	return fd, st.Size
}

func readAll(files []string, readers int) int64 {
	var next, total atomic.Int64
	var running sync.WaitGroup
	for range readers {
		running.Go(func() {
			buf := make([]byte, bufferSize)
			for i := next.Add(1); i <= int64(len(files)); i = next.Add(1) {
				fd, _ := open(files[i-1])
				for n := 1; n > 0; total.Add(int64(n)) {
					n = must(syscall.Read(fd, buf))
				}
				check(syscall.Close(fd))
			}
		})
	}
	running.Wait()
	return total.Load()
}

// readInPieces reads one file after another, each on many threads, as the fastest model loaders do.
func readInPieces(files []string, flags int) int64 {
	buffers := make([][]byte, pieceReaders)
	for i := range buffers { // O_DIRECT requires aligned memory, which mmap gives.
		buffers[i] = must(syscall.Mmap(-1, 0, pieceBytes, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE))
	}
	var total atomic.Int64
	for _, path := range files {
		fd := must(syscall.Open(path, syscall.O_RDONLY|flags, 0))
		var next atomic.Int64
		var running sync.WaitGroup
		for _, buf := range buffers {
			running.Go(func() {
				for n := pieceBytes; n == pieceBytes; total.Add(int64(n)) {
					n = must(syscall.Pread(fd, buf, next.Add(pieceBytes)-pieceBytes))
				}
			})
		}
		running.Wait()
		check(syscall.Close(fd))
	}
	return total.Load()
}

// copyTensors maps one shard after another, reads its header, and copies its tensors in an order other than the file's.
func copyTensors(dir string) (total int64) {
	tensor, order := make([]byte, tensorBytes), rand.New(rand.NewPCG(1, 2))
	for _, shard := range walk(dir) {
		fd, size := open(shard)
		data := must(syscall.Mmap(fd, 0, int(size), syscall.PROT_READ, syscall.MAP_PRIVATE))
		copy(tensor, data[:8])
		for _, i := range order.Perm(len(data) / tensorBytes) {
			total += int64(copy(tensor, data[i*tensorBytes:]))
		}
		check(syscall.Munmap(data))
		check(syscall.Close(fd))
	}
	return total
}

func readAtRandom(path string) int64 {
	var total atomic.Int64
	var running sync.WaitGroup
	for reader := range uint64(rangeReaders) {
		running.Go(func() {
			fd, size := open(path)
			offsets, buf := rand.New(rand.NewPCG(1, reader)), make([]byte, rangeBytes)
			for range rangeCount / rangeReaders {
				total.Add(int64(must(syscall.Pread(fd, buf, (1+offsets.Int64N(size/rangeBytes-1))*rangeBytes))))
			}
			check(syscall.Close(fd))
		})
	}
	running.Wait()
	return total.Load()
}

func writeFile(path string, size int) int64 {
	fd := must(syscall.Open(path, syscall.O_WRONLY|syscall.O_CREAT|syscall.O_TRUNC, 0o644))
	total := fill(fd, size)
	check(syscall.Close(fd))
	return total
}

func writeAsSafetensors(path string, size int) int64 {
	fd := must(syscall.Open(path+".tmp", syscall.O_RDWR|syscall.O_CREAT|syscall.O_EXCL, 0o644))
	check(syscall.Ftruncate(fd, int64(size)))
	total := fill(fd, size)
	check(syscall.Rename(path+".tmp", path))
	check(syscall.Close(fd))
	return total
}

func fill(fd, size int) (total int64) {
	buf := make([]byte, min(size, bufferSize))
	for total < int64(size) {
		total += int64(must(syscall.Write(fd, buf)))
	}
	return total
}

func appendAndSync(path string) int64 {
	fd := must(syscall.Open(path, syscall.O_WRONLY|syscall.O_CREAT|syscall.O_APPEND, 0o644))
	record := make([]byte, appendBytes)
	for range appends {
		must(syscall.Write(fd, record))
		check(syscall.Fsync(fd))
	}
	check(syscall.Close(fd))
	return must(os.Stat(path)).Size()
}
