package namespace

import "sync/atomic"

// ID names a node for as long as the kernel holds it. The root's is 1.
type ID uint32

const pageNodes = 4096

type page [pageNodes]atomic.Pointer[Node]

// table finds a node by its ID without a lock. Changes require Namespace.mu.
type table struct {
	pages   atomic.Pointer[[]*page]
	free    []ID
	last    ID
	lastIno uint64
}

func (t *table) slot(id ID) *atomic.Pointer[Node] {
	return &(*t.pages.Load())[id/pageNodes][id%pageNodes]
}

// add numbers inodes in the order that names are listed. cp reads a directory in the order of
// those numbers, and only reads in listing order can be fetched ahead.
func (t *table) add(n *Node) {
	t.lastIno++
	n.ino = t.lastIno
	if last := len(t.free) - 1; last >= 0 {
		n.id, t.free = t.free[last], t.free[:last]
	} else {
		t.last++
		n.id = t.last
	}
	var pages []*page
	if p := t.pages.Load(); p != nil {
		pages = *p
	}
	if int(n.id/pageNodes) == len(pages) {
		t.pages.Store(new(append(pages, new(page))))
	}
	t.slot(n.id).Store(n)
}

func (t *table) remove(n *Node) {
	t.slot(n.id).Store(nil)
	t.free = append(t.free, n.id)
}

func (t *table) count() int { return int(t.last) - len(t.free) }

// Node returns a node that the kernel holds.
func (ns *Namespace) Node(id ID) *Node { return ns.nodes.slot(id).Load() }

// Forget takes back references that lookups gave out.
func (ns *Namespace) Forget(n *Node, lookups uint32) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	if n.lookups -= lookups; n.lookups == 0 && n != ns.root {
		n.detach()
		ns.nodes.remove(n)
	}
}
