package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/cistern-fs/cistern/internal/gcstest"
	"github.com/cistern-fs/cistern/internal/mounttest"
)

const (
	smallDir    = "small/"
	filesPerDir = 100
	// hangAfter is twice the time for which a mount tries a request again.
	hangAfter = 2 * time.Minute
)

// world is a data set of several times the cache's size, and the mounts that show it.
type world struct {
	bucket       *gcstest.Bucket
	cache        string
	small, large []*gcstest.Object
	mounts       []*mounttest.Process

	operations, verified atomic.Int64
}

func newWorld(b *gcstest.Bucket, cache string) *world {
	w := &world{bucket: b, cache: cache}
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
				m.Signal(syscall.SIGQUIT) // for the stacks, and to free the callers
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
		return r.readSpan(m, 1+r.random.Int64N(512<<10))
	default:
		return r.readSpan(m, 24<<20)
	}
}

func (r *reader) readSmall(m *mounttest.Process, objects []*gcstest.Object) error {
	for _, o := range objects {
		mounttest.DropPages(m.Path(o.Name))
		if err := r.verifyFile(m.Path(o.Name), o.Bytes()); err != nil {
			return err
		}
	}
	return nil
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

// writer owns a few names on one writable mount, and knows what each must hold.
type writer struct {
	*world
	random *rand.Rand
	mount  *mounttest.Process
	names  []string
	files  map[string][]byte
}

func (w *world) newWriter(id int, random *rand.Rand) *writer {
	wr := &writer{world: w, random: random, mount: w.mounts[1+id%2], files: map[string][]byte{}}
	for i := range 4 {
		wr.names = append(wr.names, fmt.Sprintf("out/%d/%d", id, i))
	}
	w.bucket.Put(path.Dir(wr.names[0])+"/", nil)
	return wr
}

func (w *writer) content() []byte {
	size := 1 + w.random.Int64N(pick(w.random, []int64{100, 100, 64 << 10, 64 << 10, 64 << 10, 1 << 20, 3 << 20}))
	if w.random.IntN(200) == 0 {
		size = 40 << 20 // enough to be streamed, and in parallel
	}
	source := w.large[len(w.large)-1]
	return source.Range(w.random.Int64N(source.Size-size), size)
}

func (w *writer) step() (err error) {
	name, other := pick(w.random, w.names), pick(w.random, w.names)
	old, exists := w.files[name]
	switch draw := w.random.IntN(10); {
	case !exists || draw < 3:
		w.files[name] = w.content()
		err = os.WriteFile(w.mount.Path(name), w.files[name], 0o644)
	case draw < 5:
		err = w.writeAt(name, len(old))
	case draw < 7:
		err = w.writeAt(name, w.random.IntN(len(old)))
	case draw < 9 && name != other:
		delete(w.files, name)
		w.files[other], err = old, os.Rename(w.mount.Path(name), w.mount.Path(other))
	default:
		delete(w.files, name)
		err = os.Remove(w.mount.Path(name))
	}
	if err != nil {
		return err
	}
	return errors.Join(w.verify(name), w.verify(other))
}

func (w *writer) writeAt(name string, off int) error {
	old, data := w.files[name], w.content()
	w.files[name] = slices.Concat(old[:off], data, old[min(off+len(data), len(old)):])
	file, err := os.OpenFile(w.mount.Path(name), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteAt(data, int64(off))
	return errors.Join(err, file.Close())
}

// verify compares both the bucket and the mount with what was acknowledged.
func (w *writer) verify(name string) error {
	want, exists := w.files[name]
	stored := w.bucket.Get(name)
	if exists != (stored != nil) {
		return fmt.Errorf("%s is in the bucket: %t, and should be: %t", name, stored != nil, exists)
	}
	if !exists {
		if _, err := os.Stat(w.mount.Path(name)); !errors.Is(err, fs.ErrNotExist) {
			return errors.Join(fmt.Errorf("%s is still seen after its removal", name), err)
		}
		return nil
	}
	mounttest.DropPages(w.mount.Path(name))
	return errors.Join(w.compare("the object "+name, stored.Bytes(), want), w.verifyFile(w.mount.Path(name), want))
}
