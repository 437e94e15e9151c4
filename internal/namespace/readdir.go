package namespace

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/index"
)

var errListingMoved = fmt.Errorf("%w: the directory was renamed while it was being listed", ErrStale)

// Dir is an open directory.
type Dir struct {
	// Cached lets the kernel serve and keep the listing.
	Cached bool

	ns     *Namespace
	node   *Node
	kernel *kernelListing
	names  []string // what the kernel held when this was opened

	mu        sync.Mutex // guards the rest
	begun     bool
	whole     bool // the listing has all arrived
	expiry    *time.Timer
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
	if ns.opts.ListTTL > 0 {
		h.joinKernelListing()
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
		h.leaveKernelListing()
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
	if position > 0 && !h.begun && h.names != nil {
		h.resume(position, sink)
		return nil
	}
	for {
		if position == 0 || !h.begun {
			h.begin()
		}
		if err := h.read(ctx, position, lookups, sink); position > 0 || !errors.Is(err, errListingMoved) {
			return err
		}
	}
}

func (h *Dir) read(ctx context.Context, position int, lookups bool, sink Sink) error {
	for added := h.addOwn(position, lookups, sink); !added && h.listing != nil; {
		position = max(position, len(h.own))
		entries, err := h.listing.From(ctx, position-len(h.own))
		if err == nil && !h.whole {
			err = h.checkUnmoved(ctx)
		}
		if err != nil {
			return err
		}
		if len(entries) == 0 {
			h.endKernelListing(ctx)
			return nil
		}
		added, position = h.addListed(entries, position, lookups, sink), position+len(entries)
	}
	return nil
}

// checkUnmoved keeps a rename from passing for the end of a listing whose pages are still arriving.
func (h *Dir) checkUnmoved(ctx context.Context) error {
	done := h.listing.Done()
	h.ns.mu.Lock()
	defer h.ns.mu.Unlock()
	if err := h.ns.awaitMoves(ctx, h.node); err != nil {
		return err
	}
	if h.node.dir.path != h.path {
		return errListingMoved
	}
	h.whole = done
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
	h.begun, h.whole, h.path, h.changedAt, h.own = true, false, d.path, d.changedAt, nil
	if d.volume == nil {
		h.own = slices.Sorted(maps.Keys(ns.volumes))
		return
	}
	if !ns.opts.ReadOnly {
		drafts := ns.draftsIn(h.node)
		for name, n := range d.children {
			if drafts[n] || ns.justEmptied(n) {
				h.own = append(h.own, name)
			}
		}
		slices.Sort(h.own)
	}
	if h.listing = d.volume.Tree.List(d.path); h.kernel != nil {
		h.kernel.restart(d.changedAt)
	}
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
		e, sure := d.recheck(entries[i], h.listing.Started)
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
