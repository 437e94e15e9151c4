package gcssim

import (
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"
)

// Kind classifies a request.
type Kind int

// The kinds of request. A call on a folder has the kind of the like call on an object.
const (
	Stat Kind = iota
	List
	Read
	Write
	Other
)

// Request describes a request to a fault rule. For a List, Object is the prefix.
type Request struct {
	Kind                         Kind
	Method, Bucket, Object, Path string
	GRPC                         bool // Method and Path are then those of the like request over HTTP
}

// Fault is what goes wrong with one request.
type Fault int

// The faults. One that does not apply to a request leaves it alone.
const (
	None        Fault = iota
	Unavailable       // 503
	Throttled         // 429
	Forbidden         // 403
	Stall             // no answer until the client gives up
	CutBody           // a download or an upload breaks off half way; a resumable upload keeps that half
	StallBody         // like CutBody, but it hangs until the client gives up
	FlipByte          // a download or an upload carries one wrong byte
	LoseReply         // the request takes effect, then the client sees 503
	EmptyPage         // a list page holds nothing but a continuation token
	IgnoreRange       // a download of a range is answered with 200 and the whole object
)

// Shape is the speed of the simulated network. The zero value adds no delay.
type Shape struct {
	Latency     time.Duration // before every reply
	PerListItem time.Duration
	StreamRate  float64 // bytes per second for one download or upload
	TotalRate   float64 // the same for all of them together
}

// Regional approximates a VM reading a bucket in its own region: 42 ms for a full list page,
// and 190 MiB/s for one stream.
var Regional = Shape{Latency: 20 * time.Millisecond, PerListItem: 22 * time.Microsecond, StreamRate: 190 << 20}

// Stats counts traffic since the last Take.
type Stats struct {
	Stats, Lists, Reads, Writes, Others int
	Downloaded, Uploaded                int64
	PeakReads                           int // most downloads in flight at once
	ReadStreams                         int // bidirectional ones that were opened
}

// Requests is the total of all kinds.
func (s Stats) Requests() int { return s.Stats + s.Lists + s.Reads + s.Writes + s.Others }

func (s Stats) String() string {
	return fmt.Sprintf("%d stat, %d list, %d read, %d write, %.1f MiB down",
		s.Stats, s.Lists, s.Reads, s.Writes, float64(s.Downloaded)/(1<<20))
}

func (s *Stats) count(kind Kind) {
	*[...]*int{Stat: &s.Stats, List: &s.Lists, Read: &s.Reads, Write: &s.Writes, Other: &s.Others}[kind]++
}

// wire counts, delays and breaks requests.
type wire struct {
	ruleMu sync.Mutex // held, alone, while a rule runs

	wireMu   sync.Mutex // guards the rest
	shape    Shape
	rule     func(Request) Fault
	stats    Stats
	reading  int
	lastSeen time.Time
	freeAt   time.Time // when TotalRate lets the next byte through
}

func (w *wire) locked(f func()) {
	w.wireMu.Lock()
	defer w.wireMu.Unlock()
	f()
}

// SetShape changes the network's speed for the requests that follow.
func (w *wire) SetShape(s Shape) { w.locked(func() { w.shape = s }) }

// SetFaults installs rule, which is called for one request at a time; nil removes it.
// A rule may block. Later requests then wait their turn, unless the rule has been removed.
func (w *wire) SetFaults(rule func(Request) Fault) { w.locked(func() { w.rule = rule }) }

// Take returns the counters and resets them.
func (w *wire) Take() (s Stats) {
	w.locked(func() { s, w.stats = w.stats, Stats{} })
	return s
}

// quietTime is how long no request may start or end, and no byte move, for
// traffic to count as stopped. A download that its client has paused stays open.
const quietTime = 300 * time.Millisecond

// Settle waits, for at most 30 s, until background traffic has stopped, then calls Take.
func (w *wire) Settle() Stats {
	for quiet, end := false, time.Now().Add(30*time.Second); !quiet && time.Now().Before(end); {
		time.Sleep(quietTime)
		w.locked(func() { quiet = time.Since(w.lastSeen) > quietTime+w.shape.Latency })
	}
	return w.Take()
}

