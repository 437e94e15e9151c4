package namespace

import (
	"context"
	"errors"
	"maps"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/format"
	"github.com/cistern-fs/cistern/internal/index"
)

const (
	// emptiedStays is how long a directory without a placeholder outlives its last object, when this
	// mount removed that: rm -r has yet to remove the directory, or a job to fill it again.
	emptiedStays = time.Minute
	// maxAbsent bounds the missing names of one directory that the kernel may remember. Each must be
	// known here too, since only a name can be invalidated.
	maxAbsent = 1024
)

// Lookup finds a name in a directory.
func (ns *Namespace) Lookup(ctx context.Context, parent *Node, name string) (Info, error) {
	if len(name) > format.MaxName {
		return Info{}, format.ErrNameTooLong
	}
	for {
		ns.mu.Lock()
		d := parent.dir
		if n := d.children[name]; n != nil && (n.isTop() || ns.fresh(&n.entry) > 0 || ns.open[n].dirty()) {
			defer ns.mu.Unlock()
			return ns.info(n), nil
		}
		v, path := d.volume, d.path
		ns.mu.Unlock()
		if v == nil {
			return ns.lookupBucket(ctx, name)
		}
		found, err := v.Tree.Lookup(ctx, path, name)
		if err != nil {
			return Info{}, err
		}
		if info, ok := ns.answer(parent, path, found); ok {
			return info, nil
		}
	}
}

// answer fails if the directory has been renamed since it was asked about.
func (ns *Namespace) answer(parent *Node, path string, found index.Found) (Info, bool) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	d := parent.dir
	if d.path != path {
		return Info{}, false
	}
	if found.Contradicts {
		d.listing.expire()
	}
	e, sure := d.recheck(found.Entry, found.Fetched)
	if n := ns.adopt(parent, e); n != nil {
		if !sure && n.entry.Fetched == e.Fetched {
			n.entry.Fetched = 0
		}
		return ns.info(n), true
	}
	valid := ns.fresh(&e)
	if !sure || valid == 0 || !ns.noteAbsent(d, e) {
		valid = 0
	}
	return Info{Valid: valid}, true
}

// The methods below require Namespace.mu, unless they take a context.

// recheck replaces an entry that a change by this mount may have overtaken since it was asked for.
func (d *directory) recheck(e index.Entry, asked index.Stamp) (_ index.Entry, sure bool) {
	if e.Fetched > d.changedAt {
		return e, true
	}
	if known, ok := d.volume.Tree.Peek(d.path, e.Name); ok && known.Fetched >= max(e.Fetched, asked, 1) {
		return known, true
	}
	return e, false
}

// adopt returns the node for what the bucket holds under a name, or nil for nothing.
func (ns *Namespace) adopt(parent *Node, e index.Entry) *Node {
	switch n := parent.dir.children[e.Name]; {
	case n == nil:
	case n.entry.Fetched > e.Fetched || ns.open[n].dirty():
		return n
	case n.entry.Kind == e.Kind && n.entry.Generation == e.Generation:
		n.entry.Fetched, n.entry.Stat = e.Fetched, e.Stat
		return n
	case ns.moving(n) != nil || e.Kind == index.Absent && ns.lingers(n):
		return n
	default:
		n.detach()
	}
	if e.Kind == index.Absent {
		return nil
	}
	return ns.newNode(parent, e)
}

// lingers reports whether n is a directory that stays although the bucket may hold nothing under it.
func (ns *Namespace) lingers(n *Node) bool {
	return ns.justEmptied(n) || n.dir != nil && len(ns.draftsIn(n)) > 0
}

func (ns *Namespace) justEmptied(n *Node) bool {
	return n.dir != nil && ns.opts.Index.Left(n.dir.emptiedAt, emptiedStays) > 0
}

// draftsIn returns the children of dir that have uncommitted changes, or hold a file that has.
func (ns *Namespace) draftsIn(dir *Node) (children map[*Node]bool) {
	if len(dir.dir.children) == 0 {
		return nil
	}
	children = map[*Node]bool{}
	for n, f := range ns.open {
		for above := n; f.dirty() && above != nil && above.attached(); above = above.parent {
			if above.parent == dir {
				children[above] = true
			}
		}
	}
	return children
}

func (ns *Namespace) noteAbsent(d *directory, e index.Entry) bool {
	if _, noted := d.absent[e.Name]; !noted && len(d.absent) == maxAbsent {
		maps.DeleteFunc(d.absent, func(_ string, fetched index.Stamp) bool { return ns.fresh(&index.Entry{Fetched: fetched}) == 0 })
		if len(d.absent) == maxAbsent {
			return false
		}
	}
	if d.absent == nil {
		d.absent = map[string]index.Stamp{}
	}
	d.absent[e.Name] = e.Fetched
	return true
}

func (ns *Namespace) lookupBucket(ctx context.Context, name string) (Info, error) {
	v, err := ns.volume(ctx, name)
	if errors.Is(err, bucket.ErrNotFound) {
		return Info{}, nil
	} else if err != nil {
		return Info{}, err
	}
	ns.mu.Lock()
	defer ns.mu.Unlock()
	n := ns.root.dir.children[name]
	if n == nil {
		n = ns.newNode(ns.root, index.Entry{Name: strings.Clone(name), Fetched: ns.opts.Index.Stamp(), Stat: index.Stat{Kind: index.Dir}})
		n.dir.volume, n.dir.path = v, v.Root
	}
	return ns.info(n), nil
}

// child returns the node that an operation on a name acts on. The kernel has just looked the name
// up, so a node that is known is believed, unless it is an invalidated directory. The caller forgets it once.
func (ns *Namespace) child(ctx context.Context, parent *Node, name string) (*Node, error) {
	ns.mu.Lock()
	n := parent.dir.children[name]
	believed := n != nil && (n.dir == nil || n.entry.Fetched != 0)
	if believed {
		n.lookups++
	}
	ns.mu.Unlock()
	if believed {
		return n, nil
	}
	info, err := ns.Lookup(ctx, parent, name)
	if err != nil {
		return nil, err
	}
	if info.ID == 0 {
		return nil, bucket.ErrNotFound
	}
	found := ns.Node(info.ID)
	if n != nil && found != n {
		ns.Forget(found, 1)
		return nil, ErrStale
	}
	return found, nil
}

// GetAttr asks the bucket only about a directory that has been invalidated.
func (ns *Namespace) GetAttr(ctx context.Context, n *Node) (Attr, error) {
	ns.mu.RLock()
	a, parent, name := ns.attr(n), n.parent, n.entry.Name
	doubted := n.dir != nil && n.entry.Fetched == 0 && !n.isTop() && n.attached()
	ns.mu.RUnlock()
	if !doubted {
		return a, nil
	}
	info, err := ns.Lookup(ctx, parent, name)
	if err != nil {
		return Attr{}, err
	}
	if info.ID != 0 {
		defer ns.Forget(ns.Node(info.ID), 1)
	}
	if info.ID != n.id {
		go ns.kernel.DropEntry(parent.id, name)
		return Attr{}, ErrStale
	}
	return info.Attr, nil
}
