// Package gcsclient implements gcs.API on Cloud Storage's HTTP APIs (the http files) and on its gRPC API (the rpc files).
//
// Every call makes one attempt, and its error wraps one of package bucket's. Package request repeats attempts.
// No error's text holds a token, a key or the ID of an upload session.
//
// Requests are built here from Google's generated types, because Google's client repeats requests by its own rules, allocates a
// buffer for each upload, and cannot resume at a chosen offset. Only the shared read streams in rpcshared.go use that client.
//
// Locks: each one here guards a few fields, and none is held across a call.
package gcsclient

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/metric"

	"google.golang.org/grpc/connectivity"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/endpoint"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/request"
)

const (
	jsonPath = "/storage/v1"
	// fallbackTimeout is how long a client waits to hear that its endpoint does not speak gRPC.
	fallbackTimeout = time.Second
)

// Options configure a Client. The zero value reaches Google with application default credentials.
// Anonymous overrides KeyFile, which overrides TokenURL.
type Options struct {
	Endpoint       string // the JSON API's root, by default in the credentials' universe; one with no path gets /storage/v1/
	KeyFile        string
	TokenURL       string // http://, https:// or unix://SOCKET#/PATH
	BillingProject string
	UserAgent      string
	LocalAddress   string // the IP address to connect from
	Anonymous      bool
	ManagedFolders bool // shallow listings of flat buckets include the empty ones
	ReuseToken     bool // keep a token from TokenURL until it expires
	HTTP2          bool
	GRPC           bool                 // for every call. Writes to a zonal bucket use it anyway.
	DirectPathOnly bool                 // gRPC is to fail sooner than take another route
	GRPCConns      int                  // to start with, and 0 is 1; more are added when all are busy
	OnDirectPath   func(failure error)  // is told when gRPC gives DirectPath up, and with nil when that works again; or nil
	GRPCMetrics    metric.MeterProvider // or nil
	MaxConns       int                  // 0 is no limit
	MaxIdleConns   int                  // 0 is 100
	Timeout        time.Duration        // for a whole request, its body included; 0 is none
}

// Client holds the connections and credentials that the buckets of a mount share.
type Client struct {
	root           *url.URL // of the JSON API
	managedFolders bool
	transport      *transport

	useGRPC, directPathOnly bool
	dial                    func() (*channel, error) // it dials once
	dialled                 atomic.Pointer[channel]
}

// NewClient checks the options and finds credentials. It asks nothing about any bucket. ctx must outlast the client.
func NewClient(ctx context.Context, o Options) (*Client, error) {
	t, err := newTransport(o)
	if err != nil {
		return nil, err
	}
	root, err := findRoot(ctx, o, t.tokens)
	if err != nil {
		return nil, err
	}
	c := &Client{root: root, managedFolders: o.ManagedFolders, transport: t, directPathOnly: o.DirectPathOnly}
	c.dial = sync.OnceValues(func() (*channel, error) {
		ordinary, direct := routes(o, root, t)
		ch, err := newChannel(ctx, o, ordinary, direct)
		c.dialled.Store(ch)
		return ch, err
	})
	if o.GRPC {
		c.useGRPC, err = c.prefersGRPC(ctx, o.DirectPathOnly)
	}
	return c, err
}

// findRoot uses the custom endpoint, or else the one in the universe of the credentials. Only the latter can need the metadata server.
func findRoot(ctx context.Context, o Options, tokens *tokenCache) (*url.URL, error) {
	address, scheme := o.Endpoint, "https"
	if address == "" {
		universe, err := universeOf(ctx, tokens)
		if err != nil {
			return nil, err
		}
		address = "storage." + universe
	} else if o.GRPC && o.Anonymous {
		scheme = "http" // In gcsfuse, this combination names an emulator.
	}
	u, err := endpoint.Parse(address, scheme)
	if err != nil {
		return nil, fmt.Errorf("--custom-endpoint cannot be %q; %w", address, err)
	}
	return &url.URL{Scheme: u.Scheme, Host: u.Host, Path: cmp.Or(strings.TrimSuffix(u.Path, "/"), jsonPath) + "/"}, nil
}

// prefersGRPC reports false if the endpoint turns gRPC away and answers HTTP, as an emulator or a proxy may.
func (c *Client) prefersGRPC(ctx context.Context, required bool) (bool, error) {
	ch, err := c.dial()
	if err != nil || required {
		return true, err
	}
	ctx, cancel := context.WithTimeout(ctx, fallbackTimeout)
	defer cancel()
	if ch.awaitState(ctx, connectivity.Ready, connectivity.TransientFailure) != connectivity.TransientFailure {
		return true, nil
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodHead, c.root.String(), http.NoBody)
	if err != nil {
		return true, err
	}
	res, err := c.transport.client.Do(req)
	if err != nil { // The endpoint is down for HTTP too.
		return true, nil
	}
	discard(res)
	// An outage may just have ended, so gRPC gets the time for a few more attempts.
	ctx, cancel = context.WithTimeout(ctx, 10*reconnect.BaseDelay)
	defer cancel()
	return ch.awaitState(ctx, connectivity.Ready) == connectivity.Ready, nil
}

// CheckCredentials fetches the token that the next request will use, unless the client is anonymous.
func (c *Client) CheckCredentials(ctx context.Context) error {
	_, err := c.transport.authorize(ctx, http.Header{})
	if err != nil {
		return c.CredentialsFault()
	}
	return nil
}

// CredentialsFault explains a request that has failed, if it had no token. While the provider of tokens
// does not answer, the request's own error says only that it took too long.
func (c *Client) CredentialsFault() error {
	if c.transport.tokens == nil {
		return nil
	}
	return c.transport.tokens.fault()
}

// UsesGRPC reports whether Options.GRPC was set, and the endpoint did not turn it away.
func (c *Client) UsesGRPC() bool { return c.useGRPC }

// Probe asks what a bucket can do, by way of the directory dir.
func (c *Client) Probe(ctx context.Context, name, dir string, runner *request.Runner) (bucket.Capabilities, error) {
	layout, err := gcs.Reliable(c.Bucket(name), runner).Layout(ctx, dir)
	return layout.Capabilities(), err
}

// Open returns a bucket with the capabilities that Probe has found, or with none but those of a flat one. It sends no request.
func (c *Client) Open(opts gcs.Options, runner *request.Runner) bucket.Bucket {
	layout := gcs.Layout{Hierarchical: opts.Capabilities.Folders, Zonal: opts.Capabilities.Append}
	opts.Capabilities = layout.Capabilities()
	return gcs.New(gcs.Reliable(c.knownBucket(opts.Name, layout), runner), opts)
}

// Bucket returns the requests to the named bucket, without checking that it exists.
func (c *Client) Bucket(name string) gcs.API { return c.knownBucket(name, gcs.Layout{}) }

// knownBucket is Bucket for a caller that will not call Layout, since it knows the answer.
func (c *Client) knownBucket(name string, layout gcs.Layout) gcs.API {
	info := &bucketInfo{name: name, managedFolders: c.managedFolders}
	info.learn(layout)
	web := newHTTPProtocol(info, c.transport, c.root)
	h := &handle{info, web, web, c.dial}
	if c.useGRPC {
		h.via = c.dialled.Load().open(info)
	}
	if c.useGRPC && c.directPathOnly {
		h.xml = nil
	}
	return h
}

// Close drops idle HTTP connections, and all of gRPC's. Calls under way are left to their contexts.
func (c *Client) Close() {
	c.transport.client.CloseIdleConnections()
	if ch := c.dialled.Load(); ch != nil {
		ch.close()
	}
}
