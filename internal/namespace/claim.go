package namespace

import (
	"context"
	"slices"
	"strings"
)

// claim is the sole right to change some objects, and all under those that are directories.
// Claims that overlap are granted in the order in which they were asked for.
type claim struct {
	volume  *Volume
	paths   []string
	moves   bool // it takes objects away from nodes that may be open
	granted bool
	done    chan struct{}
}

func covers(outer, inner string) bool {
	return outer == inner || strings.HasSuffix(outer, "/") && strings.HasPrefix(inner, outer)
}

func (c *claim) overlaps(other *claim) bool {
	return c.volume == other.volume && slices.ContainsFunc(c.paths, func(a string) bool {
		return slices.ContainsFunc(other.paths, func(b string) bool { return covers(a, b) || covers(b, a) })
	})
}

// claim waits for the paths that locate names. It is called under Namespace.mu, and again after
// the wait, since a rename may have come first.
func (ns *Namespace) claim(ctx context.Context, v *Volume, moves bool, locate func() []string) (release func(), err error) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	for {
		c := &claim{volume: v, paths: locate(), moves: moves, done: make(chan struct{})}
		ns.claims = append(ns.claims, c)
		if err = ns.awaitTurn(ctx, c); err == nil && slices.Equal(c.paths, locate()) {
			c.granted = true
			return func() {
				ns.mu.Lock()
				defer ns.mu.Unlock()
				ns.unclaim(c)
			}, nil
		}
		if ns.unclaim(c); err != nil {
			return nil, err
		}
	}
}

// claimNode claims the object of a file or symlink, or the tree of a directory.
func (ns *Namespace) claimNode(ctx context.Context, n *Node, moves bool) (release func(), err error) {
	ns.mu.RLock()
	v := n.volume()
	ns.mu.RUnlock()
	return ns.claim(ctx, v, moves, func() []string { return []string{n.path()} })
}

// The methods below require Namespace.mu. Those that wait give it up meanwhile.

func (ns *Namespace) awaitTurn(ctx context.Context, c *claim) error {
	for {
		first := ns.claims[slices.IndexFunc(ns.claims, c.overlaps)]
		if first == c {
			return nil
		}
		if err := ns.await(ctx, first); err != nil {
			return err
		}
	}
}

func (ns *Namespace) await(ctx context.Context, c *claim) error {
	ns.mu.Unlock()
	defer ns.mu.Lock()
	select {
	case <-c.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (ns *Namespace) unclaim(c *claim) {
	ns.claims = slices.DeleteFunc(ns.claims, func(other *claim) bool { return other == c })
	close(c.done)
}

// moving returns the claim under which this mount is renaming or removing n, or nil.
func (ns *Namespace) moving(n *Node) *claim {
	for _, c := range ns.claims {
		if c.granted && c.moves && c.volume == n.volume() && slices.ContainsFunc(c.paths, func(path string) bool { return covers(path, n.path()) }) {
			return c
		}
	}
	return nil
}

func (ns *Namespace) awaitMoves(ctx context.Context, n *Node) error {
	for c := ns.moving(n); c != nil; c = ns.moving(n) {
		if err := ns.await(ctx, c); err != nil {
			return err
		}
	}
	return nil
}
