package config

import "math"

// honouredGroups returns the options that take effect, tied to the fields of d,
// in the order of the reference page.
func honouredGroups(d *draft) []group {
	return []group{
		{"General", generalOptions(d)},
		{"File system", fileSystemOptions(d)},
		{"File cache", fileCacheOptions(d)},
		{"Metadata cache", metadataOptions(d)},
		{"Fleets", fleetOptions(d)},
		{"Kernel", kernelOptions(d)},
		{"Writes", writeOptions(d)},
		{"Credentials", authOptions(d)},
		{"Connection", connectionOptions(d)},
		{"S3", s3Options(d)},
		{"Retries", retryOptions(d)},
		{"Logs and metrics", logOptions(d)},
		{"OpenTelemetry", exportOptions(d)},
	}
}

func generalOptions(d *draft) []option {
	return []option{
		{
			flag: configFileFlag, everyday: true,
			value: checked(localPath),
			help:  "Read options from this YAML file.",
		},
		{
			flag: "profile", key: "profile", everyday: true,
			value: into(&d.profile, oneOf("", profileTraining, profileServing, profileCheckpointing)),
			help:  "Defaults for a workload: `aiml-training`, `aiml-serving` or `aiml-checkpointing`.",
		},
		{
			flag: "disable-autoconfig", key: "disable-autoconfig", def: "false",
			value: into(&d.noProfile, boolean),
			help:  "Ignore `--profile` and `--machine-type`.",
		},
		{
			flag: "machine-type", key: "machine-type",
			value: into(&d.machineType, label),
			help:  "For a large GPU or TPU machine, such as `a3-highgpu-8g`, default to a TTL of -1, a negative TTL of 0 and a stat cache of 1024 MiB. It is never detected.",
		},
		{
			flag: "mount-id", key: "mount-id",
			value: into(&d.MountID, label),
			help:  "Name of this mount in its log, its User-Agent header and what it exports.",
		},
		{
			flag: "foreground", key: "foreground", def: "false", everyday: true,
			value: into(&d.Foreground, boolean),
			help:  "Stay in the foreground after mounting.",
		},
		{
			flag: "supervise", key: "supervise", def: "false", own: true, everyday: true,
			value: into(&d.Supervise, boolean),
			help:  "Keep the mount and its open files alive when its server dies, and allow `cistern upgrade`.",
		},
		{
			flag: "snapshot", key: "snapshot", own: true, everyday: true,
			value: into(&d.Snapshot, pathOrURL),
			help:  "Mount, read-only, the version that this file from `cistern snapshot create` holds. It may be a `gs://` or `s3://` URL.",
		},
		{
			flag: "offline", key: "offline", def: "false", own: true,
			value: into(&d.Offline, boolean),
			help:  "With a local `--snapshot` and `--cache-dir`, serve what is cached with no network and no credentials.",
		},
		{
			flag: "tenant", key: "tenant", own: true,
			value: into(&d.Tenant, label),
			help:  "The identity under which this mount uses `--cache-dir`, in place of the one that its credentials show. The mount then takes commands only from its own PID namespace.",
		},
		{
			flag: "rights-ttl", key: "rights-ttl", def: "1h", own: true,
			value: into(&d.RightsTTL, positiveDuration),
			help:  "Longest that caches serve a directory's files without asking the bucket whether they may still be read; at least 1s.",
		},
		{
			flag: "min-free-percent", key: "min-free-percent", def: "0", own: true,
			value: into(&d.MinFreePercent, count(0, 90)),
			help:  "Share of their disks that the file cache and staged writes leave free, besides their own margins.",
		},
		{
			flag: "buffer-memory-mb", key: "buffer-memory-mb", def: "0", own: true,
			value: into(&d.BufferMemory, zeroOr(bounded[int64]("MiB", mib, 0, Unlimited/mib), 16*mib, "16")),
			help:  "Memory for all read and write buffers, at least 16; 0 chooses from the cores and the cgroup's memory.",
		},
	}
}

func logOptions(d *draft) []option {
	return []option{
		{
			flag: "log-severity", key: "logging.severity", def: "info", everyday: true,
			value: into(&d.Log.Level, severity),
			help:  "Least severity to log: `trace`, `debug`, `info`, `warning`, `error` or `off`.",
		},
		{
			flag: "log-file", key: "logging.file-path",
			value: into(&d.Log.File, localPath),
			help:  "Write the log to this file.",
		},
		{
			flag: "log-format", key: "logging.format", def: "json",
			value: into(&d.Log.Format, oneOf("json", "text")),
			help:  "`json` or `text`.",
		},
		{
			flag: "log-rotate-max-file-size-mb", key: "logging.log-rotate.max-file-size-mb", def: "512",
			value: into(&d.Log.MaxSizeMB, count(1, math.MaxInt32)),
			help:  "Size in MiB at which the log file is rotated.",
		},
		{
			flag: "log-rotate-backup-file-count", key: "logging.log-rotate.backup-file-count", def: "10",
			value: into(&d.Log.Backups, anyCount()),
			help:  "Rotated log files to keep; 0 keeps all.",
		},
		{
			flag: "log-rotate-compress", key: "logging.log-rotate.compress", def: "true",
			value: into(&d.Log.Compress, boolean),
			help:  "Compress rotated log files with gzip.",
		},
		{
			flag: "debug_fuse", key: "debug.fuse", def: "false",
			value: into(&d.debugFUSE, boolean),
			help:  "Same as `--log-severity=trace`.",
		},
		{
			flag: "debug_gcs", key: "debug.gcs", def: "false",
			value: into(&d.debugGCS, boolean),
			help:  "Same as `--log-severity=trace`.",
		},
		{
			flag: "debug_mutex", key: "debug.log-mutex", def: "false",
			value: into(&d.debugMutex, boolean),
			help:  "Same as `--log-severity=trace`.",
		},
		{
			flag: "price-class-a", key: "metrics.price-class-a", def: "0.005", own: true,
			value: into(&d.Metrics.PriceClassA, price),
			help:  "What 1,000 requests of class A cost, for `cistern top`. The default is in dollars, for Standard storage in one region, and is the same on both stores.",
		},
		{
			flag: "price-class-b", key: "metrics.price-class-b", def: "0.0004", own: true,
			value: into(&d.Metrics.PriceClassB, price),
			help:  "The same for class B.",
		},
		{
			flag: "prometheus-port", key: "metrics.prometheus-port", def: "0",
			value: into(&d.Metrics.Port, count(0, math.MaxUint16)),
			help:  "Serve Prometheus metrics on this port; 0 is off.",
		},
		{
			flag: "prometheus-address", key: "metrics.prometheus-address", own: true,
			value: into(&d.Metrics.Address, host), shown: "every interface",
			help: "Host name or address on which metrics are served.",
		},
	}
}
