// Package metrics exports a mount's counters to Prometheus, under gcsfuse's names and labels so
// that its dashboards keep working.
//
// Labels are resolved ahead of time: recording takes no lock and allocates nothing.
package metrics

import (
	"net/http"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/otel/trace"

	"github.com/cistern-fs/cistern/internal/observe/logging"
)

// The histogram bounds are gcsfuse's.
var (
	microseconds = []float64{
		50, 100, 200, 400, 800, 1500, 3000, 5000, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6, 2e6, 5e6, 1e7, 2e7, 5e7, 1e8, 2e8, 5e8,
	}
	milliseconds = []float64{100, 200, 400, 800, 1500, 3000, 5000, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5}
)

// Set is the metrics of one mount. It is safe for concurrent use.
type Set struct {
	// Tracer, unless nil, gives each call a span. It is set before the first.
	Tracer trace.Tracer

	registry *prometheus.Registry
	private  *prometheus.Registry // of the metrics whose labels name directories or commands
	fs       fsMetrics
	cache    cacheMetrics
	gcs      gcsMetrics
}

// New returns a Set with a registry of its own.
func New() *Set {
	s := &Set{registry: prometheus.NewRegistry(), private: prometheus.NewRegistry()}
	s.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	s.registerFS()
	s.registerCache()
	s.registerGCS()
	return s
}

// Gauge exports f, which is called at each scrape. It panics if name is taken or malformed.
func (s *Set) Gauge(name, help string, f func() float64) {
	s.registry.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, f))
}

// Counter is Gauge for a value that only grows.
func (s *Set) Counter(name, help string, f func() float64) {
	s.registry.MustRegister(prometheus.NewCounterFunc(prometheus.CounterOpts{Name: name, Help: help}, f))
}

// Gatherer returns the metrics for another exporter.
func (s *Set) Gatherer() prometheus.Gatherer { return prometheus.Gatherers{s.registry, s.private} }

// Handler serves the metrics to Prometheus.
func (s *Set) Handler() http.Handler {
	return promhttp.HandlerFor(s.Gatherer(), promhttp.HandlerOpts{})
}

// PublicHandler is Handler for callers who may be anyone. It names no directory or command.
func (s *Set) PublicHandler() http.Handler {
	return promhttp.HandlerFor(s.registry, promhttp.HandlerOpts{})
}

func (s *Set) counters(name, help string, labels ...string) *prometheus.CounterVec {
	v := prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	s.registry.MustRegister(v)
	return v
}

func (s *Set) histograms(name, help string, bounds []float64, labels ...string) *prometheus.HistogramVec {
	v := prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: bounds}, labels)
	s.registry.MustRegister(v)
	return v
}

// either holds the two series of a label that a boolean decides.
type either[T any] struct{ yes, no T }

func (e *either[T]) when(condition bool) T {
	if condition {
		return e.yes
	}
	return e.no
}

// byReadType resolves a last label of read_type. The condition is whether the read is sequential.
func byReadType(v *prometheus.CounterVec, first ...string) either[prometheus.Counter] {
	return either[prometheus.Counter]{
		yes: v.WithLabelValues(slices.Concat(first, []string{"Sequential"})...),
		no:  v.WithLabelValues(slices.Concat(first, []string{"Random"})...),
	}
}

// PrivateGauges is Gauge with one label, for whose values f returns the series. Those values
// name things that other users may not know of, so PublicHandler leaves them out.
func (s *Set) PrivateGauges(name, help, label string, f func() map[string]float64) {
	s.private.MustRegister(labelled{prometheus.NewDesc(name, help, []string{label}, nil), prometheus.GaugeValue, f})
}

// Counters is Counter with one label, for whose values f returns the series.
func (s *Set) Counters(name, help, label string, f func() map[string]float64) {
	s.registry.MustRegister(labelled{prometheus.NewDesc(name, help, []string{label}, nil), prometheus.CounterValue, f})
}

type labelled struct {
	desc   *prometheus.Desc
	kind   prometheus.ValueType
	series func() map[string]float64
}

func (l labelled) Describe(to chan<- *prometheus.Desc) { to <- l.desc }

func (l labelled) Collect(to chan<- prometheus.Metric) {
	valid := map[string]float64{} // a label must be UTF-8, and two names may be escaped alike
	for label, value := range l.series() {
		valid[logging.Printable(label)] += value
	}
	for label, value := range valid {
		to <- prometheus.MustNewConstMetric(l.desc, l.kind, value, label)
	}
}
