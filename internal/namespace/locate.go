package namespace

import (
	"context"
	"fmt"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/index"
	"github.com/cistern-fs/cistern/internal/prefetch"
)

// Locate returns what lies at path, which is relative to the root. The root of a dynamic mount
// stands for the buckets that have been visited. If offline is set, no request is sent.
func (ns *Namespace) Locate(ctx context.Context, path string, offline bool) (scopes []prefetch.Scope, err error) {
	names := split(path)
	ns.mu.RLock()
	v := ns.root.dir.volume
	for name, other := range ns.volumes {
		if len(names) == 0 || v == nil && name == names[0] {
			scopes = append(scopes, other.Scope())
		}
	}
	ns.mu.RUnlock()
	if len(names) == 0 || v == nil && offline && len(scopes) == 0 {
		return scopes, nil
	}
	if v == nil {
		if v, err = ns.volume(ctx, names[0]); err != nil {
			return nil, err
		}
		names = names[1:]
	}
	s := v.Scope()
	for _, name := range names {
		found := index.Found{}
		if offline {
			found.Entry, _ = v.Tree.Peek(s.Dir, name)
		} else if found, err = v.Tree.Lookup(ctx, s.Dir, name); err != nil {
			return nil, err
		}
		switch {
		case s.File != nil, found.Kind == index.Absent && !offline:
			return nil, fmt.Errorf("%q: %w", path, bucket.ErrNotFound)
		case found.Kind == index.File || found.Kind == index.Symlink:
			s.File = &found.Entry
		default:
			s.Dir += name + "/"
		}
	}
	return []prefetch.Scope{s}, nil
}

// Scope is all that is mounted of the bucket.
func (v *Volume) Scope() prefetch.Scope {
	return prefetch.Scope{Tree: v.Tree, Source: v.Source, Dir: v.Root}
}

// Path names a node for a log.
func (ns *Namespace) Path(n *Node) string {
	ns.mu.RLock()
	defer ns.mu.RUnlock()
	if v := n.volume(); v != nil {
		return "gs://" + v.Remote.Name + "/" + n.path()
	}
	return "gs://"
}
