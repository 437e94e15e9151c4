package e2e

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

const writeBack = "--write-back"

func (m *mounted) flush() {
	m.t.Helper()
	m.ok(m.Control().Flush(context.Background(), control.FlushRequest{}, func(p control.FlushProgress) {
		if len(p.Failures) > 0 {
			m.t.Errorf("the flush reports %+v", p.Failures)
		}
	}))
}

// refuseChanges keeps every change in the queue, until SetFaults is called again.
func (w *world) refuseChanges() { w.every(1, gcssim.Write, gcssim.Unavailable) }

func TestWriteBackShowsChangesBeforeTheBucketHasThem(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		w.bucket.Put("old", []byte("old"))
		m, large := w.mount(writeBack, w.cached), noise(1, 2*mib)
		w.refuseChanges()
		w.ok(os.Mkdir(m.Path("d"), 0o755))
		m.write("d/large.tmp", large)
		w.ok(os.Rename(m.Path("d/large.tmp"), m.Path("d/large")))
		w.ok(os.Symlink("large", m.Path("d/link")))
		w.ok(os.Chtimes(m.Path("d/large"), time.Time{}, time.Unix(1e9, 0)))
		w.ok(os.Remove(m.Path("old")))
		w.run(m.command("cache clear", w.path("cache")))
		m.invalidate("")
		mounttest.DropPages(m.Path("d/large"))
		m.lists("", "d")
		m.lists("d", "large", "link")
		m.holds("d/link", large)
		w.holdsOnly("old")
		w.want(bytes.Contains(w.run(m.command("status", m.Dir)), []byte("to send, the oldest for")), "status shows no queue")

		w.server.SetFaults(nil)
		w.ok(m.open("", os.O_RDONLY).Sync())
		other := w.mount()
		other.lists("", "d")
		other.holds("d/link", large)
		w.want(other.stat("d/large").ModTime().Unix() == 1e9, "the time is lost")
	})
}

func TestWriteBackFsyncWaitsForTheBucket(t *testing.T) {
	w := newWorld(t)
	m := w.mount(writeBack)
	file := m.create("f", noise(1, 2*mib))
	w.ok(file.Sync())
	w.stored("f", noise(1, 2*mib))
	w.ok(errOf(file.WriteAt([]byte("edit"), 0)))
	w.ok(file.Sync())
	w.stored("f", append([]byte("edit"), noise(1, 2*mib)[4:]...))
}

func TestWriteBackKeepsWhatACloseHasQueued(t *testing.T) {
	w := newWorld(t)
	m, data := w.mount(writeBack), noise(1, 2*mib)
	w.refuseChanges()
	file := m.create("f", data)
	w.ok(syscall.Close(value(syscall.Dup(int(file.Fd())))))
	w.ok(errOf(file.WriteAt([]byte("later"), 0))) // The queue and the spool have shared this file.
	m.kill()
	w.server.SetFaults(nil)
	w.mount(writeBack).flush()
	w.stored("f", data)
}

func TestWriteBackQueueOutlivesItsMount(t *testing.T) {
	ends := map[string]func(w *world, m *mounted){
		"unmount": func(w *world, m *mounted) { w.server.SetFaults(nil); w.run(m.command("unmount", m.Dir)) },
		"SIGTERM": func(w *world, m *mounted) { w.server.SetFaults(nil); m.Signal(syscall.SIGTERM); w.ok(m.Wait()) },
		"new mount": func(w *world, m *mounted) {
			m.kill()
			next := w.mount(writeBack)
			next.holds("new", []byte("content"))
			next.lacks("old")
			w.server.SetFaults(nil)
			w.run(next.command("flush", next.Dir))
		},
		"rescue": func(w *world, m *mounted) {
			m.kill()
			w.server.SetFaults(nil)
			w.want(bytes.Contains(w.run(w.command("rescue list")), []byte("a write-back queue of 2 changes")), "the queue is not listed")
			w.run(w.command("rescue upload --all", w.connection()))
		},
	}
	t.Parallel()
	for name, end := range ends {
		t.Run(name, func(t *testing.T) {
			w := makeWorld(t, false)
			w.bucket.Put("old", []byte("old"))
			m := w.mount(writeBack)
			w.refuseChanges()
			m.write("new", []byte("content"))
			w.ok(os.Remove(m.Path("old")))
			end(w, m)
			w.holdsOnly("new")
			w.stored("new", []byte("content"))
		})
	}
}

