// Package fleet reads through a cache that many machines share: nginx nodes in front of the bucket.
//
// An object is cut into slices, and each slice belongs to one node, by rendezvous hashing. Whatever
// a node does not deliver is read from the bucket, and only the bucket's errors are believed.
//
// Locks: Fleet.mu, then node.mu. download.mu is held alone. None is held across a request.
package fleet

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/semaphore"

	"github.com/cistern-fs/cistern/internal/bucket/endpoint"
)

// maxRejected is how many damaged objects are remembered.
const maxRejected = 1 << 12

// Options configures a Fleet.
type Options struct {
	// URLs have a scheme and a host. One whose name has several addresses stands for a node at each.
	URLs      []string
	CAFile    string // "" trusts the system's authorities
	DNSServer string // "" is the system's
	// Authorize adds the headers that the bucket wants. A token is never sent without TLS.
	Authorize    func(context.Context, http.Header) error
	MaxIdleConns int // to all nodes together
	Log          *slog.Logger

	// Tests replace the network with these.
	Lookup func(ctx context.Context, host string) ([]netip.Addr, error)
	Dial   func(ctx context.Context, network, address string) (net.Conn, error)
}

// Fleet is safe for concurrent use.
type Fleet struct {
	opts    Options
	roots   *x509.CertPool
	ctx     context.Context
	stop    context.CancelFunc
	tasks   sync.WaitGroup
	filling *semaphore.Weighted

	ring     atomic.Pointer[ring]
	rejected *lru.Cache[object, struct{}]
	repairs  chan object
	unserved *lru.Cache[string, time.Time] // when a node last turned each bucket down

	hits, misses, bytes, bypassed atomic.Int64

	mu    sync.Mutex
	hosts []*host
}

// New looks the nodes up, and sends them nothing. The caller closes the Fleet.
func New(ctx context.Context, opts Options) (*Fleet, error) {
	resolver := resolverAt(opts.DNSServer)
	if opts.Lookup == nil {
		opts.Lookup = func(ctx context.Context, host string) ([]netip.Addr, error) {
			return resolver.LookupNetIP(ctx, "ip", host)
		}
	}
	if opts.Dial == nil {
		opts.Dial = (&net.Dialer{Resolver: resolver, Timeout: requestTimeout}).DialContext
	}
	roots, err := readRoots(opts.CAFile)
	if err != nil {
		return nil, err
	}
	f := &Fleet{opts: opts, roots: roots, filling: semaphore.NewWeighted(fillsAtOnce), repairs: make(chan object, maxRejected)}
	f.rejected, _ = lru.New[object, struct{}](maxRejected) // it fails only for a size below 1
	f.unserved, _ = lru.New[string, time.Time](maxUnserved)
	for _, text := range opts.URLs {
		u, err := endpoint.Parse(text, "https")
		if err != nil {
			return nil, err
		}
		f.hosts = append(f.hosts, &host{url: u})
	}
	f.ctx, f.stop = context.WithCancel(context.WithoutCancel(ctx))
	f.discover(ctx)
	f.tasks.Go(f.keepDiscovering)
	f.tasks.Go(f.repairRejected)
	return f, nil
}

func readRoots(path string) (*x509.CertPool, error) {
	if path == "" {
		return nil, nil
	}
	pem, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read the fleet cache's authority: %w", err)
	}
	roots := x509.NewCertPool()
	found := roots.AppendCertsFromPEM(pem)
	if !found {
		return nil, errors.New(path + " holds no certificate; give --fleet-cache-ca-file one in PEM form")
	}
	return roots, nil
}

// Close ends all requests to the nodes.
func (f *Fleet) Close() {
	f.stop()
	f.tasks.Wait()
	for _, n := range f.nodes() {
		n.transport.CloseIdleConnections()
	}
}

// Stats counts what one mount has asked of the fleet.
type Stats struct {
	Hits, Misses  int64 // requests for slices that a node had, and had to download
	Bytes         int64
	BypassedBytes int64 // read from the bucket instead
	Nodes         []NodeStats
}

// NodeStats is one node as a mount sees it.
type NodeStats struct {
	URL          string
	Hits, Misses int64
	Err          error // why it is being left out, or nil
}

// Stats returns the counts since New.
func (f *Fleet) Stats() Stats {
	s := Stats{Hits: f.hits.Load(), Misses: f.misses.Load(), Bytes: f.bytes.Load(), BypassedBytes: f.bypassed.Load()}
	for _, n := range f.nodes() {
		s.Nodes = append(s.Nodes, NodeStats{URL: n.url, Hits: n.hits.Load(), Misses: n.misses.Load(), Err: n.failure()})
	}
	return s
}
