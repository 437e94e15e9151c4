// Package gcs implements bucket.Bucket on Cloud Storage's HTTP APIs.
//
// Every call makes one attempt, and its failure wraps one of package bucket's errors; trying
// again is package retry's job. No error's text holds a token, a key or an upload session.
//
// Downloads go through Google's storage client, and the other calls through its generated JSON
// client. Listings and uploads are written out here, since the libraries' versions allocate
// large structures for each object and buffers for each upload.
package gcs

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"cloud.google.com/go/storage"
	"google.golang.org/api/googleapi"
	"google.golang.org/api/option"
	raw "google.golang.org/api/storage/v1"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const jsonPath = "/storage/v1/"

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
	ReuseToken     bool // keep a token from TokenURL until it expires
	HTTP2          bool
	MaxConns       int           // 0 is no limit
	MaxIdleConns   int           // 0 is 100
	Timeout        time.Duration // for a whole request, its body included; 0 is none
}

// Client holds the connections and credentials that the buckets of a mount share.
type Client struct {
	endpoint       *url.URL
	billingProject string
	callOptions    []googleapi.CallOption
	transport      *transport
	http           *http.Client
	storage        *storage.Client
	api            *raw.Service
}

// NewClient checks the options and finds credentials. It sends no request to Cloud Storage.
func NewClient(ctx context.Context, o Options) (*Client, error) {
	t, err := newTransport(o)
	if err != nil {
		return nil, err
	}
	address, err := chooseEndpoint(ctx, o.Endpoint, t.tokens)
	if err != nil {
		return nil, err
	}
	endpoint, err := parseEndpoint(address)
	if err != nil {
		return nil, err
	}
	c := &Client{endpoint: endpoint, billingProject: o.BillingProject, transport: t}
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
	return c, nil
}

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

// Bucket returns a handle on the named bucket, without checking that it exists.
func (c *Client) Bucket(name string) bucket.Bucket { return c.KnownBucket(name, bucket.Layout{}) }

// KnownBucket is Bucket for a caller that will not call Layout, since it knows the answer.
func (c *Client) KnownBucket(name string, layout bucket.Layout) bucket.Bucket {
	objects := c.endpoint.EscapedPath() + "b/" + url.PathEscape(name) + "/o"
	origin := c.endpoint.Scheme + "://" + c.endpoint.Host
	h := &handle{
		Client:    c,
		name:      name,
		downloads: c.storage.Bucket(name),
		listURL:   origin + objects,
		uploadURL: origin + "/upload" + objects,
	}
	h.hierarchical.Store(layout.Hierarchical)
	return h
}

// Close drops idle connections. Calls under way are left to their contexts.
func (c *Client) Close() { c.transport.base.CloseIdleConnections() }

// handle is one bucket.
type handle struct {
	*Client
	name         string
	downloads    *storage.BucketHandle
	listURL      string
	uploadURL    string
	hierarchical atomic.Bool // learnt by Layout
}

// query starts the parameters of a request that is written out here.
func (h *handle) query(fields string) url.Values {
	q := url.Values{"fields": {fields}, "prettyPrint": {"false"}}
	if h.billingProject != "" {
		q.Set("userProject", h.billingProject)
	}
	return q
}
