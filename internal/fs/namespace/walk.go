package namespace

import (
	"cmp"
	"context"
	"crypto/sha256"
	"path"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/singleflight"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/prefetch"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	linksAtOnce = 32
	treesAtOnce = 4 // Each is listed in parallel itself.
)

// Freshness says how recent the answers of a walk must be.
type Freshness int

const (
	// Cached is what a program would see through the mount.
	Cached Freshness = iota
	// Known is whatever the mount holds, and costs no request.
	Known
	// Present is what the bucket has now, whatever the TTL. The mount shows the same from then on.
	Present
)

// WalkedFile is a file that a walk has reached.
type WalkedFile struct {
	*content.Object
	// Via is the path by which it was reached, if that goes through a symlink.
	Via string
	// Again is set if the walk has reached this object before.
	Again bool
}

// WalkOptions configures a Walk. Its functions are called from several goroutines.
type WalkOptions struct {
	Freshness Freshness
	Purpose   index.Purpose
	// Reenter is given a path that leaves the mount, either absolute or starting with the ".." of the mount's root.
	// It returns the rest of it, from that root, if it leads back in.
	Reenter func(outside string) (inside string, returns bool)
	Visit   func(WalkedFile) error
	// OnBadLink, if set, is called for each symlink in a tree that is dangling, denied, or an ErrBadLink. The walk goes on.
	OnBadLink func(link string, cause error)
}

// Walk visits the files at some paths for a command, and follows symlinks. It is safe for concurrent use.
type Walk struct {
	WalkOptions
	ns         *Namespace
	began      index.Stamp
	refreshing singleflight.Group

	mu      sync.Mutex
	reached map[[16]byte]struct{} // The keys are digests of names, since there may be tens of millions.
}

// NewWalk returns a Walk that has visited nothing.
func (ns *Namespace) NewWalk(opts WalkOptions) *Walk {
	return &Walk{WalkOptions: opts, ns: ns, began: ns.opts.Index.Stamp(), reached: map[[16]byte]struct{}{}}
}

// route is a place, with the path that led to it through a symlink, or "".
type route struct {
	place
	via string
}

func (r route) viaTo(below string) string {
	if r.via == "" {
		return ""
	}
	return path.Join(r.via, below)
}

// foundLink is a symlink that a listing has shown.
type foundLink struct {
	dir  place
	name string
	via  string // This path led to the symlink.
}

// pathWalk lists the tree at one path, then the trees that its symlinks lead to, and so on. It starts from no directory twice.
type pathWalk struct {
	*Walk
	roots map[string]bool // These are the roots of the trees so far. They change only between listings.

	mu    sync.Mutex
	links []foundLink
}

// Path visits the file at where, or all under it. The root of a dynamic mount stands for the buckets that have been visited.
func (w *Walk) Path(ctx context.Context, where string) error {
	top, err := w.resolve(ctx, place{}, where)
	if err != nil {
		return err
	}
	routes := []route{{place: top}}
	if top.links > 0 {
		routes[0].via = path.Clean("/" + where)[1:]
	}
	p := &pathWalk{Walk: w, roots: map[string]bool{}}
	for len(routes) > 0 && err == nil {
		err = p.enter(ctx, routes)
		if err == nil {
			routes, err = p.followLinks(ctx)
		}
	}
	return err
}

