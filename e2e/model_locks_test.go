package e2e

import (
	"errors"
	"os"
	"path"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

// lock takes or gives up the lock of a file, which must have one holder however its descriptors read.
func (m *machine) lock(t *rapid.T) {
	h := pick(t, "handle", m.handles)
	if h.locked {
		m.unlock(h)
		return
	}
	if h.node.orphan || slices.ContainsFunc(m.handles, func(other *handle) bool { return other.locked && other.node.orphan }) {
		t.Skip("a file that another client has added to may keep its inode")
	}
	var want error
	if slices.ContainsFunc(m.handles, func(other *handle) bool { return other.locked && other.node == h.node }) {
		want = unix.EWOULDBLOCK
	}
	h.locked = m.outcome(tryLock(h.File), want)
}

// unlock also comes before a close, since a child of this process may have a copy of the descriptor for a moment.
func (m *machine) unlock(h *handle) {
	m.ok(unix.Flock(int(h.Fd()), unix.LOCK_UN))
	h.locked = false
}

// refusedAsWeights reports whether err is the one refusal that a cached file may cause.
func (m *machine) refusedAsWeights(err error, n *inode) bool {
	return errors.Is(err, syscall.ETXTBSY) && n.weights && slices.ContainsFunc(m.handles, func(h *handle) bool { return h.node == n })
}

// editCached holds a large, cached file open and locked while another descriptor changes it.
func (m *machine) editCached(t *rapid.T) {
	name, n := m.drawKnown(t)
	if n != nil || len(m.handles) > maxHandles-2 {
		t.Skip("there is no room")
	}
	data := payload()[:2*mib]
	m.flush()
	m.store.put(name, data)
	m.tree.changeOutside(name, data, !m.hierarchical)
	m.invalidate("")
	m.tree.refresh()
	m.compare(name)
	_ = m.command("warm", m.Path(name)).Run() // it fails without a cache
	reader := m.openReader(name)
	m.ok(tryLock(reader.File))
	reader.locked = true
	writer := m.openWriterOf(t, name, 0)
	if writer != nil {
		m.fails(tryLock(writer.File), unix.EWOULDBLOCK)
		m.writeAt(writer, []byte("edit"), mib)
		m.readsAt(reader.File, mib, []byte("edit"))
	}
}

// listAcrossServers replaces the server in the middle of a listing, by a kill if that loses no changes.
func (m *machine) listAcrossServers(t *rapid.T) {
	name := pick(t, "directory", m.tree.paths(func(name string, n *inode) bool { return n.kind == isDir && m.tree.settled(name) }))
	dir := value(os.Open(m.Path(name)))
	defer dir.Close()
	first := make([]byte, 3*32) // the dots, and about one name
	size, err := unix.Getdents(int(dir.Fd()), first)
	m.ok(err)
	_, _, got := unix.ParseDirent(first[:size], -1, nil)
	if m.mayKillServer() && len(m.tree.hollow()) == 0 && !slices.ContainsFunc(m.handles, func(h *handle) bool { return h.writes }) {
		m.killServer()
	} else {
		m.upgrade()
	}
	rest, err := dir.Readdirnames(0)
	m.ok(err)
	got = append(got, rest...)
	for i := range got {
		got[i] = path.Join(name, got[i])
	}
	slices.Sort(got)
	m.want(slices.Equal(got, m.tree.children(name)), "%q lists %q, want %q", name, got, m.tree.children(name))
}
