package e2e

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"syscall"

	"pgregory.net/rapid"
)

const (
	maxHandles = 4
	maxSize    = 20 * mib
)

type handle struct {
	*os.File
	node            *inode
	writes, appends bool
	locked          bool
}

func (m *machine) writingActions() map[string]func(*rapid.T) {
	return map[string]func(*rapid.T){
		"write file": m.writeFile, "open to write": m.openToWrite, "pwrite": m.pwrite, "pwrite again": m.pwrite,
		"edit": m.edit, "ftruncate": m.ftruncate, "fsync": m.fsync, "truncate": m.truncate, "conflict": m.conflict, "edit cached": m.editCached,
		"mkdir": m.mkdir, "rmdir": m.rmdir, "symlink": m.symlink, "unlink": m.unlink, "rename": m.rename, "rename again": m.rename,
	}
}

// drawKnown is drawPath for a name whose existence the mount is sure of. Its content may be out of date.
func (m *machine) drawKnown(t *rapid.T) (string, *inode) {
	name := m.drawPath(t)
	n := m.tree.nodes[name]
	if !m.tree.reachable(name) || n != nil && n.kind == isDir && !m.tree.settled(name) {
		t.Skip("the mount may be out of date")
	}
	return name, n
}

// outcome checks a call's error, and reports whether the call took effect.
func (m *machine) outcome(got, want error) bool {
	m.t.Helper()
	m.fails(got, want)
	return want == nil
}

func (m *machine) openToRead(t *rapid.T) {
	if len(m.handles) == maxHandles {
		t.Skip("enough is open")
	}
	m.openReader(m.drawFile(t, func(name string, _ *inode) bool { return m.tree.settled(name) }))
}

func (m *machine) openReader(name string) *handle {
	h := &handle{File: m.open(name, os.O_RDONLY), node: m.tree.nodes[name]}
	h.node.weights = h.node.weights || path.Ext(name) == ".pt"
	m.handles = append(m.handles, h)
	return h
}

func (m *machine) openToWrite(t *rapid.T) {
	if len(m.handles) == maxHandles {
		t.Skip("enough is open")
	}
	m.openWriter(t, rapid.SampledFrom([]int{0, os.O_TRUNC, os.O_APPEND, os.O_EXCL}).Draw(t, "flags"))
}

func (m *machine) openWriter(t *rapid.T, flags int) *handle {
	name, _ := m.drawKnown(t)
	return m.openWriterOf(t, name, flags)
}

func (m *machine) openWriterOf(t *rapid.T, name string, flags int) *handle {
	n := m.tree.nodes[name]
	var want error
	switch {
	case n == nil:
	case flags == os.O_EXCL:
		want = syscall.EEXIST
	case n.kind == isDir:
		want = syscall.EISDIR
	case n.kind == isLink:
		want = syscall.ELOOP
	}
	file, err := os.OpenFile(m.Path(name), os.O_RDWR|os.O_CREATE|syscall.O_NOFOLLOW|flags, 0o644)
	if m.refusedAsWeights(err, n) || !m.outcome(err, want) {
		return nil
	}
	t.Cleanup(func() { _ = file.Close() })
	if n == nil {
		n = &inode{data: []byte{}, dirty: true, changed: true, blank: true}
		m.tree.nodes[name] = n
	} else if flags == os.O_TRUNC {
		n.data, n.dirty, n.changed, n.blank = []byte{}, true, true, true
	}
	delete(m.tree.earlier, name) // a writer starts from what the bucket holds
	n.writers++
	m.handles = append(m.handles, &handle{File: file, node: n, writes: true, appends: flags == os.O_APPEND})
	return m.handles[len(m.handles)-1]
}

func (m *machine) writeFile(t *rapid.T) {
	data := drawData(t)
	if h := m.openWriter(t, os.O_TRUNC); h != nil {
		m.writeAt(h, data, 0)
		m.closeHandle(h)
	}
}

func (m *machine) drawWriter(t *rapid.T) *handle {
	return pick(t, "writer", slices.DeleteFunc(slices.Clone(m.handles), func(h *handle) bool { return !h.writes }))
}

