package config

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/cistern-fs/cistern/internal/observe/logging"
)

// statEntrySize is what gcsfuse allows for one entry when it turns a capacity
// into a size: 1,464 bytes for an object and 256 for an absent name.
const statEntrySize = 1720

// draft is a Config together with the options that only feed into others.
type draft struct {
	Config

	profile           string
	noProfile         bool
	mount             parsedMountOptions
	statTTL, typeTTL  time.Duration
	statEntries       int
	cacheAbsent       bool
	retryStalls       bool
	machineType       string
	pathStrategy      string
	oldExportInterval time.Duration

	debugFUSE, debugGCS, debugMutex bool
}

// resolve settles the fields that depend on more than one option.
func (l *loader) resolve() error {
	l.Mount.ReadOnly, l.Mount.AllowOther, l.Mount.Options = l.mount.readOnly, l.mount.allowOther, l.mount.rest
	if l.debugFUSE || l.debugGCS || l.debugMutex {
		l.Log.Level = logging.LevelTrace
	}
	if !l.retryStalls {
		l.Retry.ReadStall = 0
	}
	l.Connection.DirectPathOnly = l.pathStrategy == directPathOnly
	if l.Export.MetricsInterval == 0 {
		l.Export.MetricsInterval = l.oldExportInterval
	}
	l.resolveMetadata()
	if err := l.resolveFileCache(); err != nil {
		return err
	}
	l.resolveTempDir()
	l.resolveFleet()
	if err := l.resolveS3(); err != nil {
		return err
	}
	return l.resolveSnapshot()
}

// resolveSnapshot keeps everything for good, since nothing in a snapshot changes.
func (l *loader) resolveSnapshot() error {
	if s := l.given["offline"]; l.Offline && (l.Snapshot == "" || IsURL(l.Snapshot) || l.FileCache.Dir == "") {
		return fmt.Errorf("%s%s needs a --snapshot on this machine, and the --cache-dir that holds its files", s.place, s.name)
	}
	if s := l.given["tenant"]; l.Offline && l.Tenant != "" {
		return fmt.Errorf("%s%s needs the bucket to say what may be read, so it cannot be offline", s.place, s.name)
	}
	if s := l.given["rights-ttl"]; l.RightsTTL < time.Second {
		return fmt.Errorf("%s%s must be at least 1s", s.place, s.name)
	}
	if l.Snapshot != "" {
		l.Mount.ReadOnly, l.FileSystem.StrongConsistency = true, false
		l.Metadata.TTL, l.Metadata.NegativeTTL, l.Mount.ListCacheTTL = Forever, Forever, Forever
	}
	if l.Offline {
		l.FileCache.Prefetch, l.FileCache.PrefetchList, l.FileCache.LoadAtOpen = PrefetchOff, "", LoadAtOpenNever
	}
	return nil
}

// resolveMetadata applies the old options. The user gave them, so they beat a
// profile, though not their newer forms.
func (l *loader) resolveMetadata() {
	m := &l.Metadata
	if !l.has("metadata-cache-ttl-secs") && (l.has("stat-cache-ttl") || l.has("type-cache-ttl")) {
		m.TTL = roundUp(min(l.statTTL, l.typeTTL), time.Second)
	}
	if !l.has("stat-cache-max-size-mb") && l.has("stat-cache-capacity") {
		m.StatCacheSize = roundUp(min(int64(l.statEntries), Unlimited/statEntrySize)*statEntrySize, mib)
	}
	switch {
	case l.FileSystem.StrongConsistency: // the kernel does not say which lookups are for an open
		m.NegativeTTL = 0
	case l.has("metadata-cache-negative-ttl-secs"):
	case l.cacheAbsent:
		m.NegativeTTL = m.TTL
	case !l.Mount.ReadOnly: // the machines of a job look for each other's files, and wait for none
		m.NegativeTTL = 0
	}
}

func (l *loader) resolveFileCache() error {
	c := &l.FileCache
	if l.profile != "" && !l.noProfile && c.Dir == "" && c.MaxSize != 0 {
		l.warnings = append(l.warnings, fmt.Sprintf("profile %s keeps no file on disk without a cache directory; give --cache-dir", l.profile))
	}
	if c.MaxSize == 0 {
		c.Dir = ""
	}
	if s := l.given["file-cache-prefetch-list"]; c.PrefetchList != "" && c.Dir == "" {
		return fmt.Errorf("%s%s needs --cache-dir", s.place, s.name)
	}
	if !c.ParallelDownloads {
		c.DownloadsPerFile = 1
	}
	if c.MaxDownloads == 0 {
		// gcsfuse allows 0 whenever it makes no parallel downloads.
		if c.ParallelDownloads && c.Dir != "" {
			return l.given["file-cache-max-parallel-downloads"].invalid(
				errors.New("use 1 or more, or -1 for no limit, or turn parallel downloads off"))
		}
		c.MaxDownloads = defaultMaxDownloads()
	}
	return nil
}

func (l *loader) resolveTempDir() {
	if l.Write.TempDir == "" {
		dir, err := localPath.parse(os.TempDir())
		if err != nil {
			dir = "/tmp"
		}
		l.Write.TempDir = dir
	}
}

// roundUp rounds n up to a multiple of unit, or to Unlimited if that overflows.
func roundUp[T ~int64](n, unit T) T {
	if n > Unlimited-unit {
		return Unlimited
	}
	return (n + unit - 1) / unit * unit
}