func (w *wire) enter(req Request) (shape Shape, fault Fault) {
	var rule func(Request) Fault
	w.locked(func() {
		w.stats.count(req.Kind)
		w.lastSeen = time.Now()
		if req.Kind == Read {
			w.reading++
			w.stats.PeakReads = max(w.stats.PeakReads, w.reading)
		}
		shape, rule = w.shape, w.rule
	})
	if rule == nil {
		return shape, None
	}
	w.ruleMu.Lock()
	defer w.ruleMu.Unlock()
	return shape, rule(req)
}

func (w *wire) leave(req Request) {
	w.locked(func() {
		w.lastSeen = time.Now()
		if req.Kind == Read {
			w.reading--
		}
	})
}

// carry runs handle behind the simulated network.
func (c *call) carry(req Request, handle func()) {
	defer c.server.leave(req)
	c.shape, c.fault = c.server.enter(req)
	time.Sleep(c.shape.Latency)
	switch c.fault {
	case Unavailable:
		c.fail(http.StatusServiceUnavailable, "Backend Error")
	case Throttled:
		c.fail(http.StatusTooManyRequests, "The rate of requests is too high.")
	case Forbidden:
		c.fail(http.StatusForbidden, "The caller does not have permission.")
	case Stall:
		c.hang()
	case LoseReply:
		client := c.w
		c.w = lostReply{}
		handle()
		c.w = client
		c.fail(http.StatusServiceUnavailable, "Backend Error")
	default:
		handle()
	}
}

// hang returns once the client has left, which net/http notices only after the request's body.
func (c *call) hang() {
	_, _ = io.Copy(io.Discard, c.r.Body)
	<-c.r.Context().Done()
}

func (c *call) breaksBody() bool { return c.fault == CutBody || c.fault == StallBody }

// breakOff drops the connection, and does not return.
func (c *call) breakOff() {
	if c.fault == StallBody {
		c.hang()
	}
	panic(http.ErrAbortHandler)
}

// lostReply is a response that reaches nobody.
type lostReply http.Header

func (r lostReply) Header() http.Header       { return http.Header(r) }
func (lostReply) Write(b []byte) (int, error) { return len(b), nil }
func (lostReply) WriteHeader(int)             {}

// maxCredit is the most time that a paused stream may make up for.
const maxCredit = 50 * time.Millisecond

// paced passes bytes on to w at the stream rate and adds them to *counter.
type paced struct {
	wire      *wire
	w         io.Writer
	counter   *int64
	rate      float64
	totalRate float64
	start     time.Time
	sent      int64
}

func (c *call) pace(w io.Writer, counter *int64) *paced {
	return &paced{wire: &c.server.wire, w: w, counter: counter, rate: c.shape.StreamRate, totalRate: c.shape.TotalRate, start: time.Now()}
}

func (p *paced) Write(b []byte) (int, error) {
	p.sent += int64(len(b))
	if p.rate > 0 {
		ahead := time.Duration(float64(p.sent)/p.rate*float64(time.Second)) - time.Since(p.start)
		if ahead < -maxCredit {
			p.start = p.start.Add(-ahead - maxCredit)
		}
		time.Sleep(ahead)
	}
	if p.totalRate > 0 {
		time.Sleep(p.wire.reserve(time.Duration(float64(len(b)) / p.totalRate * float64(time.Second))))
	}
	p.wire.locked(func() { *p.counter += int64(len(b)); p.wire.lastSeen = time.Now() })
	return p.w.Write(b)
}

// reserve queues for the shared link, and returns how long to wait.
func (w *wire) reserve(need time.Duration) time.Duration {
	w.wireMu.Lock()
	defer w.wireMu.Unlock()
	if earliest := time.Now().Add(-maxCredit); w.freeAt.Before(earliest) {
		w.freeAt = earliest
	}
	w.freeAt = w.freeAt.Add(need)
	return time.Until(w.freeAt)
}
