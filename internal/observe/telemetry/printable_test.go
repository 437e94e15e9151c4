package telemetry

import (
	"errors"
	"io"
	"log/slog"
	"strings"
	"testing"
)

func TestExportedLinesAreText(t *testing.T) {
	const name = "\x1b\u009b\u202e\xff"
	var out strings.Builder
	log := slog.New(printable{slog.NewJSONHandler(&out, nil), slog.NewJSONHandler(io.Discard, nil)})
	log.With("a", name).WithGroup("b").Info(name, "error", errors.New(name), slog.Group("c", "d", []string{name}), "size", 7)
	if line := out.String(); strings.Count(line, `\\x1b\\u009b\\u202e\\xff`) != 4 || !strings.Contains(line, `"size":7`) {
		t.Errorf("got %s", line)
	}
}
