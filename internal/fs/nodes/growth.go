package nodes

import (
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/fs/notify"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// The methods in this file need no path lock.

// Grew moves a file to a version that starts with the same bytes and ends in lastByte. The kernel has padded its copy of the old
// last page with zeros, so the new size is shown only after it has dropped that page. Then shown is closed.
func (t *Table) Grew(n *Node, from bucket.Version, to index.Entry, lastByte byte) (shown <-chan struct{}, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n.attrs.VersionID != from.VersionID || n.attrs.Size != from.Size || n.fate != Live || t.drafts[n] != nil || t.frozen.Has(n.id) || t.resizing(n) {
		return nil, false
	}
	t.update(n, to.Fetched, to.Attrs)
	if to.Size == from.Size {
		return t.showGrowth(n, from.Size), true
	}
	// A notice makes the kernel ignore a reply with attributes that is under way, so the size is also sent as a notice.
	return t.showGrowth(n, from.Size, notify.Notice{Kind: notify.LastByte, Node: uint64(n.id), Offset: to.Size - 1, Byte: lastByte}), true
}

// AwaitGrowth waits up to KernelTimeout for the kernel to learn the new size of a file that has grown.
func (t *Table) AwaitGrowth(n *Node) {
	if shown, pending := t.pendingSizes.Get(n.id); pending {
		notify.Await(shown, KernelTimeout)
	}
}

// RollBack gives a file whose changes are lost the attributes of its stored object, under the same node. With version 0 the file
// is empty. The kernel has dropped the file's pages when shown is closed.
func (t *Table) RollBack(n *Node, stored index.Attrs) (shown <-chan struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.update(n, t.opts.Index.Stamp(), stored)
	shown = t.kernel.Post(n.notice(notify.Content)).Done()
	t.pendingSizes.Set(n.id, shown)
	return shown
}

// Freeze keeps a file at a version until Thaw. It fails if the file has another version, or the kernel has an old size.
func (t *Table) Freeze(n *Node, version bucket.VersionID) (frozen bool) {
	s := t.lock(n)
	defer t.unlock(s)
	if n.attrs.VersionID != version || t.pendingSizes.Has(n.id) {
		return false
	}
	t.frozen.Set(n.id, struct{}{})
	return true
}

// Thaw ends Freeze.
func (t *Table) Thaw(n *Node) {
	s := t.lock(n)
	defer t.unlock(s)
	t.frozen.Delete(n.id)
}

// The methods below require Table.mu.

// showGrowth shows oldSize until the kernel has dropped the file's last page, and then posts the notices in then.
func (t *Table) showGrowth(n *Node, oldSize int64, then ...notify.Notice) (shown <-chan struct{}) {
	t.oldSizes[n] = oldSize
	dropped, done := t.kernel.Post(notify.Notice{Kind: notify.Content, Node: uint64(n.id), Offset: oldSize}), make(chan struct{})
	t.pendingSizes.Set(n.id, done)
	go func() {
		defer close(done)
		<-dropped.Done()
		t.mu.Lock()
		delete(t.oldSizes, n)
		t.markUnrecorded(n)
		t.mu.Unlock()
		// The kernel may have been given the old size again meanwhile.
		<-t.kernel.Post(append(then, n.notice(notify.Attributes))...).Done()
	}()
	return done
}

// resizing reports whether notices of a change in the size of n are still on their way. The shard of n is enough for it.
func (t *Table) resizing(n *Node) bool {
	shown, pending := t.pendingSizes.Get(n.id)
	select {
	case <-shown:
		return false
	default:
		return pending
	}
}
