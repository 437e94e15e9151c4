package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/cistern-fs/cistern/internal/observe/logging"
)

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
