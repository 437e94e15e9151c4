package telemetry

import (
	"context"
	"log/slog"

	"github.com/cistern-fs/cistern/internal/observe/logging"
)

// printable escapes the text of exported log lines, since a viewer may act on control
// characters, and an invalid byte would keep the whole batch from being encoded.
type printable struct {
	slog.Handler
	local slog.Handler // Only the lines that this takes are exported.
}

func (h printable) Enabled(ctx context.Context, level slog.Level) bool {
	return h.local.Enabled(ctx, level)
}

func (h printable) Handle(ctx context.Context, r slog.Record) error {
	escaped := slog.NewRecord(r.Time, r.Level, logging.Printable(r.Message), r.PC)
	for a := range r.Attrs {
		escaped.AddAttrs(printableAttr(a))
	}
	return h.Handler.Handle(ctx, escaped)
}

func (h printable) WithAttrs(attrs []slog.Attr) slog.Handler {
	return printable{h.Handler.WithAttrs(printableAttrs(attrs)), h.local}
}

func (h printable) WithGroup(name string) slog.Handler {
	return printable{h.Handler.WithGroup(name), h.local}
}

func printableAttrs(attrs []slog.Attr) []slog.Attr {
	escaped := make([]slog.Attr, len(attrs))
	for i, a := range attrs {
		escaped[i] = printableAttr(a)
	}
	return escaped
}

func printableAttr(a slog.Attr) slog.Attr {
	switch value := a.Value.Resolve(); value.Kind() {
	case slog.KindGroup:
		return slog.GroupAttrs(a.Key, printableAttrs(value.Group())...)
	case slog.KindString, slog.KindAny:
		return slog.String(a.Key, logging.Printable(value.String()))
	default:
		return a
	}
}
