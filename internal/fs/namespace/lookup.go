package namespace

import (
	"context"
	"errors"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/reading"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	// MinAttrLife keeps a TTL of 0 from costing a request each time the kernel checks a file's mode.
	MinAttrLife = time.Second
	// checkTimeout is how long fstat waits to learn whether a file has grown. The old size is still true of the descriptor.
	checkTimeout = time.Second
)

// Lookup finds a name in a directory, for the kernel.
func (ns *Namespace) Lookup(ctx context.Context, parent *nodes.Node, name string) (nodes.Info, error) {
	if len(name) > format.MaxName {
		return nodes.Info{}, format.ErrNameTooLong
	}
	for {
		info, err := ns.lookUp(ctx, parent, name, ns.requiresBucket(parent, name))
		if err != nil || info.Kind != index.File || !ns.Files.Contended(parent, name) {
			return info, err
		}
		n := ns.Nodes.Get(info.ID)
		err = ns.Files.Reserve(ctx, n)
		if !errors.Is(err, nodes.ErrStale) {
			return info, nil
		}
		ns.Forget(n, 1)
	}
}

// requiresBucket reports whether a lookup must bypass the caches. That is so for a lock file, and for a file that the kernel
// looks up although its own entry is still valid, which it does before O_EXCL and similar calls.
func (ns *Namespace) requiresBucket(parent *nodes.Node, name string) bool {
	if ns.opts.WriteBack { // An answer would prove nothing, since the name is taken only when the change is sent.
		return false
	}
	if !ns.opts.ReadOnly && isLockFile(name) {
		return true
	}
	if ns.opts.ReadOnly || ns.opts.NoKernelEntries {
		return false
	}
	known := ns.Nodes.Find(parent, name)
	return known.Node != nil && !known.Node.IsDir() && known.Fresh > 0
}

func (ns *Namespace) lookUp(ctx context.Context, parent *nodes.Node, name string, askBucket bool) (nodes.Info, error) {
	for {
		known := ns.Nodes.Find(parent, name)
		if known.Settled || known.Fresh > 0 && !askBucket {
			info, held := ns.Nodes.Hold(parent, name, known.Node)
			if held {
				return info, nil
			}
			continue
		}
		if known.Volume == nil {
			return ns.lookUpBucket(ctx, name)
		}
		ask := known.Volume.Tree.Lookup
		if askBucket {
			ask = known.Volume.Tree.Refresh
		}
		found, err := ask(ctx, known.Dir, name)
		if err != nil {
			return nodes.Info{}, err
		}
		ns.followIfOpen(ctx, known.Node, found.Entry)
		info, answered := ns.Nodes.Answer(parent, known.Dir, found)
		if answered {
			return info, nil
		}
	}
}

// followIfOpen keeps an open file's node after another client's append, so that tail -F sees one file.
func (ns *Namespace) followIfOpen(ctx context.Context, n *nodes.Node, found index.Entry) {
	if n != nil && !n.IsDir() && ns.Files.IsOpen(n) && !ns.Nodes.View(n).Covers(found.Version) {
		_, _ = ns.Reader.Follow(ctx, n, found) // If this fails, the name gets a new node.
	}
}

func (ns *Namespace) lookUpBucket(ctx context.Context, name string) (nodes.Info, error) {
	v, err := ns.volumes.Get(ctx, name)
	if err != nil {
		return nodes.Info{}, bucket.Unless(err, bucket.ErrNotFound)
	}
	return ns.Nodes.AnswerBucket(v), nil
}

// child returns the node that an operation on a name acts on, with one reference for the caller to forget. The kernel has just
// looked the name up, so a known node is used without a request, unless it is an invalidated directory.
func (ns *Namespace) child(ctx context.Context, parent *nodes.Node, name string) (*nodes.Node, error) {
	known := ns.Nodes.Find(parent, name).Node
	if known != nil && (!known.IsDir() || ns.Nodes.View(known).Fetched != 0) {
		_, held := ns.Nodes.Hold(parent, name, known)
		if held {
			return known, nil
		}
	}
	info, err := ns.lookUp(ctx, parent, name, false)
	if err != nil {
		return nil, err
	}
	if info.ID == 0 {
		return nil, bucket.ErrNotFound
	}
	found := ns.Nodes.Get(info.ID)
	if known != nil && found != known {
		ns.Forget(found, 1)
		return nil, nodes.ErrStale
	}
	return found, nil
}

// GetAttr returns a node's attributes. It asks the bucket about an invalidated directory, and a file whose TTL has passed.
func (ns *Namespace) GetAttr(ctx context.Context, n *nodes.Node) (nodes.Info, error) {
	v := ns.Nodes.View(n)
	switch {
	case n.IsDir() && v.Fetched == 0 && !v.Top && v.Attached:
		return ns.recheckDir(ctx, n, &v)
	case reading.MayGrow(&v) && ns.opts.Index.Left(v.Fetched, max(ns.caches.TTL, MinAttrLife)) == 0:
		select {
		case <-ns.Reader.Check(n):
		case <-time.After(checkTimeout):
		case <-ctx.Done():
		}
	}
	return ns.Nodes.DescribeForKernel(n), nil
}

// recheckDir looks an invalidated directory up again. Older kernels cannot expire a directory's name, but they ask for its
// attributes before they resolve a path through it.
func (ns *Namespace) recheckDir(ctx context.Context, n *nodes.Node, v *nodes.View) (nodes.Info, error) {
	info, err := ns.lookUp(ctx, v.Parent, v.Name, false)
	if err != nil {
		return nodes.Info{}, err
	}
	if info.ID != 0 {
		defer ns.Forget(ns.Nodes.Get(info.ID), 1)
	}
	if info.ID != n.ID() {
		ns.Nodes.Changed(oneName(v.Parent, v.Name))
		return nodes.Info{}, nodes.ErrStale
	}
	return info, nil
}
