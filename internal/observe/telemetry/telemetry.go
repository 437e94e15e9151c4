// Package telemetry exports a mount's metrics, traces and log through OpenTelemetry.
//
// Nothing here can fail or hold up a mount: an exporter that cannot start is left out, with a warning.
package telemetry

import (
	"cmp"
	"context"
	"crypto/rand"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/sdk/resource"
	"go.opentelemetry.io/otel/trace"
)

const (
	serviceName = "cistern"
	// lastExport is how long an unmount waits for what has not been sent yet.
	lastExport = 3 * time.Second
)

// Export says what goes where. Package config explains the fields.
type Export struct {
	MetricsInterval                 time.Duration
	MetricsByOTLP, GRPCMetrics      bool
	MetricsEndpoint, MetricsProject string
	MonitoringEndpoint              string
	TraceRatio                      float64
	TraceExporters                  []string
	TraceProject                    string
	Logs                            bool
	LogsEndpoint, LogsProject       string
}

// Options configures Start.
type Options struct {
	Export
	Version, MountID string
	KeyFile          string
	// NoMetadataServer rules that out, and with it the application default credentials.
	NoMetadataServer bool
	Metrics          prometheus.Gatherer
	Log              *slog.Logger
}

// Exporters is those that have started.
type Exporters struct {
	Log         *slog.Logger         // to be used in place of Options.Log
	Tracer      trace.Tracer         // or nil
	GRPCMetrics metric.MeterProvider // or nil

	opts     Options
	instance string
	stops    []func(context.Context) error
}

// Start does nothing if nothing is to be exported.
func Start(ctx context.Context, opts Options) *Exporters {
	e := &Exporters{Log: opts.Log, opts: opts, instance: cmp.Or(opts.MountID, rand.Text())}
	for _, signal := range []struct {
		name   string
		wanted bool
		start  func(context.Context) error
	}{
		{"metrics", opts.MetricsInterval > 0, e.startMetrics}, {"traces", opts.TraceRatio > 0, e.startTraces}, {"logs", opts.Logs, e.startLogs},
	} {
		if !signal.wanted {
			continue
		}
		otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) { opts.Log.Warn("an export has failed", "error", err) }))
		err := signal.start(ctx)
		if err != nil {
			opts.Log.Warn(signal.name+" are not exported", "error", err)
		}
	}
	return e
}

// Close sends what is left.
func (e *Exporters) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), lastExport)
	defer cancel()
	var stopping sync.WaitGroup
	for _, stop := range e.stops {
		stopping.Go(func() { _ = stop(ctx) })
	}
	stopping.Wait()
}

// resource describes the mount to a destination.
func (e *Exporters) resource(ctx context.Context, to destination) *resource.Resource {
	attrs := []attribute.KeyValue{
		attribute.String("service.name", serviceName), attribute.String("service.version", e.opts.Version), attribute.String("service.instance.id", e.instance),
	}
	if to.project != "" {
		attrs = append(attrs, attribute.String("gcp.project_id", to.project))
	}
	// What a detector cannot find is left out.
	described, _ := resource.New(ctx, resource.WithDetectors(e.detectors(to)...), resource.WithTelemetrySDK(), resource.WithAttributes(attrs...), resource.WithFromEnv())
	return described
}
