package metrics

import (
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
)

// EndSpan ends the span of a call on a file or an object.
func EndSpan(span trace.Span, name string, err error) {
	span.SetAttributes(attribute.String("name", strings.ToValidUTF8(name, "\uFFFD"))) // or the whole batch could not be encoded
	if err != nil {
		span.SetStatus(codes.Error, strings.ToValidUTF8(err.Error(), "\uFFFD"))
	}
	span.End()
}
