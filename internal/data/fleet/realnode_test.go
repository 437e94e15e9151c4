package fleet_test

import (
	"bytes"
	"cmp"
	"crypto/md5"
	"encoding/base64"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/data/fleet"
	"github.com/cistern-fs/cistern/internal/sim/fleetsim"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// These tests run real nginx on what NodeConfig writes, so they cannot use synctest.

// site is a storage server with the bucket "data", in front of which a test starts nodes.
type site struct {
	*testing.T
	server *gcssim.Server
	bucket *gcssim.Bucket
	dir    string
}

func newSite(t *testing.T) *site {
	t.Helper()
	t.Parallel()
	_, err := fleetsim.Program()
	if err != nil {
		t.Skip(err)
	}
	w := &site{T: t}
	w.server, err = gcssim.Start()
	w.ok(err)
	t.Cleanup(w.server.Close)
	w.bucket = w.server.Bucket("data")
	// Unlike t.TempDir, this directory is open to nginx's workers, which do not run as root.
	w.dir, err = os.MkdirTemp("", "cistern-test-")
	w.ok(err)
	t.Cleanup(func() { w.ok(os.RemoveAll(w.dir)) })
	w.ok(os.Chmod(w.dir, 0o755))
	return w
}

func (w *site) ok(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func (w *site) want(condition bool, format string, args ...any) {
	w.Helper()
	if !condition {
		w.Fatalf(format, args...)
	}
}

func (w *site) eventually(what string, done func() bool) {
	w.Helper()
	for since := time.Now(); !done(); time.Sleep(2 * time.Millisecond) {
		w.want(time.Since(since) < 30*time.Second, "timed out waiting until %s", what)
	}
}

// startNode fills in the size of the node, and by default its bucket and endpoint.
func (w *site) startNode(name string, config fleet.NodeConfig) *fleetsim.Node {
	w.Helper()
	config.MaxSizeMB, config.CAFile = 256, fleet.DefaultCAFile
	config.Buckets = append(config.Buckets, "data")
	config.Endpoint = cmp.Or(config.Endpoint, w.server.Endpoint)
	node, err := fleetsim.StartConfigured(filepath.Join(w.dir, name), config)
	w.ok(err)
	w.Cleanup(node.Kill)
	return node
}

// fill stores count small objects, named by a pattern with one number.
func (w *site) fill(pattern string, count int) (objects []*gcssim.Object) {
	for i := range count {
		objects = append(objects, w.bucket.PutSynthetic(fmt.Sprintf(pattern, i), 1000))
	}
	return objects
}

// awaitSlices waits until nginx has put the slices in place, which it does just after it has sent them.
func (w *site) awaitSlices(want int, node *fleetsim.Node) {
	w.Helper()
	w.eventually("the node has the slices", func() bool {
		paths, err := filepath.Glob(filepath.Join(node.Dir, "slices/?/??", strings.Repeat("?", 32)))
		w.ok(err)
		return len(paths) == want
	})
}

// eachFile passes visit every file under dir that is still there when its turn comes.
func eachFile(dir string, visit func(path string, data []byte)) {
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		data, err := os.ReadFile(path)
		if err == nil {
			visit(path, data)
		}
		return nil
	})
}

// caller asks a node for the first byte of objects.
type caller struct {
	*site
	node     *fleetsim.Node
	token    string
	digestOf string // the token whose digest it sends, if that is not its own
	refresh  bool
}

func objectURI(bucket string, o *gcssim.Object) string {
	return fmt.Sprint((&url.URL{Path: "/" + bucket + "/" + o.Name}).EscapedPath(), "?generation=", o.Generation)
}

func (c caller) ask(uri string) int {
	c.Helper()
	req, err := http.NewRequestWithContext(c.Context(), http.MethodGet, "http://"+c.node.Address+uri, http.NoBody)
	c.ok(err)
	digest := md5.Sum([]byte("Bearer " + cmp.Or(c.digestOf, c.token)))
	req.Header.Set("Authorization", "Bearer "+c.token)
	req.Header.Set("X-Cistern-Caller", base64.RawURLEncoding.EncodeToString(digest[:]))
	req.Header.Set("Range", "bytes=0-0")
	if c.refresh {
		req.Header.Set("X-Cistern-Refresh", "1")
	}
	res, err := http.DefaultTransport.RoundTrip(req)
	c.ok(err)
	defer res.Body.Close()
	_, err = io.Copy(io.Discard, res.Body)
	c.ok(err)
	return res.StatusCode
}

