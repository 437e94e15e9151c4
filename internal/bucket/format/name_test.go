package format_test

import (
	"errors"
	"path"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

func TestMappable(t *testing.T) {
	longest := strings.Repeat("x", format.MaxName)
	for segment, want := range map[string]bool{
		"a": true, "...": true, " ": true, "é": true, longest: true,
		"": false, ".": false, "..": false, "a/b": false, "a\x00": false, longest + "x": false,
	} {
		if got := format.Mappable(segment); got != want {
			t.Errorf("%q: got %v", segment, got)
		}
	}
}

func TestCheckName(t *testing.T) {
	x := func(n int) string { return strings.Repeat("x", n) }
	for _, tc := range []struct {
		object             string
		flat, hierarchical error
	}{
		{"d/é f", nil, nil},
		{x(511) + "/" + x(255), nil, nil},
		{x(512) + "/", nil, format.ErrNameTooLong},
		{x(768) + "/" + x(255), nil, format.ErrNameTooLong},
		{x(769) + "/" + x(255), format.ErrNameTooLong, format.ErrNameTooLong},
		{"a\rb", format.ErrBadName, format.ErrBadName},
		{"a" + format.ShadowSuffix, format.ErrBadName, format.ErrBadName},
		{"\xff", format.ErrBadName, format.ErrBadName},
		{".well-known/acme-challenge/a", format.ErrBadName, format.ErrBadName},
		{"d/.well-known/acme-challenge/a", nil, nil},
	} {
		for hierarchical, want := range map[bool]error{false: tc.flat, true: tc.hierarchical} {
			if got := format.CheckName(tc.object, hierarchical); !errors.Is(got, want) {
				t.Errorf("%q, hierarchical %v: got %v, want %v", tc.object, hierarchical, got, want)
			}
		}
	}
}

// FuzzName takes a segment of an object's name to a directory and back.
func FuzzName(f *testing.F) {
	for _, segment := range []string{"a", "", ".", "..", "../a", "a\n", "\xff", strings.Repeat("é", 128)} {
		f.Add(segment, true)
	}
	f.Fuzz(func(t *testing.T, segment string, hierarchical bool) {
		const dir = "only/dir/"
		object := dir + segment
		if format.CheckName(object, hierarchical) != nil || !format.Mappable(segment) {
			return
		}
		if len(object) > bucket.MaxNameBytes || !utf8.ValidString(object) || path.Clean(object) != object || path.Dir(object)+"/" != dir {
			t.Errorf("%q is accepted", object)
		}
		for _, name := range []string{segment, segment + format.ShadowSuffix} {
			if got := format.ObjectName(dir, name); got != object {
				t.Errorf("%q stands for %q", name, got)
			}
		}
		for _, want := range []string{"", dir} {
			if parent, name := format.SplitDir(want + segment + "/"); parent != want || name != segment {
				t.Errorf("%q in %q splits into %q and %q", segment, want, parent, name)
			}
		}
	})
}
