package main

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
)

// program is a column of the results. A peer is another FUSE file system. Each peer is timed
// with several choices of flags, and the best time counts.
type program string

const (
	cistern    program = "Cistern"
	supervised program = "Cistern with `--supervise`"
	onGCS      program = "Cistern on Cloud Storage" // It runs beside the mounts of S3.
	gcsfuse    program = "gcsfuse"
	rclone     program = "rclone"
	s3fs       program = "s3fs"
	geesefs    program = "GeeseFS"
	disk       program = "disk"
	download   program = "download"
)

var peers = []program{gcsfuse, rclone, s3fs, geesefs}

func (p program) isPeer() bool { return slices.Contains(peers, p) }

// tuning is a peer's choice of flags.
type tuning string

const (
	plain        tuning = ""
	tuned        tuning = " with tuned flags"
	direct       tuning = " with `--experimental-o-direct`"
	kernelReader tuning = " with `--enable-kernel-reader`" // This reader uses no file cache.
	manyStreams  tuning = " with many streams"
	readingAhead tuning = " with a long read-ahead"
	writingBack  tuning = " with write-back" // gcsfuse has none.
)

// contender is a program with one choice of flags.
type contender struct {
	program
	tuning
}

func (c contender) String() string { return string(c.program) + string(c.tuning) }

var contenders = []contender{
	{cistern, plain}, {supervised, plain}, {onGCS, plain},
	{gcsfuse, plain}, {gcsfuse, tuned}, {gcsfuse, direct}, {gcsfuse, kernelReader}, {gcsfuse, manyStreams},
	{rclone, plain}, {rclone, tuned}, {rclone, readingAhead},
	{s3fs, plain}, {s3fs, tuned}, {geesefs, plain}, {geesefs, tuned},
}

var tunedGcsfuse = []string{
	"--experimental-enable-dentry-cache", "--experimental-enable-readdirplus", "--enable-buffered-read",
	"--max-read-ahead-kb=1024", "--file-cache-download-chunk-size-mb=32",
}

var contenderFlags = map[contender][]string{
	{supervised, plain}:     {"--supervise"},
	{gcsfuse, tuned}:        tunedGcsfuse,
	{gcsfuse, direct}:       slices.Concat(tunedGcsfuse, []string{"--experimental-o-direct"}),
	{gcsfuse, kernelReader}: {"--enable-kernel-reader"},
	{gcsfuse, manyStreams}: {
		"--max-read-ahead-kb=1024", "--file-cache-download-chunk-size-mb=4", "--file-cache-cache-file-for-range-read",
		"--file-cache-parallel-downloads-per-file=64", "--file-cache-max-parallel-downloads=-1",
	},
	{cistern, writingBack}: {"--write-back"},
	{rclone, readingAhead}: {"--vfs-read-ahead=256M"},
	{rclone, writingBack}:  {"--transfers=64", "--vfs-write-back=1s"},
	{s3fs, tuned}:          {"-o", "max_thread_count=64,multipart_size=16,streamupload"},
	{geesefs, tuned}: {
		"--memory-limit=4000", "--read-ahead=262144", "--read-ahead-small=262144", "--read-ahead-large=262144",
		"--max-parallel-parts=32", "--max-flushers=32", "--no-checksum",
	},
	{rclone, tuned}: {"--vfs-read-chunk-streams=8", "--vfs-read-chunk-size=16M"},
}

// installed returns the contenders whose programs can be found.
func installed(o options, wanted []program) []contender {
	all := slices.Clone(contenders)
	for _, peer := range peers {
		_, err := exec.LookPath(o.path(peer))
		if err != nil && slices.Contains(wanted, peer) {
			fmt.Fprintln(os.Stderr, peer, "is not installed, and is left out")
		}
		if err != nil || !slices.Contains(wanted, peer) {
			all = slices.DeleteFunc(all, func(c contender) bool { return c.program == peer })
		}
	}
	return all
}