func (c caller) gets(want int, objects ...*gcssim.Object) {
	c.Helper()
	for _, o := range objects {
		got := c.ask(objectURI("data", o))
		c.want(got == want, "%s got %d for %s, want %d", c.token, got, o.Name, want)
	}
}

func (w *site) bucketWasAsked(want int, what string) {
	w.Helper()
	got := w.server.Take().Requests()
	w.want(got == want, "%s cost %d requests to the bucket, want %d", what, got, want)
}

func TestNodeServesOnlyItsBuckets(t *testing.T) {
	w := newSite(t)
	c := caller{site: w, node: w.startNode("node", fleet.NodeConfig{AccessChecks: true, Buckets: []string{"a.b"}}), token: "anyone"}
	for _, name := range []string{"public", "data2", "a-b"} {
		o := w.server.Bucket(name).Put("f", []byte("content"))
		w.want(c.ask(objectURI(name, o)) == http.StatusMisdirectedRequest, "the node did not turn %s down", name)
		for _, detour := range []string{"/data/..", "/data/%2E%2e", "/data/a%2Fb/../.."} {
			w.want(c.ask(detour+objectURI(name, o)) == http.StatusBadRequest, "the node did not refuse %s", detour)
		}
	}
	w.bucketWasAsked(0, "other buckets")
	w.want(c.ask(objectURI("a.b", w.server.Bucket("a.b").Put("f", []byte("content")))) == http.StatusPartialContent, "the second bucket is not served")
}

func TestDigestDoesNotStandInForAToken(t *testing.T) {
	w := newSite(t)
	o := w.bucket.Put("private", []byte("content"))
	w.bucket.Put("witness", nil)
	w.bucket.AllowToken("stranger", "", 0)
	for i, witnesses := range [][]fleet.Witness{nil, {{Bucket: "data", Name: "witness"}}} {
		node := w.startNode(fmt.Sprint("node", i), fleet.NodeConfig{AccessChecks: true, Witnesses: witnesses})
		reader := caller{site: w, node: node, token: "reader"}
		reader.gets(http.StatusPartialContent, o)
		w.awaitSlices(1, node)
		w.server.Take()
		reader.gets(http.StatusPartialContent, o)
		w.bucketWasAsked(0, "a second read")

		// A digest that is not the token's must not find another caller's check.
		caller{site: w, node: node, token: "reader", digestOf: "other"}.gets(http.StatusPartialContent, o, o)
		w.bucketWasAsked(2, "two reads with a wrong digest")
		for _, digestOf := range []string{"reader", "other", "stranger"} {
			caller{site: w, node: node, token: "stranger", digestOf: digestOf}.gets(http.StatusForbidden, o)
		}
	}
}

func TestStrangerNeitherUsesUpRepairsNorWritesToANode(t *testing.T) {
	w := newSite(t)
	o, uncached := w.bucket.Put("private", []byte("content")), w.bucket.Put("uncached", []byte("content"))
	w.bucket.AllowToken("stranger", "", 0)
	for i, checks := range []bool{true, false} {
		node := w.startNode(fmt.Sprint("node", i), fleet.NodeConfig{AccessChecks: checks})
		stranger := caller{site: w, node: node, token: "stranger"}
		size := func() (total int) {
			eachFile(node.Dir, func(_ string, data []byte) { total += len(data) })
			return total
		}
		before := size()
		stranger.gets(http.StatusForbidden, uncached)
		stranger.ask(objectURI("public", o))
		stranger.refresh = true
		stranger.gets(http.StatusForbidden, o, o)
		w.want(size() == before, "with access checks %v, refused requests wrote %d bytes", checks, size()-before)

		reader := caller{site: w, node: node, token: "reader", refresh: true}
		reader.gets(http.StatusPartialContent, o)
		reader.token = "another reader"
		reader.gets(http.StatusTooManyRequests, o)

		// nginx would log a failed check with the object's name.
		w.server.SetFaults(func(gcssim.Request) gcssim.Fault { return gcssim.Unavailable })
		reader.gets(http.StatusInternalServerError, uncached)
		w.server.SetFaults(nil)
		eachFile(node.Dir, func(path string, data []byte) {
			w.want(!bytes.Contains(data, []byte(uncached.Name)), "%s names an object that was not served", path)
		})
	}
}

