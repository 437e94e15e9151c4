package e2e

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"crypto/md5"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/cistern-fs/cistern/internal/fleet"
	"github.com/cistern-fs/cistern/internal/fleettest"
	"github.com/cistern-fs/cistern/internal/gcstest"
)

// startNode runs nginx with exactly what `cistern fleet config` prints.
func (w *world) startNode(name string, flags ...string) *fleettest.Node {
	w.t.Helper()
	_, err := fleettest.Program()
	need(w.t, "nginx", err)
	dir := w.path(name)
	node, err := fleettest.Start(dir, func(address string) ([]byte, error) {
		cmd := w.command("fleet config --bucket=data --max-size-mb=256 --listen="+address, "--custom-endpoint="+w.server.Endpoint, strings.Join(flags, " "))
		cmd.Args = append(cmd.Args, "--dir="+dir)
		return cmd.Output()
	})
	w.ok(err)
	w.t.Cleanup(node.Kill)
	return node
}

func (w *world) startFleet(count int, flags ...string) (nodes []*fleettest.Node, flag string) {
	w.t.Helper()
	var addresses []string
	for i := range count {
		nodes = append(nodes, w.startNode(fmt.Sprint("node", i), flags...))
		addresses = append(addresses, "http://"+nodes[i].Address)
	}
	return nodes, "--fleet-cache=" + strings.Join(addresses, ",")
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

// awaitSlices waits until nginx has put the slices in place, which it does just after it has sent them.
func (w *world) awaitSlices(want int, nodes ...*fleettest.Node) (paths []string) {
	w.t.Helper()
	w.eventually("the nodes hold the slices", func() bool {
		paths = nil
		for _, node := range nodes {
			paths = append(paths, value(filepath.Glob(filepath.Join(node.Dir, "slices/?/??", strings.Repeat("?", 32))))...)
		}
		return len(paths) == want
	})
	return paths
}

func TestFleetDownloadsOnceForAllMounts(t *testing.T) {
	w := newWorld(t)
	nodes, flag := w.startFleet(2)
	var packed bytes.Buffer
	z := value(gzip.NewWriterLevel(&packed, gzip.NoCompression))
	value(z.Write(noise(1, 5*mib)))
	must(z.Close())
	objects := []*gcstest.Object{
		w.bucket.PutSynthetic("model", 9*mib+1), w.bucket.PutObject(gcstest.Object{Name: "packed", ContentEncoding: "gzip"}, packed.Bytes()), w.bucket.Put("empty", nil),
	}
	for _, name := range []string{"a b", "100%", "%2F", "what?generation=1", "#1", "a+b", "é/日本", `"$uri"\`, "...", "a;b=c&d", "tab\t"} {
		objects = append(objects, w.bucket.Put(name, []byte("the content of "+name)))
	}
	var total int64
	for _, o := range objects {
		total += o.Size
	}
	mounts := []*mounted{w.mount(flag, w.cached), w.mount(flag, "--client-protocol=grpc")}
	var reading sync.WaitGroup
	for _, m := range mounts {
		reading.Go(func() { m.reads(objects...) })
	}
	reading.Wait()
	traffic := w.server.Take()
	w.want(traffic.Downloaded == total, "the bucket sent %d bytes, want %d", traffic.Downloaded, total)
	for _, m := range mounts {
		s := m.status().Fleet
		w.want(s.BypassedBytes == 0 && s.Bytes >= total, "a mount says %+v", s)
	}

	replaced := w.bucket.Put("a b", []byte("another generation"))
	mounts[1].invalidate("")
	mounts[1].reads(replaced)

	var hits, misses int64
	for line := range bytes.Lines(w.run(w.command("fleet status --json", mounts[0].Dir))) {
		var r fleet.Report
		w.ok(json.Unmarshal(line, &r))
		w.want(r.Up && r.AccessChecks, "a node says %+v", r)
		hits, misses = hits+r.Hits, misses+r.Misses
	}
	w.want(misses == 17 && hits >= 16, "the nodes count %d hits and %d misses, for 17 slices", hits, misses)
	nodes[0].Kill()
	w.refuses(w.command("fleet status http://"+nodes[0].Address, "http://"+nodes[1].Address), "down: ", "up, ")
}

func TestBrokenNodesCostNoRead(t *testing.T) {
	w := newWorld(t)
	dead, frozen, full := w.startNode("dead"), w.startNode("frozen"), w.startNode("full")
	elsewhere := value(gcstest.Start())
	defer elsewhere.Close()
	misled := w.startNode("misled", "--custom-endpoint="+elsewhere.Endpoint)
	dead.Kill()
	frozen.Signal(syscall.SIGSTOP)
	must(os.Remove(filepath.Join(full.Dir, "slices")))
	must(os.WriteFile(filepath.Join(full.Dir, "slices"), nil, 0o600))
	m := w.mount("--fleet-cache=" + strings.Join([]string{dead.Address, frozen.Address, full.Address, misled.Address}, ","))
	m.reads(w.bucket.PutSynthetic("model", 9*mib))
	m.reads(w.fill("%d", 20, kib)...)
	for _, node := range []*fleettest.Node{dead, frozen, full, misled} {
		w.want(strings.Contains(m.Log(), node.Address), "the log does not name the node in %s", node.Dir)
	}

	w.ok(dead.Restart())
	m.eventually("the node is used again", func() bool {
		m.rereads(w.bucket.Get("0"))
		return m.status().Fleet.Hits > 0
	})
}

func TestKillingANodeInMidLoadFailsNoRead(t *testing.T) {
	w := newWorld(t)
	nodes, flag := w.startFleet(1, "--no-access-checks")
	o := w.bucket.PutSynthetic("model", 12*mib)
	m := w.mount(flag, w.cached)
	w.every(1<<30, gcstest.Read, gcstest.StallBody) // only the first
	read := make(chan []byte)
	go func() {
		data, _ := os.ReadFile(m.Path("model"))
		read <- data
	}()
	w.eventually("the node has begun to send", func() bool { return m.status().Fleet.Bytes > 0 })
	nodes[0].Kill()
	w.same("the file", <-read, o.Bytes())
}

func TestDamagedSliceIsBypassedAndRepaired(t *testing.T) {
	w := newWorld(t)
	nodes, flag := w.startFleet(1, "--no-access-checks")
	small, large := w.bucket.PutSynthetic("small", 10*kib), w.bucket.PutSynthetic("large", 5*mib)
	filler := w.mount(flag)
	w.run(w.command("warm", filler.Dir))
	sound := map[string][]byte{}
	for _, path := range w.awaitSlices(3, nodes...) {
		data := value(os.ReadFile(path))
		sound[path] = bytes.Clone(data[len(data)-kib:])
		data[len(data)-1]++
		must(os.WriteFile(path, data, 0o600))
	}

	m := w.mount(flag, w.cached)
	m.reads(small)
	w.run(w.command("warm", m.Path("large")))
	m.reads(large)
	for path, tail := range sound {
		w.eventually("the slice is repaired", func() bool { return bytes.HasSuffix(value(os.ReadFile(path)), tail) })
	}
	filler.reads(small, large)
	w.want(filler.status().Fleet.BypassedBytes == 0, "another machine had to bypass the fleet too")
}

func TestWarmShardsFillAFleet(t *testing.T) {
	w := newWorld(t)
	nodes, flag := w.startFleet(2, "--no-access-checks")
	objects := append(w.fill("%d", 12, 64*kib), w.bucket.PutSynthetic("model", 5*mib))
	alone := w.mount(w.cached)
	w.run(w.command("warm", alone.Dir))
	hasThemAll, hasNoRoom := w.mount(flag, w.cached), w.mount(flag, "--file-cache-max-size-mb=1 --cache-dir="+w.path("tiny"))
	w.run(w.command("warm --shard=0/2", hasThemAll.Dir))
	w.run(w.command("warm --shard=1/2", hasNoRoom.Dir))
	w.awaitSlices(14, nodes...)
	w.mount(flag).reads(objects...)
	w.want(w.server.Take().Reads == 0, "the bucket was read after the fleet was filled")

	for _, node := range nodes {
		node.Kill()
	}
	later := w.fill("later/%d", 3, kib)
	hasThemAll.invalidate("")
	w.refuses(w.command("warm", hasThemAll.Dir), "the fleet cache did not take it")
	hasThemAll.awaitCached(append(objects, later...)...)
}

func TestFleetKeepsOutWhoeverTheBucketDoes(t *testing.T) {
	const token = "the-secret-token"
	w := newWorld(t)
	cert, key, err := fleettest.WriteCertificate(w.dir)
	w.ok(err)
	tlsFlags := "--tls-cert-file=" + cert + " --tls-key-file=" + key
	checking, trusting := w.startNode(`a "node"; #1`, tlsFlags), w.startNode("trusting", tlsFlags, "--no-access-checks")
	o := w.bucket.Put("private", []byte("content"))
	w.server.RequireToken(func(got string) bool { return got == token })
	tokens := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"access_token": %q, "expires_in": 3600}`, token)
	}))
	defer tokens.Close()
	signedIn := "--anonymous-access=false --log-severity=trace --token-url=" + tokens.URL
	for _, node := range []*fleettest.Node{checking, trusting} {
		m := w.mount(signedIn, "--fleet-cache="+node.Address, "--fleet-cache-ca-file="+cert)
		m.reads(o)
		w.want(m.status().Fleet.Bytes == o.Size, "the node in %s was not used", node.Dir)
	}
	w.awaitSlices(2, checking, trusting)

	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(value(os.ReadFile(cert)))
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}}
	uri := fmt.Sprint("/data/private?generation=", o.Generation)
	for _, c := range []struct {
		node               *fleettest.Node
		method, uri, token string
		want               int
	}{
		{checking, http.MethodGet, uri, token, http.StatusOK},
		{checking, http.MethodGet, uri, "", http.StatusUnauthorized},
		{checking, http.MethodGet, uri, "wrong", http.StatusUnauthorized},
		{checking, http.MethodGet, "/data/private", token, http.StatusBadRequest},
		{checking, http.MethodDelete, uri, token, http.StatusForbidden},
		{checking, http.MethodGet, "/_cistern/check", token, http.StatusNotFound},
		{trusting, http.MethodGet, uri, "", http.StatusOK},
	} {
		req := value(http.NewRequest(c.method, "https://"+c.node.Address+c.uri, http.NoBody))
		req.Header.Set("Authorization", "Bearer "+c.token)
		res, err := client.Do(req)
		w.ok(err)
		value(io.Copy(io.Discard, res.Body))
		must(res.Body.Close())
		w.want(res.StatusCode == c.want, "%s %s with the token %q got %d from %s, want %d", c.method, c.uri, c.token, res.StatusCode, c.node.Dir, c.want)
	}

	stranger := w.mount(signedIn, "--fleet-cache="+checking.Address)
	stranger.reads(o)
	w.want(stranger.status().Fleet.Bytes == 0, "a node whose certificate is not trusted was used")
	w.refuses(w.command(w.connection(), signedIn, "--fleet-cache=http://"+checking.Address, "data", w.newMountPoint()), "only over TLS")
	for _, path := range append(value(filepath.Glob(w.path("*.log"))), checking.Dir, trusting.Dir) {
		eachFile(path, func(path string, data []byte) {
			w.want(!bytes.Contains(data, []byte(token)), "%s holds the token", path)
		})
	}
}

func TestNodeVerifiesTheBucketsCertificate(t *testing.T) {
	w := newWorld(t)
	cert, key, err := fleettest.WriteCertificate(w.dir)
	w.ok(err)
	front := httptest.NewUnstartedServer(w.server)
	front.TLS = &tls.Config{Certificates: []tls.Certificate{value(tls.LoadX509KeyPair(cert, key))}}
	front.StartTLS()
	defer front.Close()
	must(os.Mkdir(w.path("other"), 0o700))
	otherCert, _, err := fleettest.WriteCertificate(w.path("other"))
	w.ok(err)
	o := w.bucket.Put("f", []byte("content"))
	for authority, want := range map[string]int64{cert: o.Size, otherCert: 0} {
		node := w.startNode(fmt.Sprint("node", want), "--custom-endpoint="+strings.Replace(front.URL, "127.0.0.1", "localhost", 1), "--endpoint-ca-file="+authority)
		m := w.mount("--fleet-cache=" + node.Address)
		m.reads(o)
		w.want(m.status().Fleet.Bytes == want, "with the authority %s, the mount says %+v", authority, m.status().Fleet)
	}
}

// fleetCaller asks a node for the first byte of objects.
type fleetCaller struct {
	*world
	node     *fleettest.Node
	token    string
	digestOf string // the token whose digest it sends, if that is not its own
	refresh  bool
}

func objectURI(bucket string, o *gcstest.Object) string {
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

func (c fleetCaller) gets(want int, objects ...*gcstest.Object) {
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

		// A failure to reach the bucket is one that nginx logs, with the object's name.
		w.once(gcstest.Read, gcstest.Unavailable)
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
	w.bucket.AllowToken("trainer", "é$set/", gcstest.MayGet)
	w.bucket.AllowToken("trainer", "é$set/held/", 0)
	trainer := fleetCaller{world: w, node: node, token: "trainer"}
	w.server.Take()
	trainer.gets(http.StatusPartialContent, covered...)
	w.bucketWasAsked(1, "an epoch")
	trainer.gets(http.StatusForbidden, held, outside, unwitnessed)

	w.bucket.AllowToken("guest", "", 0)
	w.bucket.AllowToken("guest", covered[0].Name, gcstest.MayGet)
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

func TestFleetCommandsRefuseBadInput(t *testing.T) {
	w := newWorld(t)
	config := "fleet config --listen=8443 --max-size-mb=1 --dir=" + w.path("node")
	w.refuses(w.command(config), "--bucket")
	w.refuses(w.command(config, "--bucket=_"), "one whole bucket")
	w.refuses(w.command(config, "--bucket=data --witness=gs://data/dir/"), "--witness")
	w.refuses(w.command(config, "--bucket=data --dns-server=name"), "IP:PORT")
	w.refuses(w.command("demo --fleet", w.dir), "usage: cistern demo")
	w.refuses(w.command("fleet config --listen=8443"), "--max-size-mb")
	w.refuses(w.command("fleet status https://cache/path"), "without paths")
}
