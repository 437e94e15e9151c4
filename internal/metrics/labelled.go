package metrics

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"
)

// Gauges is Gauge with one label, for whose values f returns the series.
func (s *Set) Gauges(name, help, label string, f func() map[string]float64) {
	s.register(name, labelled{prometheus.NewDesc(name, help, []string{label}, nil), prometheus.GaugeValue, f})
}

// Counters is Gauges for values that only grow.
func (s *Set) Counters(name, help, label string, f func() map[string]float64) {
	s.register(name, labelled{prometheus.NewDesc(name, help, []string{label}, nil), prometheus.CounterValue, f})
}

type labelled struct {
	desc   *prometheus.Desc
	kind   prometheus.ValueType
	series func() map[string]float64
}

func (l labelled) Describe(to chan<- *prometheus.Desc) { to <- l.desc }

func (l labelled) Collect(to chan<- prometheus.Metric) {
	valid := map[string]float64{} // a label must be UTF-8, and a command's name need not be
	for label, value := range l.series() {
		valid[strings.ToValidUTF8(label, "\ufffd")] += value
	}
	for label, value := range valid {
		to <- prometheus.MustNewConstMetric(l.desc, l.kind, value, label)
	}
}
