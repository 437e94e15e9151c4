package namespace

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/cistern-fs/cistern/internal/index"
)

// kernelListing is the listing that the kernel caches for a directory. The kernel takes a position
// in one listing for the same position in another, so only one at a time may be in use.
type kernelListing struct {
	// names lets a reader go on here when the kernel drops the listing half way.
	names     []string
	complete  bool
	started   index.Stamp
	changedAt index.Stamp // the directory's, then
	users     int
}

func (k *kernelListing) expire() {
	if k != nil {
		k.complete, k.changedAt = false, -1
	}
}

// Dir is an open directory.
type Dir struct {
	// Cached lets the kernel serve and keep the listing.
	Cached bool

	ns     *Namespace
	node   *Node
	kernel *kernelListing

	mu        sync.Mutex // guards the rest
	begun     bool
	path      string
	changedAt index.Stamp
	// own are the names that only this mount knows of. They come first, in order.
	own     []string
	listing *index.Listing
}

// DirEntry is a name in a listing, and the position after it.
type DirEntry struct {
	Name string
	Kind index.Kind
	Ino  uint64 // 0 if unknown
	Next int
}

// OpenDir sends no request.
func (ns *Namespace) OpenDir(n *Node) *Dir {
	h := &Dir{ns: ns, node: n}
	if ns.opts.ListTTL == 0 {
		return h
	}
	ns.mu.Lock()
	d := n.dir
	k, expired := d.listing, false
	switch {
	case d.volume == nil:
	case k != nil && k.complete && k.changedAt == d.changedAt && ns.opts.Index.Left(k.started, ns.opts.ListTTL) > 0:
		h.kernel = k
	case k == nil || k.users == 0:
		d.listing, expired = &kernelListing{}, k != nil
		h.kernel = d.listing
	}
	if h.Cached = h.kernel != nil; h.Cached {
		h.kernel.users++
	}
	ns.mu.Unlock()
	if expired {
		ns.kernel.DropContent(n.id) // it waits for no operation: a listing's pages are never locked across one
	}
	return h
}

// Close ends the listing.
func (h *Dir) Close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.listing != nil {
		h.listing.Close()
	}
	if h.kernel != nil {
		h.ns.mu.Lock()
		defer h.ns.mu.Unlock()
		h.kernel.users--
	}
}

// Inos returns the inode numbers of the directory and of its parent.
func (h *Dir) Inos() (own, parent uint64) {
	h.ns.mu.RLock()
	defer h.ns.mu.RUnlock()
	if h.node.parent == nil {
		return h.node.ino, h.node.ino
	}
	return h.node.ino, h.node.parent.ino
}

// Sink takes the entries of a listing.
type Sink interface {
	// Fits reports whether there is room for one more entry with this name.
	Fits(name string) bool
	// Add takes an entry and its lookup, which has ID 0 if the name is not to be looked up.
	Add(DirEntry, Info)
}

// Read passes entries from position on to sink, and none only at the end. With lookups, each comes with its node.
func (h *Dir) Read(ctx context.Context, position int, lookups bool, sink Sink) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if position > 0 && !h.begun && h.resume(position, sink) {
		return nil
	}
	if position == 0 || !h.begun {
		h.begin()
	}
	for added := h.addOwn(position, lookups, sink); !added && h.listing != nil; {
		position = max(position, len(h.own))
		entries, err := h.listing.From(ctx, position-len(h.own))
		if err != nil {
			return err
		}
		if len(entries) == 0 {
			h.end(ctx)
			return nil
		}
		added, position = h.addListed(entries, position, lookups, sink), position+len(entries)
	}
	return nil
}

func (h *Dir) begin() {
	if h.listing != nil {
		h.listing.Close()
	}
	ns := h.ns
	ns.mu.Lock()
	defer ns.mu.Unlock()
	d := h.node.dir
	h.begun, h.path, h.changedAt, h.own = true, d.path, d.changedAt, nil
	if d.volume == nil {
		h.own = slices.Sorted(maps.Keys(ns.volumes))
		return
	}
	if !ns.opts.ReadOnly {
		for name, n := range d.children {
			if ns.open[n].dirty() || ns.lingers(n) {
				h.own = append(h.own, name)
			}
		}
		slices.Sort(h.own)
	}
	if h.listing = d.volume.Tree.List(d.path); h.kernel != nil {
		h.kernel.complete, h.kernel.changedAt = false, d.changedAt
	}
}

// end notes that the kernel now has the whole listing.
func (h *Dir) end(ctx context.Context) {
	if h.kernel == nil {
		return
	}
	entries, _ := h.listing.From(ctx, 0)
	names := append(make([]string, 0, len(h.own)+len(entries)), h.own...)
	for i := range entries {
		if _, twice := slices.BinarySearch(h.own, entries[i].Name); twice {
			names = append(names, "")
		} else {
			names = append(names, entries[i].Name)
		}
	}
	h.ns.mu.Lock()
	defer h.ns.mu.Unlock()
	h.kernel.names, h.kernel.started, h.kernel.complete = names, h.listing.Started, h.kernel.changedAt == h.changedAt
}

// resume goes on with a listing that the kernel has served so far.
func (h *Dir) resume(position int, sink Sink) bool {
	h.ns.mu.RLock()
	defer h.ns.mu.RUnlock()
	if h.kernel == nil || h.kernel.names == nil {
		return false
	}
	d := h.node.dir
	for ; position < len(h.kernel.names) && sink.Fits(h.kernel.names[position]); position++ {
		e := DirEntry{Name: h.kernel.names[position], Next: position + 1}
		if n := d.children[e.Name]; n != nil {
			e.Kind, e.Ino = n.entry.Kind, n.ino
		}
		if e.Name != "" {
			sink.Add(e, Info{})
		}
	}
	return true
}

func (h *Dir) addOwn(position int, lookups bool, sink Sink) (added bool) {
	if position >= len(h.own) {
		return false
	}
	h.ns.mu.Lock()
	defer h.ns.mu.Unlock()
	d := h.node.dir
	for i, name := range h.own[position:] {
		if !sink.Fits(name) {
			break
		}
		if n := d.children[name]; n != nil || d.volume == nil {
			h.add(DirEntry{Name: name, Kind: index.Dir, Next: position + i + 1}, n, lookups, sink)
			added = true
		}
	}
	return added
}

func (h *Dir) addListed(entries []index.Entry, position int, lookups bool, sink Sink) (added bool) {
	ns := h.ns
	ns.mu.Lock()
	defer ns.mu.Unlock()
	d := h.node.dir
	for i := range entries {
		if !sink.Fits(entries[i].Name) {
			return true
		}
		if _, twice := slices.BinarySearch(h.own, entries[i].Name); twice {
			continue
		}
		e, sure := d.recheck(entries[i])
		n := d.children[e.Name]
		if sure && lookups && d.path == h.path && e.Kind != index.Absent {
			n = ns.adopt(h.node, e)
		} else if n != nil && (n.entry.Kind != e.Kind || n.entry.Generation != e.Generation) && n.entry.Fetched < e.Fetched && !ns.open[n].dirty() {
			n = nil
		}
		if n != nil || e.Kind != index.Absent {
			h.add(DirEntry{Name: e.Name, Kind: e.Kind, Next: position + i + 1}, n, lookups, sink)
			added = true
		}
	}
	return added
}

// add requires Namespace.mu.
func (h *Dir) add(e DirEntry, n *Node, lookups bool, sink Sink) {
	var info Info
	if n != nil {
		if e.Kind, e.Ino = n.entry.Kind, n.ino; lookups {
			info = h.ns.info(n)
		}
	}
	sink.Add(e, info)
}
