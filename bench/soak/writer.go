package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path"
	"slices"
	"time"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

// A writer with write-back looks at the bucket after one step in flushEvery.
const flushEvery = 8

// lateRequests is how long the requests of a dead server may still take to reach the bucket.
const lateRequests = time.Second

// writer owns a few names on one writable mount, and knows what each must hold.
type writer struct {
	*world
	random *rand.Rand
	index  int // of the mount
	mount  *mounttest.Process
	names  []string
	files  map[string][]byte
}

func (w *world) newWriter(id int, random *rand.Rand) *writer {
	wr := &writer{world: w, random: random, index: 1 + id%3, mount: w.mounts[1+id%3], files: map[string][]byte{}}
	for i := range 4 {
		wr.names = append(wr.names, fmt.Sprint(w.writerDirs[id].Name, i))
	}

	return wr
}

func (w *writer) content() []byte {
	size := 1 + w.random.Int64N(pick(w.random, []int64{100, 100, 64 << 10, 64 << 10, 64 << 10, 1 << 20, 3 << 20}))
	if w.random.IntN(200) == 0 {
		size = 40 << 20 // This is large enough for a streamed, parallel upload.
	}
	pattern := w.large[len(w.large)-1]
	return pattern.Range(w.random.Int64N(pattern.Size-size), size)
}

func (w *writer) step() (err error) {
	name, other := pick(w.random, w.names), pick(w.random, w.names)
	old, exists := w.files[name]
	before, killed := maps.Clone(w.files), w.watchKills()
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
	if err != nil && killed() {
		err = w.recover(before)
	}
	if err != nil {
		return err
	}
	if w.index == writeBackMount && w.random.IntN(flushEvery) > 0 {
		return errors.Join(w.verifyMount(name), w.verifyMount(other))
	}
	err = w.flush()
	for _, name := range w.names {
		err = errors.Join(err, w.verifyBucket(name))
	}
	return errors.Join(err, w.verifyMount(name), w.verifyMount(other))
}

func (w *writer) watchKills() (overlapped func() bool) {
	if w.index >= len(w.disruptions.kills) {
		return func() bool { return false }
	}
	return w.disruptions.kills[w.index].watch()
}

// flush returns once the bucket has the writer's changes.
func (w *writer) flush() error {
	for w.index == writeBackMount {
		killed := w.watchKills()
		dir, err := os.Open(w.mount.Path(path.Dir(w.names[0])))
		if err == nil {
			err = errors.Join(dir.Sync(), dir.Close())
		}
		if err == nil || !killed() {
			return err
		}
	}
	return nil
}

// recover handles a change that failed because its server was killed. The change must have been made completely, or not at all.
func (w *writer) recover(before map[string][]byte) error {
	w.disruptions.failedChanges.Add(1)
	time.Sleep(lateRequests)
	err := w.flush()
	if err != nil {
		return err
	}
	stored := map[string][]byte{}
	for _, name := range w.names {
		data, exists, err := w.store.get(name)
		if err != nil {
			return err
		}
		if exists {
			stored[name] = data
		}
	}
	if !maps.EqualFunc(stored, before, bytes.Equal) && !maps.EqualFunc(stored, w.files, bytes.Equal) {
		return fmt.Errorf("after a change that failed, %s holds neither what it did before nor what was wanted", path.Dir(w.names[0]))
	}
	w.files = stored
	for range 3 { // The next server may be killed too.
		err = w.mount.Control().Invalidate(context.Background(), control.PathsRequest{Paths: w.names})
		if err == nil {
			break
		}
	}
	return err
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

func (w *writer) verifyBucket(name string) error {
	want, exists := w.files[name]
	stored, found, err := w.store.get(name)
	if err != nil {
		return err
	}
	if exists != found {
		return fmt.Errorf("%s is in the bucket: %t, and should be: %t", name, found, exists)
	}
	if !exists {
		return nil
	}
	return w.compare("the object "+name, stored, want)
}

func (w *writer) verifyMount(name string) error {
	want, exists := w.files[name]
	if !exists {
		if _, err := os.Stat(w.mount.Path(name)); !errors.Is(err, fs.ErrNotExist) {
			return errors.Join(fmt.Errorf("%s is still seen after its removal", name), err)
		}
		return nil
	}
	mounttest.DropPages(w.mount.Path(name))
	return w.verifyFile(w.mount.Path(name), want)
}
