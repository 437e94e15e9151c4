package openfile

import (
	"maps"
	"time"

	"github.com/cistern-fs/cistern/internal/namespace/nodes"
)

// route is how the kernel reads through a descriptor. It fails an open whose route differs from that
// of the node's other descriptors. A writer always goes through the page cache.
type route uint8

const (
	undecided route = iota
	pageCache
	passthrough
	routeCount
)

// Backing offers a cache file that holds one generation of a node.
type Backing struct {
	Generation int64
	// Register hands the file to the kernel, and returns its ID there, or 0.
	Register func() int32
}

// Route decides how a reader's descriptor reads. It returns the ID of the cache file that it is passed
// through to, or 0 for the page cache. offer may be nil.
func (t *Table) Route(h Handle, offer *Backing) (backing int32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	f := t.handles[h].file
	if f.backing == 0 && offer != nil && f.routes[pageCache] == 0 && f.writers == 0 && !t.expectsWriter(f.node) {
		t.beginPassthrough(f, offer)
	}
	if f.backing == 0 {
		t.takeRoute(h, pageCache)
	} else {
		t.takeRoute(h, passthrough)
	}
	return f.backing
}

// PassedThrough returns how many files the kernel is reading straight from the cache.
func (t *Table) PassedThrough() int {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.passedThrough
}

// AvoidPassthrough makes the kernel open a new node in place of n, if n is being passed through.
func (t *Table) AvoidPassthrough(n *nodes.Node) error {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if f := t.files[n]; f == nil || f.backing == 0 {
		return nil
	}
	t.Nodes.Retire(n)
	return nodes.ErrStale
}

// The methods below require Table.mu.

func (t *Table) beginPassthrough(f *file, offer *Backing) {
	frozen := t.Nodes.Freeze(f.node, offer.Generation)
	if !frozen {
		return
	}
	f.backing = offer.Register()
	if f.backing == 0 {
		t.Nodes.Thaw(f.node)
		return
	}
	t.passedThrough++
}

func (t *Table) takeRoute(h Handle, r route) {
	open := t.handles[h]
	open.route = r
	open.file.routes[r]++
	t.handles[h] = open
	t.markHandleUnsaved(h, open.file)
}

// leaveRoute returns the ID of a cache file that no descriptor reads any more, or 0.
func (t *Table) leaveRoute(open handle) (unused int32) {
	f := open.file
	if open.route == undecided {
		return 0
	}
	f.routes[open.route]--
	if open.route != passthrough || f.routes[passthrough] > 0 {
		return 0
	}
	t.Nodes.Thaw(f.node)
	t.passedThrough--
	unused, f.backing = f.backing, 0
	return unused
}

// redirectWriter sends a writer to a new node if this one is being passed through, since there the
// kernel would write to the cache file. The kernel tries only once more, so until the writer is back
// the new node is not passed through either.
func (t *Table) redirectWriter(f *file, access Access) error {
	if !access.Write || f.backing == 0 {
		return nil
	}
	now := time.Now()
	maps.DeleteFunc(t.redirected, func(_ uint64, until time.Time) bool { return now.After(until) })
	t.redirected[t.Nodes.Describe(f.node).Ino] = now.Add(openFollows)
	t.Nodes.Retire(f.node)
	return nodes.ErrStale
}

func (t *Table) expectsWriter(n *nodes.Node) bool {
	until, noted := t.redirected[t.Nodes.Describe(n).Ino]
	return noted && time.Now().Before(until)
}
