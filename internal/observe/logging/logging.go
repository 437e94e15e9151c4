// Package logging builds the logger of a mount. Its lines have the fields and
// severities of gcsfuse's, so that existing log pipelines keep working.
package logging

import (
	"fmt"
	"io"
	"log/slog"
)

// The levels that slog lacks.
const (
	LevelTrace = slog.LevelDebug - 4
	LevelOff   = slog.LevelError + 4
)

// Options configures a logger.
type Options struct {
	File, Format       string // Format is "text"; anything else is JSON
	Level              slog.Level
	MaxSizeMB, Backups int // 0 backups keeps them all
	Compress           bool
}

// New returns a logger that writes to o.File or, if that is "", to fallback,
// one Write a line. The Closer closes the file, and never the fallback.
func New(o Options, fallback io.Writer) (*slog.Logger, io.Closer, error) {
	var out io.WriteCloser = unclosed{fallback}
	if o.File != "" {
		var err error
		if out, err = openFile(o); err != nil {
			return nil, nil, fmt.Errorf("cannot write the log: %w; give --log-file a writable path in a directory that exists", err)
		}
	}
	return To(out, o), out, nil
}

// To is New for a logger that always writes to out.
func To(out io.Writer, o Options) *slog.Logger {
	if o.Format == "text" {
		return slog.New(slog.NewTextHandler(escaper{out}, &slog.HandlerOptions{Level: o.Level, ReplaceAttr: textField}))
	}
	return slog.New(slog.NewJSONHandler(escaper{out}, &slog.HandlerOptions{Level: o.Level, ReplaceAttr: jsonField}))
}

type unclosed struct{ io.Writer }

func (unclosed) Close() error { return nil }

// textField gives slog's level and message the names that gcsfuse uses.
func textField(groups []string, a slog.Attr) slog.Attr {
	if len(groups) > 0 {
		return a
	}
	switch a.Key {
	case slog.MessageKey:
		a.Key = "message"
	case slog.LevelKey:
		if level, ok := a.Value.Any().(slog.Level); ok {
			return slog.String("severity", severity(level))
		}
	}
	return a
}

// jsonField also splits the time in the way that Cloud Logging reads it.
func jsonField(groups []string, a slog.Attr) slog.Attr {
	if len(groups) == 0 && a.Key == slog.TimeKey && a.Value.Kind() == slog.KindTime {
		t := a.Value.Time()
		return slog.Group("timestamp", "seconds", t.Unix(), "nanos", t.Nanosecond())
	}
	return textField(groups, a)
}

func severity(level slog.Level) string {
	switch {
	case level < slog.LevelDebug:
		return "TRACE"
	case level < slog.LevelInfo:
		return "DEBUG"
	case level < slog.LevelWarn:
		return "INFO"
	case level < slog.LevelError:
		return "WARNING"
	}
	return "ERROR"
}
