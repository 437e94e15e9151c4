package fleet

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"time"
)

const (
	probeTimeout = 2 * time.Second
	idleTimeout  = 60 * time.Second // less than the node's, so that it is the mount that hangs up
	// maxStrikes is how many requests in a row may fail in a way that could be the bucket's fault.
	maxStrikes = 3
	// A node is left out for firstPause, and then for twice as long each time that it fails soon after its return.
	firstPause = 2 * time.Second
	maxPause   = 2 * time.Minute
	// slowPause is the least for a node that is slow but answers probes, since only a reader can find out whether it still is.
	slowPause = 30 * time.Second
)

var errSlow = errors.New("it is too slow")

// node is one nginx.
type node struct {
	fleet     *Fleet
	url       string
	transport *http.Transport
	ctx       context.Context // ends when the node has left the fleet
	leave     context.CancelFunc

	hits, misses atomic.Int64
	sent         atomic.Int64 // bytes
	strikes      atomic.Int32
	probing      atomic.Bool

	mu       sync.Mutex
	up       context.Context // ends, with the cause, when the node is marked down
	markDown context.CancelCauseFunc
	upSince  time.Time
	pause    time.Duration
}

func (f *Fleet) newNode(u *url.URL, address string, idleConns int) *node {
	n := &node{fleet: f, url: u.Scheme + "://" + address, upSince: time.Now(), transport: &http.Transport{
		DialContext:         f.opts.Dial,
		TLSClientConfig:     &tls.Config{RootCAs: f.roots, ServerName: u.Hostname(), ClientSessionCache: tls.NewLRUClientSessionCache(1)},
		MaxIdleConnsPerHost: idleConns,
		IdleConnTimeout:     idleTimeout,
		TLSHandshakeTimeout: requestTimeout,
		DisableCompression:  true,
	}}
	n.ctx, n.leave = context.WithCancel(f.ctx)
	n.up, n.markDown = context.WithCancelCause(n.ctx)
	return n
}

func (n *node) retire() {
	n.leave()
	n.transport.CloseIdleConnections()
}

func (n *node) whileUp() context.Context {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.up
}

func (n *node) failure() error { return context.Cause(n.whileUp()) }

// strike counts a failure that the node may only have passed on.
func (n *node) strike(cause error) {
	strikes := n.strikes.Add(1)
	if strikes >= maxStrikes {
		n.fail(cause)
	}
}

// fail ends the node's requests, and leaves it out until it answers a probe after a pause.
func (n *node) fail(cause error) {
	n.mu.Lock()
	if n.up.Err() != nil {
		n.mu.Unlock()
		return
	}
	n.markDown(cause)
	if time.Since(n.upSince) > maxPause {
		n.pause = 0
	}
	n.pause = min(max(2*n.pause, firstPause), maxPause)
	if errors.Is(cause, errSlow) {
		n.pause = max(n.pause, slowPause)
	}
	pause := n.pause
	n.mu.Unlock()
	n.fleet.rebuildRing()
	n.transport.CloseIdleConnections()
	n.fleet.opts.Log.Warn("leaving a fleet cache node out", "node", n.url, "error", cause)
	go n.awaitReturn(pause)
}

func (n *node) awaitReturn(pause time.Duration) {
	for ; ; pause = firstPause {
		select {
		case <-n.ctx.Done():
			return
		case <-time.After(pause):
		}
		_, err := n.get(n.ctx, http.MethodGet, statusPath)
		if err == nil {
			break
		}
	}
	n.strikes.Store(0)
	n.mu.Lock()
	n.up, n.markDown = context.WithCancelCause(n.ctx)
	n.upSince = time.Now()
	n.mu.Unlock()
	n.fleet.rebuildRing()
	n.fleet.opts.Log.Info("trying a fleet cache node again", "node", n.url)
}

// probe tells a frozen node, which still accepts connections, from one that waits for the bucket.
func (n *node) probe() {
	busy := n.probing.Swap(true)
	if busy {
		return
	}
	defer n.probing.Store(false)
	_, err := n.get(n.ctx, http.MethodGet, statusPath)
	if err != nil {
		n.fail(err)
	}
}

// reply is a short answer, whatever its status.
type reply struct {
	status int
	header http.Header
	body   string
}

// get sends no credentials.
func (n *node) get(ctx context.Context, method, path string) (reply, error) {
	const maxBody = 4 << 10
	ctx, cancel := context.WithTimeoutCause(ctx, probeTimeout, fmt.Errorf("it does not answer within %v", probeTimeout))
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, method, n.url+path, http.NoBody)
	if err != nil {
		return reply{}, err
	}
	res, err := n.transport.RoundTrip(req)
	if err != nil {
		return reply{}, err
	}
	defer res.Body.Close()
	body, err := io.ReadAll(io.LimitReader(res.Body, maxBody))
	return reply{status: res.StatusCode, header: res.Header, body: string(body)}, err
}
