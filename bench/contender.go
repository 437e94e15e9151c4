package main

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
)

// program is a file system. A peer is timed with its defaults and with its best flags, and the better time counts.
type program string

const (
	cistern program = "Cistern"
	gcsfuse program = "gcsfuse"
	rclone  program = "rclone"
	disk    program = "disk"
)

var tunedFlags = map[program][]string{
	gcsfuse: {
		"--experimental-enable-dentry-cache", "--experimental-enable-readdirplus", "--enable-buffered-read",
		"--max-read-ahead-kb=1024", "--file-cache-download-chunk-size-mb=32",
	},
	rclone: {"--vfs-read-chunk-streams=8", "--vfs-read-chunk-size=16M"},
}

type contender struct {
	program
	path  string
	tuned bool
}

func (c contender) String() string {
	if c.tuned {
		return string(c.program) + " (tuned)"
	}
	return string(c.program)
}

func installed(o options) []contender {
	all := []contender{{program: cistern}}
	for _, peer := range []contender{{program: gcsfuse, path: o.gcsfuse}, {program: rclone, path: o.rclone}} {
		if _, err := exec.LookPath(peer.path); err != nil {
			fmt.Fprintln(os.Stderr, peer, "is not installed, and is left out")
			continue
		}
		all = append(all, peer, contender{peer.program, peer.path, true})
	}
	return all
}

// command mounts with every cache that the scenario allows set never to expire.
func (c contender) command(s scenario, endpoint, dir, cache string) *exec.Cmd {
	var flags []string
	if c.tuned {
		flags = slices.Clone(tunedFlags[c.program])
	}
	if c.program == rclone {
		flags = append(flags, "mount", ":gcs:"+bucketName, dir, "--config=", "--gcs-anonymous", "--gcs-endpoint="+endpoint,
			"--gcs-bucket-policy-only", "--dir-cache-time=1000h", "--attr-timeout=1000h", "--use-server-modtime")
		if !s.noCache {
			flags = append(flags, "--vfs-cache-mode=full", "--cache-dir="+cache)
		}
		return exec.Command(c.path, flags...)
	}
	flags = append(flags, "--foreground", "--anonymous-access", "--custom-endpoint="+endpoint, "--disable-autoconfig", "--implicit-dirs",
		"--log-severity=warning", "--metadata-cache-ttl-secs=-1", "--stat-cache-max-size-mb=-1", "--kernel-list-cache-ttl-secs=-1")
	if !s.noCache {
		flags = append(flags, "--cache-dir="+cache, "--file-cache-enable-parallel-downloads")
	}
	if !s.writable {
		flags = append(flags, "-o", "ro")
	}
	if c.program == cistern {
		return again(roleCistern, slices.Concat(flags, s.cisternFlags, []string{bucketName, dir})...)
	}
	return exec.Command(c.path, append(flags, bucketName, dir)...)
}
