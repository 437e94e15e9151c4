package config

import (
	"math"
	"os"
	"time"

	"github.com/cistern-fs/cistern/internal/kernel/readpath"
)

func fileSystemOptions(d *draft) []option {
	return []option{
		{
			flag: mountOptionsFlag, key: "file-system.fuse-options", everyday: true,
			value: into(&d.mount, parser[parsedMountOptions]{kindList, parseMountOptions}),
			help:  "Mount options, such as `ro` or `allow_other`, separated by commas.",
		},
		{
			flag: "only-dir", key: "only-dir", everyday: true,
			value: into(&d.FileSystem.OnlyDir, objectPrefix),
			help:  "Mount only this directory of the bucket.",
		},
		{
			flag: "uid", key: "file-system.uid", def: "-1",
			value: into(&d.FileSystem.UID, owner(os.Getuid)),
			help:  "Owner of files and directories; -1 is the user who mounts.",
		},
		{
			flag: "gid", key: "file-system.gid", def: "-1",
			value: into(&d.FileSystem.GID, owner(os.Getgid)),
			help:  "Group of files and directories; -1 is that of the user who mounts.",
		},
		{
			flag: "file-mode", key: "file-system.file-mode", def: "0644",
			value: into(&d.FileSystem.FileMode, mode),
			help:  "Permission bits of files.",
		},
		{
			flag: "dir-mode", key: "file-system.dir-mode", def: "0755",
			value: into(&d.FileSystem.DirMode, mode),
			help:  "Permission bits of directories.",
		},
		{
			flag: "implicit-dirs", key: "implicit-dirs", def: "true",
			value: into(&d.FileSystem.ImplicitDirs, boolean),
			help:  "Show directories that have no placeholder object.",
		},
		{
			flag: "enable-hns", key: "enable-hns", def: "true",
			value: into(&d.FileSystem.HNS, boolean),
			help:  "Use the folders of a bucket that has a hierarchical namespace.",
		},
		{
			flag: "enable-empty-managed-folders", key: "list.enable-empty-managed-folders", def: "false",
			value: into(&d.FileSystem.ManagedFolders, boolean),
			help:  "Show managed folders that hold no object, as implicit directories.",
		},
		{
			flag: "enable-standard-symlinks", key: "enable-standard-symlinks", def: "true",
			value: into(&d.FileSystem.StandardSymlinks, boolean),
			help:  "Store symbolic links in the form that Google's other tools read.",
		},
		{
			flag: "rename-dir-limit", key: "file-system.rename-dir-limit", def: "200000",
			value: into(&d.FileSystem.RenameDirLimit, anyCount()),
			help:  "Most objects that a directory rename may move in a flat bucket, not counting the directory's own; past it the rename fails with `EXDEV`.",
		},
		{
			flag: "enable-unsupported-path-support", key: "enable-unsupported-path-support", def: "true",
			value: into(&d.FileSystem.RemoveHidden, boolean),
			help:  "Removing a directory also removes the objects in it whose names cannot be shown, such as `a//b`; with `false` they make it fail.",
		},
		{
			flag: "strong-consistency-on-open", key: "file-system.strong-consistency-on-open", def: "false",
			value: into(&d.FileSystem.StrongConsistency, boolean),
			help:  "Check a file against the bucket at every open, whatever the TTLs. Absent names and symlinks are then never remembered.",
		},
		{
			flag: "posix-metadata", key: "file-system.posix-metadata", def: "false", own: true,
			value: into(&d.FileSystem.PosixMetadata, boolean),
			help:  "Keep each file's mode, owner and group in its object's metadata.",
		},
		{
			flag: "enable-xattrs", key: "file-system.enable-xattrs", def: "false", own: true,
			value: into(&d.FileSystem.Xattrs, boolean),
			help:  "Show an object's metadata as extended attributes.",
		},
	}
}

