package config

import (
	"fmt"
	"log/slog"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
)

func TestFileVariants(t *testing.T) {
	clean := readText(t, "testdata/sample.yaml")
	edit := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(clean) }
	utf16 := func(order unicode.Endianness) string {
		s, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(edit("\n", "\r\n"))
		if err != nil {
			t.Fatal(err)
		}
		return s
	}
	for name, content := range map[string]string{
		"clean":          clean,
		"CRLF":           edit("\n", "\r\n"),
		"UTF-8 mark":     "\ufeff" + clean,
		"UTF-16LE":       utf16(unicode.LittleEndian),
		"UTF-16BE":       utf16(unicode.BigEndian),
		"blank lines":    edit("\n", "  \n\n"),
		"markers":        "---\n" + clean + "---\n# end\n",
		"empty sections": clean + "write:\nmetrics: {}\n",
		"nulls":          clean + "profile:\nforeground: ~\nenable-hns: null\n",
		"quoted":         edit("2048", `"2048"`, "true", `'true'`, "-1", `"-1"`, "640", `"640"`),
		"yes and no":     edit("true", "Yes", "false", "off"),
		"letter case":    edit("file-cache", "File-Cache", "ttl-secs", "TTL-SECS", "epoch", "Epoch", "warning", "WARNING"),
		"dotted":         edit("metadata-cache:\n  ", "metadata-cache.", "read-stall:\n    ", "read-stall."),
		"mode 0640":      edit("640", "0640"),
		"mode 0o640":     edit("640", "0o640"),
		"list as text":   edit("\n    - ro\n    - noatime", " ro, noatime"),
		"block scalar":   edit(" trainer", " |\n  trainer"),
		"alias":          edit("true", "&on true") + "enable-hns: *on\n",
		"merge":          edit("  eviction: epoch", "  <<: [{eviction: epoch, max-size-mb: 1}, {eviction: lru}]"),
	} {
		t.Run(name, func(t *testing.T) {
			wantConfig(t, mustLoad(t, fileFlag(t, content)), func(c *Config) {
				c.Connection.AppName, c.Metadata.NegativeTTL = "trainer", 5*time.Second
				c.FileSystem.OnlyDir, c.FileSystem.ImplicitDirs, c.FileSystem.FileMode = "données/train/", false, 0o640
				c.FileCache.Dir, c.FileCache.MaxSize, c.FileCache.CacheForRangeRead = "/var/cache/cistern", 2048*mib, true
				c.FileCache.Exclude, c.FileCache.Eviction = regexp.MustCompile(`\.tmp$`), EvictionEpoch
				c.Metadata.TTL = Forever
				c.Mount.ReadOnly, c.Mount.Options = true, []string{"noatime"}
				c.Retry.Multiplier, c.Retry.ReadStall = 1.5, 2*time.Second
				c.Log.Level = slog.LevelWarn
			})
		})
	}
}

func TestEmptyFiles(t *testing.T) {
	for _, content := range []string{"", "\ufeff", "\r\n", "# nothing\n", "---\n", "{}"} {
		wantConfig(t, mustLoad(t, fileFlag(t, content)), func(*Config) {})
	}
}

// mergeBomb returns a section that merges 10^levels empty mappings.
func mergeBomb(levels int) string {
	s := "write:\n  <<:\n  - &a0 {}\n"
	for i := range levels {
		s += fmt.Sprintf("  - &a%d {<<: [%s]}\n", i+1, strings.Repeat(fmt.Sprintf("*a%d,", i), 10))
	}
	return s
}

func TestBadFiles(t *testing.T) {
	for _, tt := range []struct{ content, want string }{
		{"file-cache:\n  max-size-bm: 5", `c.yaml: line 2: unknown key "file-cache.max-size-bm"; did you mean file-cache.max-size-mb?`},
		{"file_cache:\n  max-size-mb: 5", "did you mean file-cache?"},
		{"file-cache:\nmax-size-mb: 5", "line 2: unknown key \"max-size-mb\"; max-size-mb belongs under file-cache"},
		{"file-cache:\n  ttl-secs: 5", "belongs under metadata-cache"},
		{"file-cache:\n  cache-dir: /c", "belongs at the top level"},
		{"log-file: /l", "did you mean logging.file-path?"},
		{"zzzzzz:", "remove it"},
		{"? " + strings.Repeat("k", 500_000) + "\n: 1", "unknown key"},
		{"only-dir: a\n\nOnly-Dir: b", `line 3: "only-dir" is already set on line 1`},
		{"write:\nwrite:", "already set on line 1"},
		{"logging.format: text\nlogging:\n  format: json", `line 3: "logging.format" is already set on line 1`},
		{"\nforeground: 2", `line 2: foreground cannot be "2": use true or false`},
		{"file-cache:\n  max-size-mb: -2", "line 2: file-cache.max-size-mb cannot be"},
		{"file-cache:\n  include-regex: \"(\\n\"", "line 2: file-cache.include-regex cannot be"},
		{"cache-dir: [a]", "takes a single value"},
		{"file-system:\n  fuse-options: [[ro]]", "takes a list of words"},
		{"file-cache: true", "file-cache is a section"},
		{"cache-dir:/c", "a space after the colon"},
		{"dummy-io:\n  enable: true", "line 2: dummy-io.enable is not supported"},
		{"file-cache:\n\tmax-size-mb: 5", "line 2"},
		{"only-dir: caf\xe9\n", "UTF-8"},
		{"only-dir: a\n---\nonly-dir: b", "line 2: a second YAML document"},
		{strings.Repeat("#", maxFileSize+1), "larger than 1 MiB"},
		{mergeBomb(20), "too many values"},
		{"write: &a {<<: *a}", "too many values"},
		{"file-system.fuse-options: [&a " + strings.Repeat("x", 500_000) + strings.Repeat(", *a", 1000) + "]", "too many values"},
	} {
		t.Run(tt.want, func(t *testing.T) {
			_, _, err := loadArgs(fileFlag(t, tt.content))
			wantError(t, err, tt.want)
		})
	}
}

func TestFlagDoesNotHideBadFile(t *testing.T) {
	_, _, err := loadArgs(fileFlag(t, "foreground: maybe"), "--foreground")
	wantError(t, err, "line 1")
}

func FuzzYAML(f *testing.F) {
	for _, seed := range []string{readText(f, "testdata/sample.yaml"), mergeBomb(2), "write: &a {<<: *a}", "a\n---\nb", "\xff\xfea\x00", "file-system.fuse-options: ['\"ro']"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		settings, err := parseYAML("c.yaml", data)
		if err == nil {
			_, _, err = load(settings, Source{})
		}
		if err != nil && (!strings.HasPrefix(err.Error(), "c.yaml: ") || strings.Contains(err.Error(), "\n")) {
			t.Errorf("error is not one line that names the file: %q", err)
		}
	})
}
