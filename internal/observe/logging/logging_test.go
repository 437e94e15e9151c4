package logging

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
	"unicode/utf8"
)

const oddName = "a\n\x1b[2J\x7f\u009b\u202e\u2066\u2028é"

// logged returns what write logs to the fallback.
func logged(t *testing.T, o Options, write func(*slog.Logger)) string {
	t.Helper()
	var b bytes.Buffer
	log, closer, err := New(o, &b)
	if err != nil {
		t.Fatal(err)
	}
	write(log)
	if err := closer.Close(); err != nil {
		t.Fatal(err)
	}
	return b.String()
}

func TestJSONFields(t *testing.T) {
	out := logged(t, Options{}, func(l *slog.Logger) { l.Warn(oddName, "time", "mine", "level", 3) })
	var line struct {
		Timestamp         struct{ Seconds, Nanos int64 }
		Severity, Message string
		Time              string
		Level             int
	}
	if err := json.Unmarshal([]byte(out), &line); err != nil {
		t.Fatal(err)
	}
	age := time.Since(time.Unix(line.Timestamp.Seconds, line.Timestamp.Nanos)).Abs()
	if line.Severity != "WARNING" || line.Message != oddName || line.Time != "mine" || line.Level != 3 || age > time.Minute {
		t.Errorf("got %s", out)
	}
}

func TestSeverities(t *testing.T) {
	levels := []slog.Level{LevelTrace, slog.LevelDebug, slog.LevelInfo, slog.LevelWarn, slog.LevelError}
	names := []string{"TRACE", "DEBUG", "INFO", "WARNING", "ERROR"}
	for i, least := range append(levels, LevelOff) {
		out := logged(t, Options{Format: "text", Level: least}, func(l *slog.Logger) {
			for _, level := range levels {
				l.Log(t.Context(), level, "hello")
			}
		})
		for j, name := range names {
			if strings.Contains(out, "severity="+name+" message=hello\n") != (j >= i) {
				t.Errorf("at level %v, %s is wrong in:\n%s", least, name, out)
			}
		}
	}
}

func TestControlCharactersAreEscaped(t *testing.T) {
	for _, format := range []string{"json", "text"} {
		for _, r := range append(strings.Split(oddName, ""), "\x9b") {
			out := logged(t, Options{Format: format}, func(l *slog.Logger) {
				l.With(r, r).Info(r, "error", errors.New(r), "names", []string{r}, slog.Group(r, "k", r))
			})
			body, ok := strings.CutSuffix(out, "\n")
			if !ok || !utf8.ValidString(body) || strings.ContainsAny(body, "\n\x1b\x7f\u009b\u202e\u2066\u2028") {
				t.Errorf("%s: got %q", format, out)
			}
		}
	}
}

func TestPrintable(t *testing.T) {
	for in, want := range map[string]string{
		"":            "",
		`データ/a b\c"`:  `データ/a b\c"`,
		"a\xff\ufffd": `a\xff` + "\ufffd",
		oddName:       `a\n\x1b[2J\x7f\u009b\u202e\u2066\u2028é`,
	} {
		if got := Printable(in); got != want {
			t.Errorf("%q: got %q, want %q", in, got, want)
		}
	}
}

func TestUnwritableFileFailsAtOnce(t *testing.T) {
	dir := t.TempDir()
	for _, path := range []string{dir, filepath.Join(dir, "missing", "log")} {
		if _, _, err := New(Options{File: path}, io.Discard); err == nil || !strings.Contains(err.Error(), path) {
			t.Errorf("%s: got %v", path, err)
		}
	}
}

func TestRotationFollowsLink(t *testing.T) {
	dir, link := t.TempDir(), filepath.Join(t.TempDir(), "link")
	if err := os.Symlink(filepath.Join(dir, "log"), link); err != nil {
		t.Fatal(err)
	}
	fallback := logged(t, Options{File: link, MaxSizeMB: 1}, func(l *slog.Logger) {
		for range 15 {
			l.Info(strings.Repeat("x", 100_000))
		}
	})
	if files, err := os.ReadDir(dir); err != nil || len(files) != 2 || fallback != "" {
		t.Errorf("got files %v, error %v and %d bytes of fallback", files, err, len(fallback))
	}
	if _, err := os.Readlink(link); err != nil {
		t.Error(err)
	}
}

func TestPipeIsNotRotated(t *testing.T) {
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = r.Close() }()
	received := make(chan int64)
	go func() {
		n, _ := io.Copy(io.Discard, r)
		received <- n
	}()
	logged(t, Options{File: fmt.Sprintf("/dev/fd/%d", w.Fd()), MaxSizeMB: 1}, func(l *slog.Logger) {
		l.Info(strings.Repeat("x", 2<<20))
	})
	_ = w.Close()
	if n := <-received; n < 2<<20 {
		t.Errorf("received %d bytes", n)
	}
}
