package format_test

import (
	"maps"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// The keys are spelt out, since buckets hold them and other tools read them.
const (
	mtime     = "gcsfuse_mtime"
	unixMtime = "goog-reserved-file-mtime"
	target    = "gcsfuse_symlink_target"
	isSymlink = "goog-reserved-file-is-symlink"
	mode      = "goog-reserved-posix-mode"
	uid       = "goog-reserved-posix-uid"
	gid       = "goog-reserved-posix-gid"
)

type metadata = map[string]string

func object(m metadata, body string) *bucket.Object {
	return &bucket.Object{
		Version: bucket.Version{Size: int64(len(body)), Checksum: checksum.Of([]byte(body)), ChecksumKind: bucket.CRC32C},
		Updated: time.Unix(7, 0), Attrs: bucket.Attrs{Metadata: m},
	}
}

func TestMtime(t *testing.T) {
	for _, tc := range []struct {
		metadata metadata
		want     int64
	}{
		{nil, 7e9},
		{metadata{mtime: "1970-01-01T00:00:01.000000002Z", unixMtime: "5"}, 1e9 + 2},
		{metadata{mtime: "1970-01-01T01:00:00+01:00"}, 0},
		{metadata{mtime: "yesterday", unixMtime: "-5"}, -5e9},
		{metadata{unixMtime: "1.5"}, 7e9},
		{metadata{unixMtime: "9223372036854775807"}, 7e9},
		{metadata{mtime: "9999-01-01T00:00:00Z"}, math.MaxInt64},
		{metadata{mtime: "0001-01-01T00:00:00Z"}, math.MinInt64 + 1},
	} {
		if got := format.Mtime(object(tc.metadata, "")); got != tc.want {
			t.Errorf("%v: got %d, want %d", tc.metadata, got, tc.want)
		}
	}
	if got := format.MtimeText(1e9 + 2); got != "1970-01-01T00:00:01.000000002Z" {
		t.Errorf("got %s", got)
	}
}

func TestSymlink(t *testing.T) {
	tooLong := strings.Repeat("x", format.MaxTarget+1)
	for title, tc := range map[string]struct {
		object *bucket.Object
		target string
		ok     bool
	}{
		"file":             {object(nil, "a"), "", false},
		"legacy":           {object(metadata{target: "a"}, ""), "a", true},
		"standard":         {object(metadata{target: "a", isSymlink: "true"}, "a"), "a", true},
		"body alone":       {object(metadata{isSymlink: "true"}, "a"), "", true},
		"the body wins":    {object(metadata{target: "a", isSymlink: "true"}, "b"), "", true},
		"marked false":     {object(metadata{isSymlink: "false"}, "a"), "", false},
		"no target":        {object(metadata{target: "", isSymlink: "true"}, ""), "", false},
		"long body":        {object(metadata{isSymlink: "true"}, tooLong), "", false},
		"long target":      {object(metadata{target: tooLong}, ""), "", false},
		"legacy, with NUL": {object(metadata{target: "a\x00"}, ""), "", false},
	} {
		if got, ok := format.Symlink(tc.object); got != tc.target || ok != tc.ok {
			t.Errorf("%s: got %q, %v", title, got, ok)
		}
	}
}

func TestNewSymlink(t *testing.T) {
	if m, body := format.NewSymlink("a", true); body != "a" || !maps.Equal(m, metadata{target: "a", isSymlink: "true"}) {
		t.Errorf("standard: got %v, %q", m, body)
	}
	if m, body := format.NewSymlink("a", false); body != "" || !maps.Equal(m, metadata{target: "a"}) {
		t.Errorf("legacy: got %v, %q", m, body)
	}
}

func TestOwner(t *testing.T) {
	for _, tc := range []struct {
		read    metadata
		want    format.Owner
		written metadata
	}{
		{nil, format.NoOwner, nil},
		{metadata{mode: "4755", uid: "0", gid: "20"}, format.Owner{Mode: 0o755, GID: 20}, metadata{mode: "755", uid: "0", gid: "20"}},
		{metadata{mode: "0"}, format.Owner{UID: -1, GID: -1}, metadata{mode: "000"}},
		{metadata{mode: "9", uid: "-2", gid: "4294967295"}, format.NoOwner, nil},
	} {
		got, written := format.ParseOwner(tc.read), metadata{}
		if got.AddTo(written); got != tc.want || !maps.Equal(written, tc.written) {
			t.Errorf("%v reads as %+v and is written as %v", tc.read, got, written)
		}
	}
}

func TestXattrs(t *testing.T) {
	all := metadata{mtime: "1", uid: "2", "": "3", "a\x00": "4", "colour": "red"}
	if got := format.Xattrs(all); !maps.Equal(got, metadata{"colour": "red"}) || len(all) != 5 {
		t.Errorf("got %q, leaving %q", got, all)
	}
	if got := format.Xattrs(metadata{mtime: "1"}); got != nil {
		t.Errorf("got %q, want nil", got)
	}
}

func FuzzMtime(f *testing.F) {
	f.Add("2024-02-29T12:00:00.5-07:00", "")
	f.Add("0000-01-01T00:00:00Z", "1")
	f.Add("", "-549755813888")
	f.Fuzz(func(t *testing.T, text, seconds string) {
		first := format.Mtime(object(metadata{mtime: text, unixMtime: seconds}, ""))
		if again := format.Mtime(object(metadata{mtime: format.MtimeText(first)}, "")); again != first {
			t.Errorf("%d reads back as %d", first, again)
		}
	})
}

func FuzzOwner(f *testing.F) {
	f.Add("644", "1000", "1000")
	f.Add("37777777776", "4294967294", "4294967296")
	f.Add("-1", "+1", "0x1")
	f.Fuzz(func(t *testing.T, m, u, g string) {
		o, written := format.ParseOwner(metadata{mode: m, uid: u, gid: g}), metadata{}
		if o.Mode > 0o777 || min(o.Mode, o.UID, o.GID) < -1 || max(o.UID, o.GID) >= math.MaxUint32 {
			t.Errorf("got %+v", o)
		}
		if o.AddTo(written); format.ParseOwner(written) != o || format.Xattrs(written) != nil {
			t.Errorf("%+v is written as %v", o, written)
		}
	})
}

func FuzzSymlink(f *testing.F) {
	f.Add("a", "true", "a")
	f.Add("a", "true", "b")
	f.Add("../a\x00", "", "")
	f.Fuzz(func(t *testing.T, legacy, mark, body string) {
		got, ok := format.Symlink(object(metadata{target: legacy, isSymlink: mark}, body))
		if len(got) > format.MaxTarget || !ok && got != "" || ok && got == "" && body == "" {
			t.Errorf("got %q, %v", got, ok)
		}
		if got == "" || strings.ContainsRune(got, 0) {
			return
		}
		for _, standard := range []bool{false, true} {
			if again, ok := format.Symlink(object(format.NewSymlink(got, standard))); !ok || again != got {
				t.Errorf("%q reads back as %q, %v", got, again, ok)
			}
		}
	})
}
