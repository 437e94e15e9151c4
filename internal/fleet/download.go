package fleet

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"
)

const (
	// probeInterval is how long a node may be silent before it is probed. It is silent while another
	// caller's download of the slice is under way.
	probeInterval = time.Second
	// The time that a node may take in all over a slice that it has, and over any other.
	hitPatience  = 4 * time.Second
	missPatience = 10 * time.Second
)

var errNoTLS = errors.New("a token is not sent without TLS")

// download is one request to a node. Its clock runs only during a call, since a caller may pause between calls.
type download struct {
	node     *node
	body     io.ReadCloser
	cancel   context.CancelFunc
	detach   func() bool
	watchdog *time.Timer

	mu           sync.Mutex
	patience     time.Duration
	waited       time.Duration
	waitingSince time.Time // zero between calls
}

// download marks the node down for a failure that can only be its own.
func (n *node) download(ctx context.Context, s span, refresh bool) (*download, error) {
	d := &download{node: n, patience: missPatience}
	req, err := n.request(ctx, s, refresh)
	if err != nil {
		return nil, err
	}
	attempt, cancel := context.WithCancel(ctx)
	d.cancel, d.detach = cancel, context.AfterFunc(n.whileUp(), cancel)
	d.watchdog = time.AfterFunc(missPatience, d.late)
	d.startClock()
	res, err := n.transport.RoundTrip(req.WithContext(attempt)) //nolint:bodyclose // Close does
	d.stopClock()
	if err == nil {
		d.body = res.Body
		err = s.checkReply(res)
	}
	if err == nil {
		d.count(res.Header.Get(cacheHeader) == "HIT")
		return d, nil
	}
	if !isRefusal(err) && attempt.Err() == nil {
		n.fail(err)
	}
	_ = d.Close()
	return nil, err
}

func isRefusal(err error) bool { return errors.As(err, new(statusError)) }

func (n *node) request(ctx context.Context, s span, refresh bool) (*http.Request, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, n.url+s.uri(), http.NoBody)
	if err != nil {
		return nil, err
	}
	err = n.fleet.opts.Authorize(ctx, req.Header)
	if err != nil {
		return nil, err
	}
	token := req.Header.Get("Authorization")
	if token != "" && !strings.HasPrefix(n.url, "https:") {
		return nil, errNoTLS
	}
	digest := sha256.Sum256([]byte(token))
	req.Header.Set(callerHeader, hex.EncodeToString(digest[:]))
	req.Header.Set("Range", "bytes="+s.byteRange())
	if refresh {
		req.Header.Set(refreshHeader, "1")
	}
	return req, nil
}

func (d *download) count(hit bool) {
	if !hit {
		d.node.misses.Add(1)
		d.node.fleet.misses.Add(1)
		return
	}
	d.node.hits.Add(1)
	d.node.fleet.hits.Add(1)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.patience = min(d.patience, d.waited+hitPatience)
}

func (d *download) startClock() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.waitingSince = time.Now()
	d.watchdog.Reset(min(probeInterval, d.patience-d.waited))
}

func (d *download) stopClock() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.watchdog.Stop()
	d.waited += time.Since(d.waitingSince)
	d.waitingSince = time.Time{}
}

// late runs again and again while a call waits.
func (d *download) late() {
	d.mu.Lock()
	if d.waitingSince.IsZero() {
		d.mu.Unlock()
		return
	}
	left := d.patience - d.waited - time.Since(d.waitingSince)
	if left > 0 {
		d.watchdog.Reset(min(probeInterval, left))
	}
	d.mu.Unlock()
	if left > 0 {
		d.node.probe()
	} else {
		d.node.fail(errSlow)
	}
}

func (d *download) Read(p []byte) (int, error) {
	d.startClock()
	defer d.stopClock()
	n, err := d.body.Read(p)
	d.node.fleet.bytes.Add(int64(n))
	return n, err
}

func (d *download) Close() error {
	if d.body != nil {
		_ = d.body.Close()
	}
	d.detach()
	d.cancel()
	return nil
}
