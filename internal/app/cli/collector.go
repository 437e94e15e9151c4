package cli

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// leastHeadroom spares a small heap from being collected all the time.
const leastHeadroom = 32 << 20

// tuneCollector lets a large heap grow by a fifth between collections, where Go would let it double.
// Such a heap is mostly the inodes of a large tree, which stay. Buffers add no headroom: they hold no
// pointers, so they cost a collection nothing, and a thousand waiting reads have a gigabyte of them.
func tuneCollector() {
	if os.Getenv("GOGC") != "" {
		return
	}
	heap := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/heap:bytes"}}
	metrics.Read(heap)
	live, withPointers := heap[0].Value.Uint64(), heap[1].Value.Uint64()
	headroom := max(leastHeadroom, min(withPointers, live)/5)
	debug.SetGCPercent(int(min(max(100*headroom/(live+1), 1), 400)))
	runtime.AddCleanup(new(*int), func(struct{}) { tuneCollector() }, struct{}{}) // runs after the next collection
}
