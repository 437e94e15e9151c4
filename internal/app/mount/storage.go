package mount

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"time"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/meta/snapshot"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

// Storage reaches buckets as a mount with the same options would, for a command that mounts nothing.
// It connects only when it must, so local files need no credentials. It is used by one goroutine.
type Storage struct {
	mount   *Mount
	spooler *upload.Spooler
	opened  map[string]openedBucket
}

// openedBucket keeps a failure too, so that a wrong endpoint is waited for once and not for each file.
type openedBucket struct {
	bucket bucket.Bucket
	err    error
}

// NewStorage returns a Storage that the caller closes.
func NewStorage(cfg *config.Config, version string, log *slog.Logger) *Storage {
	return &Storage{
		mount:   &Mount{opts: Options{Config: cfg, Version: version, Log: log}, cfg: cfg, root: cfg.FileSystem.OnlyDir, metrics: metrics.New(), limits: chooseLimits(cfg)},
		spooler: upload.New(upload.Options{TempDir: cfg.Write.TempDir, MaxBytes: cfg.Write.SpoolSize, TakeOver: cfg.Write.RapidAppends, Log: log, Now: time.Now}),
		opened:  map[string]openedBucket{},
	}
}

// Close gives the removal of temporary objects a moment, and ends the connection.
func (s *Storage) Close() {
	s.spooler.Close()
	s.mount.runClosers()
}

// Bucket returns a bucket once it has answered for a directory.
func (s *Storage) Bucket(ctx context.Context, name, dir string) (bucket.Bucket, error) {
	opened, tried := s.opened[name]
	if !tried {
		opened.bucket, opened.err = s.mount.openBucket(ctx, name, dir)
		s.opened[name] = opened
	}
	if opened.err != nil {
		return nil, fmt.Errorf("bucket %s: %w", name, opened.err)
	}
	return opened.bucket, nil
}

// Resend uploads one rescued file. It sets request.Attach.
func (s *Storage) Resend(ctx context.Context, request upload.Resend) (upload.Resent, error) {
	request.Attach = func(ctx context.Context, name string) (bucket.Bucket, error) {
		return s.Bucket(ctx, name, s.mount.cfg.FileSystem.OnlyDir)
	}
	return s.spooler.Resend(ctx, request)
}

// OpenFile opens a local file or a gs:// one, until Close.
func (s *Storage) OpenFile(ctx context.Context, name string) (snapshot.File, error) {
	return s.mount.openFile(ctx, name)
}

// Upload stores size bytes as an object, in place of any that has its name.
func (s *Storage) Upload(ctx context.Context, to config.ObjectURL, data io.ReaderAt, size int64) error {
	b, err := s.mount.knownBucket(ctx, to.Bucket, bucket.Capabilities{})
	if err != nil {
		return err
	}
	refusal := replace(ctx, b, to.Name, data, size)
	if !errors.Is(refusal, bucket.ErrInvalid) {
		return refusal
	}
	// Only now, since a role that may only create cannot ask for the layout.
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

func (m *Mount) openFile(ctx context.Context, name string) (snapshot.File, error) {
	if !config.IsURL(name) {
		return m.openLocal(name)
	}
	url, err := config.ParseObjectURL(name)
	if err != nil {
		return snapshot.File{}, err
	}
	b, err := m.knownBucket(ctx, url.Bucket, bucket.Capabilities{})
	if err != nil {
		return snapshot.File{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, attachTimeout)
	defer cancel()
	o, err := b.Stat(ctx, url.Name)
	switch {
	case errors.Is(err, bucket.ErrNotFound):
		return snapshot.File{}, fmt.Errorf("%s does not exist", name)
	case errors.Is(err, context.DeadlineExceeded):
		return snapshot.File{}, m.withAdvice(fmt.Errorf("%s cannot be reached: %w", name, bucket.ErrUnavailable), checkNetwork)
	case err != nil:
		return snapshot.File{}, m.withAdvice(err, checkNetwork)
	}
	return snapshot.Remote(name, b, o), nil
}

func (m *Mount) openLocal(name string) (snapshot.File, error) {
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
	m.onClose(func() { _ = file.Close() })
	return snapshot.Local(file)
}