func (p *pathWalk) enter(ctx context.Context, routes []route) error {
	var trees []route
	for _, r := range routes {
		if r.file != nil {
			v, dir := p.dirAt(r.names[:len(r.names)-1])
			err := p.visit(v, dir, r.file, r.via)
			if err != nil {
				return err
			}
		} else if _, covered := p.rootAbove(r.path()); !covered {
			p.roots[r.path()] = true
			trees = append(trees, r)
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(treesAtOnce)
	for _, r := range trees {
		volumes, inside := p.ns.volumesAt(r.names)
		for _, v := range volumes {
			group.Go(func() error { return p.list(ctx, r, v, v.Root+strings.Join(append(slices.Clip(inside), ""), "/")) })
		}
	}
	return group.Wait()
}

// rootAbove returns the nearest of the roots that is dir, or holds it.
func (p *pathWalk) rootAbove(dir string) (root string, found bool) {
	for !p.roots[dir] && dir != "" {
		dir = dir[:max(strings.LastIndexByte(dir, '/'), 0)]
	}
	return dir, p.roots[dir]
}

// list visits the part of r that lies in v, under the prefix top.
func (p *pathWalk) list(ctx context.Context, r route, v *volume.Volume, top string) error {
	visit := func(dir string, entries []index.Entry) (err error) {
		if p.Freshness != Known {
			entries, err = v.Tree.Measured(ctx, dir, entries)
		}
		if err != nil {
			return err
		}
		return p.visitEntries(r, v, dir, entries)
	}
	switch {
	case p.Freshness == Known:
		return v.Tree.ScanKnown(top, visit)
	case !p.refreshes(v):
		return v.Tree.Scan(ctx, top, p.Purpose, visit)
	}
	v.Tree.Forget(top, "")
	err := v.Tree.Scan(ctx, top, p.Purpose, func(dir string, entries []index.Entry) error {
		p.forgetOlder(v, dir, entries)
		return visit(dir, entries)
	})
	if err != nil {
		return err
	}
	return p.ns.Nodes.TreeRefreshed(v, top, p.began).Wait(ctx)
}

// forgetOlder keeps cached listings from standing in for those of the subdirectories, which come next.
// It also drops older versions of the entries that the index has not taken, since their directory changed meanwhile.
func (p *pathWalk) forgetOlder(v *volume.Volume, dir string, entries []index.Entry) {
	for _, e := range entries {
		if e.Kind == index.Dir {
			v.Tree.Forget(dir+e.Name+"/", "")
		}
		if e.Fetched != 0 {
			continue
		}
		if older, known := v.Tree.Peek(dir, e.Name); known && (older.Kind != e.Kind || older.VersionID != e.VersionID) {
			p.ns.Nodes.Changed(nodes.Change{Volume: v, Dir: dir, Name: e.Name})
		}
	}
}

func (p *pathWalk) visitEntries(r route, v *volume.Volume, dir string, entries []index.Entry) error {
	here := place{names: split(strings.TrimPrefix(dir, v.Root)), links: r.links}
	if p.ns.opts.Bucket == "" {
		here.names = slices.Insert(here.names, 0, v.Name)
	}
	if root, _ := p.rootAbove(here.path()); root != r.path() {
		return nil // It is part of another tree of this walk.
	}
	below := path.Join(here.names[len(r.names):]...)
	for i := range entries {
		switch e := &entries[i]; e.Kind {
		case index.File:
			err := p.visit(v, dir, e, r.viaTo(below+"/"+e.Name))
			if err != nil {
				return err
			}
		case index.Symlink:
			p.mu.Lock()
			p.links = append(p.links, foundLink{dir: here, name: e.Name, via: path.Join(cmp.Or(r.via, r.path()), below, e.Name)})
			p.mu.Unlock()
		case index.Dir, index.Absent:
		}
	}
	return nil
}

// followLinks returns where the links that were found since its last call lead, in the order of their paths.
func (p *pathWalk) followLinks(ctx context.Context) ([]route, error) {
	links := p.links
	p.links = nil
	slices.SortFunc(links, func(a, b foundLink) int { return cmp.Compare(a.via, b.via) })
	routes := make([]route, len(links))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(linksAtOnce)
	for i, link := range links {
		group.Go(func() error {
			target, err := p.resolve(ctx, link.dir, link.name)
			switch {
			case err == nil:
				routes[i] = route{place: target, via: link.via}
			case !bucket.IsAny(err, ErrBadLink, bucket.ErrNotFound, bucket.ErrPermission):
				return err
			case p.OnBadLink != nil:
				p.OnBadLink(link.via, err)
			}
			return nil
		})
	}
	err := group.Wait()
	return slices.DeleteFunc(routes, func(r route) bool { return r.via == "" }), err
}

func (w *Walk) visit(v *volume.Volume, dir string, e *index.Entry, via string) error {
	o := prefetch.Object(v.Content, dir, e)
	sum := sha256.Sum256([]byte(v.Name + "/" + o.Name))
	digest := [16]byte(sum[:])
	w.mu.Lock()
	_, again := w.reached[digest]
	w.reached[digest] = struct{}{}
	w.mu.Unlock()
	return w.Visit(WalkedFile{Object: o, Via: via, Again: again})
}