// suits reports whether c is worth timing in s. It is not if the times cannot be compared, or if other flags are always faster.
func (c contender) suits(s scenario) bool {
	if s.network == onS3 {
		return c.suitsS3(s)
	}
	switch c.program {
	case onGCS:
		return false
	case gcsfuse:
		return slices.Contains(gcsfuseTunings(s), c.tuning)
	case rclone:
		return slices.Contains(rcloneTunings(s), c.tuning)
	case supervised: // Supervision costs the same with any protocol.
		return !s.usesGRPC()
	default:
		return true
	}
}

func gcsfuseTunings(s scenario) []tuning {
	switch first := s.steps[0].load; {
	case first.writes(): // All of the other flags concern reads.
		return []tuning{plain}
	case !s.readsLargeFiles():
		return []tuning{plain, tuned}
	case s.network == wideHTTP: // With fewer streams, it takes at least twice as long.
		return []tuning{manyStreams}
	case first == readRanges:
		return []tuning{plain, direct, kernelReader}
	case first == torchLoad: // A machine with a GPU has the cores for many streams.
		return []tuning{tuned, kernelReader, manyStreams}
	case first.maps(): // Files cannot be mapped with --experimental-o-direct.
		return []tuning{tuned, kernelReader}
	}
	return []tuning{direct, kernelReader}
}

func rcloneTunings(s scenario) []tuning {
	switch first := s.steps[0].load; {
	case s.network != overHTTP && s.network != onS3: // It has no gRPC, and is already the slowest without TLS and on fast streams.
		return nil
	case first.writes() && s.network != onS3: // Its close waits for the upload only on a store that takes a stream.
		return nil
	case first.maps():
		return []tuning{plain, readingAhead}
	case !s.readsLargeFiles() || first.seeks(): // With the tuned flags, each seek restarts eight streams.
		return []tuning{plain}
	}
	return []tuning{plain, tuned}
}

// steps returns the steps of s that c runs. Without a file cache, a later step would only repeat the first.
func (c contender) steps(s scenario) []step {
	if c.tuning == kernelReader {
		return s.steps[:1]
	}
	return s.steps
}

// arguments returns the arguments that mount the scenario. No cache expires.
func (c contender) arguments(s scenario, endpoint, dir, cache string) []string {
	flags := slices.Clone(contenderFlags[c])
	if s.network == onS3 && c.program != onGCS {
		return append(flags, c.s3Arguments(s, endpoint, dir, cache)...)
	}
	if c.program == rclone {
		flags = append(flags, "mount", ":gcs:"+bucketName, dir, "--config=", "--gcs-anonymous", "--gcs-endpoint="+endpoint,
			"--gcs-bucket-policy-only", "--dir-cache-time=1000h", "--attr-timeout=1000h", "--use-server-modtime")
		if !s.noCache {
			flags = append(flags, "--vfs-cache-mode=full", "--cache-dir="+cache)
		}
		return flags
	}
	flags = append(flags, "--foreground", "--anonymous-access", "--custom-endpoint="+endpoint, "--implicit-dirs",
		"--log-severity=warning", "--metadata-cache-ttl-secs=-1", "--stat-cache-max-size-mb=-1", "--kernel-list-cache-ttl-secs=-1")
	if s.usesGRPC() {
		flags = append(flags, "--client-protocol=grpc")
	}
	if !s.noCache {
		flags = append(flags, "--cache-dir="+cache)
	}
	if !s.writable {
		flags = append(flags, "-o", "ro")
	}
	if c.program == gcsfuse {
		// gcsfuse would otherwise ask the metadata server. --disable-autoconfig would also turn off the tuning of its kernel reader.
		flags = append(flags, "--machine-type=none")
		if !s.noCache {
			flags = append(flags, "--file-cache-enable-parallel-downloads")
		}
	} else {
		flags = append(flags, s.cisternFlags...)
	}
	return append(flags, bucketName, dir)
}
