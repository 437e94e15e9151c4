package namespace

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/content"
	"github.com/cistern-fs/cistern/internal/index"
)

// dropPatience bounds the wait for the kernel, which may be waiting for the operation that waits.
const dropPatience = 100 * time.Millisecond

// disown makes the next lookup of a node's name ask the bucket.
func (ns *Namespace) disown(n *Node) {
	ns.mu.Lock()
	parent, name, attached := n.parent, n.entry.Name, n.attached()
	if attached {
		ns.doubt(parent, name)
	}
	ns.mu.Unlock()
	if !attached {
		return
	}
	// A program that tries again at once should not meet the old node.
	ctx, dropped := context.WithTimeout(context.Background(), dropPatience)
	go func() {
		defer dropped()
		ns.kernel.DropEntry(parent.id, name)
	}()
	<-ctx.Done()
}

// doubt forgets a name that another client has changed. It requires Namespace.mu.
func (ns *Namespace) doubt(parent *Node, name string) {
	d := parent.dir
	d.volume.Tree.Forget(d.path, name)
	d.changedAt = ns.opts.Index.Stamp()
	if n := d.children[name]; n != nil && n.dir == nil {
		n.detach()
	} else if n != nil {
		n.entry.Fetched = 0
	}
}

// drops is what the kernel is to be told, once no lock is held.
type drops struct {
	entries  map[ID][]string
	dirs     []entryName
	contents []ID
}

type entryName struct {
	parent ID
	name   string
}

// addAbsent takes the names that the kernel believes missing from a directory. It requires Namespace.mu.
func (d *drops) addAbsent(n *Node) {
	d.entries[n.id] = slices.AppendSeq(d.entries[n.id], maps.Keys(n.dir.absent))
	n.dir.absent = nil
}

func (ns *Namespace) tell(d *drops) {
	for _, e := range d.dirs {
		ns.kernel.ExpireEntry(e.parent, e.name)
	}
	for parent, names := range d.entries {
		for _, name := range names {
			ns.kernel.DropEntry(parent, name)
		}
	}
	for _, id := range d.contents {
		ns.kernel.DropContent(id)
	}
}

// Invalidate makes the next access to anything under path, which is relative to the root, see the
// bucket. It sends no request. Cached content stays, since it belongs to a generation.
func (ns *Namespace) Invalidate(path string) {
	d := &drops{entries: map[ID][]string{}}
	ns.mu.Lock()
	names, top := split(path), ns.root
	if len(names) == 0 {
		for _, v := range ns.volumes {
			v.Tree.ForgetTree(v.Root)
		}
		ns.expireTree(top, d)
	} else if v := top.dir.volume; v != nil {
		ns.expirePath(v, v.Root, top, names, d)
	} else if v, top = ns.volumes[names[0]], top.dir.children[names[0]]; v != nil {
		ns.expirePath(v, v.Root, top, names[1:], d)
	}
	ns.mu.Unlock()
	ns.tell(d)
}

// unsettle invalidates a name if the call that was to change it has failed in a way that leaves its
// outcome open. The kernel hears of it only after the call's reply, which it waits for.
func (ns *Namespace) unsettle(err error, parent *Node, name string) {
	if !errors.Is(err, bucket.ErrUnavailable) && !errors.Is(err, bucket.ErrPermission) && !errors.Is(err, ErrMovedInPart) {
		return
	}
	d := &drops{entries: map[ID][]string{}}
	ns.mu.Lock()
	defer ns.mu.Unlock()
	ns.expirePath(parent.dir.volume, parent.dir.path, parent, []string{name}, d)
	go ns.tell(d)
}

func split(path string) []string {
	return strings.FieldsFunc(path, func(r rune) bool { return r == '/' })
}

// expirePath and expireTree require Namespace.mu. The node n of dir is nil if the kernel knows none.
func (ns *Namespace) expirePath(v *Volume, dir string, n *Node, names []string, d *drops) {
	for i, name := range names {
		// A directory on the way may be remembered as absent, or as a file.
		e, known := v.Tree.Peek(dir, name)
		var child *Node
		if n != nil && n.dir != nil {
			child = n.dir.children[name]
		}
		if i == len(names)-1 || !known || e.Kind != index.Dir {
			v.Tree.Forget(dir, name)
			if n != nil && n.dir != nil {
				n.dir.changedAt = ns.opts.Index.Stamp()
			}
		}
		if n != nil && n.dir != nil && child == nil {
			d.entries[n.id] = append(d.entries[n.id], name)
		} else if child != nil && child.dir == nil && i < len(names)-1 {
			ns.expireTree(child, d)
		}
		n, dir = child, dir+name+"/"
	}
	if v.Tree.ForgetTree(dir); n != nil {
		ns.expireTree(n, d)
	}
}

func (ns *Namespace) expireTree(top *Node, d *drops) {
	now := ns.opts.Index.Stamp()
	top.walk(func(n *Node) {
		n.entry.Fetched = 0
		switch {
		case n.dir != nil:
			// Dropping a directory's entry would cut off those who work in it. A kernel that cannot
			// just expire it asks GetAttr, for want of attributes, before it goes through.
			if d.contents = append(d.contents, n.id); !n.isTop() {
				d.dirs = append(d.dirs, entryName{n.parent.id, n.entry.Name})
			}
			d.addAbsent(n)
			n.dir.changedAt, n.dir.emptiedAt = now, 0
		case !ns.open[n].dirty():
			d.entries[n.parent.id] = append(d.entries[n.parent.id], n.entry.Name)
		}
	})
}

// Damaged drops the kernel's pages of an object that did not match its checksum.
func (ns *Namespace) Damaged(o *content.Object) {
	var ids []ID
	ns.mu.RLock()
	ns.root.walk(func(n *Node) {
		if n.entry.Generation == o.Generation && n.volume().Source == o.Source && n.path() == o.Name {
			ids = append(ids, n.id)
		}
	})
	ns.mu.RUnlock()
	go ns.tell(&drops{contents: ids})
}
