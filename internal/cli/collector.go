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
// Such a heap is mostly the inodes of a large tree, which stay.
func tuneCollector() {
	if os.Getenv("GOGC") != "" {
		return
	}
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	debug.SetGCPercent(int(min(max(100*leastHeadroom/(live[0].Value.Uint64()+1), 20), 400)))
	runtime.AddCleanup(new(*int), func(struct{}) { tuneCollector() }, struct{}{}) // runs after the next collection
}
