package config

import (
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/kernel/readpath"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

// loadArgs does what the command does with its arguments.
func loadArgs(args ...string) (*Config, []string, error) {
	f := NewFlags()
	if err := f.Set().Parse(NormalizeArgs(args)); err != nil {
		return nil, nil, FlagError(err, f.Set())
	}
	return f.Load()
}

func mustLoad(t *testing.T, args ...string) *Config {
	t.Helper()
	c, warnings, err := loadArgs(args...)
	if err != nil || len(warnings) > 1 || len(warnings) == 1 && !strings.Contains(warnings[0], "without a cache directory") {
		t.Fatalf("%q: error %v, warnings %q", args, err, warnings)
	}
	return c
}

// fileFlag writes a config file and returns the flag that names it.
func fileFlag(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "c.yaml")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return "--config-file=" + path
}

// wantConfig checks that got differs from the default by change and no more.
func wantConfig(t *testing.T, got *Config, change func(*Config)) {
	t.Helper()
	want := Default()
	change(want)
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) || strings.Contains(err.Error(), "\n") || len(err.Error()) > 600 {
		t.Errorf("got error %.700v, want one short line with %q", err, part)
	}
}

func TestDefault(t *testing.T) {
	t.Setenv("TMPDIR", "/scratch")
	want := &Config{
		Auth:       Auth{ReuseToken: true},
		Connection: Connection{Protocol: HTTP1, GRPCConns: 4, MaxIdleConns: 256},
		S3:         S3{Addressing: "auto"},
		Retry: Retry{
			Deadline: time.Minute, MaxSleep: 30 * time.Second, Multiplier: 2,
			ReadStall: 3 * time.Second, WriteDeadline: 2 * time.Minute, WriteStall: 10 * time.Second,
		},
		Mount: Mount{ReadPath: readpath.Auto, WritablePassthroughFrom: 64 * mib},
		FileSystem: FileSystem{
			UID: uint32(os.Getuid()), GID: uint32(os.Getgid()), FileMode: 0o644, DirMode: 0o755,
			ImplicitDirs: true, HNS: true, StandardSymlinks: true, RemoveHidden: true, RenameDirLimit: 200000,
		},
		Metadata: Metadata{
			TTL: time.Minute, StatCacheSize: 32 * mib, TypeCacheSize: 4 * mib,
			Prefetch: true, PrefetchEntries: 5000, PrefetchWorkers: 32, PrefetchOnMount: MountPrefetchDisabled,
		},
		FileCache: FileCache{
			MaxSize: Unlimited, MaxPinned: Unlimited, Eviction: EvictionLRU, Prefetch: PrefetchSiblings, LoadAtOpen: LoadAtOpenAuto,
			ParallelDownloads: true, MaxDownloads: defaultMaxDownloads(), ChunkSize: 32 * mib,
		},
		RightsTTL: time.Hour,
		Write:     Write{Streaming: true, RapidAppends: true, TempDir: "/scratch", SpoolSize: Unlimited, ParallelUploads: -1},
		Log:       logging.Options{Format: "json", MaxSizeMB: 512, Backups: 10, Compress: true},
		Metrics:   Metrics{PriceClassA: 0.005, PriceClassB: 0.0004},
		Export: Export{
			GRPCMetrics: true, MonitoringEndpoint: "monitoring.googleapis.com", TraceExporters: []string{"gcpexporter"}, LogsEndpoint: "telemetry.googleapis.com",
		},
		Notifications: Notifications{FallbackTTL: 5 * time.Second},
	}
	if got := Default(); !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func profileBase(c *Config) {
	c.Metadata.TTL, c.Metadata.NegativeTTL, c.Metadata.StatCacheSize = Forever, 0, Unlimited
}

func TestFlagsResolve(t *testing.T) {
	t.Setenv("HOME", "/home/ann")
	t.Chdir("/")
	for args, change := range map[string]func(*Config){
		"--cache-dir ~/c --key-file k/../key.json":  func(c *Config) { c.FileCache.Dir, c.Auth.KeyFile = "/home/ann/c", "/key.json" },
		"--cache-dir=/c --file-cache-max-size-mb=0": func(c *Config) { c.FileCache.MaxSize = 0 },
		"--file-cache-max-size-mb=1e3":              func(c *Config) { c.FileCache.MaxSize = 1000 * mib },
		"--stat-cache-max-size-mb=17592186044415":   func(c *Config) { c.Metadata.StatCacheSize = Unlimited },
		"-metadata-cache-ttl-secs -1":               func(c *Config) { c.Metadata.TTL = Forever },
		"--kernel-list-cache-ttl-secs=9223372036":   func(c *Config) { c.Mount.ListCacheTTL = Forever },
		"--only-dir=/a//./b/":                       func(c *Config) { c.FileSystem.OnlyDir = "a/b/" },
		"--only-dir=/":                              func(*Config) {},
		"--uid=7 --gid=8 --dir-mode=700":            func(c *Config) { c.FileSystem.UID, c.FileSystem.GID, c.FileSystem.DirMode = 7, 8, 0o700 },
		"--client-protocol=GRPC":                    func(c *Config) { c.Connection.Protocol = GRPC },
		"--grpc-path-strategy=direct-path-only":     func(c *Config) { c.Connection.DirectPathOnly = true },
		"--stackdriver-export-interval=1m":          func(c *Config) { c.Export.MetricsInterval = time.Minute },
		"--machine-type=A3-highgpu-8g --metadata-cache-negative-ttl-secs=5": func(c *Config) {
			c.Metadata.TTL, c.Metadata.NegativeTTL, c.Metadata.StatCacheSize = Forever, 5*time.Second, 1024*mib
		},
		"--client-protocol=HTTP2":                     func(c *Config) { c.Connection.Protocol = HTTP2 },
		"--custom-endpoint=127.0.0.1:9":               func(c *Config) { c.Connection.Endpoint = "127.0.0.1:9" },
		"--token-url=unix:///run/token.sock":          func(c *Config) { c.Auth.TokenURL = "unix:///run/token.sock" },
		"--prometheus-address=[::1]":                  func(c *Config) { c.Metrics.Address = "::1" },
		"--limit-ops-per-sec=2.5":                     func(c *Config) { c.Connection.OpsPerSec = 2.5 },
		"--max-read-ahead-kb=4 --buffer-memory-mb=16": func(c *Config) { c.Mount.MaxReadAhead, c.BufferMemory = 4096, 16*mib },
		"--enable-read-stall-retry=false":             func(c *Config) { c.Retry.ReadStall = 0 },
		"--debug_gcs --log-severity=error":            func(c *Config) { c.Log.Level = -8 },
		"--log-severity=off --log-severity=WARNING":   func(c *Config) { c.Log.Level = slog.LevelWarn },
		"--file-cache-include-regex=a.b":              func(c *Config) { c.FileCache.Include = regexp.MustCompile("a.b") },
		"--file-cache-max-parallel-downloads=-1":      func(c *Config) { c.FileCache.MaxDownloads = Unlimited },
		"--file-cache-enable-parallel-downloads=false --file-cache-max-parallel-downloads=0": func(c *Config) {
			c.FileCache.ParallelDownloads, c.FileCache.DownloadsPerFile = false, 1
		},

		"-o ro,rw": func(*Config) {},
		"-oro --o allow_other,_netdev -o=noexec,max_read=4096": func(c *Config) {
			c.Mount.ReadOnly, c.Mount.AllowOther, c.Mount.Options = true, true, []string{"noexec", "max_read=4096"}
			c.Metadata.NegativeTTL = 5 * time.Second
		},
		"-o ro --strong-consistency-on-open --metadata-cache-negative-ttl-secs=-1": func(c *Config) {
			c.Mount.ReadOnly, c.FileSystem.StrongConsistency = true, true
		},

		"--stat-cache-ttl=1500ms --type-cache-ttl=1h":                          func(c *Config) { c.Metadata.TTL = 2 * time.Second },
		"--stat-cache-ttl=1h":                                                  func(*Config) {},
		"--stat-cache-ttl=1s --metadata-cache-ttl-secs=9":                      func(c *Config) { c.Metadata.TTL = 9 * time.Second },
		"--stat-cache-capacity=20460":                                          func(c *Config) { c.Metadata.StatCacheSize = 34 * mib },
		"--stat-cache-capacity=9223372036854775807":                            func(c *Config) { c.Metadata.StatCacheSize = Unlimited },
		"--stat-cache-capacity=5 --stat-cache-max-size-mb=32":                  func(*Config) {},
		"--enable-nonexistent-type-cache":                                      func(c *Config) { c.Metadata.NegativeTTL = time.Minute },
		"--enable-nonexistent-type-cache --metadata-cache-negative-ttl-secs=5": func(c *Config) { c.Metadata.NegativeTTL = 5 * time.Second },
		"--profile=aiml-checkpointing": func(c *Config) {
			c.Metadata.TTL, c.Metadata.StatCacheSize, c.FileCache.CacheForRangeRead = 0, Unlimited, true
		},

		"--profile=aiml-training": func(c *Config) { profileBase(c); c.FileCache.Prefetch = PrefetchDataset },
		"--profile=aiml-serving": func(c *Config) {
			profileBase(c)
			c.FileCache.CacheForRangeRead, c.Mount.ListCacheTTL, c.FileCache.LoadAtOpen = true, Forever, LoadAtOpenAlways
		},
		"--profile=aiml-checkpointing --type-cache-ttl=3s": func(c *Config) {
			profileBase(c)
			c.FileCache.CacheForRangeRead, c.Metadata.TTL = true, 3*time.Second
		},
	} {
		t.Run(args, func(t *testing.T) { wantConfig(t, mustLoad(t, strings.Fields(args)...), change) })
	}
}

func TestPrecedence(t *testing.T) {
	file := fileFlag(t, `
profile: aiml-training
metadata-cache: {ttl-secs: 7, negative-ttl-secs: 8}
file-system: {fuse-options: [ro]}
`)
	wantConfig(t, mustLoad(t, "--metadata-cache-ttl-secs=60", "-o", "allow_other", file), func(c *Config) {
		c.Metadata.NegativeTTL, c.Metadata.StatCacheSize = 8*time.Second, Unlimited
		c.FileCache.Prefetch, c.Mount.AllowOther = PrefetchDataset, true
	})
}

func TestBadFlags(t *testing.T) {
	for args, want := range map[string]string{
		"--cahce-dir=x":                    "did you mean --cache-dir?",
		"-implict-dirs":                    "did you mean --implicit-dirs?",
		"-onl-dir x":                       "did you mean --only-dir?",
		"--implicit_dirs":                  "did you mean --implicit-dirs?",
		"--negative-ttl-secs=1":            "did you mean --metadata-cache-negative-ttl-secs?",
		"--zzzzzz":                         "see --help",
		"--cache-dir":                      "needs an argument",
		"--foreground=maybe":               `--foreground cannot be "maybe": use true or false`,
		"--metadata-cache-ttl-secs=-2":     "a whole number, -1 or more",
		"--metadata-cache-ttl-secs=1.5":    "a whole number",
		"--file-cache-max-size-mb=10G":     "a whole number",
		"--uid=4294967295":                 "from -1 to 4294967294",
		"--prometheus-port=65536":          "from 0 to 65535",
		"--prometheus-address=localhost:9": "without a port",
		"--write-parallel-uploads=257":     "from -1 to 256",
		"--buffer-memory-mb=15":            "use 0, or 16 or more",
		"--write-commit-interval=10ms":     "use 0, or 1s or more",
		"--retry-deadline=0":               "above zero",
		"--max-retry-sleep=30":             "with its unit",
		"--retry-multiplier=0.5":           "1 or more",
		"--limit-ops-per-sec=NaN":          "use a number",
		"--file-mode=1644":                 "octal",
		"--file-mode=648":                  "octal",
		"--only-dir=a/../b":                `without ".."`,
		"--only-dir=gs://b/d":              "without gs://",
		"--file-cache-exclude-regex=*.tmp": "regular expression",
		"--profile=training":               "use aiml-training, aiml-serving or aiml-checkpointing",
		"--custom-endpoint=ftp://x":        "http://",
		"--token-url=token":                "http://",
		"--read-block-size-mb=big":         "a whole number",
		"--client-protocol=httpmtls":       "client certificates",
		"--enable-dummy-io":                "--enable-dummy-io is not supported",
		"-o allow_others":                  "did you mean allow_other?",
		"-o max_read":                      "did you mean max_read=VALUE?",
		"-o ro,implict_dirs":               "did you mean --implicit-dirs (implicit_dirs in fstab)?",
		"-o zzzzzz":                        "remove it",
		"--config-file=/no/such.yaml":      "/no/such.yaml: no such file",
		"--config-file=/":                  "is a directory",

		"--trace-sampling-ratio=2":                             "from 0 to 1",
		"--cache-dir=/c --file-cache-max-parallel-downloads=0": "use 1 or more",
	} {
		t.Run(args, func(t *testing.T) {
			_, _, err := loadArgs(strings.Fields(args)...)
			wantError(t, err, want)
		})
	}
}

func TestWarnings(t *testing.T) {
	for args, want := range map[string]string{
		"--enable-buffered-read --trace-sampling-ratio=0.0 --enable-dummy-io=false": "",
		"--wire-log=f --enable-cloud-profiler":                                      "support: --enable-cloud-profiler, --wire-log",
		"--machine-type=a3-highgpu-8g --disable-autoconfig":                         "",
		"--machine-type=n2-standard-4":                                              "",
		"--profile=aiml-serving --disable-autoconfig":                               "aiml-serving has no effect",
	} {
		c, warnings, err := loadArgs(strings.Fields(args)...)
		if err != nil || len(warnings) != min(len(want), 1) || !strings.Contains(strings.Join(warnings, ""), want) {
			t.Fatalf("%s: error %v, warnings %q, want %q", args, err, warnings, want)
		}
		wantConfig(t, c, func(*Config) {})
	}
}
