package s3test

import (
	"bytes"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// Disguise makes the server behave like another. Its zero value changes nothing.
type Disguise struct {
	// Nameless hides that the server is MinIO, so that a client uses only what Amazon's service has.
	Nameless bool
	// Drop is the request headers that the server is not to see, as if it did not know them.
	Drop []string
}

// Raced is a fault that only S3 has: Amazon's answer to a conditional write that has met another write.
const Raced gcssim.Fault = 100

// Proxy stands between a client and a Server. It counts and fails requests as the simulator of Cloud Storage does.
type Proxy struct {
	*httptest.Server
	target    string
	transport *http.Transport

	mu       sync.Mutex
	disguise Disguise
	shape    gcssim.Shape
	rule     func(gcssim.Request) gcssim.Fault
	observe  func(*http.Request)
	stats    gcssim.Stats
	underWay int
}

// NewProxy returns a proxy that the caller closes.
func (s *Server) NewProxy() *Proxy {
	p := &Proxy{target: strings.TrimPrefix(s.URL, "http://"), transport: &http.Transport{MaxIdleConnsPerHost: 512, DisableCompression: true}}
	p.Server = httptest.NewServer(p)
	return p
}

// Close ends the requests under way.
func (p *Proxy) Close() {
	p.CloseClientConnections()
	p.Server.Close()
	p.transport.CloseIdleConnections()
}

func (p *Proxy) locked(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
}

// SetDisguise affects later requests.
func (p *Proxy) SetDisguise(d Disguise) { p.locked(func() { p.disguise = d }) }

// SetShape adds its latency, its time for each listed name, and its rate for one stream.
func (p *Proxy) SetShape(shape gcssim.Shape) { p.locked(func() { p.shape = shape }) }

// SetFaults has rule choose each request's fault, one call at a time. nil ends the faults.
func (p *Proxy) SetFaults(rule func(gcssim.Request) gcssim.Fault) { p.locked(func() { p.rule = rule }) }

// Observe has each request shown to see, before it is passed on.
func (p *Proxy) Observe(see func(*http.Request)) { p.locked(func() { p.observe = see }) }

// Take returns the traffic since the last call.
func (p *Proxy) Take() (s gcssim.Stats) {
	p.locked(func() { s, p.stats = p.stats, gcssim.Stats{} })
	return s
}

// Settle is Take, once no request has been under way for a while.
func (p *Proxy) Settle() gcssim.Stats {
	for last, idle := -1, false; !idle; time.Sleep(200 * time.Millisecond) {
		p.locked(func() { last, idle = p.stats.Requests(), p.underWay == 0 && last == p.stats.Requests() })
	}
	return p.Take()
}

// count requires p.mu.
func (p *Proxy) count(r *http.Request) gcssim.Request {
	name, object, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	seen := gcssim.Request{Kind: gcssim.Write, Method: r.Method, Bucket: name, Object: object, Path: r.URL.RequestURI()}
	switch {
	case r.Method == http.MethodHead:
		seen.Kind = gcssim.Stat
		p.stats.Stats++
	case r.Method == http.MethodGet && object == "":
		seen.Kind = gcssim.List
		p.stats.Lists++
	case r.Method == http.MethodGet:
		seen.Kind = gcssim.Read
		p.stats.Reads++
	default:
		p.stats.Writes++
		p.stats.Uploaded += max(r.ContentLength, 0)
	}
	return seen
}

func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	seen, fault, disguise, shape, observe := p.count(r), gcssim.None, p.disguise, p.shape, p.observe
	if p.rule != nil {
		fault = p.rule(seen)
	}
	p.underWay++
	p.mu.Unlock()
	defer p.locked(func() { p.underWay-- })
	if observe != nil {
		observe(r)
	}
	time.Sleep(shape.Latency)
	if refuse(w, r, fault) {
		return
	}
	if fault == gcssim.FlipByte && r.Method == http.MethodPost { // the fault stands for damage to an object's content, and this is a list of parts
		fault = gcssim.None
	}
	res, err := p.forward(r, disguise, &wire{ReadCloser: r.Body, length: r.ContentLength, rate: shape.StreamRate, fault: fault})
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	defer res.Body.Close()
	if fault == gcssim.LoseReply {
		_, _ = io.Copy(io.Discard, res.Body)
		refuse(w, r, gcssim.Unavailable)
		return
	}
	maps.Copy(w.Header(), res.Header)
	if disguise.Nameless {
		w.Header().Del("Server")
	}
	body := &wire{ReadCloser: res.Body, length: res.ContentLength, rate: shape.StreamRate}
	if seen.Kind == gcssim.Read && res.StatusCode < http.StatusMultipleChoices {
		body.fault = fault
		p.locked(func() { p.stats.Downloaded += res.ContentLength })
	}
	if seen.Kind == gcssim.List {
		text, _ := io.ReadAll(res.Body)
		time.Sleep(time.Duration(bytes.Count(text, []byte("<Key>"))) * shape.PerListItem)
		body.ReadCloser = io.NopCloser(bytes.NewReader(text))
	}
	w.WriteHeader(res.StatusCode)
	_, err = io.CopyBuffer(struct{ io.Writer }{w}, body, make([]byte, min(max(res.ContentLength, 4<<10), 256<<10)))
	if err != nil {
		_ = http.NewResponseController(w).Flush()
		panic(http.ErrAbortHandler)
	}
}

