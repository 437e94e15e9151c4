package config

import (
	"math"
	"runtime"
	"strconv"
)

func fileCacheOptions(d *draft) []option {
	return []option{
		{
			flag: "cache-dir", key: "cache-dir", everyday: true,
			value: into(&d.FileCache.Dir, localPath),
			help:  "Cache file contents in this directory.",
		},
		{
			flag: "file-cache-max-size-mb", key: "file-cache.max-size-mb", def: "-1", everyday: true,
			value: into(&d.FileCache.MaxSize, sizeLimit),
			help:  "Most space for cached data; -1 is what the disk can spare, 0 is off.",
		},
		{
			flag: "file-cache-max-pinned-mb", key: "file-cache.max-pinned-mb", def: "-1", own: true,
			value: into(&d.FileCache.MaxPinned, sizeLimit),
			help:  "Most space for the pins of one owner, such as a Kubernetes volume; -1 is all that the cache can hold.",
		},
		{
			flag: "file-cache-cache-file-for-range-read", key: "file-cache.cache-file-for-range-read", def: "false",
			value: into(&d.FileCache.CacheForRangeRead, boolean),
			help:  "Fetch the whole file even when the first read is past offset 0.",
		},
		{
			flag: "file-cache-include-regex", key: "file-cache.include-regex",
			value: into(&d.FileCache.Include, pattern),
			help:  "Cache only files whose `bucket/object` name matches.",
		},
		{
			flag: "file-cache-exclude-regex", key: "file-cache.exclude-regex",
			value: into(&d.FileCache.Exclude, pattern),
			help:  "Never cache files whose `bucket/object` name matches, even if they are included.",
		},
		{
			flag: "file-cache-eviction", key: "file-cache.eviction", def: "lru", own: true,
			value: into(&d.FileCache.Eviction, oneOf(EvictionLRU, EvictionEpoch)),
			help:  "`lru` drops the least recently used data; `epoch` keeps a stable share of a data set larger than the cache.",
		},
		{
			flag: "file-cache-prefetch", key: "file-cache.prefetch", def: "siblings", own: true,
			value: into(&d.FileCache.Prefetch, oneOf(PrefetchSiblings, PrefetchDataset, PrefetchOff)),
			help:  "Files to download before they are opened: `siblings` of those being read, up to as many bytes as were read; the whole `dataset`; or `off`.",
		},
		{
			flag: "file-cache-prefetch-list", key: "file-cache.prefetch-list", own: true,
			value: into(&d.FileCache.PrefetchList, pathOrURL),
			help:  "From the first read on, download the files that this list of paths or snapshot names, in place of a whole data set.",
		},
		{
			flag: "file-cache-load-at-open", key: "file-cache.load-at-open", def: "auto", own: true,
			value: into(&d.FileCache.LoadAtOpen, oneOf(LoadAtOpenAuto, LoadAtOpenAlways, LoadAtOpenNever)),
			help:  "Make the open of a large file wait for all of it, and then pass it through: `auto` for model weights, `always` for all but logs and indexed formats, or `never`.",
		},
		{
			flag: "file-cache-stop-load-at-close", key: "file-cache.stop-load-at-close", def: "false", own: true,
			value: into(&d.FileCache.StopLoadAtClose, boolean),
			help:  "Stop the download of a whole file, which a read began, when the file is closed.",
		},
		{
			flag: "file-cache-enable-parallel-downloads", key: "file-cache.enable-parallel-downloads", def: "true",
			value: into(&d.FileCache.ParallelDownloads, boolean),
			help:  "Fetch a large file with several requests at once.",
		},
		{
			flag: "file-cache-parallel-downloads-per-file", key: "file-cache.parallel-downloads-per-file", def: "0",
			value: into(&d.FileCache.DownloadsPerFile, count(0, math.MaxInt32)), shown: "measured",
			help: "Most requests at once that fetch ahead in one file; 0 uses as many as make a load faster. A read that is waiting never queues.",
		},
		{
			flag: "file-cache-max-parallel-downloads", key: "file-cache.max-parallel-downloads", def: strconv.Itoa(defaultMaxDownloads()),
			value: into(&d.FileCache.MaxDownloads, countLimit), shown: "8 a core, at least 384",
			help: "Most requests at once that fetch ahead in the whole mount; -1 is no limit. The mount uses as many as make it faster.",
		},
		{
			flag: "file-cache-download-chunk-size-mb", key: "file-cache.download-chunk-size-mb", def: "32",
			value: into(&d.FileCache.ChunkSize, bounded[int64]("MiB", mib, 1, math.MaxInt32)),
			help:  "Most data in one download request.",
		},
	}
}

