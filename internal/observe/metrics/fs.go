package metrics

import (
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

type fsMetrics struct {
	count, errors *prometheus.CounterVec
	latency       *prometheus.HistogramVec
}

func (s *Set) registerFS() {
	s.fs = fsMetrics{
		count:   s.counters("fs_ops_count", "File system operations served.", "fs_op"),
		errors:  s.counters("fs_ops_error_count", "File system operations that failed.", "fs_op", "fs_error_category"),
		latency: s.histograms("fs_ops_latency", "Time to serve a file system operation, in microseconds.", microseconds, "fs_op"),
	}
}

// Op records one kind of file system operation.
type Op struct {
	count   prometheus.Counter
	latency prometheus.Observer
	// Resolved on first use, so that the errors that never happen are not exported.
	errors [len(categories)]func() prometheus.Counter
}

// Op returns the recorder for an operation such as LookUpInode. Call it once and keep the result.
func (s *Set) Op(name string) *Op {
	op := &Op{count: s.fs.count.WithLabelValues(name), latency: s.fs.latency.WithLabelValues(name)}
	for i := range op.errors {
		op.errors[i] = sync.OnceValue(func() prometheus.Counter { return s.fs.errors.WithLabelValues(name, categories[i].label) })
	}
	return op
}

// Done records an operation that began at start. An errno of 0 is success.
func (op *Op) Done(start time.Time, errno syscall.Errno) (took time.Duration) {
	took = time.Since(start)
	op.count.Inc()
	op.latency.Observe(float64(took.Microseconds()))
	if errno != 0 {
		op.errors[categoryOf(errno)]().Inc()
	}
	return took
}