func kernelOptions(d *draft) []option {
	return []option{
		{
			flag: "kernel-read-path", key: "file-system.kernel-read-path", def: "auto", own: true,
			value: into(&d.Mount.ReadPath, oneOf(readpath.Auto, readpath.Passthrough, readpath.NoOpen, readpath.PageCache)),
			help:  "How the kernel reads cached files: `auto`, `passthrough`, `no-open` or `page-cache`.",
		},
		{
			flag: "writable-passthrough-min-size-mb", key: "file-system.writable-passthrough-min-size-mb", def: "64", own: true,
			value: into(&d.Mount.WritablePassthroughFrom, sizeLimit),
			help:  "Least size of cached model weights that a writable mount passes through; -1 is none. While they are open or mapped, a writer gets `ETXTBSY`.",
		},
		{
			flag: "kernel-list-cache-ttl-secs", key: "file-system.kernel-list-cache-ttl-secs", def: "0", everyday: true,
			value: into(&d.Mount.ListCacheTTL, ttl),
			help:  "How long the kernel keeps directory listings; 0 is off, -1 is forever.",
		},
		{
			flag: "disable-parallel-dirops", key: "file-system.disable-parallel-dirops", def: "false",
			value: into(&d.Mount.SerialDirOps, boolean),
			help:  "Have the kernel send one lookup or listing at a time for each directory.",
		},
		{
			flag: "experimental-o-direct", key: "file-system.experimental-o-direct", def: "false",
			value: into(&d.Mount.DirectReads, boolean),
			help:  "Keep what is opened for reading out of the mount's page cache. Large reads get faster, and small ones slower. Needs Linux 6.6.",
		},
		{
			flag: "max-background", key: "file-system.max-background", def: "0",
			value: into(&d.Mount.MaxBackground, count(0, math.MaxUint16)),
			help:  "Most background requests, such as read-ahead, that the kernel has under way; 0 is Cistern's choice.",
		},
		{
			flag: "congestion-threshold", key: "file-system.congestion-threshold", def: "0",
			value: into(&d.Mount.CongestionThreshold, count(0, math.MaxUint16)),
			help:  "Background requests at which the kernel holds back; 0 is Cistern's choice.",
		},
		{
			flag: "max-read-ahead-kb", key: "file-system.max-read-ahead-kb", def: "0",
			value: into(&d.Mount.MaxReadAhead, bounded[int64]("KiB", kib, 0, math.MaxInt32)),
			help:  "The kernel's read-ahead, which takes privilege to raise; 0 is Cistern's choice.",
		},
		{
			flag: "kernel-params-file", key: "file-system.kernel-params-file",
			value: into(&d.Mount.KernelParamsFile, localPath),
			help:  "Write the three values above to this JSON file, for GKE's driver to apply.",
		},
	}
}

func writeOptions(d *draft) []option {
	return []option{
		{
			flag: "enable-streaming-writes", key: "write.enable-streaming-writes", def: "true",
			value: into(&d.Write.Streaming, boolean),
			help:  "Upload a large file while it is being written.",
		},
		{
			flag: "create-empty-file", key: "write.create-empty-file", def: "false",
			value: into(&d.Write.CreateEmpty, boolean),
			help:  "Store a new file, empty, as soon as it is created.",
		},
		{
			flag: "enable-rapid-appends", key: "write.enable-rapid-appends", def: "true",
			value: into(&d.Write.RapidAppends, boolean),
			help:  "In a zonal bucket, add to an unfinalized object in place. With `false`, each commit uploads the whole file.",
		},
		{
			flag: "finalize-file-for-rapid", key: "write.finalize-file-for-rapid", def: "false",
			value: into(&d.Write.Finalize, boolean),
			help:  "In a zonal bucket, finalize a file after its last close. It gets a checksum, and the next append uploads all of it.",
		},
		{
			flag: "temp-dir", key: "file-system.temp-dir",
			value: into(&d.Write.TempDir, localPath), shown: "$TMPDIR, or /tmp",
			help: "Where writes are staged before upload.",
		},
		{
			flag: "write-spool-max-size-mb", key: "write.spool-max-size-mb", def: "-1", own: true,
			value: into(&d.Write.SpoolSize, sizeLimit),
			help:  "Most space for staged writes and rescued files together; with -1, only a share of the disk's free space limits them.",
		},
		{
			flag: "write-parallel-uploads", key: "write.parallel-uploads", def: "-1", own: true,
			value: into(&d.Write.ParallelUploads, count(-1, 256)),
			help:  "The most parts of one large file that are sent at once, up to 256; 0 sends it over one connection, and -1 uses as many as raise the throughput.",
		},
		{
			flag: "write-commit-interval", key: "write.commit-interval", def: "0s", own: true,
			value: into(&d.Write.CommitInterval, zeroOr(duration, time.Second, "1s")),
			help:  "How often logs that are held open are committed, at least 1s; 0 is off. With --write-back, also the least time between two uploads of one file.",
		},
		{
			flag: "write-back", key: "write.back", def: "false", own: true,
			value: into(&d.Write.Back, boolean),
			help:  "Return from each change once it is in a queue under --temp-dir, and send it in the background. `fsync` still waits for the bucket.",
		},
	}
}
