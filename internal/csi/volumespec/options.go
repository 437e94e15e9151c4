package volumespec

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/bucket"
)

// allowedFlags name no file, host or credential, and change nothing for other volumes.
var allowedFlags = strings.Fields(`
	profile disable-autoconfig machine-type app-name billing-project anonymous-access notifications notifications-fallback-ttl-secs
	only-dir uid gid file-mode dir-mode implicit-dirs enable-hns enable-empty-managed-folders enable-standard-symlinks rename-dir-limit
	enable-unsupported-path-support strong-consistency-on-open posix-metadata enable-xattrs
	file-cache-cache-file-for-range-read file-cache-include-regex file-cache-exclude-regex file-cache-prefetch file-cache-load-at-open
	file-cache-stop-load-at-close file-cache-enable-parallel-downloads file-cache-parallel-downloads-per-file
	file-cache-max-parallel-downloads file-cache-download-chunk-size-mb
	metadata-cache-ttl-secs metadata-cache-negative-ttl-secs stat-cache-max-size-mb type-cache-max-size-mb enable-metadata-prefetch
	metadata-prefetch-entries-limit metadata-prefetch-max-workers experimental-metadata-prefetch-on-mount enable-nonexistent-type-cache
	stat-cache-ttl type-cache-ttl stat-cache-capacity
	kernel-read-path writable-passthrough-min-size-mb kernel-list-cache-ttl-secs disable-parallel-dirops experimental-o-direct
	max-background congestion-threshold max-read-ahead-kb
	enable-streaming-writes create-empty-file enable-rapid-appends finalize-file-for-rapid write-parallel-uploads write-commit-interval write-back
	client-protocol grpc-path-strategy experimental-grpc-conn-pool-size http-client-timeout max-conns-per-host max-idle-conns-per-host
	limit-bytes-per-sec limit-ops-per-sec retry-deadline max-retry-attempts max-retry-sleep retry-multiplier enable-read-stall-retry
	read-stall-min-req-timeout chunk-retry-deadline-secs chunk-transfer-timeout-secs
	s3-region s3-requester-pays s3-sse s3-sse-kms-key-id s3-list-metadata s3-unconditional-writes
	log-severity debug_fuse debug_gcs debug_mutex price-class-a price-class-b`)

// ignoredFlags are the driver's to set, and a volume is as safe without them. GKE drops those of the first three lines too.
// kubelet repeats a mount that fails.
var ignoredFlags = strings.Fields(`
	cache-dir temp-dir config-file foreground prometheus-port kernel-params-file
	key-file token-url reuse-token-from-url
	log-file log-format log-rotate-max-file-size-mb log-rotate-backup-file-count log-rotate-compress
	supervise enable-mount-retries mount-id experimental-local-socket-address
	cloud-metrics-export-interval-secs stackdriver-export-interval experimental-enable-grpc-metrics
	experimental-enable-otel-metrics experimental-otel-metrics-endpoint experimental-otel-metrics-project-id
	experimental-enable-otel-logging experimental-otel-logging-endpoint experimental-otel-logging-project-id
	trace-sampling-ratio trace-exporters trace-project-id`)

// sidecarOptions are read by GKE's driver, and are not gcsfuse's.
var sidecarOptions = []string{"node_fuse_max_request_limit_kb", "experimental-local-file-cache"}

var (
	kernelWords  = []string{"ro", "rw", "exec", "noexec", "atime", "noatime", "sync", "async", "dirsync"}
	ignoredWords = []string{"allow_other", "default_permissions", "nodev", "nosuid"} // every volume has them
)

var errNotAllowed = errors.New("it is not allowed in a volume, since it could reach the node's files, credentials or network, or other volumes")

func (b *builder) addOptions(list string) error {
	for word := range strings.SplitSeq(list, ",") {
		word = strings.TrimSpace(word)
		if word == "" {
			continue
		}
		if len(word) > maxOptionBytes {
			return fmt.Errorf("the mount option %.100q is longer than %d bytes", word, maxOptionBytes)
		}
		name, value := splitOption(word)
		err := b.addOption(name, value)
		if err != nil {
			return fmt.Errorf("the mount option %.100q: %w", name, err)
		}
	}
	return nil
}

// splitOption takes NAME, NAME=VALUE, and a path in the config file, such as file-cache:max-size-mb:-1.
func splitOption(word string) (name, value string) {
	word = strings.TrimPrefix(word, "--")
	end := strings.IndexAny(word, "=:")
	switch {
	case end < 0 && slices.Contains(slices.Concat(kernelWords, ignoredWords), word):
		return "o", word
	case end < 0:
		return word, "true"
	case word[end] == '=':
		return word[:end], word[end+1:]
	}
	parts := strings.Split(word, ":")
	for i := 1; i < len(parts); i++ {
		key := strings.Join(parts[:i], ".")
		if _, _, found := config.FlagOf(key); found {
			return key, strings.Join(parts[i:], ":")
		}
	}
	return strings.Join(parts[:len(parts)-1], ":"), ""
}

// addOption takes the name of a flag or a dotted key.
func (b *builder) addOption(name, value string) error {
	if name == "read_ahead_kb" {
		name = "max-read-ahead-kb"
	}
	b.options++
	flag, inert, found := config.FlagOf(name)
	switch {
	case b.options > maxSettings, len(value) > maxOptionBytes:
		return fmt.Errorf("a volume may have at most %d options, of %d bytes each", maxSettings, maxOptionBytes)
	case slices.Contains(ignoredFlags, flag), slices.Contains(sidecarOptions, name):
		b.warn("the mount option %q is ignored, since only the driver sets it", name)
		return nil
	case !found:
		return errors.New("it is unknown; docs/configuration.md lists them")
	case flag == "o":
		return b.addKernelWord(value)
	case flag == "fleet-cache":
		return b.useFleet(value)
	case flag == "file-cache-max-size-mb":
		return b.useCache(value)
	case flag == "snapshot", flag == "file-cache-prefetch-list":
		if u, _ := config.ParseObjectURL(value); !config.IsURL(value) || bucket.IsS3(u.Bucket) != bucket.IsS3(b.Bucket) {
			return errors.New("it must be a gs:// URL, or for a volume on S3 an s3:// URL, since a volume cannot use the node's files or credentials")
		}
	case !inert && !slices.Contains(allowedFlags, flag):
		return errNotAllowed
	}
	return b.addFlag(flag, value)
}

func (b *builder) addKernelWord(word string) error {
	switch {
	case slices.Contains(ignoredWords, word):
		return nil
	case !slices.Contains(kernelWords, word):
		b.warn("the mount option o=%.100q is ignored, since it is not one of %s", word, strings.Join(kernelWords, ", "))
		return nil
	}
	return b.addFlag("o", word)
}

// useCache heeds only a size of 0, since the node's cache has one limit for all.
func (b *builder) useCache(size string) error {
	cfg, err := load([]string{"--file-cache-max-size-mb=" + size})
	if err == nil {
		b.noCache = cfg.FileCache.MaxSize == 0
	}
	return err
}
