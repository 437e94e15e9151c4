package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

type cacheMetrics struct {
	hits, misses, bytes either[prometheus.Counter]  // by whether the read is sequential
	latency             either[prometheus.Observer] // by whether it hit
}

func (s *Set) registerCache() {
	reads := s.counters("file_cache_read_count", "Reads that went through the file cache.", "cache_hit", "read_type")
	latency := s.histograms("file_cache_read_latencies", "Time to read through the file cache, in microseconds.", microseconds, "cache_hit")
	s.cache = cacheMetrics{
		hits:    byReadType(reads, "true"),
		misses:  byReadType(reads, "false"),
		bytes:   byReadType(s.counters("file_cache_read_bytes_count", "Bytes read through the file cache.", "read_type")),
		latency: either[prometheus.Observer]{yes: latency.WithLabelValues("true"), no: latency.WithLabelValues("false")},
	}
}

// FileCacheRead records a read through the file cache that began at start.
func (s *Set) FileCacheRead(hit, sequential bool, bytes int, start time.Time) {
	if hit {
		s.cache.hits.when(sequential).Inc()
	} else {
		s.cache.misses.when(sequential).Inc()
	}
	s.cache.bytes.when(sequential).Add(float64(max(bytes, 0)))
	s.cache.latency.when(hit).Observe(float64(time.Since(start).Microseconds()))
}