func TestWitnessStandsForItsDirectory(t *testing.T) {
	w := newSite(t)
	node := w.startNode("node", fleet.NodeConfig{AccessChecks: true, Witnesses: []fleet.Witness{
		{Bucket: "data", Name: "é$set/$w"}, {Bucket: "data", Name: "é$set/held/w"}, {Bucket: "data", Name: "lost/w"},
	}})
	w.bucket.Put("é$set/$w", nil)
	w.bucket.Put("é$set/held/w", nil)
	covered := w.fill("é$set/a/%d", 5)
	held, outside, unwitnessed := w.bucket.PutSynthetic("é$set/held/f", 1000), w.bucket.PutSynthetic("é$set2", 1000), w.bucket.PutSynthetic("lost/f", 1000)
	caller{site: w, node: node, token: "owner"}.gets(http.StatusPartialContent, append(covered, held, outside, unwitnessed)...)
	w.awaitSlices(8, node)

	w.bucket.AllowToken("trainer", "", 0)
	w.bucket.AllowToken("trainer", "é$set/", gcssim.MayGet)
	w.bucket.AllowToken("trainer", "é$set/held/", 0)
	trainer := caller{site: w, node: node, token: "trainer"}
	w.server.Take()
	trainer.gets(http.StatusPartialContent, covered...)
	w.bucketWasAsked(1, "an epoch")
	trainer.gets(http.StatusForbidden, held, outside, unwitnessed)

	w.bucket.AllowToken("guest", "", 0)
	w.bucket.AllowToken("guest", covered[0].Name, gcssim.MayGet)
	guest := caller{site: w, node: node, token: "guest"}
	guest.gets(http.StatusPartialContent, covered[0])
	guest.gets(http.StatusForbidden, covered[1:]...)
}

// dnsServer gives every name the same IPv4 addresses, for a second, and has no IPv6 ones.
type dnsServer struct {
	net.PacketConn
	addresses    atomic.Pointer[[]string]
	askedForIPv6 atomic.Bool
}

func (s *dnsServer) serve() {
	const headerSize, typeA = 12, 1
	for buffer := make([]byte, 512); ; {
		n, from, err := s.ReadFrom(buffer)
		if err != nil {
			return
		}
		reply := bytes.Clone(buffer[:n])
		reply[2], reply[3] = 0x81, 0x80 // These flags mark an answer without an error.
		if reply[n-3] == typeA {
			for _, address := range *s.addresses.Load() {
				reply[7]++ // This byte counts the records.
				reply = append(reply, 0xc0, headerSize, 0, typeA, 0, 1, 0, 0, 0, 1, 0, net.IPv4len)
				reply = append(reply, netip.MustParseAddr(address).AsSlice()...)
			}
		} else {
			s.askedForIPv6.Store(true)
		}
		_, _ = s.WriteTo(reply, from)
	}
}

func TestNodeFollowsTheServicesDNS(t *testing.T) {
	w := newSite(t)
	serveAt := func(address string) (server *http.Server, port string) {
		l, err := net.Listen("tcp", address)
		w.ok(err)
		server = &http.Server{Handler: w.server}
		go func() { _ = server.Serve(l) }()
		t.Cleanup(func() { _ = server.Close() })
		return server, fmt.Sprint(netip.MustParseAddrPort(l.Addr().String()).Port())
	}
	first, port := serveAt("127.0.0.2:0")
	dead, _ := serveAt("127.0.0.3:" + port)
	w.ok(dead.Close())
	socket, err := net.ListenPacket("udp", "127.0.0.1:0")
	w.ok(err)
	dns := &dnsServer{PacketConn: socket}
	defer dns.Close()
	dns.addresses.Store(&[]string{"127.0.0.3", "127.0.0.2"})
	go dns.serve()
	config := fleet.NodeConfig{AccessChecks: true, Endpoint: "http://storage.test:" + port, DNSServers: []netip.AddrPort{netip.MustParseAddrPort(dns.LocalAddr().String())}}
	c := caller{site: w, node: w.startNode("node", config), token: "reader"}
	c.gets(http.StatusPartialContent, w.fill("%d", 10)...)

	serveAt("127.0.0.4:" + port)
	w.ok(first.Close())
	dns.addresses.Store(&[]string{"127.0.0.4"})
	later := w.bucket.Put("later", []byte("content"))
	w.eventually("the node uses the new address", func() bool { return c.ask(objectURI("data", later)) == http.StatusPartialContent })
	w.want(!dns.askedForIPv6.Load(), "the node asked for IPv6 addresses")

	config.IPv6 = true
	c.node = w.startNode("dual", config)
	c.gets(http.StatusPartialContent, later)
	w.want(dns.askedForIPv6.Load(), "the node asked for no IPv6 addresses")
}
