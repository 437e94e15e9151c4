package telemetry

import (
	"context"
	"errors"
	"fmt"

	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/exporters/stdout/stdouttrace"
	"go.opentelemetry.io/otel/sdk/trace"
)

// cloudTrace takes OTLP.
const cloudTrace = "telemetry.googleapis.com"

func (e *Exporters) startTraces(ctx context.Context) error {
	var options []trace.TracerProviderOption
	var described destination
	for _, name := range e.opts.TraceExporters {
		exporter, to, err := e.traceExporter(ctx, name)
		if err != nil {
			e.opts.Log.Warn("a trace exporter is left out", "exporter", name, "error", err)
			continue
		}
		options = append(options, trace.WithBatcher(exporter))
		if described.credentials == nil {
			described = to
		}
	}
	if len(options) == 0 {
		return errors.New("no exporter has started")
	}
	sampler := trace.ParentBased(trace.TraceIDRatioBased(e.opts.TraceRatio))
	provider := trace.NewTracerProvider(append(options, trace.WithSampler(sampler), trace.WithResource(e.resource(ctx, described)))...)
	e.Tracer, e.stops = provider.Tracer(serviceName), append(e.stops, provider.Shutdown)
	return nil
}

func (e *Exporters) traceExporter(ctx context.Context, name string) (exporter trace.SpanExporter, to destination, err error) {
	switch name {
	case "stdout":
		exporter, err = stdouttrace.New()
		return exporter, to, err
	case "otlp":
		to, err = e.locate(ctx, "", e.opts.TraceProject)
	case "gcpexporter":
		to, err = e.locate(ctx, cloudTrace, e.opts.TraceProject)
	default:
		err = fmt.Errorf("%q is not gcpexporter, stdout or otlp", name)
	}
	if err != nil {
		return nil, to, err
	}
	options, err := otlpOptions(to, "/v1/traces", otlptracehttp.WithEndpointURL, otlptracehttp.WithHTTPClient)
	if err != nil {
		return nil, to, err
	}
	exporter, err = otlptracehttp.New(ctx, options...)
	return exporter, to, err
}
