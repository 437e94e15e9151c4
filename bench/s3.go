package main

import (
	"errors"
	"io"
	"slices"
	"strconv"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/s3test"
)

var s3Scenarios = []scenario{
	{dataset: model, network: onS3, steps: []step{
		{"Model: first read", inOrder, cold},
	}},
	{dataset: shardedModel, network: onS3, steps: []step{
		{"Sharded model: first load", tensors, cold},
		{"Sharded model: later load", tensors, onDisk},
	}},
	{dataset: smallFiles, network: onS3, steps: []step{
		{"Small files: first epoch", shuffled8, cold},
		{"Small files: later epoch", shuffled2, warm},
	}},
	{dataset: dataset{samples, 10_000, 0}, network: onS3, noCache: true, steps: []step{
		{"Listing: 10,000 files with attributes, first time", statAll, cold},
	}},
	{dataset: outputDir, network: onS3, written: 512 << 20, noCache: true, writable: true, steps: []step{
		{"Writing: one large file", writeBig, cold},
	}},
}

// s3Service is MinIO behind the simulated network.
type s3Service struct {
	server *s3test.Server
	bucket *s3test.Bucket
	proxy  *s3test.Proxy
}

func startS3(shape gcssim.Shape) (*s3Service, error) {
	s3test.UseEnvironment()
	server, err := s3test.Start()
	if err != nil {
		return nil, err
	}
	s := &s3Service{server: server, proxy: server.NewProxy()}
	s.proxy.SetShape(shape)
	s.bucket, err = server.MakeBucket(bucketName)
	return s, err
}

func (s *s3Service) close() {
	s.proxy.Close()
	s.server.Close()
}

func (s *s3Service) copy(objects []*gcssim.Object) error {
	var puts errgroup.Group
	puts.SetLimit(4)
	for _, o := range objects {
		puts.Go(func() error { return s.bucket.Put(o.Name, o.Bytes()) })
	}
	return puts.Wait()
}

func (s *s3Service) keepOnly(names []string) error {
	all, err := s.bucket.ETags()
	for name := range all {
		if _, found := slices.BinarySearch(names, name); !found {
			err = errors.Join(err, s.bucket.Delete(name))
		}
	}
	return err
}

// suitsS3 is suits for a scenario on S3. The tuned flags of GeeseFS concern only large files.
func (c contender) suitsS3(s scenario) bool {
	switch first := s.steps[0]; {
	case c.program == supervised, c.program == gcsfuse:
		return false
	case c.program == rclone:
		return slices.Contains(rcloneTunings(s), c.tuning)
	case c.tuning == plain:
		return true
	default:
		return s.readsLargeFiles() || first.writes() || c.program == s3fs
	}
}

// s3Arguments lets no cache expire, and has every program's close wait for the upload.
func (c contender) s3Arguments(s scenario, endpoint, dir, cache string) (flags []string) {
	var cached []string
	switch c.program {
	case rclone:
		cached = []string{"--vfs-cache-mode=full", "--cache-dir=" + cache}
		flags = []string{"mount", ":s3:" + bucketName, dir, "--config=", "--s3-provider=Minio", "--s3-env-auth", "--s3-endpoint=" + endpoint,
			"--dir-cache-time=1000h", "--attr-timeout=1000h", "--use-server-modtime", "--vfs-fast-fingerprint", "--s3-upload-concurrency=16", "--s3-chunk-size=16M",
			"--s3-disable-checksum"}
	case s3fs:
		cached = []string{"-o", "use_cache=" + cache + ",kernel_cache"}
		flags = []string{"-f", bucketName, dir, "-o", "use_path_request_style,compat_dir,stat_cache_expire=360000,url=" + endpoint}
	case geesefs:
		cached = []string{"--cache=" + cache}
		flags = []string{"-f", "--endpoint=" + endpoint, "--stat-cache-ttl=1000h", "--fsync-on-close", bucketName, dir}
	default:
		cached = []string{"--cache-dir=" + cache}
		flags = []string{"--foreground", "--custom-endpoint=" + endpoint, "--log-severity=warning", "--metadata-cache-ttl-secs=-1",
			"--stat-cache-max-size-mb=-1", "--kernel-list-cache-ttl-secs=-1", "s3://" + bucketName, dir}
		if !s.writable {
			flags = append(flags, "-o", "ro")
		}
	}
	if s.noCache {
		return flags
	}
	return append(cached, flags...)
}

func printS3Comparison(w io.Writer, rows []*row) {
	printHeader(w, "Workload", "Cistern, s", "rclone ÷ Cistern", "s3fs ÷ Cistern", "GeeseFS ÷ Cistern", "Cistern on Cloud Storage ÷ on S3", "Cistern, CPU s", "Cistern, peak MiB")
	for _, r := range rows {
		seconds := r.seconds(cistern).format(func(x float64) string { return strconv.FormatFloat(x, 'g', 3, 64) })
		printCells(w, r.step, seconds, ratioCell(r, rclone), ratioCell(r, s3fs), ratioCell(r, geesefs), r.ratio(onGCS).format(hundredths), cpuCell(r, cistern), memoryCell(r, cistern))
	}
}