func metadataOptions(d *draft) []option {
	return []option{
		{
			flag: "metadata-cache-ttl-secs", key: "metadata-cache.ttl-secs", def: "60", everyday: true,
			value: into(&d.Metadata.TTL, ttl),
			help:  "How long metadata and cached files count as fresh; 0 always asks, -1 is forever.",
		},
		{
			flag: "metadata-cache-negative-ttl-secs", key: "metadata-cache.negative-ttl-secs", def: "5",
			value: into(&d.Metadata.NegativeTTL, ttl), shown: "5 if read-only, else 0",
			help: "How long a name is remembered as absent; 0 is off, -1 is forever.",
		},
		{
			flag: "stat-cache-max-size-mb", key: "metadata-cache.stat-cache-max-size-mb", def: "32",
			value: into(&d.Metadata.StatCacheSize, sizeLimit),
			help:  "Memory for object attributes; -1 is no limit, 0 is off.",
		},
		{
			flag: "type-cache-max-size-mb", key: "metadata-cache.type-cache-max-size-mb", def: "4",
			value: into(&d.Metadata.TypeCacheSize, sizeLimit),
			help:  "Memory for whether a name is a file or a directory; -1 is no limit, 0 is off.",
		},
		{
			flag: "enable-metadata-prefetch", key: "metadata-cache.enable-metadata-prefetch", def: "true",
			value: into(&d.Metadata.Prefetch, boolean),
			help:  "List a directory when it gets a burst of lookups, and list ahead of a walk.",
		},
		{
			flag: "metadata-prefetch-entries-limit", key: "metadata-cache.metadata-prefetch-entries-limit", def: "5000",
			value: into(&d.Metadata.PrefetchEntries, countLimit),
			help:  "Most entries that such a listing fetches; -1 is no limit.",
		},
		{
			flag: "metadata-prefetch-max-workers", key: "metadata-cache.metadata-prefetch-max-workers", def: "32",
			value: into(&d.Metadata.PrefetchWorkers, countLimit),
			help:  "Most directories listed at once ahead of a walk; -1 is no limit.",
		},
		{
			flag: "experimental-metadata-prefetch-on-mount", key: "metadata-cache.experimental-metadata-prefetch-on-mount", def: "disabled",
			value: into(&d.Metadata.PrefetchOnMount, oneOf(MountPrefetchDisabled, MountPrefetchSync, MountPrefetchAsync)),
			help:  "List the whole tree before the mount is ready (`sync`), in the background (`async`) or not at all (`disabled`).",
		},
		{
			flag: "enable-nonexistent-type-cache", key: "metadata-cache.enable-nonexistent-type-cache", def: "false",
			value: into(&d.cacheAbsent, boolean),
			help:  "Remember absent names for the metadata TTL, unless the negative TTL is given.",
		},
		{
			flag: "stat-cache-ttl", key: "metadata-cache.deprecated-stat-cache-ttl", def: "60s",
			value: into(&d.statTTL, duration),
			help:  "Old form of the metadata TTL: unless that is given, it is the smaller of this and `--type-cache-ttl`, rounded up to seconds.",
		},
		{
			flag: "type-cache-ttl", key: "metadata-cache.deprecated-type-cache-ttl", def: "60s",
			value: into(&d.typeTTL, duration),
			help:  "See `--stat-cache-ttl`.",
		},
		{
			flag: "stat-cache-capacity", key: "metadata-cache.deprecated-stat-cache-capacity", def: "20460",
			value: into(&d.statEntries, anyCount()),
			help:  "Old form of `--stat-cache-max-size-mb`, at 1,720 bytes an entry; used only if given without it.",
		},
	}
}

// defaultMaxDownloads has a high floor because a download of a small file
// spends its time waiting for the server, not on a core.
func defaultMaxDownloads() int { return max(384, 8*runtime.GOMAXPROCS(0)) }
