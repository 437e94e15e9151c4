package main

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// program is a column of the results. A peer is another FUSE file system: gcsfuse or rclone. Each peer is timed
// with its defaults and with its best flags, and the better time counts.
type program string

const (
	cistern  program = "Cistern"
	gcsfuse  program = "gcsfuse"
	rclone   program = "rclone"
	disk     program = "disk"
	download program = "download"
)

var tunedFlags = map[program][]string{
	gcsfuse: {
		"--experimental-enable-dentry-cache", "--experimental-enable-readdirplus", "--enable-buffered-read",
		"--max-read-ahead-kb=1024", "--file-cache-download-chunk-size-mb=32",
	},
	rclone: {"--vfs-read-chunk-streams=8", "--vfs-read-chunk-size=16M"},
}

// tuning is a peer's choice of flags.
type tuning string

const (
	plain  tuning = ""
	tuned  tuning = " with its best flags"
	direct tuning = " with `--experimental-o-direct`" // This includes the best flags.
)

// contender is a program with one choice of flags.
type contender struct {
	program
	path string
	tuning
}

func (c contender) String() string { return string(c.program) + string(c.tuning) }

func installed(o options) []contender {
	all := []contender{{program: cistern}}
	for _, peer := range []contender{
		{gcsfuse, o.gcsfuse, plain}, {gcsfuse, o.gcsfuse, tuned}, {gcsfuse, o.gcsfuse, direct}, {rclone, o.rclone, plain}, {rclone, o.rclone, tuned},
	} {
		_, err := exec.LookPath(peer.path)
		if err != nil {
			fmt.Fprintln(os.Stderr, peer, "is not installed, and is left out")
			continue
		}
		all = append(all, peer)
	}
	return all
}

// suits reports whether c is worth timing in s. It is not if the times cannot be compared, or if other flags are always faster.
func (c contender) suits(s scenario) bool {
	first := s.steps[0].load
	switch {
	case c.program == rclone && s.access != overHTTP:
		return false
	case c.program == rclone && (first == writeBig || first == writeRenamed || first == copyFile): // Its close does not wait for the upload.
		return false
	case c.program == rclone && c.tuning == tuned: // These flags suit large files, but take gigabytes for random reads.
		return s.large() && first != readRanges
	case c.tuning == direct: // Files cannot be mapped with this option.
		return s.large() && (first == readWhole || first == shuffled64)
	}
	return true
}

// command returns the command that mounts the scenario. No cache expires.
func (c contender) command(s scenario, server *gcssim.Server, dir, cache string) *exec.Cmd {
	endpoint := server.Endpoint
	var flags []string
	if c.tuning != plain {
		flags = slices.Clone(tunedFlags[c.program])
	}
	if c.tuning == direct {
		flags = append(flags, "--experimental-o-direct")
	}
	if c.program == rclone {
		flags = append(flags, "mount", ":gcs:"+bucketName, dir, "--config=", "--gcs-anonymous", "--gcs-endpoint="+endpoint,
			"--gcs-bucket-policy-only", "--dir-cache-time=1000h", "--attr-timeout=1000h", "--use-server-modtime")
		if !s.noCache {
			flags = append(flags, "--vfs-cache-mode=full", "--cache-dir="+cache)
		}
		return exec.Command(c.path, flags...)
	}
	if s.access != overHTTP {
		flags = append(flags, "--client-protocol=grpc")
		endpoint = strings.Replace(server.Host, "127.0.0.1", "localhost", 1) // gcsfuse refuses an IP address here.
	}
	flags = append(flags, "--foreground", "--anonymous-access", "--custom-endpoint="+endpoint, "--implicit-dirs",
		"--log-severity=warning", "--metadata-cache-ttl-secs=-1", "--stat-cache-max-size-mb=-1", "--kernel-list-cache-ttl-secs=-1")
	if !s.noCache {
		flags = append(flags, "--cache-dir="+cache, "--file-cache-enable-parallel-downloads")
	}
	if !s.writable {
		flags = append(flags, "-o", "ro")
	}
	if c.program == cistern {
		return &exec.Cmd{Path: self, Args: slices.Concat([]string{roleCistern}, flags, s.cisternFlags, []string{bucketName, dir})}
	}
	// Without --disable-autoconfig, gcsfuse would ask the metadata server for the machine's type.
	return exec.Command(c.path, append(flags, "--disable-autoconfig", bucketName, dir)...)
}
