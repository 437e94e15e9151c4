package main

import (
	"fmt"
	"io/fs"
	"log"
	"math/rand/v2"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

type load string

const (
	shuffled2  load = "shuffled-2"
	shuffled8  load = "shuffled-8"
	shuffled64 load = "shuffled-64"
	inOrder    load = "in-order"
	readWhole  load = "read"
	touchPages load = "mmap"
	statAll    load = "stat"
	writeBig   load = "write-big"
	writeSmall load = "write-small"

	bigWrite    = 512 << 20
	smallWrite  = 16 << 10
	smallWrites = 50
	bufferSize  = 1 << 20
)

// loads return the bytes, or the entries, that they covered.
var loads = map[load]func(path string) int64{
	shuffled2:  func(dir string) int64 { return readAll(shuffle(walk(dir)), 2) },
	shuffled8:  func(dir string) int64 { return readAll(shuffle(walk(dir)), 8) },
	shuffled64: func(dir string) int64 { return readAll(shuffle(walk(dir)), 64) },
	inOrder:    func(dir string) int64 { return readAll(walk(dir), 1) },
	readWhole:  func(file string) int64 { return readAll([]string{file}, 1) },
	touchPages: mapFile,
	statAll: func(dir string) (entries int64) {
		check(filepath.Walk(dir, func(_ string, _ fs.FileInfo, err error) error { entries++; return err }))
		return entries
	},
	writeBig: func(dir string) int64 { return writeFile(dir+"/big", bigWrite) },
	writeSmall: func(dir string) (bytes int64) {
		for i := range smallWrites {
			bytes += writeFile(fmt.Sprintf("%s/f%03d", dir, i), smallWrite)
		}
		return bytes
	},
}

// runLoad prints a load's seconds and its amount. It has a process of its own, since a page fault
// on a mount could pause the runtime that also serves the bucket.
func runLoad(l load, path string) {
	start := time.Now()
	amount := loads[l](path)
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

func mapFile(path string) int64 {
	fd, size := open(path)
	data := must(syscall.Mmap(fd, 0, int(size), syscall.PROT_READ, syscall.MAP_PRIVATE))
	var touched byte
	for i := 0; i < len(data); i += 4096 {
		touched += data[i]
	}
	runtime.KeepAlive(touched) // or the compiler would drop the reads
	return size
}

func writeFile(path string, size int) (total int64) {
	fd := must(syscall.Open(path, syscall.O_WRONLY|syscall.O_CREAT|syscall.O_TRUNC, 0o644))
	buf := make([]byte, min(size, bufferSize))
	for total < int64(size) {
		total += int64(must(syscall.Write(fd, buf)))
	}
	check(syscall.Close(fd))
	return total
}
