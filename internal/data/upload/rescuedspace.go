package upload

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/cistern-fs/cistern/internal/data/rescue"
)

// recountAfter is how long a mount may overlook what other processes have rescued.
const recountAfter = 10 * time.Second

// rescuedSpace is the disk space of the rescued files that no mount has open. It counts against the spool's
// limits, since a bucket that refuses every file would otherwise fill the disk. A nil one holds nothing.
type rescuedSpace struct {
	dir       rescue.Dir
	now       func() time.Time
	bytes     atomic.Int64
	countedAt atomic.Int64 // in nanoseconds since 1970
	counting  sync.Mutex   // keeps a count from overwriting an addition
}

// estimate goes to the disk only now and then.
func (r *rescuedSpace) estimate() int64 {
	if r == nil {
		return 0
	}
	last, now := r.countedAt.Load(), r.now().UnixNano()
	if time.Duration(now-last).Abs() > recountAfter && r.countedAt.CompareAndSwap(last, now) {
		return r.count()
	}
	return r.bytes.Load()
}

func (r *rescuedSpace) count() int64 {
	r.counting.Lock()
	defer r.counting.Unlock()
	bytes := r.dir.Usage()
	r.bytes.Store(bytes)
	return bytes
}

// add is for a rescued file that has just ceased to be a spool file.
func (r *rescuedSpace) add(name string) {
	r.counting.Lock()
	defer r.counting.Unlock()
	r.bytes.Add(r.dir.UsageOf(name))
}
