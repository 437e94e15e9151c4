package s3

import (
	"maps"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/testing/s3test"
)

func TestPlaceholderHasOneVersionWhateverItsETag(t *testing.T) {
	if newObject("d/", "a", 0, time.Time{}, bucket.Attrs{}).VersionID != newObject("d/", "a-0", 0, time.Time{}, bucket.Attrs{}).VersionID {
		t.Error("the versions differ")
	}
}

func TestMetadataOutlivesTheServer(t *testing.T) {
	w := newWorld(t, s3test.Disguise{})
	want := map[string]string{
		format.KeyMtime: format.MtimeText(-1_500_000_001), format.KeyMode: "640", format.KeyUID: "7", format.KeyGID: "8",
		"plain": "text", "Upper Case": " spaces  kept ", "mode": "a user's", "é": "日本語\n", "encoded": "=?UTF-8?B?eA==?=",
	}
	written := w.put("f", "text", want)
	for how, o := range map[string]*bucket.Object{"written": written, "found": w.stat("f")} {
		w.want(maps.Equal(o.Metadata, want) && o.AttrsID == written.AttrsID, "%s as %q", how, o.Metadata)
	}
	w.opts.ListMetadata = true
	w.connect()
	w.want(maps.Equal(w.listed()["f"].Metadata, want), "listed as %q", w.listed()["f"].Metadata)
}

func TestOtherToolsMetadata(t *testing.T) {
	for _, c := range []struct{ name, header, value, key, want string }{
		{"f", "Mtime", "1700000000", format.KeyMtime, "2023-11-14T22:13:20Z"},
		{"f", "mtime", "1700000000.000000001", format.KeyMtime, "2023-11-14T22:13:20.000000001Z"},
		{"f", "mtime", "2023-11-14T23:13:20+01:00", format.KeyMtime, "2023-11-14T22:13:20Z"},
		{"f", "mtime", "yesterday", format.KeyMtime, ""},
		{"f", "mode", "33188", format.KeyMode, "644"},
		{"f", "mode", "100644", format.KeyMode, "644"},
		{"d/", "mode", "16877", format.KeyMode, "755"},
		{"d/", "mode", "40755", format.KeyMode, "755"},
		{"f", "mode", "41471", format.KeyIsSymlink, "true"},
		{"f", "mode", "33188", format.KeyIsSymlink, ""},
		{"f", "cistern-target", "elsewhere", format.KeyTarget, ""},
	} {
		if got := fromHeaders(c.name, map[string]string{c.header: c.value})[c.key]; got != c.want {
			t.Errorf("%+v gives %q", c, got)
		}
	}
}
