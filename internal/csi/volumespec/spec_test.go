package volumespec

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/app/config"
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

func TestWhatGKEToleratesOnlyWarns(t *testing.T) {
	plain, _ := parse(t, Request{VolumeID: "b"})
	for _, c := range [][3]string{
		{"fuseMemoryAllocatableFactor", "0.7", "fuseMemoryAllocatableFactor"},
		{"anywhereCacheZones", "*", "anywhereCacheZones"},
		{"filecachecapacity", "1Gi", "did you mean fileCacheCapacity"},
		{"mountOptions", "node_fuse_max_request_limit_kb=8192", "node_fuse_max_request_limit_kb"},
		{"mountOptions", "config-file=/config.yaml", "config-file"},
		{"mountOptions", "cache-dir:/elsewhere", "cache-dir"},
		{"mountOptions", "key-file=/key.json", "key-file"},
		{"mountOptions", "--token-url=http://mine", "token-url"},
		{"mountOptions", "logging:file-path:/log", "logging.file-path"},
		{"mountOptions", "o=suid", "suid"},
		{"mountOptions", "file-system:fuse-options:dev", "dev"},
	} {
		spec, _ := parse(t, Request{VolumeID: "b", Attributes: map[string]string{c[0]: c[1]}})
		if !slices.Equal(spec.Flags, plain.Flags) || len(spec.Warnings) != 1 || !strings.Contains(spec.Warnings[0], c[2]) {
			t.Errorf("%s: %q gave %+v", c[0], c[1], spec)
		}
	}
}

func TestOptionsStayWithinTheShareOfMemory(t *testing.T) {
	small := Node{MaxMetadataMB: 1024, MemoryMB: 512}
	spec, err := Parse(Request{VolumeID: "b", MountFlags: []string{
		"profile=aiml-training,type-cache-max-size-mb=-1,file-cache-max-parallel-downloads=-1,metadata-prefetch-max-workers=-1",
		"metadata-prefetch-entries-limit=-1,rename-dir-limit=2000000000,experimental-grpc-conn-pool-size=1024",
	}}, small)
	if err != nil {
		t.Fatal(err)
	}
	cfg, err := load(spec.Flags)
	if err != nil || cfg.Metadata.StatCacheSize != 64*mib || len(spec.Warnings) != len(small.ceilings(cfg)) {
		t.Fatalf("got %+v, %v", spec, err)
	}
	for _, c := range small.ceilings(cfg) {
		if c.asked != c.most {
			t.Errorf("%s is %d, not %d", c.flag, c.asked, c.most)
		}
	}
}

func TestRefusalsNameTheirCause(t *testing.T) {
	for _, c := range [][3]string{
		{"mountoptions", "only-dir=a", "did you mean mountOptions"},
		{"mountOptions", strings.Repeat("ro,", maxSettings+1), "at most"},
		{"mountOptions", "app-name=" + strings.Repeat("a", maxOptionBytes), "longer"},
		{"pin", strings.Repeat("a,", maxPaths+1), "at most"},
		{"bucketName", "--help", "bucketName"},
		{"bucketName", "", "bucketName"},
		{"fileCacheCapacity", "lots", "fileCacheCapacity"},
		{"disableMetrics", "perhaps", "disableMetrics"},
		{"snapshot", "/etc/shadow", "gs://"},
		{"fleetCache", "https://mine", "fleetCache"},
		{"warm", "../other", "warm"},
		{"mountOptions", "uid=me", "uid"},
		{"mountOptions", "no-such-thing", "no-such-thing"},
		{"mountOptions", "gcs-connection:custom-endpoint:http://mine:80", "custom-endpoint"},
		{"mountOptions", "file-cache-prefetch-list=/etc/shadow", "gs://"},
		{"mountOptions", "fleet-cache=https://mine", "fleet-cache"},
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
	for _, name := range ignoredFlags {
		if flags.Lookup(name) == nil {
			t.Errorf("%s is ignored, and is no option", name)
		}
	}
	for _, name := range strings.Fields(`tenant offline buffer-memory-mb file-cache-eviction custom-endpoint fleet-cache-ca-file fleet-cache-dns-server
		rights-ttl file-cache-max-pinned-mb min-free-percent write-spool-max-size-mb write.spool-max-size-mb`) {
		_, err := Parse(Request{VolumeID: "b", MountFlags: []string{name + "=1"}}, node)
		if err == nil || !strings.Contains(err.Error(), errNotAllowed.Error()) {
			t.Errorf("%s gave %v", name, err)
		}
	}
}
