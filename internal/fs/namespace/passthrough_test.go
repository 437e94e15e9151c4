package namespace

import (
	"os"
	"slices"
	"testing"

	"github.com/cistern-fs/cistern/internal/fs/openfile"
)

func TestWriterIsRefusedWhileAFileIsPassedThrough(t *testing.T) {
	inWorld(t, func(w *world) {
		w.put("f", "old")
		m := w.mount()
		reader := m.open("f", os.O_RDONLY)
		backing, ino := reader.passThrough(), m.stat("f").Ino
		for _, flags := range []int{os.O_RDWR, overwrite, appending} {
			w.fails(errOf(m.tryOpen("f", flags)), openfile.ErrPassedThrough)
		}
		w.want(m.stat("f").ID == reader.id, "the name has left the node that holds the reader's locks")

		var writer *file
		opened := begin(func() (err error) {
			writer, err = m.tryOpen("f", os.O_RDWR)
			return err
		})
		w.ok(reader.close()) // the kernel reports a close late
		w.ok(opened())
		w.want(slices.Equal(m.closedBackings, []int32{backing}) && m.stat("f").Ino == ino, "closed the cache files %v", m.closedBackings)
		late := m.open("f", os.O_RDONLY)
		w.want(late.passThrough() == 0 && late.id == writer.id, "a reader is parted from the writer")
	})
}

func TestWriterIsRefusedWhileAMappingOutlivesItsDescriptor(t *testing.T) {
	nothing := map[string]func(*mount){"one server": func(*mount) {}}
	across(t, func(m *mount, restart func()) {
		m.put("f", "old")
		reader := m.open("f", os.O_RDONLY)
		reader.passThrough()
		m.use(reader.id, 1)
		m.ok(reader.close())
		for range 2 {
			restart()
			m.fails(errOf(m.tryOpen("f", os.O_RDWR)), openfile.ErrPassedThrough)
		}
		m.reads("f", "old")
		m.use(reader.id, -1)
		m.ok(m.writeFile("f", overwrite, "new"))
		m.holds("f", "new")
	}, nothing, deaths, upgrades)
}

func TestNextServerClosesACacheFileThatWasNeverJournalled(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("kept", "lost")
		m := w.mount(supervised)
		m.open("kept", os.O_RDONLY).passThrough()
		unanswered := m.open("lost", os.O_RDONLY)
		m.kill()
		left := unanswered.passThrough()
		m.startServer()
		w.want(slices.Equal(m.closedBackings, []int32{left}), "closed the cache files %v, want only %d", m.closedBackings, left)
	})
}
