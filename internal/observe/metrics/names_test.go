package metrics_test

import (
	"errors"
	"strings"
	"testing"

	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

const oddName, escapedName = "é\x1b\u009b\u202e\xff", `é\x1b\u009b\u202e\xff`

func TestLabelsAreText(t *testing.T) {
	s := metrics.New()
	s.PrivateGauges("waits", "Waits.", "in", func() map[string]float64 { return map[string]float64{oddName: 1, escapedName: 2} })
	if page := get(s, "/metrics").Body.String(); !strings.Contains(page, `waits{in="é\\x1b\\u009b\\u202e\\xff"} 3`) {
		t.Errorf("got %s", page)
	}
}

func TestSpansAreText(t *testing.T) {
	spans := tracetest.NewSpanRecorder()
	_, span := trace.NewTracerProvider(trace.WithSpanProcessor(spans)).Tracer("").Start(t.Context(), "call")
	metrics.EndSpan(span, oddName, errors.New(oddName))
	ended := spans.Ended()[0]
	if name, failure := ended.Attributes()[0].Value.AsString(), ended.Status().Description; name != escapedName || failure != escapedName {
		t.Errorf("got %q and %q", name, failure)
	}
}
