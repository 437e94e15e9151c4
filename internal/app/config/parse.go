package config

import (
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/cistern-fs/cistern/internal/bucket/endpoint"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

const (
	kib = 1 << 10
	mib = 1 << 20

	kindBool = "bool"
	kindList = "list"
)

// parser reads one kind of value. Its errors finish a sentence that begins
// `NAME cannot be "TEXT": `.
type parser[T any] struct {
	kind  string
	parse func(text string) (T, error)
}

// fold prepares text whose letter case and surrounding spaces carry no meaning.
func fold(s string) string { return strings.ToLower(strings.TrimSpace(s)) }

// either joins words as "a, b or c".
func either(words []string) string {
	last := len(words) - 1
	if last == 0 {
		return words[0]
	}
	return strings.Join(words[:last], ", ") + " or " + words[last]
}

var text = parser[string]{"string", func(s string) (string, error) { return s, nil }}

// label is text that is sent in an HTTP header.
var label = trimmed("string").only(func(s string) bool { return !strings.ContainsFunc(s, unicode.IsControl) }, "remove the control characters")

var boolean = parser[bool]{kindBool, func(s string) (bool, error) {
	switch fold(s) {
	case "true", "t", "1", "yes", "y", "on":
		return true, nil
	case "false", "f", "0", "no", "n", "off":
		return false, nil
	}
	return false, errors.New("use true or false")
}}

// whole reads an integer from lo to hi. Prefixes such as 0x mean what they do
// in gcsfuse, and 1e6 is allowed because templates print large numbers so.
func whole(s string, lo, hi int64) (int64, error) {
	n, err := strconv.ParseInt(fold(s), 0, 64)
	if err != nil {
		f, ferr := strconv.ParseFloat(fold(s), 64)
		if ferr == nil && f == math.Trunc(f) && math.Abs(f) < 1<<53 {
			n, err = int64(f), nil
		}
	}
	switch {
	case err == nil && lo <= n && n <= hi:
		return n, nil
	case lo == math.MinInt64:
		return 0, errors.New("use a whole number")
	case hi > math.MaxInt32 && n <= hi && !errors.Is(err, strconv.ErrRange):
		return 0, fmt.Errorf("use a whole number, %d or more", lo)
	}
	return 0, fmt.Errorf("use a whole number from %d to %d", lo, hi)
}

var anyInt = count(math.MinInt64, math.MaxInt64)

func count(lo, hi int64) parser[int] {
	return parser[int]{"int", func(s string) (int, error) {
		n, err := whole(s, lo, hi)
		return int(n), err
	}}
}

func anyCount() parser[int] { return count(0, math.MaxInt64) }

// scaled reads a number of units, lo or more. Both -1, where lo allows it, and
// a number too large to represent become Unlimited, which equals Forever.
func scaled[T ~int | ~int64](kind string, unit T, lo int64) parser[T] {
	return parser[T]{kind, func(s string) (T, error) {
		n, err := whole(s, lo, math.MaxInt64)
		if n == -1 || n >= Unlimited/int64(unit) {
			return Unlimited, err
		}
		return T(n) * unit, err
	}}
}

var (
	countLimit = scaled("int", 1, -1)
	sizeLimit  = scaled[int64]("MiB", mib, -1)
	ttl        = scaled("seconds", time.Second, -1)
)

// bounded reads a number of units from lo to hi.
func bounded[T ~int64](kind string, unit T, lo, hi int64) parser[T] {
	return parser[T]{kind, func(s string) (T, error) {
		n, err := whole(s, lo, hi)
		return T(n) * unit, err
	}}
}

var seconds = bounded("seconds", time.Second, 0, math.MaxInt64/int64(time.Second))

// zeroOr reads 0, or a value of p that is at least lo, which users write as word.
func zeroOr[T ~int64](p parser[T], lo T, word string) parser[T] {
	return parser[T]{p.kind, func(s string) (T, error) {
		n, err := p.parse(s)
		if err == nil && n != 0 && n < lo {
			err = fmt.Errorf("use 0, or %s or more", word)
		}
		return n, err
	}}
}

var number = parser[float64]{"number", func(s string) (float64, error) {
	f, err := strconv.ParseFloat(fold(s), 64)
	if err != nil || math.IsNaN(f) || math.IsInf(f, 0) {
		return 0, errors.New("use a number, such as 2 or 1.5")
	}
	return f, nil
}}

// rate reads a limit per second. As in gcsfuse, only a positive one limits.
var rate = parser[float64]{number.kind, func(s string) (float64, error) {
	f, err := number.parse(s)
	return max(f, 0), err
}}

// only narrows p to the values that are valid, and gives one advice for all other text.
func (p parser[T]) only(valid func(T) bool, advice string) parser[T] {
	return parser[T]{p.kind, func(s string) (T, error) {
		value, err := p.parse(s)
		if err != nil || !valid(value) {
			return value, errors.New(advice)
		}
		return value, nil
	}}
}

var (
	price            = number.only(func(f float64) bool { return f >= 0 }, "use a number, 0 or more, with a decimal point and no currency sign")
	multiplier       = number.only(func(f float64) bool { return f >= 1 }, "use a number, 1 or more")
	share            = number.only(func(f float64) bool { return f >= 0 && f <= 1 }, "use a number from 0 to 1")
	positiveDuration = duration.only(func(d time.Duration) bool { return d > 0 }, "use a length of time above zero, with its unit, such as 30s")
)

var duration = parser[time.Duration]{"duration", func(s string) (time.Duration, error) {
	d, err := time.ParseDuration(fold(s))
	if err != nil || d < 0 {
		return 0, errors.New("use a length of time with its unit, such as 500ms, 30s or 2m")
	}
	return d, nil
}}

var mode = parser[uint32]{"octal", func(s string) (uint32, error) {
	n, err := strconv.ParseUint(strings.TrimPrefix(fold(s), "0o"), 8, 9)
	if err != nil {
		return 0, errors.New("use octal permission bits from 0 to 777, such as 644")
	}
	return uint32(n), nil
}}

// owner reads a user or group ID, where -1 stands for the process's.
func owner(own func() int) parser[uint32] {
	return parser[uint32]{"int", func(s string) (uint32, error) {
		n, err := whole(s, -1, math.MaxUint32-1)
		if n == -1 {
			n = int64(own())
		}
		return uint32(n), err
	}}
}

func oneOf[T ~string](choices ...T) parser[T] {
	var words []string
	for _, c := range choices {
		if c != "" {
			words = append(words, string(c))
		}
	}
	return parser[T]{"string", func(s string) (T, error) {
		if v := T(fold(s)); slices.Contains(choices, v) {
			return v, nil
		}
		return "", errors.New("use " + either(words))
	}}
}

var severity = parser[slog.Level]{"string", func(s string) (slog.Level, error) {
	level, ok := map[string]slog.Level{
		"trace": logging.LevelTrace, "debug": slog.LevelDebug, "info": slog.LevelInfo,
		"warning": slog.LevelWarn, "error": slog.LevelError, "off": logging.LevelOff,
	}[fold(s)]
	if !ok {
		return 0, errors.New("use trace, debug, info, warning, error or off")
	}
	return level, nil
}}

var protocol = parser[Protocol]{"string", func(s string) (Protocol, error) {
	if fold(s) == "httpmtls" {
		return "", errors.New("client certificates are not supported, so use http1, http2 or grpc if the bucket needs none")
	}
	return oneOf(HTTP1, HTTP2, GRPC).parse(s)
}}

var pattern = parser[*regexp.Regexp]{"regexp", func(s string) (*regexp.Regexp, error) {
	if s == "" {
		return nil, nil
	}
	re, err := regexp.Compile(s)
	if err != nil {
		return nil, fmt.Errorf("use a regular expression in RE2 syntax (%s)", excerpt(err.Error()))
	}
	return re, nil
}}

// localPath makes a path absolute at once, since a mount in the background
// does not keep its working directory.
var localPath = parser[string]{"path", func(s string) (string, error) {
	switch {
	case s == "":
		return "", nil
	case strings.ContainsAny(s, "\x00\r\n"):
		return "", errors.New("write the path on one line, without control characters")
	case s == "~" || strings.HasPrefix(s, "~/"):
		home, err := os.UserHomeDir()
		if err != nil {
			return "", fmt.Errorf("%w, so write the path in full", err)
		}
		s = home + s[1:]
	}
	abs, err := filepath.Abs(s)
	if err != nil {
		return "", fmt.Errorf("the working directory is unusable (%w), so write the path in full", err)
	}
	return abs, nil
}}

// objectPrefix reads a directory of the bucket, as "" or "a/b/".
var objectPrefix = parser[string]{"string", func(s string) (string, error) {
	if IsURL(s) {
		return "", errors.New("give only the directory, without gs:// or s3:// and the bucket")
	}
	if strings.ContainsAny(s, "\x00\r\n") {
		return "", errors.New("write the directory on one line, without control characters")
	}
	var prefix strings.Builder
	for name := range strings.SplitSeq(s, "/") {
		switch name {
		case "", ".":
		case "..":
			return "", errors.New(`name the directory from the top of the bucket, without ".."`)
		default:
			prefix.WriteString(name + "/")
		}
	}
	return prefix.String(), nil
}}

// trimmed is text without the spaces around it.
func trimmed(kind string) parser[string] {
	return parser[string]{kind, func(s string) (string, error) { return strings.TrimSpace(s), nil }}
}

var address = trimmed("URL").only(func(s string) bool {
	_, err := endpoint.Parse(s, "https")
	return s == "" || err == nil
}, endpoint.ErrInvalid.Error())

var tokenURL = trimmed("URL").only(func(s string) bool {
	_, notWeb := endpoint.Parse(s, "")
	u, err := url.Parse(s)
	return s == "" || notWeb == nil || err == nil && u.Scheme == "unix"
}, "use an http://, https:// or unix:// URL")

var hostName = regexp.MustCompile(`^[\w.-]*$`)

var host = parser[string]{"host", func(s string) (string, error) {
	s = strings.Trim(strings.TrimSpace(s), "[]")
	if _, err := netip.ParseAddr(s); err != nil && !hostName.MatchString(s) {
		return "", errors.New("use a host name or an IP address, without a port")
	}
	return s, nil
}}
