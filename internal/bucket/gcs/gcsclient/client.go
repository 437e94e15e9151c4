// Package gcsclient implements gcs.API on Cloud Storage's HTTP APIs and, in the rpc files, on its gRPC API.
//
// Every call makes one attempt, and its failure wraps one of package bucket's errors; trying
// again is package retry's job. No error's text holds a token, a key or an upload session.
//
// Downloads and appends go through Google's storage client, and the other calls through its generated
// clients and messages. Listings and uploads are written out here, since the libraries' versions
// allocate large structures for each object and buffers for each upload, and cannot resume at a chosen offset.
//
// Locks: each one here guards a few fields, and only source.mu is held across a call.
package gcsclient

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"cloud.google.com/go/storage"
	"go.opentelemetry.io/otel/metric"
	"google.golang.org/api/googleapi"
	"google.golang.org/api/option"
	raw "google.golang.org/api/storage/v1"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/request"
)

const (
	jsonPath = "/storage/v1/"
	// fallbackTimeout is how long a client waits to hear that its endpoint does not speak gRPC.
	fallbackTimeout = time.Second
)

// Options configure a Client. The zero value reaches Google with application default credentials.
// Anonymous beats KeyFile, which beats TokenURL.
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
	endpoint       *url.URL
	billingProject string
	managedFolders bool
	callOptions    []googleapi.CallOption
	transport      *transport
	http           *http.Client
	storage        *storage.Client
	api            *raw.Service

	useGRPC bool
	dial    func() (*channel, error) // it dials once
	dialled atomic.Pointer[channel]
}

// NewClient checks the options and finds credentials. It asks nothing about any bucket. ctx must outlast the client.
func NewClient(ctx context.Context, o Options) (*Client, error) {
	t, err := newTransport(o)
	if err != nil {
		return nil, err
	}
	address, err := chooseEndpoint(ctx, o.Endpoint, t.tokens)
	if err != nil {
		return nil, err
	}
	if o.GRPC && o.Anonymous && o.Endpoint != "" && !strings.Contains(address, "://") {
		address = "http://" + address // as in gcsfuse, where this names an emulator
	}
	endpoint, err := parseEndpoint(address)
	if err != nil {
		return nil, err
	}
	c := &Client{endpoint: endpoint, billingProject: o.BillingProject, managedFolders: o.ManagedFolders, transport: t}
	c.http = &http.Client{Transport: t, Timeout: o.Timeout, CheckRedirect: noRedirect}
	if o.BillingProject != "" {
		c.callOptions = append(c.callOptions, googleapi.QueryParameter("userProject", o.BillingProject))
	}
	// The transport authenticates. Unless told not to, the libraries would look for credentials
	// too, and probe the metadata server even for an anonymous mount.
	opts := []option.ClientOption{
		option.WithoutAuthentication(), option.WithHTTPClient(c.http), option.WithEndpoint(endpoint.String()),
	}
	if c.api, err = raw.NewService(ctx, opts...); err != nil {
		return nil, fmt.Errorf("set up the storage client: %w", err)
	}
	if c.storage, err = storage.NewClient(ctx, opts...); err != nil {
		return nil, fmt.Errorf("set up the storage client: %w", err)
	}
	c.storage.SetRetry(storage.WithPolicy(storage.RetryNever))
	c.dial = sync.OnceValues(func() (*channel, error) {
		ch, err := dialChannel(ctx, o, endpoint, t)
		c.dialled.Store(ch)
		return ch, err
	})
	if o.GRPC {
		c.useGRPC, err = c.prefersGRPC(ctx, o.DirectPathOnly)
	}
	return c, err
}

// prefersGRPC reports false if the endpoint turns gRPC away and answers HTTP, as an emulator or a proxy may.
func (c *Client) prefersGRPC(ctx context.Context, insist bool) (bool, error) {
	ch, err := c.dial()
	if err != nil || insist {
		return true, err
	}
	ctx, cancel := context.WithTimeout(ctx, fallbackTimeout)
	defer cancel()
	if !ch.refused(ctx) {
		return true, nil
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodHead, c.endpoint.String(), http.NoBody)
	if err != nil {
		return true, err
	}
	res, err := c.transport.base.RoundTrip(req)
	if err != nil || !ch.refusedAgain(ctx) { // an outage, which may just have ended
		return true, nil
	}
	return false, res.Body.Close()
}

// CheckCredentials fetches the token that the next request will use, unless the client is anonymous.
func (c *Client) CheckCredentials(ctx context.Context) error {
	_, err := c.transport.authorize(ctx, http.Header{})
	if err != nil {
		return c.CredentialsFault()
	}
	return nil
}

// CredentialsFault explains a request that has failed, if it had no token. While the source of tokens
// is silent, the request's own error says only that it took too long.
func (c *Client) CredentialsFault() error {
	if c.transport.tokens == nil {
		return nil
	}
	return c.transport.tokens.fault()
}

// UsesGRPC reports whether Options.GRPC was set, and the endpoint did not turn it away.
func (c *Client) UsesGRPC() bool { return c.useGRPC }

// noRedirect keeps the token from following a redirect to another host.
func noRedirect(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }

func parseEndpoint(text string) (*url.URL, error) {
	withScheme := text
	if !strings.Contains(text, "://") {
		withScheme = "https://" + text
	}
	u, err := url.Parse(withScheme)
	if err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return nil, fmt.Errorf("the endpoint %q is not an HTTP address; give --custom-endpoint one like http://localhost:4443%s", text, jsonPath)
	}
	path := strings.TrimSuffix(u.Path, "/") + "/"
	if path == "/" {
		path = jsonPath
	}
	return &url.URL{Scheme: u.Scheme, Host: u.Host, Path: path}, nil
}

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
	p := &place{name: name, managedFolders: c.managedFolders}
	p.learn(layout)
	if c.useGRPC {
		return c.dialled.Load().open(p)
	}
	objects := c.endpoint.EscapedPath() + "b/" + url.PathEscape(name) + "/o"
	origin := c.endpoint.Scheme + "://" + c.endpoint.Host
	return &handle{Client: c, place: p, downloads: c.storage.Bucket(name), listURL: origin + objects, uploadURL: origin + "/upload" + objects}
}

// Close drops idle HTTP connections, and all of gRPC's. Calls under way are left to their contexts.
func (c *Client) Close() {
	c.transport.base.CloseIdleConnections()
	if ch := c.dialled.Load(); ch != nil {
		ch.close()
	}
}

// handle is one bucket, over HTTP.
type handle struct {
	*Client
	*place
	downloads *storage.BucketHandle
	listURL   string
	uploadURL string
}

// Append has no counterpart in the HTTP APIs.
func (h *handle) Append(t bucket.Target, from bucket.Version) bucket.Appender {
	ch, err := h.dial()
	if err != nil {
		return &appender{failure: err}
	}
	return ch.open(h.place).Append(t, from)
}

// query starts the parameters of a request that is written out here.
func (h *handle) query(fields string) url.Values {
	q := url.Values{"fields": {fields}, "prettyPrint": {"false"}}
	if h.billingProject != "" {
		q.Set("userProject", h.billingProject)
	}
	return q
}
