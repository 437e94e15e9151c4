package mount

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/metric"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/meta/snapshot"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

// firstAnswerTimeout keeps a wrong endpoint from being waited out as an outage.
const firstAnswerTimeout = 10 * time.Second

const checkNetwork = "check the network and --custom-endpoint"

// Storage is the client, limits and retry policy that all buckets of a mount share. Commands that mount nothing
// use one too. It connects only when it must, so local files need no credentials. Until then it is for one goroutine.
type Storage struct {
	cfg         *config.Config
	version     string
	log         *slog.Logger
	metrics     *metrics.Set
	grpcMetrics metric.MeterProvider // or nil
	sockets     int

	firstExpected atomic.Pointer[string] // a bucket's name
	gcs           *gcsClient             // nil until it is needed
	s3            *s3Client              // likewise
	runner        request.Runner
	health        request.Health
	closers       closers
}

// NewStorage returns a Storage that the caller closes.
func NewStorage(cfg *config.Config, version string, log *slog.Logger) *Storage {
	return &Storage{cfg: cfg, version: version, log: log, metrics: metrics.New(), sockets: chooseLimits(cfg).sockets}
}

// Close ends the connection, and closes the files that were opened.
func (s *Storage) Close() { s.closers.run() }

// storeClient is the connection to the service that has a bucket.
type storeClient interface {
	Identity(ctx context.Context) string
	// open sends no request.
	open(name string, can bucket.Capabilities, runner *request.Runner) bucket.Bucket
	// capabilities asks a bucket what it can do. The credentials need rights only in dir.
	capabilities(ctx context.Context, name, dir string, runner *request.Runner) (bucket.Capabilities, error)
	// checkWrites fails for a server to which nothing can be written safely.
	checkWrites(ctx context.Context, name, dir string, runner *request.Runner) error
	// withAdvice explains the failure of a first request. inOutage is the advice for a service that does not answer.
	withAdvice(err error, inOutage string) error
}

// Expect says that a bucket will be used. The name "" stands for Cloud Storage. --custom-endpoint names the server of
// one store, which must not get the other's credentials. So a command names its buckets here before its first request.
func (s *Storage) Expect(name string) error {
	s.firstExpected.CompareAndSwap(nil, &name)
	if s.cfg.Connection.Endpoint != "" && bucket.IsS3(name) != bucket.IsS3(*s.firstExpected.Load()) {
		return errors.New("--custom-endpoint cannot be the server of both Cloud Storage and S3; use one store at a time, or name S3's server with AWS_ENDPOINT_URL alone")
	}
	return nil
}

// connect finds the credentials for a bucket's store. The name "" stands for Cloud Storage.
func (s *Storage) connect(ctx context.Context, name string) error {
	if err := s.Expect(name); err != nil {
		return err
	}
	if s.gcs == nil && s.s3 == nil {
		s.makeRunner()
	}
	switch onS3 := bucket.IsS3(name); {
	case onS3 && s.s3 == nil:
		client, err := s.newS3Client(ctx)
		if err != nil {
			return err
		}
		s.s3 = client
	case !onS3 && s.gcs == nil:
		client, err := s.newGCSClient(ctx)
		if err != nil {
			return err
		}
		s.gcs = client
		s.closers.add(client.Close)
	}
	return nil
}

// client requires a connection to that bucket's store.
func (s *Storage) client(name string) storeClient {
	if bucket.IsS3(name) {
		return s.s3
	}
	return s.gcs
}

// endpoint tells buckets of one name apart. Only that of S3 requires a connection, since the environment may name it.
func (s *Storage) endpoint(name string) string {
	if bucket.IsS3(name) {
		return s.s3.Endpoint()
	}
	return s.cfg.Connection.Endpoint
}

// CheckEndpoint refuses a bucket that only has the name of one at another endpoint.
func (s *Storage) CheckEndpoint(ctx context.Context, name, endpoint string) error {
	err := s.connect(ctx, name)
	switch {
	case err != nil, endpoint == s.endpoint(name):
		return err
	case endpoint == "":
		return fmt.Errorf("its mount did not use the endpoint %q; leave that out", s.endpoint(name))
	}
	return fmt.Errorf("its mount had --custom-endpoint=%q; give the same", endpoint)
}

func (s *Storage) maxConns() int {
	return min(cmp.Or(s.cfg.Connection.MaxConns, math.MaxInt), s.sockets)
}

func (s *Storage) makeRunner() {
	conn, r := &s.cfg.Connection, &s.cfg.Retry
	s.runner = request.Runner{Limits: request.NewLimits(conn.OpsPerSec, conn.BytesPerSec), Metrics: s.metrics, Log: s.log, Policy: request.Policy{
		Deadline: r.Deadline, WriteDeadline: r.WriteDeadline, MaxAttempts: r.MaxAttempts, MaxSleep: r.MaxSleep, Multiplier: r.Multiplier,
		StallTimeout: r.ReadStall, WriteStallTimeout: r.WriteStall, Health: &s.health,
	}}
}

