package fleet

import (
	"context"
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
	// requestTimeout is how long a node may take in all over one request.
	requestTimeout = 10 * time.Second
	// Over a slice that it has, it gets only hitTimeout, unless it is busy sending this mount others.
	hitTimeout = 3 * time.Second
)

var errNoTLS = errors.New("a token is not sent without TLS")

// download is one request to a node. Its clock runs only during a call, since a caller may pause between calls.
type download struct {
	node     *node
	body     io.ReadCloser
	cancel   context.CancelFunc
	detach   func() bool
	watchdog *time.Timer

	mu                      sync.Mutex
	hit                     bool
	sentAtStart, sentAtLook int64 // what the node had sent to this mount by then
	waited                  time.Duration
	waitingSince            time.Time // zero between calls
}

// download marks the node down for a failure that can only be its own.
func (n *node) download(ctx context.Context, s span, refresh bool) (*download, error) {
	d := &download{node: n, sentAtStart: n.sent.Load()}
	req, err := n.request(ctx, s, refresh)
	if err != nil {
		return nil, err
	}
	attempt, cancel := context.WithCancel(ctx)
	d.cancel, d.detach = cancel, context.AfterFunc(n.whileUp(), cancel)
	d.watchdog = time.AfterFunc(requestTimeout, d.late)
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
	switch {
	case errors.Is(err, errUnserved):
		n.turnedDown(s.bucketName)
	case !isRefusal(err) && attempt.Err() == nil:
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
	req.Header.Set(callerHeader, callerDigest(token))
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
	d.hit, d.waited = true, 0 // it may have waited for another caller's download
}

func (d *download) startClock() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.waitingSince, d.sentAtLook = time.Now(), d.node.sent.Load()
	d.watchdog.Reset(min(probeInterval, d.timeLeft()))
}

// timeLeft requires d.mu, and a call that is waiting.
func (d *download) timeLeft() time.Duration {
	waited := d.waited + time.Since(d.waitingSince)
	if d.hit && d.node.sent.Load()-d.sentAtStart < SliceSize {
		return hitTimeout - waited
	}
	return requestTimeout - waited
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
	left, sent := d.timeLeft(), d.node.sent.Load()
	silent := sent == d.sentAtLook
	d.sentAtLook = sent
	if left > 0 {
		d.watchdog.Reset(min(probeInterval, left))
	}
	d.mu.Unlock()
	switch {
	case left <= 0:
		d.node.fail(errSlow)
	case silent:
		d.node.probe()
	}
}

func (d *download) Read(p []byte) (int, error) {
	d.startClock()
	defer d.stopClock()
	n, err := d.body.Read(p)
	d.node.sent.Add(int64(n))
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