// refuse reports whether the fault has kept the request from the server.
func refuse(w http.ResponseWriter, r *http.Request, fault gcssim.Fault) bool {
	status, code := http.StatusServiceUnavailable, "ServiceUnavailable"
	switch fault {
	case gcssim.Unavailable:
	case gcssim.Throttled:
		code = "SlowDown"
	case Raced:
		status, code = http.StatusConflict, "ConditionalRequestConflict"
	case gcssim.Forbidden:
		status, code = http.StatusForbidden, "AccessDenied"
	default:
		return false
	}
	_, _ = io.Copy(io.Discard, r.Body)
	w.WriteHeader(status)
	fmt.Fprintf(w, "<Error><Code>%s</Code><Message>on purpose</Message></Error>", code)
	return true
}

// forward keeps the Host header, which the signature covers. It signs a request anew if it drops a header.
func (p *Proxy) forward(r *http.Request, disguise Disguise, body *wire) (*http.Response, error) {
	out := r.Clone(r.Context())
	out.URL.Scheme, out.URL.Host, out.RequestURI = "http", p.target, ""
	if r.ContentLength != 0 {
		out.Body = body
	}
	for _, header := range disguise.Drop {
		out.Header.Del(header)
	}
	if len(disguise.Drop) > 0 {
		out.Header.Del("Authorization")
		signer := v4.NewSigner(func(o *v4.SignerOptions) { o.DisableURIPathEscaping = true })
		err := signer.SignHTTP(r.Context(), aws.Credentials{AccessKeyID: KeyID, SecretAccessKey: Secret}, out, r.Header.Get("X-Amz-Content-Sha256"), "s3", "us-east-1", time.Now())
		if err != nil {
			return nil, err
		}
	}
	return p.transport.RoundTrip(out)
}

// wire is a body on its way, which it slows or damages.
type wire struct {
	io.ReadCloser
	length, passed int64
	rate           float64
	fault          gcssim.Fault
	start          time.Time
}

func (w *wire) Read(p []byte) (int, error) {
	if w.passed == 0 {
		w.start = time.Now()
	}
	n, err := w.ReadCloser.Read(p)
	middle := w.length/2 - w.passed
	w.passed += int64(n)
	if middle >= 0 && middle < int64(n) && w.fault == gcssim.CutBody {
		return int(middle), io.ErrUnexpectedEOF
	}
	if middle >= 0 && middle < int64(n) && w.fault == gcssim.FlipByte {
		p[middle] ^= 1
	}
	if w.rate > 0 {
		if ahead := time.Duration(float64(w.passed)/w.rate*float64(time.Second)) - time.Since(w.start); ahead > 2*time.Millisecond {
			time.Sleep(ahead)
		}
	}
	return n, err
}
