package main

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

const (
	downloadStreams = 16
	downloadPiece   = 16 << 20
)

// timeDisk times the same files on the file system under the cache.
func (t *trial) timeDisk(round int) error {
	if !slices.ContainsFunc(t.steps, func(st step) bool { return st.tries() > 1 }) {
		return nil
	}
	dir, err := os.MkdirTemp("", "cistern-bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	for _, o := range t.objects {
		file, err := create(dir, o)
		if err == nil {
			err = errors.Join(o.WriteRange(file, 0, o.Size), file.Close())
		}
		if err != nil {
			return err
		}
	}
	syscall.Sync()
	for i, st := range t.steps {
		if st.tries() == 1 {
			continue
		}
		seconds, err := t.best(st, dir, func() {
			if st.state == onDevice {
				dropPagesUnder(dir)
			}
		})
		if err != nil {
			return err
		}
		t.rows[i].add(disk, round, sample{seconds: seconds})
	}
	return nil
}

// timeDownload times what people do without a mount: a parallel download, and then the first step on the copy.
func (t *trial) timeDownload(round int) error {
	if t.noCache || t.access != overHTTP || !t.large() || t.steps[0].load == readRanges {
		return nil
	}
	dir, err := os.MkdirTemp("", "cistern-bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	touchMemory(4 << 30)
	start := time.Now()
	err = t.download(dir)
	if err != nil {
		return err
	}
	fetched := time.Since(start).Seconds()
	seconds, err := t.best(t.steps[0], dir, func() {})
	t.rows[0].add(download, round, sample{seconds: fetched + seconds})
	t.server.Take()
	return err
}

func (t *trial) download(dir string) error {
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: downloadStreams}}
	defer client.CloseIdleConnections()
	var pieces errgroup.Group
	pieces.SetLimit(downloadStreams)
	for _, o := range t.objects {
		file, err := create(dir, o)
		if err != nil {
			return err
		}
		defer file.Close()
		for off := int64(0); off < o.Size; off += downloadPiece {
			pieces.Go(func() error { return fetchPiece(client, "http://"+t.server.Host+"/"+bucketName+"/"+o.Name, file, off) })
		}
	}
	return pieces.Wait()
}

func fetchPiece(client *http.Client, url string, file *os.File, off int64) error {
	request, err := http.NewRequest(http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	request.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", off, off+downloadPiece-1))
	reply, err := client.Do(request)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	checked := io.MultiWriter(crc32.New(crc32.MakeTable(crc32.Castagnoli)), io.NewOffsetWriter(file, off))
	_, err = io.CopyBuffer(checked, reply.Body, make([]byte, bufferSize))
	return err
}

func create(dir string, o *gcssim.Object) (*os.File, error) {
	path := filepath.Join(dir, o.Name)
	err := os.MkdirAll(filepath.Dir(path), 0o755)
	if err != nil {
		return nil, err
	}
	return os.Create(path)
}

// touchMemory touches and frees the memory that a cold step will fill. In a virtual machine, the first use of
// pages that have long been free takes seconds per GiB, which would slow down whichever program runs first.
func touchMemory(bytes int) {
	memory, err := syscall.Mmap(-1, 0, bytes, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE|syscall.MAP_POPULATE)
	if err == nil {
		_ = syscall.Munmap(memory)
	}
}