func drawOffset(t *rapid.T, n *inode) int {
	return rapid.OneOf(rapid.Just(len(n.data)), rapid.IntRange(0, len(n.data)+5000)).Draw(t, "offset")
}

// edit makes several changes through one descriptor, which single steps seldom do.
func (m *machine) edit(t *rapid.T) {
	h := m.drawWriter(t)
	changes := []func(*rapid.T, *handle){m.pwriteTo, m.resize, m.resize, m.renameAbove}
	for _, i := range rapid.SliceOfN(rapid.IntRange(0, len(changes)-1), 3, 6).Draw(t, "changes") {
		changes[i](t, h)
	}
}

func (m *machine) renameAbove(t *rapid.T, h *handle) {
	name, named := m.tree.pathOf(h.node)
	if dir := path.Dir(name); named && dir != "." && m.tree.settled(dir) {
		m.renameFrom(t, dir)
	}
}

func (m *machine) pwrite(t *rapid.T) { m.pwriteTo(t, m.drawWriter(t)) }

func (m *machine) pwriteTo(t *rapid.T, h *handle) {
	if len(h.node.data) > maxSize {
		t.Skip("large enough")
	}
	m.writeAt(h, drawData(t), drawOffset(t, h.node))
}

func resized(data []byte, size int) []byte {
	out := make([]byte, size)
	copy(out, data)
	return out
}

func (m *machine) writeAt(h *handle, data []byte, off int) {
	if len(data) == 0 {
		return
	}
	n := h.node
	if h.appends {
		off = len(n.data)
		m.append(h.File, data)
	} else {
		_, err := h.WriteAt(data, int64(off))
		m.ok(err)
	}
	n.data, n.dirty, n.changed = resized(n.data, max(len(n.data), off+len(data))), true, true
	n.blank = false
	copy(n.data[off:], data)
}

func (m *machine) ftruncate(t *rapid.T) { m.resize(t, m.drawWriter(t)) }

func (m *machine) resize(t *rapid.T, h *handle) {
	size, n := drawOffset(t, h.node), h.node
	m.ok(h.Truncate(int64(size)))
	n.data, n.dirty, n.changed = resized(n.data, size), true, true
}

func (m *machine) truncate(t *rapid.T) {
	name := m.drawFile(t, func(name string, n *inode) bool { return m.tree.reachable(name) && n.writers == 0 })
	n := m.tree.nodes[name]
	size := drawOffset(t, n)
	err := os.Truncate(m.Path(name), int64(size))
	if m.refusedAsWeights(err, n) {
		return
	}
	m.ok(err)
	n.data, n.dirty = resized(n.data, size), true
	m.tree.commit(n)
	delete(m.tree.earlier, name)
	m.awaitCommit(n) // an earlier writer's close may still be on its way, and then that commits
}

func (m *machine) fsync(t *rapid.T) {
	h := m.drawWriter(t)
	m.ok(h.Sync())
	m.tree.commit(h.node)
}

func (m *machine) pread(t *rapid.T) {
	h := pick(t, "handle", m.handles)
	n := h.node
	off, got := drawOffset(t, n), make([]byte, 1+sizes.Draw(t, "size"))
	count, err := h.ReadAt(got, int64(off))
	if n.orphan && errors.Is(err, syscall.ESTALE) {
		return
	} else if !errors.Is(err, io.EOF) {
		m.ok(err)
	}
	m.same(h.Name(), got[:count], n.data[min(off, len(n.data)):min(off+len(got), len(n.data))])
	if name, ok := m.tree.pathOf(n); ok && m.tree.reachable(name) {
		info, err := h.Stat()
		m.ok(err)
		m.want(os.SameFile(info, m.stat(name)), "%q has another inode number than its descriptor", name)
	}
}

func (m *machine) close(t *rapid.T) { m.closeHandle(pick(t, "handle", m.handles)) }

func (m *machine) drop(h *handle) {
	if m.handles = slices.DeleteFunc(m.handles, func(other *handle) bool { return other == h }); h.writes {
		h.node.writers--
	}
}

