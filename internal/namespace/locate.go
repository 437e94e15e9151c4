package namespace

import (
	"context"
	"fmt"
	"path"
	"path/filepath"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/index"
	"github.com/cistern-fs/cistern/internal/prefetch"
)

// maxLinks is the kernel's limit on the symlinks in a path.
const maxLinks = 40

// Locate returns what lies at where, which is relative to the root. The root of a dynamic mount
// stands for the buckets that have been visited. If offline is set, no request is sent.
func (ns *Namespace) Locate(ctx context.Context, where string, offline bool) ([]prefetch.Scope, error) {
	return ns.locate(ctx, where, offline, maxLinks)
}

func (ns *Namespace) locate(ctx context.Context, where string, offline bool, links int) (scopes []prefetch.Scope, err error) {
	all := split(where)
	names := all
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
	for i, name := range names {
		found := index.Found{}
		if offline {
			found.Entry, _ = v.Tree.Peek(s.Dir, name)
		} else if found, err = v.Tree.Lookup(ctx, s.Dir, name); err != nil {
			return nil, err
		}
		switch {
		case s.File != nil, found.Kind == index.Absent && !offline:
			return nil, fmt.Errorf("%q: %w", where, bucket.ErrNotFound)
		case found.Kind == index.Symlink && found.Extra != nil:
			rest, target := names[i+1:], found.Extra.Target
			link := path.Join(all[:len(all)-len(rest)]...)
			next := path.Join(path.Dir(link), target, path.Join(rest...))
			if links == 0 || target == "" || path.IsAbs(target) || !filepath.IsLocal(next) {
				return nil, fmt.Errorf("%q is a symlink that cannot be followed inside the mount; name its target", link)
			}
			return ns.locate(ctx, path.Clean("/"+next), offline, links-1)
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
