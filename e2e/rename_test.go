package e2e

import (
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

func TestRenameWithoutReplacing(t *testing.T) {
	w := newWorld(t)
	m := w.mount(everyCache)
	rename := func(to string) error {
		return unix.Renameat2(unix.AT_FDCWD, m.Path("f"), unix.AT_FDCWD, m.Path(to), unix.RENAME_NOREPLACE)
	}
	m.write("f", []byte("ours"))
	m.write("known", nil)
	m.lacks("unknown")
	w.bucket.Put("unknown", []byte("theirs"))
	w.fails(rename("known"), unix.EEXIST)
	w.fails(rename("unknown"), unix.EEXIST)
	w.stored("unknown", []byte("theirs"))
	w.ok(rename("free"))
	w.holdsOnly("free", "known", "unknown")
}

func TestOpenFilesFollowRenamesAndOutliveTheirNames(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		read, replaced, unlinked := w.bucket.PutSynthetic("d/read", 3*mib), w.bucket.PutSynthetic("replaced", 3*mib), w.bucket.PutSynthetic("unlinked", 3*mib)
		m := w.mount(everyCache)
		readers := []*os.File{m.open(read.Name, os.O_RDONLY), m.open(replaced.Name, os.O_RDONLY), m.open(unlinked.Name, os.O_RDONLY)}
		writer, before := m.create("d/written", []byte("one")), m.stat("d/read")
		w.shell(`cd "$1"; mv d e; mv e/read replaced; rm unlinked`, m.Dir)
		w.append(writer, []byte(" two"))
		w.ok(writer.Close())
		w.want(os.SameFile(before, m.stat("replaced")), "a rename changed st_ino")
		for i, want := range [][]byte{read.Bytes(), replaced.Bytes(), unlinked.Bytes()} {
			w.readsAt(readers[i], 0, want)
			w.ok(readers[i].Close())
		}
		m.lists("", "e", "replaced")
		w.stored("e/written", []byte("one two"))
		w.eventually("the copies are removed", func() bool { return slices.Equal(w.bucket.Names(), []string{"e/written", "replaced"}) })
	})
}

func TestPastTheRenameLimitMvCopies(t *testing.T) {
	w := newWorld(t)
	objects := w.fill("d/%d", 4, 10)
	m := w.mount("--rename-dir-limit=3")
	w.fails(os.Rename(m.Path("d"), m.Path("e")), unix.EXDEV)
	w.holdsOnly("d/0", "d/1", "d/2", "d/3")
	w.shell(`cd "$1"; mv d e`, m.Dir)
	w.holdsOnly("e/", "e/0", "e/1", "e/2", "e/3")
	w.stored("e/3", objects[3].Bytes())
}

func TestHierarchicalBucketRenamesAFolderInOneStep(t *testing.T) {
	t.Parallel()
	w := makeWorld(t, true)
	w.fill("d/sub/%03d", 100, 10)
	m := w.mount("--rename-dir-limit=3")
	w.ok(os.Mkdir(m.Path("d/empty"), 0o755))
	w.server.Take()
	w.ok(os.Rename(m.Path("d"), m.Path("e")))
	s := w.server.Take()
	w.want(s.Writes == 1 && len(w.bucket.Names()) == 100, "the rename cost %v", s)
	w.want(slices.Equal(w.bucket.Folders(), []string{"e/", "e/empty/", "e/sub/"}), "the folders are %q", w.bucket.Folders())
	w.mount().lists("e", "empty", "sub")
}