func TestWriteBackQueueOutlivesTheServer(t *testing.T) {
	eitherWay(t, func(w *world, replace func(*mounted)) {
		m, data := w.mount(writeBack, supervised), noise(1, 2*mib)
		w.refuseChanges()
		m.write("a", data)
		file := m.open("a", os.O_RDONLY)
		for _, name := range []string{"b", "c"} {
			replace(m)
			mounttest.DropPages(m.Path("a"))
			m.readsAt(file, mib, data[mib:])
			m.write(name, []byte(name))
		}
		w.server.SetFaults(nil)
		m.flush()
		replace(m)
		mounttest.DropPages(m.Path("a"))
		m.readsAt(file, 0, data)
		w.holdsOnly("a", "b", "c")
		w.stored("a", data)
	})
}

func TestWriteBackConflictKeepsTheOldCheckpoint(t *testing.T) {
	w := newWorld(t)
	w.bucket.Put("step1", []byte("1"))
	m := w.mount(writeBack, "--max-retry-attempts=1")
	w.refuseChanges()
	m.write("step2", []byte("ours"))
	w.ok(os.Remove(m.Path("step1")))
	w.bucket.Put("step2", []byte("theirs"))
	w.server.SetFaults(nil)
	w.eventually("the conflict shows", func() bool { return m.status().WriteBack.Held == 1 })
	w.refuses(m.command("flush", m.Dir), "step2", "kept in", "1 later change is held back")
	w.holdsOnly("step1", "step2")
	kept := m.status().WriteBack.Failures[0].Kept
	w.refuses(m.command("flush --held=rescue", m.Dir), "step1")
	w.same("the rescued file", value(os.ReadFile(kept)), []byte("ours"))
	m.holds("step1", []byte("1"))
	m.holds("step2", []byte("theirs"))
	w.run(m.command("flush", m.Dir))
}

func TestWriteBackQueueThatIsFullInAnOutage(t *testing.T) {
	w := newWorld(t)
	m, data := w.mount(writeBack, "--write-spool-max-size-mb=4 --max-retry-attempts=2"), noise(1, mib/2)
	for i := range 20 {
		m.write(fmt.Sprint("slowed", i), data)
	}
	m.flush()
	w.refuseChanges()
	var err error
	var written int
	for ; err == nil && written < 20; written++ {
		err = os.WriteFile(m.Path(fmt.Sprint(written)), data, 0o644)
	}
	w.fails(err, syscall.ENOSPC)
	w.server.SetFaults(nil)
	w.eventually("the queue is sent", func() bool { return m.status().WriteBack.Changes == 0 })
	for i := range written - 1 {
		w.stored(fmt.Sprint(i), data)
	}
}

func TestCommitIntervalCoversLogsAndNoCheckpoint(t *testing.T) {
	w := newWorld(t)
	m := w.mount("--write-commit-interval=1s")
	checkpoint, log := m.create("model.pt", []byte("PK\x03\x04 half")), m.create("train.log", []byte("step 1\n"))
	w.eventually("the log is stored", func() bool { return hasContent(w.bucket.Get("train.log"), []byte("step 1\n")) })
	m.append(log, []byte("step 2\n"))
	w.eventually("the log is stored again", func() bool { return hasContent(w.bucket.Get("train.log"), []byte("step 1\nstep 2\n")) })
	w.holdsOnly("train.log")
	w.ok(checkpoint.Close())
}

func TestVolumeSendsItsQueueWhenItsPodEnds(t *testing.T) {
	p := newPlugin(t)
	m := p.publish(p.inline("writer", attributes{"mountOptions": "write-back"}))
	p.refuseChanges()
	m.write("result", []byte("content"))
	p.holdsOnly()
	p.server.SetFaults(nil)
	p.unpublish(m)
	p.stored("result", []byte("content"))
	p.leftNothing()
}
