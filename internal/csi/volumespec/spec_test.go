package volumespec

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/config"
)

var node = Node{CacheFlags: []string{"--cache-dir=/cache", "--file-cache-max-size-mb=100"}, Fleet: "https://fleet:8443", MaxMetadataMB: 64}

func parse(t *testing.T, r Request) (*Spec, *config.Config) {
	t.Helper()
	spec, err := Parse(r, node)
	if err != nil {
		t.Fatal(err)
	}
	cfg, err := load(spec.Flags)
	if err != nil {
		t.Fatal(err)
	}
	return spec, cfg
}

func TestManifestFromGKE(t *testing.T) {
	spec, cfg := parse(t, Request{
		VolumeID: "my-bucket:second", Group: "2000", ReadOnly: true,
		MountFlags: []string{"implicit-dirs, only-dir=a:b", "metadata-cache:negative-ttl-secs:0", "file-cache:max-size-mb:-1,read_ahead_kb=2048", "dir-mode=750,o=noexec,rw"},
		Attributes: map[string]string{
			"fileCacheCapacity": "500Gi", "metadataStatCacheCapacity": "-1Mi", "metadataTypeCacheCapacity": "1500Ki", "metadataCacheTTLSeconds": "-5",
			"fileCacheForRangeRead": "True", "gcsfuseMetadataPrefetchOnMount": "true", "skipCSIBucketAccessCheck": "true", PodKey: "pod",
			"mountOptions": "read:enable-buffered-read:true,\n gcs-retries:max-retry-sleep:2s", "fleetCache": "true", "pin": "/a, b/", "warm": "c,d\r\n e\r\n",
		},
	})
	fs, meta := cfg.FileSystem, cfg.Metadata
	for what, right := range map[string]bool{
		"bucket":   spec.Bucket == "my-bucket" && fs.OnlyDir == "a:b/",
		"fsGroup":  fs.GID == 2000 && fs.FileMode == 0o664 && fs.DirMode == 0o750,
		"kernel":   cfg.Mount.ReadOnly && slices.Equal(cfg.Mount.Options, []string{"noexec"}) && cfg.Mount.MaxReadAhead == 2*mib,
		"cache":    cfg.FileCache.Dir == "/cache" && cfg.FileCache.MaxSize == 100*mib && cfg.FileCache.CacheForRangeRead,
		"metadata": meta.StatCacheSize == 64*mib && meta.TypeCacheSize == 2*mib && meta.TTL == config.Forever && meta.NegativeTTL == 0,
		"others":   cfg.Retry.MaxSleep == 2*time.Second && meta.PrefetchOnMount == config.MountPrefetchAsync && slices.Equal(cfg.Fleet.URLs, []string{node.Fleet}),
		"paths":    slices.Equal(spec.Pin, []string{"a", "b"}) && slices.Equal(spec.Warm, []string{"c,d", "e"}),
	} {
		if !right {
			t.Errorf("%s is wrong in %+v", what, spec)
		}
	}
	_, cfg = parse(t, Request{VolumeID: "_", Attributes: map[string]string{"fileCacheCapacity": "0"}})
	if cfg.FileCache.Dir != "" {
		t.Error("a capacity of 0 left the cache on")
	}
}

func TestRefusalsNameTheirCause(t *testing.T) {
	for _, c := range [][3]string{
		{"bucketname", "b", "did you mean bucketName"},
		{"bucketName", "--help", "bucketName"},
		{"bucketName", "", "bucketName"},
		{"fileCacheCapacity", "lots", "fileCacheCapacity"},
		{"disableMetrics", "perhaps", "disableMetrics"},
		{"snapshot", "/etc/shadow", "gs://"},
		{"fleetCache", "https://mine", "fleetCache"},
		{"warm", "../other", "warm"},
		{"mountOptions", "uid=me", "uid"},
		{"mountOptions", "no-such-thing", "no-such-thing"},
		{"mountOptions", "logging:file-path:/etc/passwd", "logging.file-path"},
		{"mountOptions", "gcs-connection:custom-endpoint:http://mine:80", "custom-endpoint"},
		{"mountOptions", "--token-url=http://169.254.169.254", "token-url"},
		{"mountOptions", "file-cache-prefetch-list=/etc/shadow", "gs://"},
		{"mountOptions", "fleet-cache=https://mine", "fleet-cache"},
		{"mountOptions", "o=suid", "suid"},
		{"mountOptions", "file-system:fuse-options:dev", "dev"},
	} {
		_, err := Parse(Request{VolumeID: "csi-1", Attributes: map[string]string{ephemeralKey: "true", "bucketName": "b", c[0]: c[1]}}, node)
		if err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%s: %q gave %v, without %q", c[0], c[1], err, c[2])
		}
	}
}

// A new option is refused until it is listed, and no listed one may take a path, a URL or a host.
func TestAllowedOptionsNameNothingOnTheNode(t *testing.T) {
	flags := config.NewFlags().Set()
	for _, name := range allowedFlags {
		flag := flags.Lookup(name)
		if flag == nil || slices.Contains([]string{"path", "URL", "host", "list"}, flag.Value.Type()) {
			t.Errorf("%s is allowed, and is %+v", name, flag)
		}
	}
	for _, name := range []string{"tenant", "config-file", "cache-dir", "temp-dir", "key-file", "offline", "buffer-memory-mb", "file-cache-eviction", "prometheus-port"} {
		_, err := Parse(Request{VolumeID: "b", MountFlags: []string{name + "=1"}}, node)
		if err == nil || !strings.Contains(err.Error(), errNotAllowed.Error()) {
			t.Errorf("%s gave %v", name, err)
		}
	}
}
