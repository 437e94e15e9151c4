package telemetry

import (
	"cmp"
	"context"
	"errors"
	"net"
	"strings"

	monitoring "github.com/GoogleCloudPlatform/opentelemetry-operations-go/exporter/metric" //nolint:staticcheck // see monitoringExporter
	bridge "go.opentelemetry.io/contrib/bridges/prometheus"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetrichttp"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"google.golang.org/api/option"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// monitoringPrefix is gcsfuse's, so that its dashboards and alerts keep working.
const monitoringPrefix = "custom.googleapis.com/gcsfuse/"

// families start the names that are exported. In OpenTelemetry a slash follows them.
var families = []string{"fs", "gcs", "file_cache", "cistern"}

var units = map[string]string{
	"fs/ops_latency": "us", "file_cache/read_latencies": "us", "gcs/request_latencies": "ms",
	"file_cache/read_bytes_count": "By", "gcs/download_bytes_count": "By", "gcs/read_bytes_count": "By",
}

func (e *Exporters) startMetrics(ctx context.Context) error {
	endpoint, newExporter := e.opts.MonitoringEndpoint, monitoringExporter
	if e.opts.MetricsByOTLP {
		endpoint, newExporter = e.opts.MetricsEndpoint, otlpMetricExporter
	}
	to, err := e.locate(ctx, endpoint, e.opts.MetricsProject)
	if err != nil {
		return err
	}
	exporter, err := newExporter(ctx, to)
	if err != nil {
		return err
	}
	producer := renamed{bridge.NewMetricProducer(bridge.WithGatherer(e.opts.Metrics))}
	reader := metric.NewPeriodicReader(exporter, metric.WithInterval(e.opts.MetricsInterval), metric.WithProducer(producer))
	provider := metric.NewMeterProvider(metric.WithReader(reader), metric.WithResource(e.resource(ctx, to)))
	e.stops = append(e.stops, provider.Shutdown)
	if e.opts.GRPCMetrics {
		e.GRPCMetrics = provider
	}
	return nil
}

func otlpMetricExporter(ctx context.Context, to destination) (metric.Exporter, error) {
	options, err := otlpOptions(to, "/v1/metrics", otlpmetrichttp.WithEndpointURL, otlpmetrichttp.WithHTTPClient)
	if err != nil {
		return nil, err
	}
	return otlpmetrichttp.New(ctx, options...)
}

// monitoringExporter writes gcsfuse's metric types, which dashboards and alerts name.
//
//nolint:staticcheck // OTLP, which replaces this exporter, cannot choose a metric's type
func monitoringExporter(_ context.Context, to destination) (metric.Exporter, error) {
	if to.url == nil || to.project == "" {
		return nil, errors.New("an endpoint and a project are needed for Cloud Monitoring; set --experimental-otel-metrics-project-id")
	}
	client := []option.ClientOption{option.WithEndpoint(net.JoinHostPort(to.url.Hostname(), cmp.Or(to.url.Port(), "443"))), option.WithTelemetryDisabled()}
	if to.credentials == nil {
		client = append(client, option.WithoutAuthentication())
	} else {
		client = append(client, option.WithAuthCredentials(to.credentials))
	}
	if to.url.Scheme == "http" {
		client = append(client, option.WithGRPCDialOption(grpc.WithTransportCredentials(insecure.NewCredentials())))
	}
	return monitoring.New(monitoring.WithProjectID(to.project), monitoring.WithMonitoringClientOptions(client...),
		monitoring.WithMetricDescriptorTypeFormatter(func(m metricdata.Metrics) string { return monitoringPrefix + strings.ReplaceAll(m.Name, ".", "/") }))
}

// renamed gives the mount's Prometheus metrics the names, units and types that gcsfuse exports, and drops the runtime's.
type renamed struct{ metric.Producer }

func (r renamed) Produce(ctx context.Context) ([]metricdata.ScopeMetrics, error) {
	scopes, err := r.Producer.Produce(ctx)
	for i, scope := range scopes {
		scopes[i].Metrics = nil
		for _, m := range scope.Metrics {
			m.Name = exportedName(m.Name)
			m.Unit = units[m.Name]
			if sum, isSum := m.Data.(metricdata.Sum[float64]); isSum && !strings.HasPrefix(m.Name, "cistern/") {
				m.Data = inWholeNumbers(sum)
			}
			if m.Name != "" {
				scopes[i].Metrics = append(scopes[i].Metrics, m)
			}
		}
	}
	return scopes, err
}

func exportedName(name string) string {
	for _, family := range families {
		if rest, found := strings.CutPrefix(name, family+"_"); found {
			return family + "/" + rest
		}
	}
	return ""
}

// inWholeNumbers is for Cloud Monitoring, which refuses points of another type than the metric has had.
func inWholeNumbers(sum metricdata.Sum[float64]) metricdata.Sum[int64] {
	whole := metricdata.Sum[int64]{Temporality: sum.Temporality, IsMonotonic: sum.IsMonotonic}
	for _, p := range sum.DataPoints {
		whole.DataPoints = append(whole.DataPoints, metricdata.DataPoint[int64]{Attributes: p.Attributes, StartTime: p.StartTime, Time: p.Time, Value: int64(p.Value)})
	}
	return whole
}
