package csi

import (
	"context"
	"errors"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
)

const scrapeTimeout = 3 * time.Second

// driverMetrics is the plugin's own metrics, and those of every volume under GKE's labels.
type driverMetrics struct {
	driver     *driver
	own        *prometheus.Registry
	operations *prometheus.CounterVec
}

func newDriverMetrics(d *driver) *driverMetrics {
	m := &driverMetrics{driver: d, own: prometheus.NewRegistry(), operations: prometheus.NewCounterVec(
		prometheus.CounterOpts{Name: "cistern_csi_operations_total", Help: "Calls from kubelet, by their gRPC status."}, []string{"method", "code"})}
	m.own.MustRegister(m.operations, prometheus.NewGaugeFunc(
		prometheus.GaugeOpts{Name: "cistern_csi_rescued_files", Help: "Files on this node that a volume could not store in its bucket."},
		func() float64 { return float64(d.rescuedFiles()) }))
	return m
}

// observe counts a call, and logs its failure. It logs no request, since those hold tokens.
func (m *driverMetrics) observe(ctx context.Context, req any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	reply, err := handle(ctx, req)
	method := path.Base(info.FullMethod)
	m.operations.WithLabelValues(method, status.Code(err).String()).Inc()
	if err != nil {
		m.driver.log.Warn("a call failed", "method", method, "error", err)
	}
	return reply, err
}

// Gather implements prometheus.Gatherer. It asks all mounts at once.
func (m *driverMetrics) Gather() ([]*dto.MetricFamily, error) {
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	all := prometheus.Gatherers{m.own}
	var scraping sync.WaitGroup
	for _, r := range m.driver.volumes {
		if r.State != published || r.NoMetrics {
			continue
		}
		var families []*dto.MetricFamily
		scraping.Go(func() { families = volumeMetrics(ctx, r) })
		all = append(all, prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) { return families, nil }))
	}
	scraping.Wait()
	return all.Gather()
}

func volumeMetrics(ctx context.Context, r *record) []*dto.MetricFamily {
	families, err := scrape(ctx, r)
	up := 1.0
	if err != nil {
		families, up = nil, 0
	}
	families = append(families, &dto.MetricFamily{
		Name: new("cistern_csi_volume_up"), Help: new("1 if the volume's server answers."), Type: dto.MetricType_GAUGE.Enum(),
		Metric: []*dto.Metric{{Gauge: &dto.Gauge{Value: &up}}},
	})
	labels := map[string]string{"namespace_name": r.Namespace, "pod_name": r.Pod, "volume_name": r.Name, "bucket_name": r.Bucket}
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			for name, value := range labels {
				metric.Label = append(metric.Label, &dto.LabelPair{Name: &name, Value: &value})
			}
		}
	}
	return families
}

func scrape(ctx context.Context, r *record) ([]*dto.MetricFamily, error) {
	client := r.client()
	if client == nil {
		return nil, errors.New("no server listens")
	}
	text, err := client.Metrics(ctx)
	if err != nil {
		return nil, err
	}
	defer text.Close()
	parser := expfmt.NewTextParser(model.UTF8Validation)
	byName, err := parser.TextToMetricFamilies(text)
	// Any pod can read these, so the rankings, which name directories and commands, are left out.
	maps.DeleteFunc(byName, func(name string, _ *dto.MetricFamily) bool {
		return strings.HasPrefix(name, "go_") || strings.HasPrefix(name, "cistern_recent_wait_")
	})
	return slices.Collect(maps.Values(byName)), err
}
