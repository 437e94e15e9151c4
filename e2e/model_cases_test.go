package e2e

import (
	"os"
	"syscall"
	"testing"
)

// Each test here is a failure that TestModel has found, reduced to its fewest steps.

func TestInvalidatedDirectoryThatIsGoneFreesItsName(t *testing.T) {
	w := newWorld(t)
	for _, name := range []string{"removed/f", "written/f", "kept/f"} {
		w.bucket.Put(name, nil)
	}
	m := w.mount(everyCache)
	w.ok(os.Remove(m.Path("removed/f")))
	w.ok(os.Remove(m.Path("written/f")))
	w.same("the directory of a program", w.shell(`cd "$1/kept"; cistern invalidate "$1"; /bin/pwd -P`, m.Dir), []byte(m.Path("kept")+"\n"))
	w.fails(syscall.Rmdir(m.Path("removed")), syscall.ENOENT)
	m.write("written", []byte("a file"))
}
