// Package gcssim serves the Cloud Storage JSON, XML and gRPC APIs on one loopback port, with latency,
// per-stream bandwidth, request counters and injected faults.
//
// Tests, benchmarks and the demo share it. It is linked into the program, so it imports no
// testing package and does no work before it is started.
package gcssim

import (
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/soheilhy/cmux"
)

// Server is a running Cloud Storage server.
type Server struct {
	Host     string // address and port
	Endpoint string // the value for --custom-endpoint

	stop func()
	wire

	mu          sync.Mutex // guards the rest
	buckets     map[string]*Bucket
	sessions    map[string]*session
	partUploads map[string]*partUpload
	accepts     func(token string) bool
}

// Start serves on a free loopback port.
func Start() (*Server, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, fmt.Errorf("start the local storage server: %w", err)
	}
	s := &Server{
		Host:        l.Addr().String(),
		Endpoint:    "http://" + l.Addr().String() + "/storage/v1/",
		buckets:     map[string]*Bucket{},
		sessions:    map[string]*session{},
		partUploads: map[string]*partUpload{},
	}
	s.serve(l)
	return s, nil
}

func (s *Server) serve(l net.Listener) {
	web, rpc, port := &http.Server{Handler: s, ReadHeaderTimeout: time.Minute}, s.newRPCServer(), cmux.New(l)
	rpcListener, webListener := port.Match(cmux.HTTP2()), port.Match(cmux.Any())
	go func() { _ = rpc.Serve(rpcListener) }()
	go func() { _ = web.Serve(webListener) }()
	go func() { _ = port.Serve() }()
	s.stop = func() {
		port.Close()
		_ = l.Close()
		_ = web.Close()
		rpc.Stop()
	}
}

// Reopen follows Close, and serves the same buckets at the same address. Calls of the two must not overlap.
func (s *Server) Reopen() error {
	l, err := net.Listen("tcp", s.Host)
	if err == nil {
		s.serve(l)
	}
	return err
}

// Close stops the server and drops its connections.
func (s *Server) Close() { s.stop() }

// Bucket returns the named bucket, creating a flat one if needed.
func (s *Server) Bucket(name string) *Bucket { return s.bucket(name, false) }

// HierarchicalBucket returns the named bucket, creating one with real folders if needed.
func (s *Server) HierarchicalBucket(name string) *Bucket { return s.bucket(name, true) }

// ZonalBucket returns the named bucket, creating one with real folders and appendable objects if needed.
func (s *Server) ZonalBucket(name string) *Bucket {
	b := s.bucket(name, true)
	b.Zonal = true
	return b
}

func (s *Server) bucket(name string, hierarchical bool) *Bucket {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.buckets[name] == nil {
		s.buckets[name] = &Bucket{Name: name, hierarchical: hierarchical, operations: map[string]bool{}, generations: map[int64]*Object{}}
	}
	return s.buckets[name]
}

// RequireToken answers 401 to a request whose bearer token, empty if it has none, is not
// accepted. Calls to accepts may overlap. Nil admits everyone.
func (s *Server) RequireToken(accepts func(token string) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.accepts = accepts
}

// call is one routed request.
type call struct {
	w      http.ResponseWriter
	r      *http.Request
	server *Server
	query  url.Values
	bucket *Bucket
	object string // or folder, operation or listing prefix
	target string // destination of a copy, move or rename
	fault  Fault
	shape  Shape
	rpc    *outcome // nil over HTTP
}

// ServeHTTP answers one request to either API.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// Other programs are pointed here to keep them from a real metadata server.
	if strings.HasPrefix(r.URL.Path, "/computeMetadata/") {
		http.NotFound(w, r)
		return
	}
	c := &call{w: w, r: r, server: s, query: r.URL.Query()}
	c.answer(c.route())
}

// answer runs handle if the caller and the bucket allow it.
func (c *call) answer(kind Kind, bucket string, handle func()) {
	s, r := c.server, c.r
	s.mu.Lock()
	c.bucket = s.buckets[bucket]
	accepts := s.accepts
	s.mu.Unlock()
	switch {
	case accepts != nil && !accepts(c.token()):
		handle = func() { c.fail(http.StatusUnauthorized, "Invalid Credentials") }
	case c.bucket == nil && (bucket != "" || kind != Other):
		handle = func() { c.fail(http.StatusNotFound, "The specified bucket does not exist.") }
	case c.bucket != nil && c.bucket.RequesterPays && c.query.Get("userProject")+r.Header.Get("X-Goog-User-Project") == "":
		handle = func() {
			c.fail(http.StatusBadRequest, "Bucket is a requester pays bucket but no user project provided.")
		}
	}
	c.carry(Request{Kind: kind, Method: r.Method, Bucket: bucket, Object: c.object, Path: r.URL.Path, GRPC: c.rpc != nil}, handle)
}

