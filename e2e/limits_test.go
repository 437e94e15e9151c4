package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestLimitsOfNames(t *testing.T) {
	w := newWorld(t)
	m := w.mount()
	m.write(strings.Repeat("n", 255), nil)
	_, err := os.Create(m.Path(strings.Repeat("n", 256)))
	w.fails(err, unix.ENAMETOOLONG)

	deepest := strings.Repeat("d/", 511)
	w.bucket.Put(deepest+"f", nil)
	m.write(deepest+"ff", []byte("at 1,024 bytes"))
	w.server.Take()
	_, err = os.Create(m.Path(deepest + "fff"))
	w.fails(err, unix.ENAMETOOLONG)
	w.fails(os.Mkdir(m.Path(deepest+"ddd"), 0o755), unix.ENAMETOOLONG)
	w.silent("a name that is too long")
}

func TestLimitOfFileSize(t *testing.T) {
	w := newWorld(t)
	m := w.mount()
	file := m.create("f", []byte("kept"))
	_, err := file.WriteAt([]byte("x"), 5<<40)
	w.fails(err, unix.EFBIG)
	w.fails(file.Truncate(5<<40+1), unix.EFBIG)
	w.ok(file.Close())
	w.stored("f", []byte("kept"))

	o := w.bucket.PutSynthetic("large", 4<<30+1000)
	w.mount(w.cached, "--file-cache-max-size-mb=100").readsRange(o, o.Size-100, 100)
}

func TestReadersCostNoDescriptorsAndWritersOneEach(t *testing.T) {
	w := newWorld(t)
	objects, dir := w.fill("d/%04d", 600, 100), w.newMountPoint()
	cmd := w.command("--foreground", w.connection(), w.cached, "data", dir)
	cmd.Path, cmd.Args = "/bin/sh", append([]string{"sh", "-c", `ulimit -n 300; exec "$@"`, "sh"}, cmd.Args...)
	m := w.start(cmd, dir)
	m.list("d")
	for _, o := range objects {
		w.readsAt(m.open(o.Name, os.O_RDONLY), 0, o.Bytes())
	}

	w.ok(os.Mkdir(m.Path("new"), 0o755))
	var writers []*os.File
	var err error
	for err == nil {
		writers = append(writers, m.create(fmt.Sprint("new/", len(writers)), nil))
		_, err = writers[len(writers)-1].WriteString("data")
	}
	w.fails(err, unix.EMFILE)
	w.want(len(writers) > 100, "only %d files could be written at once", len(writers))
	for i, file := range writers[:len(writers)-1] {
		w.ok(file.Close())
		w.stored(fmt.Sprint("new/", i), []byte("data"))
	}
}
