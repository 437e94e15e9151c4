package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

const (
	smallDir    = "small/"
	filesPerDir = 100
	// hangAfter is twice the time for which a mount retries a request.
	hangAfter = 2 * time.Minute
)

// world is a data set of several times the cache's size, and the mounts that show it.
type world struct {
	store store

	disk *mounttest.Disk

	cache        string
	small, large []*gcssim.Object
	writerDirs   []*gcssim.Object

	mounts []*mounttest.Process

	operations, verified atomic.Int64
	disruptions          disruptions
	// measuring is held for reading during a disruption, and for writing while the cache is measured.
	measuring sync.RWMutex
}

func newWorld(server *gcssim.Server, cache string) *world {
	b := server.Bucket("data")
	w := &world{store: simulated{server, b}, cache: cache}
	for i := range writers {
		w.writerDirs = append(w.writerDirs, b.Put(fmt.Sprintf("out/%d/", i), nil))
	}
	for i := range int64(20 * filesPerDir) {
		w.small = append(w.small, b.PutSynthetic(fmt.Sprintf("%s%02d/%04d", smallDir, i/filesPerDir, i), 1+i*i%(128<<10)))
	}
	for i := range int64(16) {
		w.large = append(w.large, b.PutSynthetic(fmt.Sprint("large/", i), (1+i)<<20+i*4099+1))
	}
	w.large = append(w.large, b.PutSynthetic("large/beyond-the-cache", 2*cacheMiB<<20))
	return w
}

func (w *world) repeat(ctx context.Context, operation func() error) error {
	for ctx.Err() == nil {
		watchdog := time.AfterFunc(hangAfter, func() {
			for _, m := range w.mounts {
				if pid := m.Server(); pid != 0 {
					_ = syscall.Kill(pid, syscall.SIGQUIT) // SIGQUIT makes the server log its stacks.
				}
			}
		})
		err := operation()
		if !watchdog.Stop() {
			return errors.New("an operation hung")
		}
		if err != nil {
			return err
		}
		w.operations.Add(1)
	}
	return nil
}

func (w *world) compare(what string, got, want []byte) error {
	if !bytes.Equal(got, want) {
		return fmt.Errorf("%s has wrong bytes: %d read, %d wanted", what, len(got), len(want))
	}
	w.verified.Add(int64(len(got)))
	return nil
}

func (w *world) verifyFile(file string, want []byte) error {
	got, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	return w.compare(file, got, want)
}

type reader struct {
	*world
	random *rand.Rand
}

func pick[T any](random *rand.Rand, from []T) T { return from[random.IntN(len(from))] }

func (r *reader) step() error {
	m, first := pick(r.random, r.mounts), r.random.IntN(len(r.small))
	switch draw := r.random.IntN(100); {
	case draw < 60:
		return r.readSmall(m, r.small[first:first+1])
	case draw < 65:
		return r.readSmall(m, r.small[first:min(first+20, len(r.small))])
	case draw < 70:
		dir := m.Path(path.Dir(r.small[first].Name))
		entries, err := os.ReadDir(dir)
		if err == nil && len(entries) != filesPerDir {
			err = fmt.Errorf("%s lists %d files", dir, len(entries))
		}
		return err
	case draw < 95:
		return r.readLarge(m, 1+r.random.Int64N(512<<10))
	default:
		return r.readLarge(m, 24<<20)
	}
}

func (r *reader) readSmall(m *mounttest.Process, objects []*gcssim.Object) error {
	for _, o := range objects {
		mounttest.DropPages(m.Path(o.Name))
		if err := r.verifyFile(m.Path(o.Name), o.Bytes()); err != nil {
			return err
		}
	}
	return nil
}

// readLarge allows for the one error that a reader may get: the kernel reads a file in passthrough
// from the cache disk itself, so that disk's failure reaches a descriptor that is open.
func (r *reader) readLarge(m *mounttest.Process, length int64) error {
	overlapped := r.disruptions.diskFailures.watch()
	err := r.readSpan(m, length)
	if errors.Is(err, syscall.EIO) && m == r.mounts[0] && overlapped() {
		r.disruptions.failedPassthrough.Add(1)
		return nil
	}
	return err
}

func (r *reader) readSpan(m *mounttest.Process, length int64) error {
	o := pick(r.random, r.large)
	length = min(length, o.Size)
	start := r.random.Int64N(o.Size - length + 1)
	mounttest.DropPages(m.Path(o.Name))
	file, err := os.Open(m.Path(o.Name))
	if err != nil {
		return err
	}
	defer file.Close()
	buf := make([]byte, min(length, 1<<20))
	for off := start; off < start+length; off += int64(len(buf)) {
		buf = buf[:min(int64(len(buf)), start+length-off)]
		if _, err := file.ReadAt(buf, off); err != nil {
			return err
		}
		if err := r.compare(file.Name(), buf, o.Range(off, int64(len(buf)))); err != nil {
			return err
		}
	}
	return nil
}