func (c *call) route() (kind Kind, bucket string, handle func()) {
	path := c.r.URL.EscapedPath()
	_, rest, isJSON := strings.Cut(path, "/storage/v1/b")
	if !isJSON {
		bucket, object, _ := strings.Cut(strings.TrimPrefix(path, "/"), "/")
		c.object, _ = url.PathUnescape(object)
		if c.r.Method == http.MethodGet || c.r.Method == http.MethodHead {
			return Read, bucket, c.needing(MayGet, c.download)
		}
		if c.query.Has("uploads") || c.query.Has("uploadId") {
			return Write, bucket, c.needing(MayCreate, c.unlessZonal(c.partUpload))
		}
		return Other, "", c.unsupported
	}
	p := strings.Split(rest, "/")[1:] // bucket, collection, name, verb, ...
	for i := range p {
		p[i], _ = url.PathUnescape(p[i])
	}
	if len(p) == 0 || p[0] == "" {
		return Other, "", c.listBuckets
	}
	if len(p) > 2 {
		c.object, c.target = p[2], p[len(p)-1]
	}
	kind, handle = Other, c.unsupported
	switch {
	case len(p) == 1:
		handle = c.getBucket
	case p[1] == "storageLayout":
		handle = c.needing(MayList, c.storageLayout)
	case p[1] == "iam" && c.object == "testPermissions":
		handle = c.testPermissions
	case p[1] == "operations" && len(p) == 3:
		handle = c.getOperation
	case p[1] == "folders":
		kind, handle = c.routeFolder(p)
	case p[1] == "o" && strings.HasPrefix(path, "/upload/"):
		c.object = c.query.Get("name")
		kind, handle = Write, c.needing(MayCreate, c.unlessZonal(c.upload))
	case p[1] == "o":
		kind, handle = c.routeObject(p)
	}
	return kind, p[0], handle
}

func (c *call) routeObject(p []string) (Kind, func()) {
	switch method := c.r.Method; {
	case len(p) == 2:
		c.object = c.query.Get("prefix")
		return List, c.needing(MayList, c.list)
	case len(p) == 3 && method == http.MethodGet && c.query.Get("alt") == "media":
		return Read, c.needing(MayGet, c.download)
	case len(p) == 3 && method == http.MethodGet:
		return Stat, c.needing(MayGet, c.stat)
	case len(p) == 3 && method == http.MethodDelete:
		return Write, c.needing(MayDelete, c.delete)
	case len(p) == 3 && method == http.MethodPatch:
		return Write, c.needing(MayUpdate, c.patch)
	case len(p) == 4 && p[3] == "compose":
		return Write, c.needing(MayGet|MayCreate, c.unlessZonal(c.compose))
	case len(p) == 6 && p[3] == "moveTo":
		return Write, c.needing(MayGet|MayCreate|MayDelete, func() { c.copy(p[3]) })
	case len(p) == 8 && p[5] == p[0] && (p[3] == "rewriteTo" || p[3] == "copyTo"):
		return Write, c.needing(MayGet|MayCreate, c.unlessZonal(func() { c.copy(p[3]) }))
	}
	return Other, c.unsupported
}

func (c *call) listBuckets() {
	c.server.mu.Lock()
	names := slices.Sorted(maps.Keys(c.server.buckets))
	c.server.mu.Unlock()
	var reply listing[bucketResource]
	for _, name := range names {
		reply.Items = append(reply.Items, bucketResource{Name: name})
	}
	respond(c, reply)
}

func (c *call) getBucket() {
	respond(c, bucketResource{Name: c.bucket.Name, StorageClass: defaultClass, Location: "US", Retention: retentionResource{c.bucket.retentionSeconds()}})
}

func (b *Bucket) retentionSeconds() int64 {
	if b.Retention {
		return 24 * 60 * 60
	}
	return 0
}

func (c *call) storageLayout() { respond(c, c.bucket.layout()) }

func (b *Bucket) layout() layoutResource {
	layout := layoutResource{Bucket: b.Name, Location: "US", LocationType: "multi-region"}
	layout.HierarchicalNamespace.Enabled = b.hierarchical
	if b.Zonal {
		layout.Location, layout.LocationType = "US-CENTRAL1", "zone"
	}
	return layout
}

func (c *call) unsupported() {
	c.fail(http.StatusBadRequest, "This server does not serve "+c.r.Method+" "+c.r.URL.Path)
}

func respond[T any](c *call, body T) {
	if c.rpc != nil {
		return
	}
	c.w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(c.w).Encode(body)
}

func (c *call) fail(status int, message string) {
	if c.rpc != nil {
		c.rpc.status, c.rpc.message = status, message
	}
	var body errorResource
	body.Error.Code, body.Error.Message = status, message
	c.w.Header().Set("Content-Type", "application/json")
	c.w.WriteHeader(status)
	respond(c, body)
}
