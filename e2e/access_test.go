package e2e

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
)

var nobody = &syscall.Credential{Uid: 65534, Gid: 65534}

// dropPrivilege makes the commands that follow run as a user who mounts through fusermount3.
func (w *world) dropPrivilege() {
	w.t.Helper()
	if os.Geteuid() != 0 {
		return
	}
	_, err := mounttable.Helper()
	if value(os.Stat("/dev/fuse")).Mode()&0o006 != 0o006 {
		err = errors.New("/dev/fuse is closed to them")
	}
	need(w.t, "FUSE for other users", err)
	must(os.Chmod(w.dir, 0o777|os.ModeSticky))
	w.user = nobody
}

func TestAnotherUserIsKeptOut(t *testing.T) {
	needRoot(t)
	w := newWorld(t)
	o := w.bucket.Put("f", []byte("content"))
	private, shared, closed := w.mount(w.cached), w.mount(w.cached, "-o allow_other"), w.mount("-o allow_other,ro --file-mode=600")
	shared.reads(o)
	closed.reads(o)
	shared.awaitCached(o)
	shared.create("unfinished", []byte("content"))

	w.user = nobody
	w.same("a file that all may read", w.run(exec.Command("cat", shared.Path("f"))), o.Bytes())
	for _, cmd := range []*exec.Cmd{
		exec.Command("cat", private.Path("f")), exec.Command("cat", closed.Path("f")),
		exec.Command("tee", shared.Path("f")), exec.Command("rm", "-f", shared.Path("f")), exec.Command("mkdir", shared.Path("d")),
		exec.Command("ls", w.path("cache/cistern-0")), exec.Command("ls", w.path("cistern-0")),
	} {
		w.refuses(cmd, "Permission denied")
	}
	for _, command := range []string{"status", "warm", "invalidate"} {
		w.refuses(w.command(command, shared.Dir), "only root and the user who mounted")
	}
	address := control.Address(value(mounttable.Read())[shared.Dir].Device)
	w.same("the answer to a client that does not check", w.run(exec.Command("ask-socket", address)), nil)
	w.user = nil
	w.want(strings.HasPrefix(string(w.run(exec.Command("ask-socket", address))), "HTTP/1"), "root got no answer")
}

func TestUsersShareACacheDirectoryButNotItsEntries(t *testing.T) {
	needRoot(t)
	w := newWorld(t)
	o := w.bucket.Put("f", []byte("content"))
	must(os.Mkdir(w.path("cache"), 0o755))
	must(os.Chmod(w.path("cache"), 0o777|os.ModeSticky))
	first := w.mount(w.cached)
	first.reads(o)
	first.awaitCached(o)
	w.dropPrivilege()
	m := w.mount(w.cached)
	w.shell(`cat "$1/f"; echo written >"$1/g"`, m.Dir)
	w.want(w.server.Take().Reads == 1, "another user's entry was served")
	w.stored("g", []byte("written\n"))
	w.run(w.command("unmount", m.Dir))
	w.ok(m.Wait())
}

func TestSymlinkPlantedInTheSpoolOfARunningMountIsNotFollowed(t *testing.T) {
	w := newWorld(t)
	m := w.mount()
	w.shell(`cd "$1"; mkdir -m 700 target; cd cistern-*; rmdir spool; ln -s ../target spool`, w.dir)
	w.fails(os.WriteFile(m.Path("f"), []byte("secret"), 0o644), syscall.EIO)
	w.want(len(value(os.ReadDir(w.path("target")))) == 0, "the symlink was followed")
	w.holdsOnly()
}
