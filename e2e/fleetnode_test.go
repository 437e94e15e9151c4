package e2e

import (
	"bytes"
	"cmp"
	"crypto/md5"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/cistern-fs/cistern/internal/sim/fleetsim"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// fleetCaller asks a node for the first byte of objects.
type fleetCaller struct {
	*world
	node     *fleetsim.Node
	token    string
	digestOf string // the token whose digest it sends, if that is not its own
	refresh  bool
}

func objectURI(bucket string, o *gcssim.Object) string {
	return fmt.Sprint((&url.URL{Path: "/" + bucket + "/" + o.Name}).EscapedPath(), "?generation=", o.Generation)
}

func (c fleetCaller) ask(uri string) int {
	c.t.Helper()
	req := value(http.NewRequest(http.MethodGet, "http://"+c.node.Address+uri, http.NoBody))
	digest := md5.Sum([]byte("Bearer " + cmp.Or(c.digestOf, c.token)))
	req.Header.Set("Authorization", "Bearer "+c.token)
	req.Header.Set("X-Cistern-Caller", base64.RawURLEncoding.EncodeToString(digest[:]))
	req.Header.Set("Range", "bytes=0-0")
	if c.refresh {
		req.Header.Set("X-Cistern-Refresh", "1")
	}
	res, err := http.DefaultTransport.RoundTrip(req)
	c.ok(err)
	value(io.Copy(io.Discard, res.Body))
	must(res.Body.Close())
	return res.StatusCode
}

func (c fleetCaller) gets(want int, objects ...*gcssim.Object) {
	c.t.Helper()
	for _, o := range objects {
		got := c.ask(objectURI("data", o))
		c.want(got == want, "%s got %d for %s, want %d", c.token, got, o.Name, want)
	}
}

func (w *world) bucketWasAsked(want int, what string) {
	w.t.Helper()
	got := w.server.Take().Requests()
	w.want(got == want, "%s cost %d requests to the bucket, want %d", what, got, want)
}

func TestNodeServesOnlyItsBuckets(t *testing.T) {
	w := newWorld(t)
	c := fleetCaller{world: w, node: w.startNode("node", "--bucket=a.b"), token: "anyone"}
	for _, name := range []string{"public", "data2", "a-b"} {
		o := w.server.Bucket(name).Put("f", []byte("content"))
		w.want(c.ask(objectURI(name, o)) == http.StatusMisdirectedRequest, "the node did not turn %s down", name)
		for _, detour := range []string{"/data/..", "/data/%2E%2e", "/data/a%2Fb/../.."} {
			w.want(c.ask(detour+objectURI(name, o)) == http.StatusBadRequest, "the node did not refuse %s", detour)
		}
	}
	w.bucketWasAsked(0, "other buckets")
	w.want(c.ask(objectURI("a.b", w.server.Bucket("a.b").Put("f", []byte("content")))) == http.StatusPartialContent, "the second bucket is not served")

	dir := w.newMountPoint()
	m := w.start(w.command(w.connection(), "--foreground --fleet-cache="+c.node.Address, "public", dir), dir)
	m.holds("f", []byte("content"))
	w.want(m.status().Fleet.Nodes[0].Up && strings.Contains(m.Log(), "--bucket"), "the mount blames the node, or does not explain: %s", m.Log())
	w.refuses(w.command("warm", dir), "--bucket")
}

func TestDigestDoesNotStandInForAToken(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.Put("private", []byte("content"))
	w.bucket.Put("witness", nil)
	w.bucket.AllowToken("stranger", "", 0)
	for i, flags := range []string{"", "--witness=gs://data/witness"} {
		node := w.startNode(fmt.Sprint("node", i), flags)
		reader := fleetCaller{world: w, node: node, token: "reader"}
		reader.gets(http.StatusPartialContent, o)
		w.awaitSlices(1, node)
		w.server.Take()
		reader.gets(http.StatusPartialContent, o)
		w.bucketWasAsked(0, "a second read")

		// A mount of an earlier release sends a digest that the node cannot verify.
		fleetCaller{world: w, node: node, token: "reader", digestOf: "other"}.gets(http.StatusPartialContent, o, o)
		w.bucketWasAsked(2, "two reads with a wrong digest")
		for _, digestOf := range []string{"reader", "other", "stranger"} {
			fleetCaller{world: w, node: node, token: "stranger", digestOf: digestOf}.gets(http.StatusForbidden, o)
		}
	}
}

func TestStrangerNeitherUsesUpRepairsNorWritesToANode(t *testing.T) {
	w := newWorld(t)
	o, uncached := w.bucket.Put("private", []byte("content")), w.bucket.Put("uncached", []byte("content"))
	w.bucket.AllowToken("stranger", "", 0)
	for i, flags := range []string{"", "--no-access-checks"} {
		node := w.startNode(fmt.Sprint("node", i), flags)
		stranger := fleetCaller{world: w, node: node, token: "stranger"}
		size := func() (total int) {
			eachFile(node.Dir, func(_ string, data []byte) { total += len(data) })
			return total
		}
		before := size()
		stranger.gets(http.StatusForbidden, uncached)
		stranger.ask(objectURI("public", o))
		stranger.refresh = true
		stranger.gets(http.StatusForbidden, o, o)
		w.want(size() == before, "with %q, refused requests wrote %d bytes", flags, size()-before)

		reader := fleetCaller{world: w, node: node, token: "reader", refresh: true}
		reader.gets(http.StatusPartialContent, o)
		reader.token = "another reader"
		reader.gets(http.StatusTooManyRequests, o)

		// nginx would log a failed check with the object's name.
		w.every(1, gcssim.Read, gcssim.Unavailable)
		reader.gets(http.StatusInternalServerError, uncached)
		w.server.SetFaults(nil)
		eachFile(node.Dir, func(path string, data []byte) {
			w.want(!bytes.Contains(data, []byte(uncached.Name)), "%s names an object that was not served", path)
		})
	}
}

func TestWitnessStandsForItsDirectory(t *testing.T) {
	w := newWorld(t)
	node := w.startNode("node", "--witness=gs://data/é$set/$w --witness=gs://data/é$set/held/w --witness=gs://data/lost/w")
	w.bucket.Put("é$set/$w", nil)
	w.bucket.Put("é$set/held/w", nil)
	covered := w.fill("é$set/a/%d", 5, kib)
	held, outside, unwitnessed := w.bucket.PutSynthetic("é$set/held/f", kib), w.bucket.PutSynthetic("é$set2", kib), w.bucket.PutSynthetic("lost/f", kib)
	fleetCaller{world: w, node: node, token: "owner"}.gets(http.StatusPartialContent, append(covered, held, outside, unwitnessed)...)
	w.awaitSlices(8, node)

	w.bucket.AllowToken("trainer", "", 0)
	w.bucket.AllowToken("trainer", "é$set/", gcssim.MayGet)
	w.bucket.AllowToken("trainer", "é$set/held/", 0)
	trainer := fleetCaller{world: w, node: node, token: "trainer"}
	w.server.Take()
	trainer.gets(http.StatusPartialContent, covered...)
	w.bucketWasAsked(1, "an epoch")
	trainer.gets(http.StatusForbidden, held, outside, unwitnessed)

	w.bucket.AllowToken("guest", "", 0)
	w.bucket.AllowToken("guest", covered[0].Name, gcssim.MayGet)
	guest := fleetCaller{world: w, node: node, token: "guest"}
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
	w := newWorld(t)
	serveAt := func(address string) (server *http.Server, port string) {
		l := value(net.Listen("tcp", address))
		server = &http.Server{Handler: w.server}
		go func() { _ = server.Serve(l) }()
		t.Cleanup(func() { _ = server.Close() })
		return server, fmt.Sprint(netip.MustParseAddrPort(l.Addr().String()).Port())
	}
	first, port := serveAt("127.0.0.2:0")
	dead, _ := serveAt("127.0.0.3:" + port)
	must(dead.Close())
	dns := &dnsServer{PacketConn: value(net.ListenPacket("udp", "127.0.0.1:0"))}
	defer dns.Close()
	dns.addresses.Store(&[]string{"127.0.0.3", "127.0.0.2"})
	go dns.serve()
	flags := fmt.Sprint("--custom-endpoint=http://storage.test:", port, " --dns-server=", dns.LocalAddr())
	c := fleetCaller{world: w, node: w.startNode("node", flags), token: "reader"}
	c.gets(http.StatusPartialContent, w.fill("%d", 10, kib)...)

	serveAt("127.0.0.4:" + port)
	must(first.Close())
	dns.addresses.Store(&[]string{"127.0.0.4"})
	later := w.bucket.Put("later", []byte("content"))
	w.eventually("the node uses the new address", func() bool { return c.ask(objectURI("data", later)) == http.StatusPartialContent })
	w.want(!dns.askedForIPv6.Load(), "the node asked for IPv6 addresses")

	c.node = w.startNode("dual", flags, "--ipv6")
	c.gets(http.StatusPartialContent, later)
	w.want(dns.askedForIPv6.Load(), "--ipv6 had no effect")
}
