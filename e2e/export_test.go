package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"

	"cloud.google.com/go/monitoring/apiv3/v2/monitoringpb"
	logspb "go.opentelemetry.io/proto/slim/otlp/logs/v1"
	metricspb "go.opentelemetry.io/proto/slim/otlp/metrics/v1"
	tracepb "go.opentelemetry.io/proto/slim/otlp/trace/v1"
	"google.golang.org/genproto/googleapis/api/metric"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

// collector takes OTLP over HTTP, and Cloud Monitoring's calls.
type collector struct {
	monitoringpb.UnimplementedMetricServiceServer
	mu      sync.Mutex
	metrics metricspb.MetricsData
	traces  tracepb.TracesData
	logs    logspb.LogsData
	series  []*monitoringpb.TimeSeries
}

func (c *collector) ServeHTTP(_ http.ResponseWriter, r *http.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	into := map[string]proto.Message{"/v1/metrics": &c.metrics, "/v1/traces": &c.traces, "/v1/logs": &c.logs}[r.URL.Path]
	must(proto.UnmarshalOptions{Merge: true}.Unmarshal(value(io.ReadAll(r.Body)), into))
}

func (*collector) GetMetricDescriptor(context.Context, *monitoringpb.GetMetricDescriptorRequest) (*metric.MetricDescriptor, error) {
	return new(metric.MetricDescriptor), nil
}

func (c *collector) CreateTimeSeries(_ context.Context, r *monitoringpb.CreateTimeSeriesRequest) (*emptypb.Empty, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.series = append(c.series, r.GetTimeSeries()...)
	return new(emptypb.Empty), nil
}

func TestMetricsTracesAndLogsReachACollector(t *testing.T) {
	w, c := newWorld(t), new(collector)
	server := httptest.NewServer(c)
	defer server.Close()
	host := server.Listener.Addr().String()
	w.protocol, w.env = "grpc", append(w.env, "OTEL_EXPORTER_OTLP_ENDPOINT="+server.URL)
	w.bucket.Put("f", []byte("one"))
	m := w.mount("--mount-id=trainer-7 --cloud-metrics-export-interval-secs=3600 --experimental-enable-otel-metrics --experimental-otel-metrics-endpoint="+host,
		"--trace-sampling-ratio=1 --trace-exporters=otlp --experimental-enable-otel-logging --experimental-otel-logging-endpoint="+host)
	m.holds("f", []byte("one"))
	m.write("g", nil)
	m.unmount()

	c.mu.Lock()
	defer c.mu.Unlock()
	exported, logged := protojson.Format(&c.metrics), protojson.Format(&c.logs)
	for _, word := range []string{`"fs/ops_count"`, `"gcs/request_latencies"`, `"cistern/inodes"`, `"grpc.client.attempt.started"`, "trainer-7"} {
		w.want(strings.Contains(exported, word), "the metrics lack %s", word)
	}
	w.want(strings.Contains(logged, `"mounted"`) && !strings.Contains(logged, "bucket request"), "the exported log is %s", logged)
	w.want(strings.Contains(m.Log(), `"mount-id":"trainer-7"`), "the log does not name the mount")
	names, parents := map[string]string{}, map[string][]byte{}
	for _, batch := range c.traces.GetResourceSpans() {
		for _, span := range batch.GetScopeSpans()[0].GetSpans() {
			names[string(span.GetSpanId())], parents[span.GetName()] = span.GetName(), span.GetParentSpanId()
		}
	}
	_, traced := parents["gcs.CreateObject"]
	w.want(traced && names[string(parents["gcs.StatObject"])] == "fs.LookUpInode", "got the spans %q", names)
}

func TestMetricsReachCloudMonitoringUnderTheirOldNames(t *testing.T) {
	w, c := newWorld(t), new(collector)
	server, l := grpc.NewServer(), value(net.Listen("tcp", "127.0.0.1:0"))
	monitoringpb.RegisterMetricServiceServer(server, c)
	go func() { _ = server.Serve(l) }()
	defer server.Stop()
	m := w.mount("--cloud-metrics-export-interval-secs=3600 --experimental-otel-metrics-project-id=p --cloud-monitoring-endpoint=" + l.Addr().String())
	m.write("f", nil)
	m.unmount()

	c.mu.Lock()
	defer c.mu.Unlock()
	var created int64
	for _, s := range c.series {
		if s.GetMetric().GetType() == "custom.googleapis.com/gcsfuse/fs/ops_count" && s.GetMetric().GetLabels()["fs_op"] == "CreateFile" {
			created = s.GetPoints()[0].GetValue().GetInt64Value()
		}
	}
	w.want(created == 1, "%d series count %d new files", len(c.series), created)
}

func TestAnonymousMountAsksNoMetadataServerWhateverItExports(t *testing.T) {
	w := newWorld(t)
	metadata := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { t.Errorf("the metadata server was asked for %s", r.URL) }))
	defer metadata.Close()
	w.protocol = "grpc"
	dir := w.newMountPoint()
	cmd := w.command("--foreground", w.connection(), "--cloud-metrics-export-interval-secs=1 --trace-sampling-ratio=1 --experimental-enable-otel-logging data", dir)
	p, err := mounttest.Start(cmd, dir, metadata.Listener.Addr().String())
	w.ok(err)
	w.ok(errors.Join(os.WriteFile(p.Path("f"), nil, 0o644), p.Unmount()))
	w.want(strings.Count(p.Log(), "are not exported") == 3, "the log is %s", p.Log())
}

func TestMountWaitsForItsRightsAndTellsTheDriverItsParameters(t *testing.T) {
	w := newWorld(t)
	refusals := 10
	w.server.SetFaults(func(gcssim.Request) gcssim.Fault {
		if refusals == 0 {
			return gcssim.None
		}
		refusals--
		return gcssim.Forbidden
	})
	m := w.mount("--enable-mount-retries --max-read-ahead-kb=2048 --kernel-params-file=" + w.path("params.json"))
	w.want(strings.Contains(m.Log(), "cannot be mounted yet"), "the log is %s", m.Log())
	w.refuses(w.command("--enable-mount-retries --max-retry-attempts=2", w.connection(), "absent", w.newMountPoint()), "does not exist")
	var written struct {
		Parameters []struct{ Name, Value string }
	}
	m.lists("")
	w.ok(json.Unmarshal(value(os.ReadFile(w.path("params.json"))), &written))
	w.want(written.Parameters[0].Name == "max-read-ahead-kb" && written.Parameters[0].Value == "2048", "got %+v", written)
}
