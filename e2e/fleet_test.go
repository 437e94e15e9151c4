package e2e

import (
	"bytes"
	"compress/gzip"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/cistern-fs/cistern/internal/data/fleet"
	"github.com/cistern-fs/cistern/internal/sim/fleetsim"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// startNode runs nginx with exactly what `cistern fleet config` prints.
func (w *world) startNode(name string, flags ...string) *fleetsim.Node {
	w.t.Helper()
	_, err := fleetsim.Program()
	need(w.t, "nginx", err)
	dir := w.path(name)
	node, err := fleetsim.Start(dir, func(address string) ([]byte, error) {
		cmd := w.command("fleet config --bucket=data --max-size-mb=256 --listen="+address, "--custom-endpoint="+w.server.Endpoint, strings.Join(flags, " "))
		cmd.Args = append(cmd.Args, "--dir="+dir)
		return cmd.Output()
	})
	w.ok(err)
	w.t.Cleanup(node.Kill)
	return node
}

func (w *world) startFleet(count int, flags ...string) (nodes []*fleetsim.Node, flag string) {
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
func (w *world) awaitSlices(want int, nodes ...*fleetsim.Node) (paths []string) {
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
	objects := []*gcssim.Object{
		w.bucket.PutSynthetic("model", 9*mib+1), w.bucket.PutObject(gcssim.Object{Name: "packed", ContentEncoding: "gzip"}, packed.Bytes()), w.bucket.Put("empty", nil),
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

	replaced := w.bucket.Put("a b", []byte("another version"))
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
	elsewhere := value(gcssim.Start())
	defer elsewhere.Close()
	misled := w.startNode("misled", "--custom-endpoint="+elsewhere.Endpoint)
	dead.Kill()
	frozen.Signal(syscall.SIGSTOP)
	must(os.Remove(filepath.Join(full.Dir, "slices")))
	must(os.WriteFile(filepath.Join(full.Dir, "slices"), nil, 0o600))
	m := w.mount("--fleet-cache=" + strings.Join([]string{dead.Address, frozen.Address, full.Address, misled.Address}, ","))
	m.reads(w.bucket.PutSynthetic("model", 9*mib))
	m.reads(w.fill("%d", 20, kib)...)
	for _, node := range []*fleetsim.Node{dead, frozen, full, misled} {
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
	w.every(1<<30, gcssim.Read, gcssim.StallBody) // only the first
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
	cert, key, err := fleetsim.WriteCertificate(w.dir)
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
	for _, node := range []*fleetsim.Node{checking, trusting} {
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
		node               *fleetsim.Node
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
	for _, path := range append(value(filepath.Glob(w.path("*.log"))), checking.Dir, trusting.Dir) {
		eachFile(path, func(path string, data []byte) {
			w.want(!bytes.Contains(data, []byte(token)), "%s holds the token", path)
		})
	}
}

func TestNodeVerifiesTheBucketsCertificate(t *testing.T) {
	w := newWorld(t)
	cert, key, err := fleetsim.WriteCertificate(w.dir)
	w.ok(err)
	front := httptest.NewUnstartedServer(w.server)
	front.TLS = &tls.Config{Certificates: []tls.Certificate{value(tls.LoadX509KeyPair(cert, key))}}
	front.StartTLS()
	defer front.Close()
	must(os.Mkdir(w.path("other"), 0o700))
	otherCert, _, err := fleetsim.WriteCertificate(w.path("other"))
	w.ok(err)
	o := w.bucket.Put("f", []byte("content"))
	for authority, want := range map[string]int64{cert: o.Size, otherCert: 0} {
		node := w.startNode(fmt.Sprint("node", want), "--custom-endpoint="+strings.Replace(front.URL, "127.0.0.1", "localhost", 1), "--endpoint-ca-file="+authority)
		m := w.mount("--fleet-cache=" + node.Address)
		m.reads(o)
		w.want(m.status().Fleet.Bytes == want, "with the authority %s, the mount says %+v", authority, m.status().Fleet)
	}
}

func TestMountReadsDirectlyABucketThatItsNodeDoesNotServe(t *testing.T) {
	w := newWorld(t)
	node, dir := w.startNode("node"), w.newMountPoint()
	w.server.Bucket("public").Put("f", []byte("content"))
	m := w.start(w.command(w.connection(), "--foreground --fleet-cache="+node.Address, "public", dir), dir)
	m.holds("f", []byte("content"))
	w.want(m.status().Fleet.Nodes[0].Up && strings.Contains(m.Log(), "--bucket"), "the mount blames the node, or does not explain: %s", m.Log())
	w.refuses(w.command("warm", dir), "--bucket")
}
