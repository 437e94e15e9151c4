package telemetry

import (
	"context"
	"log/slog"

	"go.opentelemetry.io/contrib/bridges/otelslog"
	"go.opentelemetry.io/otel/exporters/otlp/otlplog/otlploghttp"
	"go.opentelemetry.io/otel/sdk/log"
)

func (e *Exporters) startLogs(ctx context.Context) error {
	to, err := e.locate(ctx, e.opts.LogsEndpoint, e.opts.LogsProject)
	if err != nil {
		return err
	}
	options, err := otlpOptions(to, "/v1/logs", otlploghttp.WithEndpointURL, otlploghttp.WithHTTPClient)
	if err != nil {
		return err
	}
	exporter, err := otlploghttp.New(ctx, options...)
	if err != nil {
		return err
	}
	provider := log.NewLoggerProvider(log.WithProcessor(log.NewBatchProcessor(exporter)), log.WithResource(e.resource(ctx, to)))
	local := e.opts.Log.Handler()
	exported := printable{Handler: otelslog.NewHandler(serviceName, otelslog.WithLoggerProvider(provider)), local: local}
	e.Log, e.stops = slog.New(slog.NewMultiHandler(local, exported)), append(e.stops, provider.Shutdown)
	return nil
}
