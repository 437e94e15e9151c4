package logging

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// isControl reports whether r can steer a terminal, break a line or reorder the
// text around it.
func isControl(r rune) bool {
	if r < utf8.RuneSelf {
		return r < ' ' || r == 0x7f
	}
	return unicode.In(r, unicode.Cc, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
}

// Printable returns s with its control characters and invalid bytes written as
// Go escapes, such as \n and \x1b, so that it is safe to show on a terminal.
func Printable(s string) string {
	var b strings.Builder
	for s != "" {
		r, n := utf8.DecodeRuneInString(s)
		if isControl(r) || r == utf8.RuneError && n == 1 {
			quoted := strconv.Quote(s[:n])
			b.WriteString(quoted[1 : len(quoted)-1])
		} else {
			b.WriteString(s[:n])
		}
		s = s[n:]
	}
	return b.String()
}

// NewJSONEncoder returns an encoder that writes every control character as an escape, so that
// its output is safe to show on a terminal. It must not be set to indent.
func NewJSONEncoder(w io.Writer) *json.Encoder { return json.NewEncoder(escaper{w}) }

// escaper escapes the control characters that slog and json let through: DEL, and in
// JSON the C1 and bidirectional ones. Working on finished lines covers values
// of every type, and a JSON reader still gets the exact name back.
type escaper struct{ w io.Writer }

func (e escaper) Write(line []byte) (int, error) {
	body := bytes.TrimSuffix(line, []byte("\n"))
	if !bytes.ContainsFunc(body, isControl) {
		return e.w.Write(line)
	}
	var out []byte
	for _, r := range string(body) {
		if isControl(r) {
			out = fmt.Appendf(out, `\u%04x`, r)
		} else {
			out = utf8.AppendRune(out, r)
		}
	}
	if _, err := e.w.Write(append(out, line[len(body):]...)); err != nil {
		return 0, err
	}
	return len(line), nil
}
