package metrics

import (
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/cistern-fs/cistern/internal/observe/logging"
)

// EndSpan ends the span of a call on a file or an object. It escapes the name, since a viewer
// may act on control characters, and an invalid byte would keep the whole batch from being encoded.
func EndSpan(span trace.Span, name string, err error) {
	span.SetAttributes(attribute.String("name", logging.Printable(name)))
	if err != nil {
		span.SetStatus(codes.Error, logging.Printable(err.Error()))
	}
	span.End()
}