func (s *Storage) userAgent() string {
	agent := strings.TrimSpace("cistern/" + s.version + " " + s.cfg.Connection.AppName)
	if s.cfg.MountID != "" {
		agent += " (mount-id:" + s.cfg.MountID + ")"
	}
	return agent
}

// checkRunner is for requests that no rate limit may hold up. It requires a connection.
func (s *Storage) checkRunner(deadline time.Duration) *request.Runner {
	runner := s.runner
	runner.Limits, runner.Deadline = request.Limits{}, min(runner.Deadline, deadline)
	return &runner
}

// knownBucket returns a bucket whose capabilities are known or do not matter, without a request.
func (s *Storage) knownBucket(ctx context.Context, name string, can bucket.Capabilities) (bucket.Bucket, error) {
	if err := s.connect(ctx, name); err != nil {
		return nil, err
	}
	return s.client(name).open(name, can, &s.runner), nil
}

// Bucket returns a bucket once it has answered for dir, and said what it can do.
func (s *Storage) Bucket(ctx context.Context, name, dir string) (bucket.Bucket, error) {
	if err := s.connect(ctx, name); err != nil {
		return nil, err
	}
	can, err := s.client(name).capabilities(ctx, name, dir, s.checkRunner(firstAnswerTimeout))
	if err != nil {
		return nil, err
	}
	return s.knownBucket(ctx, name, can)
}

// Upload stores size bytes as an object, in place of any that has its name.
func (s *Storage) Upload(ctx context.Context, to config.ObjectURL, data io.ReaderAt, size int64) error {
	b, err := s.knownBucket(ctx, to.Bucket, bucket.Capabilities{})
	if err != nil {
		return err
	}
	refusal := replace(ctx, b, to.Name, data, size)
	if !errors.Is(refusal, bucket.ErrInvalid) {
		return refusal
	}
	// The capabilities are not asked for at first, since a role that may only create may not ask.
	b, err = s.Bucket(ctx, to.Bucket, "")
	if err != nil || !b.Capabilities().Append {
		return refusal
	}
	return replace(ctx, b, to.Name, data, size)
}

func replace(ctx context.Context, b bucket.Bucket, name string, data io.ReaderAt, size int64) error {
	sum, err := checksum.OfReader(io.NewSectionReader(data, 0, size))
	if err != nil {
		return err
	}
	target := format.Stamped(name, nil, time.Now())
	live, err := b.Stat(ctx, name)
	if err == nil {
		target.IfVersion, target.ACL, target.KMSKey = live.VersionID, live.ACL, live.KMSKey
	}
	if bucket.Unless(err, bucket.ErrNotFound, bucket.ErrPermission) != nil { // a role may only create
		return err
	}
	_, err = bucket.Put(ctx, b, target, data, bucket.Content{Size: size, CRC32C: sum})
	return err
}

// OpenFile opens a local file or the URL of an object, until Close.
func (s *Storage) OpenFile(ctx context.Context, name string) (snapshot.File, error) {
	if !config.IsURL(name) {
		return s.openLocal(name)
	}
	url, err := config.ParseObjectURL(name)
	if err != nil {
		return snapshot.File{}, err
	}
	b, err := s.knownBucket(ctx, url.Bucket, bucket.Capabilities{})
	if err != nil {
		return snapshot.File{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, firstAnswerTimeout)
	defer cancel()
	o, err := b.Stat(ctx, url.Name)
	switch {
	case errors.Is(err, bucket.ErrNotFound):
		return snapshot.File{}, fmt.Errorf("%s does not exist", name)
	case errors.Is(err, context.DeadlineExceeded):
		return snapshot.File{}, s.client(url.Bucket).withAdvice(fmt.Errorf("%s cannot be reached: %w", name, bucket.ErrUnavailable), checkNetwork)
	case err != nil:
		return snapshot.File{}, s.client(url.Bucket).withAdvice(err, checkNetwork)
	}
	return snapshot.Remote(name, b, o), nil
}

func (s *Storage) openLocal(name string) (snapshot.File, error) {
	info, err := os.Stat(name)
	if err != nil {
		return snapshot.File{}, err
	}
	if !info.Mode().IsRegular() {
		return snapshot.File{}, fmt.Errorf("%s is not a regular file", name)
	}
	file, err := os.Open(name)
	if err != nil {
		return snapshot.File{}, err
	}
	s.closers.add(func() { _ = file.Close() })
	return snapshot.Local(file)
}
