package fleet

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
)

func TestEachRequestStaysInsideASlice(t *testing.T) {
	inWorld(t, 3, func(w *world) {
		o := w.put("a b/%?#", SliceSize+100)
		w.reads(o, SliceSize-10, 110)
		var ranges []string
		for _, r := range w.take() {
			ranges = append(ranges, r.Header.Get("Range"))
		}
		w.want(slices.Equal(ranges, []string{"bytes=4194294-4194303", "bytes=4194304-4194403"}) && w.bucketReads() == 0, "the nodes were asked for %q", ranges)
	})
}

func TestOnlyTheShareOfANodeThatComesOrGoesMoves(t *testing.T) {
	inWorld(t, 4, func(w *world) {
		const joiner = "http://10.0.0.5:80"
		before := w.owners()
		// Mounts of different releases must agree.
		w.want(before[0] == "http://10.0.0.4:80" && before[999] == "http://10.0.0.1:80", "slices have moved to %s and %s", before[0], before[999])
		w.resize(5)
		time.Sleep(discoverInterval + time.Second)
		moved := 0
		for i, owner := range w.owners() {
			w.want(owner == before[i] || owner == joiner, "a slice moved from %s to %s", before[i], owner)
			if owner == joiner {
				moved++
			}
		}
		w.want(moved > 150 && moved < 250, "the fifth node got %d slices of 1000", moved)
		w.resize(0)
		time.Sleep(discoverInterval)
		w.want(len(w.fleet.nodes()) == 5, "a failed lookup left %d nodes", len(w.fleet.nodes()))
		w.fleet.nodes()[4].fail(errSlow)
		w.want(slices.Equal(w.owners(), before), "a node that is down does not count as gone")
	})
}

func TestBrokenNodeCostsAMomentAndIsTriedAgain(t *testing.T) {
	for name, c := range map[string]struct {
		behaviour
		costs time.Duration
	}{
		"dead":             {},
		"frozen":           {func(_ http.ResponseWriter, r *http.Request, _ http.HandlerFunc) { <-r.Context().Done() }, probeInterval + probeTimeout},
		"failing":          {behaviour: func(w http.ResponseWriter, _ *http.Request, _ http.HandlerFunc) { w.WriteHeader(http.StatusBadGateway) }},
		"a web page":       {behaviour: func(w http.ResponseWriter, _ *http.Request, _ http.HandlerFunc) { _, _ = w.Write(make([]byte, 1000)) }},
		"other generation": {behaviour: withHeader("X-Goog-Generation", "1")},
		"other object":     {behaviour: withHeader("X-Goog-Hash", "crc32c=AAAAAA==")},
		"other range":      {behaviour: withHeader("Content-Range", "bytes 0-899/1000")},
		"full": {behaviour: func(w http.ResponseWriter, r *http.Request, sound http.HandlerFunc) {
			sound(altered{ResponseWriter: w, write: func(w http.ResponseWriter, p []byte) (int, error) { return w.Write(p[:len(p)/2]) }}, r)
		}},
		"trickling": {func(w http.ResponseWriter, r *http.Request, sound http.HandlerFunc) {
			sound(altered{ResponseWriter: w, write: func(w http.ResponseWriter, p []byte) (int, error) {
				for i := 0; i < len(p) && !isProbe(r); i++ {
					_, _ = w.Write(p[i : i+1])
					_ = http.NewResponseController(w).Flush()
					pause(r, 70*time.Millisecond)
				}
				return len(p), nil
			}}, r)
		}, hitTimeout},
		"answers only probes": {func(_ http.ResponseWriter, r *http.Request, _ http.HandlerFunc) {
			if !isProbe(r) {
				<-r.Context().Done()
			}
		}, requestTimeout},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, 1, func(w *world) {
				o := w.put("f", 1000)
				w.locked(func() { w.behave, w.dead = c.behaviour, c.behaviour == nil })
				var took time.Duration
				for range 2 * maxStrikes {
					took += w.reads(o, 100, 900)
				}
				w.want(took == c.costs && w.failure() != nil && len(w.take()) <= maxStrikes, "it cost %v, and its trouble is %v", took, w.failure())

				w.locked(func() { w.behave, w.dead = nil, false })
				time.Sleep(slowPause + time.Second)
				w.bucketReads()
				w.reads(o, 0, 1000)
				w.want(w.bucketReads() == 0 && w.failure() == nil, "the node is still left out: %v", w.failure())
			})
		})
	}
}

func TestNodeThatWaitsForTheBucketIsWaitedFor(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		w.behave = func(w http.ResponseWriter, r *http.Request, sound http.HandlerFunc) {
			if !isProbe(r) {
				pause(r, requestTimeout-time.Second)
			}
			sound(w, r)
		}
		w.reads(w.put("f", 1000), 0, 1000)
		w.want(w.bucketReads() == 0, "the bucket was read")
	})
}

