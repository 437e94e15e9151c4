package fleet

import (
	"cmp"
	"context"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/dgryski/go-rendezvous"
)

const (
	discoverInterval = 10 * time.Second
	lookupTimeout    = 2 * time.Second
)

// host is one of Options.URLs. Fleet.mu guards it.
type host struct {
	url     *url.URL
	nodes   map[string]*node // by host and port
	failure error            // of the last lookup
}

// ring is the nodes that are up. It never changes.
type ring struct {
	hash  *rendezvous.Rendezvous
	nodes map[string]*node
}

// owner returns the node for the byte at offset, or nil if none is up.
func (f *Fleet) owner(o *object, offset int64) *node {
	for {
		r := f.ring.Load()
		if len(r.nodes) == 0 {
			return nil
		}
		n := r.nodes[r.hash.Lookup(o.sliceKey(offset))]
		if n.failure() == nil {
			return n
		}
		f.rebuildRing() // it has only just failed
	}
}

// rebuildRing follows any change to the nodes. It moves only the slices of those that came or went.
func (f *Fleet) rebuildRing() {
	f.mu.Lock()
	defer f.mu.Unlock()
	up := map[string]*node{}
	for _, s := range f.hosts {
		for address, n := range s.nodes {
			if n.failure() == nil {
				up[address] = n
			}
		}
	}
	f.ring.Store(&ring{hash: rendezvous.New(slices.Sorted(maps.Keys(up)), xxhash.Sum64String), nodes: up})
}

func (f *Fleet) nodes() (all []*node) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, s := range f.hosts {
		all = slices.AppendSeq(all, maps.Values(s.nodes))
	}
	slices.SortFunc(all, func(a, b *node) int { return cmp.Compare(a.url, b.url) })
	return all
}

func (f *Fleet) keepDiscovering() {
	for {
		select {
		case <-f.ctx.Done():
			return
		case <-time.After(discoverInterval):
			f.discover(f.ctx)
		}
	}
}

func (f *Fleet) discover(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	var lookups sync.WaitGroup
	for _, s := range f.hosts {
		lookups.Go(func() {
			addresses, err := f.addresses(ctx, s.url)
			f.update(s, addresses, err)
		})
	}
	lookups.Wait()
	f.rebuildRing()
}

func resolverAt(server string) *net.Resolver {
	if server == "" {
		return net.DefaultResolver
	}
	return &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, net.JoinHostPort(server, "53"))
	}}
}

// addresses keeps a name that has only one address, so that its node keeps its slices when that changes.
func (f *Fleet) addresses(ctx context.Context, u *url.URL) (addresses []string, err error) {
	port := portOf(u)
	ips, err := f.opts.Lookup(ctx, u.Hostname())
	if err != nil {
		return nil, err
	}
	isV6 := func(ip netip.Addr) bool { return !ip.Unmap().Is4() }
	if v4 := slices.DeleteFunc(slices.Clone(ips), isV6); len(v4) > 0 { // or a node with both kinds would count twice
		ips = v4
	}
	if len(ips) == 1 {
		return []string{net.JoinHostPort(u.Hostname(), port)}, nil
	}
	for _, ip := range ips {
		addresses = append(addresses, net.JoinHostPort(ip.Unmap().String(), port))
	}
	return addresses, nil
}

// update keeps the nodes that are known when a lookup fails.
func (f *Fleet) update(s *host, addresses []string, failure error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if failure != nil && s.failure == nil && f.ctx.Err() == nil {
		f.opts.Log.Warn("cannot look up the fleet cache's nodes", "name", s.url.Hostname(), "error", failure)
	}
	s.failure = failure
	if failure != nil {
		return
	}
	idleConns := max(f.opts.MaxIdleConns/max(len(f.hosts)*len(addresses), 1), 1)
	current := map[string]*node{}
	for _, address := range addresses {
		if current[address] == nil {
			current[address] = s.nodes[address]
		}
		if current[address] == nil {
			current[address] = f.newNode(s.url, address, idleConns)
		}
	}
	for address, n := range s.nodes {
		if current[address] == nil {
			n.retire()
		}
	}
	s.nodes = current
}
