package main

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// comparesWithDisk reports whether local files are the limit of a step. They are for cached data, and for a job that also computes.
func (st step) comparesWithDisk() bool { return st.repeatable() || st.usesTorch() }

// timeDisk times the same files on the file system under the cache.
func (t *trial) timeDisk(round int) error {
	if !slices.ContainsFunc(t.steps, step.comparesWithDisk) {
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
		if !st.comparesWithDisk() {
			continue
		}
		t.levelMachine(st)
		times, err := t.tries(st, dir, func() {
			if st.state == onDevice {
				dropPagesUnder(dir)
			}
		})
		if err != nil {
			return err
		}
		t.record(i, contender{program: disk}, round, sample{seconds: slices.Min(times)})
	}
	return nil
}

// timeDownload times what people do without a mount: a parallel download, and then the first step on the copy.
func (t *trial) timeDownload(round int) error {
	first := t.steps[0]
	if !t.readsLargeFiles() || first.load == readRanges || t.network == onS3 {
		return nil
	}
	if first.load == directPieces { // O_DIRECT would wait until the copy has reached the device.
		first.load = bufferedPieces
	}
	dir, err := os.MkdirTemp("", "cistern-bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	t.levelMachine(first)
	t.service.Take()
	start := time.Now()
	err = t.download(dir)
	if err != nil {
		return err
	}
	fetched := time.Since(start).Seconds()
	seconds, err := t.timeLoad(first.load, dir)
	if err != nil {
		return err
	}
	t.record(0, contender{program: download}, round, sample{seconds: fetched + seconds, traffic: t.service.Take()})
	return nil
}

// download uses enough streams to keep the machine's cores busy.
func (t *trial) download(dir string) error {
	streams, piece := max(16, 4*runtime.NumCPU()), int64(16<<20)
	if t.network == wideHTTP {
		streams, piece = streams*wideness, 4<<20
	}
	client := t.service.client(streams)
	defer client.CloseIdleConnections()
	var files []*os.File
	for _, o := range t.objects {
		file, err := create(dir, o)
		if err != nil {
			return err
		}
		defer file.Close()
		files = append(files, file)
	}
	var pieces errgroup.Group
	pieces.SetLimit(streams)
	for off := int64(0); off < t.size; off += piece {
		for i, o := range t.objects { // The files take turns, because the kernel lets only one thread at a time write to each.
			pieces.Go(func() error {
				return fetchPiece(client, t.service.url()+"/"+bucketName+"/"+o.Name, files[i], off, piece)
			})
		}
	}
	return pieces.Wait()
}

func fetchPiece(client *http.Client, url string, file *os.File, off, length int64) error {
	request, err := http.NewRequest(http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	request.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", off, off+length-1))
	reply, err := client.Do(request)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusPartialContent {
		return fmt.Errorf("downloading %s: %s", url, reply.Status)
	}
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