func TestOnlyTheBucketsErrorsAreBelieved(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		o := w.put("f", 1000)
		w.put("f", 1000)
		for range 2 * maxStrikes {
			_, err := w.tryRead(o, 0, 1000)
			w.want(errors.Is(err, bucket.ErrNotFound), "a replaced generation gave %v", err)
		}
		w.want(w.failure() == nil, "the node was blamed: %v", w.failure())
	})
}

func TestWhatNoNodeMayGet(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		growing, unchecked := w.put("growing", 10), w.put("unchecked", 10)
		growing.Appendable, unchecked.ChecksumKind = true, bucket.NoChecksum
		w.reads(growing, 0, 10)
		w.reads(unchecked, 0, 10)
		w.token = "Bearer secret"
		w.reads(w.put("private", 10), 0, 10)
		w.want(len(w.take()) == 0, "a node was asked")
	})
}

func TestRejectedObjectIsBypassedAndRefreshedOnce(t *testing.T) {
	inWorld(t, 2, func(w *world) {
		damaged, sound := w.put("damaged", SliceSize+1), w.put("sound", 10)
		w.view().Reject(damaged.Name, damaged.Version)
		w.view().Reject(damaged.Name, damaged.Version)
		synctest.Wait()
		asked := w.take()
		w.want(len(asked) == 2 && asked[1].Header.Get(refreshHeader) != "", "two slices cost %d requests", len(asked))
		w.reads(damaged, SliceSize-1, 2)
		w.reads(sound, 0, 10)
		w.want(w.bucketReads() == 1 && len(w.take()) == 1, "the wrong object was bypassed")
	})
}

func TestFill(t *testing.T) {
	inWorld(t, 2, func(w *world) {
		o := w.put("f", SliceSize+1)
		var progress atomic.Int64
		fill := func() error { return w.view().Fill(w.Context(), o.Name, o.Version, func(n int64) { progress.Add(n) }) }
		w.want(fill() == nil && progress.Load() == o.Size && w.fleet.Stats().Bytes == 2, "it reported %d bytes, and read %d", progress.Load(), w.fleet.Stats().Bytes)
		w.locked(func() { w.behave = withHeader("X-Goog-Generation", "1") })
		err := fill()
		w.want(err != nil && strings.Contains(err.Error(), "no node is up"), "with no sound node, it gave %v", err)
		w.bucket.Remove(o.Name)
		w.want(errors.Is(fill(), bucket.ErrNotFound), "an object that is gone was not reported")
	})
}

func TestUnservedBucketIsReadDirectlyForAWhile(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		o := w.put("f", 10)
		w.behave = func(w http.ResponseWriter, _ *http.Request, _ http.HandlerFunc) {
			w.WriteHeader(http.StatusMisdirectedRequest)
		}
		for range 2 * maxStrikes {
			w.reads(o, 0, 10)
		}
		w.want(len(w.take()) == 1 && w.failure() == nil, "the node was asked again, or blamed: %v", w.failure())
		w.locked(func() { w.behave = nil })
		time.Sleep(unservedPause)
		w.bucketReads()
		w.reads(o, 0, 10)
		w.want(w.bucketReads() == 0, "the node was not tried again")
	})
}

func TestNameserversThatNginxCanUse(t *testing.T) {
	got := fmt.Sprint(nameservers("# nameserver 192.0.2.9\nsearch a\nnameserver 192.0.2.1\nnameserver fe80::1%eth0\nnameserver\nnameserver\t2001:db8::1 # last"))
	if got != "[192.0.2.1:53 [2001:db8::1]:53]" {
		t.Errorf("got %s", got)
	}
}

func TestNodeConfigRefusesWhatNginxWouldMisread(t *testing.T) {
	for want, change := range map[string]func(*NodeConfig){
		"--listen":           func(c *NodeConfig) { c.Listen = "80; user root" },
		"--max-size-mb":      func(c *NodeConfig) { c.MaxSizeMB = 0 },
		"--custom-endpoint":  func(c *NodeConfig) { c.Endpoint = "http://$host" },
		"give --bucket":      func(c *NodeConfig) { c.Buckets = nil },
		"--bucket=other":     func(c *NodeConfig) { c.Witnesses = []Witness{{"other", "w"}} },
		"twice":              func(c *NodeConfig) { c.Witnesses = []Witness{{"data", "a/1"}, {"data", "a/2"}} },
		"--no-access-checks": func(c *NodeConfig) { c.Witnesses, c.AccessChecks = []Witness{{"data", "w"}}, false },
		"--tls-key-file":     func(c *NodeConfig) { c.CertFile = "/node.crt" },
		"$":                  func(c *NodeConfig) { c.Dir = "/cache/$uri" },
	} {
		c := NodeConfig{Listen: "8443", Dir: "/cache", MaxSizeMB: 1, Buckets: []string{"data"}, Endpoint: "localhost", AccessChecks: true}
		change(&c)
		var text strings.Builder
		err := c.Write(&text)
		if err == nil || !strings.Contains(err.Error(), want) || text.Len() > 0 {
			t.Errorf("%+v gave %v, without %s", c, err, want)
		}
	}
}