func (m *machine) closeHandle(h *handle) {
	if n := h.node; h.writes && n.blank && n.writers > 1 { // or the commit depends on whether the mount finds the other descriptor
		m.ok(h.Sync())
	}
	m.unlock(h)
	m.ok(h.Close())
	m.drop(h)
	if h.writes {
		m.tree.commit(h.node)
	}
}

// awaitCommit waits for a commit that no close waits for.
func (m *machine) awaitCommit(n *inode) {
	if name, ok := m.tree.pathOf(n); ok {
		m.eventually(name+" is committed", func() bool {
			dirty := m.tree.paths(func(_ string, n *inode) bool { return n.dirty })
			m.flush()
			return m.store.has(name, n.data) && m.status().UncommittedFiles <= len(dirty)
		})
	}
}

// conflict lets another client get in ahead of a close.
func (m *machine) conflict(t *rapid.T) {
	h := m.drawWriter(t)
	n := h.node
	name, named := m.tree.pathOf(n)
	theirs := drawData(t)
	if !named || !n.changed || n.writers > 1 || !m.tree.reachable(name) {
		t.Skip("the close would not commit")
	}
	theirs = append(slices.Clip(theirs), fmt.Sprint("theirs ", len(n.data), m.conflicts)...) // On S3 the same bytes would be the same version.
	m.conflicts++
	m.store.put(name, theirs)
	m.unlock(h)
	m.fails(h.Close(), syscall.ESTALE)
	m.drop(h)
	m.tree.changeOutside(name, theirs, false)
	delete(m.tree.earlier, name) // the mount has learnt of it
	m.compare(name)
	m.compare(path.Dir(name))
}

func (m *machine) add(t *rapid.T, made *inode, call func(path string) error) {
	name, n := m.drawKnown(t)
	var want error
	if n != nil {
		want = syscall.EEXIST
	}
	if m.outcome(call(m.Path(name)), want) {
		if m.tree.nodes[name] = made; made.kind == isLink {
			m.tree.objects[name] = made.data
		}
	}
}

func (m *machine) mkdir(t *rapid.T) {
	m.add(t, &inode{kind: isDir}, func(path string) error { return os.Mkdir(path, 0o755) })
}

func (m *machine) symlink(t *rapid.T) {
	target := "/nowhere/" + names.Draw(t, "target")
	m.add(t, &inode{kind: isLink, data: []byte(target), stored: true}, func(path string) error { return os.Symlink(target, path) })
}

func (m *machine) rmdir(t *rapid.T) {
	name, n := m.drawKnown(t)
	var want error
	switch {
	case n == nil:
		want = syscall.ENOENT
	case n.kind != isDir:
		want = syscall.ENOTDIR
	case len(m.tree.children(name)) > 0:
		want = syscall.ENOTEMPTY
	}
	if m.outcome(syscall.Rmdir(m.Path(name)), want) {
		m.tree.remove(name)
	}
}

func (m *machine) unlink(t *rapid.T) {
	name, n := m.drawKnown(t)
	var want error
	if n == nil {
		want = syscall.ENOENT
	} else if n.kind == isDir {
		want = syscall.EISDIR
	}
	if m.outcome(syscall.Unlink(m.Path(name)), want) {
		m.tree.remove(name)
	}
}

func (m *machine) rename(t *rapid.T) {
	m.renameFrom(t, pick(t, "source", m.tree.paths(func(name string, n *inode) bool {
		return name != "." && m.tree.reachable(name) && (n.kind != isDir || m.tree.settled(name))
	})))
}

func (m *machine) renameFrom(t *rapid.T, from string) {
	t.Logf("from: %s", from)
	to, target := m.drawKnown(t)
	if target != nil && !m.tree.nodes[from].stored && !m.tree.settled(to) {
		t.Skip("its commit would meet a conflict")
	}
	if m.outcome(syscall.Rename(m.Path(from), m.Path(to)), m.tree.renameError(from, to)) {
		m.tree.rename(from, to)
	}
}
