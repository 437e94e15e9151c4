package index

import (
	"fmt"
	"math"
	"runtime"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

const files = 40_000

func liveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the first leaves what pools held
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// listed returns a cache that has listed a tree of files, and the heap that this cost.
func listed(t *testing.T, statBytes, typeBytes int64) (*Cache, int64) {
	t.Helper()
	server, err := gcssim.Start()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(server.Close)
	for i := range files {
		server.Bucket("data").PutSynthetic(fmt.Sprintf("train/n%05d/sample_%08d.jpg", i/200, i), 0)
	}
	client, err := gcsclient.NewClient(t.Context(), gcsclient.Options{Endpoint: server.Endpoint, Anonymous: true})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(client.Close)
	c := New(Options{TTL: time.Hour, StatBytes: statBytes, TypeBytes: typeBytes, ImplicitDirs: true, Now: time.Now})
	t.Cleanup(c.Close)
	tree := c.Tree(client.Bucket("data"), TreeOptions{})
	err = tree.Scan(t.Context(), "", ForUser, func(string, []Entry) error { return nil })
	if err != nil {
		t.Fatal(err)
	}
	stats, with := c.Stats(), liveHeap()
	tree.ForgetTree("")
	heap := with - liveHeap()
	if charged := stats.StatBytes + stats.TypeBytes; heap < charged*9/10 || heap > charged*11/10 {
		t.Errorf("%d bytes were charged to the limits for %d of heap", charged, heap)
	}
	return c, heap
}

func TestAFileCostsAtMost150Bytes(t *testing.T) {
	_, heap := listed(t, math.MaxInt64, math.MaxInt64)
	t.Logf("%d bytes a file", heap/files)
	if heap > 150*files {
		t.Error("that is too much")
	}
}

func TestLimitsBoundTheHeap(t *testing.T) {
	const statBytes, typeBytes = 1 << 20, 512 << 10
	c, heap := listed(t, statBytes, typeBytes)
	if heap > (statBytes+typeBytes)*11/10 || c.Stats().Evictions == 0 {
		t.Errorf("%d bytes of heap after %d evictions", heap, c.Stats().Evictions)
	}
}
