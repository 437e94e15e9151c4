package config

import (
	"slices"
	"strings"
	"time"
)

func exportOptions(d *draft) []option {
	return []option{
		{
			flag: "prometheus-show-names", key: "metrics.prometheus-show-names", def: "false", own: true,
			value: into(&d.Metrics.ShowNames, boolean),
			help:  "Serve the metrics that name directories and commands too, to anyone who can reach `--prometheus-port`.",
		},
		{
			flag: "cloud-metrics-export-interval-secs", key: "metrics.cloud-metrics-export-interval-secs", def: "0",
			value: into(&d.Export.MetricsInterval, interval),
			help:  "Export metrics this often, to Cloud Monitoring or over OTLP; 0 is off.",
		},
		{
			flag: "stackdriver-export-interval", key: "metrics.stackdriver-export-interval", def: "0s",
			value: into(&d.oldExportInterval, duration),
			help:  "The older form of that option.",
		},
		{
			flag: "cloud-monitoring-endpoint", key: "metrics.cloud-monitoring-endpoint", def: "monitoring.googleapis.com", own: true,
			value: into(&d.Export.MonitoringEndpoint, address),
			help:  "Where Cloud Monitoring is.",
		},
		{
			flag: "experimental-enable-otel-metrics", key: "metrics.experimental-enable-otel-metrics", def: "false",
			value: into(&d.Export.MetricsByOTLP, boolean),
			help:  "Export metrics over OTLP, and not to Cloud Monitoring.",
		},
		{
			flag: "experimental-otel-metrics-endpoint", key: "metrics.experimental-otel-metrics-endpoint",
			value: into(&d.Export.MetricsEndpoint, address),
			help:  "Their collector. Without it, `OTEL_EXPORTER_OTLP_ENDPOINT` says.",
		},
		{
			flag: "experimental-otel-metrics-project-id", key: "metrics.experimental-otel-metrics-project-id",
			value: into(&d.Export.MetricsProject, label),
			help:  "Google Cloud project of the metrics, if not that of the credentials.",
		},
		{
			flag: "experimental-enable-grpc-metrics", key: "metrics.experimental-enable-grpc-metrics", def: "true",
			value: into(&d.Export.GRPCMetrics, boolean),
			help:  "Export the gRPC library's own metrics too.",
		},
		{
			flag: "trace-sampling-ratio", key: "trace.sampling-ratio", def: "0",
			value: into(&d.Export.TraceRatio, share),
			help:  "Share of calls that are traced, from 0 to 1.",
		},
		{
			flag: "trace-exporters", key: "trace.exporters", def: "gcpexporter",
			value: into(&d.Export.TraceExporters, traceExporters),
			help:  "Where traces go: any of `gcpexporter` (Cloud Trace), `stdout` and `otlp` (`OTEL_EXPORTER_OTLP_ENDPOINT`).",
		},
		{
			flag: "trace-project-id", key: "trace.project-id",
			value: into(&d.Export.TraceProject, label),
			help:  "Google Cloud project of the traces.",
		},
		{
			flag: "experimental-enable-otel-logging", key: "logging.experimental-enable-otel-logging", def: "false",
			value: into(&d.Export.Logs, boolean),
			help:  "Export the log over OTLP too.",
		},
		{
			flag: "experimental-otel-logging-endpoint", key: "logging.experimental-otel-logging-endpoint", def: "telemetry.googleapis.com",
			value: into(&d.Export.LogsEndpoint, address),
			help:  "Its collector.",
		},
		{
			flag: "experimental-otel-logging-project-id", key: "logging.experimental-otel-logging-project-id",
			value: into(&d.Export.LogsProject, label),
			help:  "Google Cloud project of the log.",
		},
	}
}

// interval is seconds, of which gcsfuse takes a negative number for off.
var interval = parser[time.Duration]{seconds.kind, func(s string) (time.Duration, error) {
	if n, err := anyInt.parse(s); err == nil && n < 0 {
		return 0, nil
	}
	return seconds.parse(s)
}}

// traceExporters leaves unknown names to the mount, which warns of them only if it traces.
var traceExporters = parser[[]string]{kindList, func(s string) ([]string, error) {
	names := strings.FieldsFunc(fold(s), func(r rune) bool { return r == ',' || r == ' ' })
	slices.Sort(names)
	return slices.Compact(names), nil
}}
