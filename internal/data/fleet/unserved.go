package fleet

import (
	"errors"
	"time"
)

const (
	// unservedPause is how long a bucket is read directly after a node has turned it down.
	unservedPause = time.Minute
	// maxUnserved is how many such buckets are remembered.
	maxUnserved = 1 << 10
)

var errUnserved = errors.New("a node was not set up for this bucket; add it with cistern fleet config --bucket")

func (f *Fleet) serves(bucketName string) bool {
	since, found := f.unserved.Get(bucketName)
	return !found || time.Since(since) >= unservedPause
}

func (n *node) turnedDown(bucketName string) {
	f := n.fleet
	known, _ := f.unserved.ContainsOrAdd(bucketName, time.Now())
	if known {
		f.unserved.Add(bucketName, time.Now())
		return
	}
	f.opts.Log.Warn("bypassing the fleet cache for a bucket", "bucket", bucketName, "node", n.url, "error", errUnserved)
}
