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
	remote *upload.Remote
	err    error
}

// NewStorage returns a Storage that the caller closes.
func NewStorage(cfg *config.Config, version string, log *slog.Logger) *Storage {
	return &Storage{
		mount:   &Mount{opts: Options{Config: cfg, Version: version, Log: log}, cfg: cfg, root: cfg.FileSystem.OnlyDir, metrics: metrics.New(), limits: chooseLimits(cfg)},
		spooler: upload.New(upload.Options{TempDir: cfg.Write.TempDir, MaxBytes: cfg.Write.SpoolSize, Parallel: cfg.Write.ParallelUploads, TakeOver: cfg.Write.RapidAppends, Log: log, Now: time.Now}),
		opened:  map[string]openedBucket{},
	}
}

// Close gives the removal of temporary objects a moment, and ends the connection.
func (s *Storage) Close() {
	s.spooler.Close()
	s.mount.runClosers()
}

// Bucket returns a bucket once it has answered for a directory.
func (s *Storage) Bucket(ctx context.Context, name, dir string) (*upload.Remote, error) {
	opened, tried := s.opened[name]
	if !tried {
		opened.remote, opened.err = s.mount.openBucket(ctx, name, dir)
		s.opened[name] = opened
	}
	if opened.err != nil {
		return nil, fmt.Errorf("bucket %s: %w", name, opened.err)
	}
	return opened.remote, nil
}

// Resend uploads one rescued file. It sets request.Attach.
func (s *Storage) Resend(ctx context.Context, request upload.Resend) (upload.Resent, error) {
	request.Attach = func(ctx context.Context, name string) (*upload.Remote, error) {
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
	remote, err := s.mount.remote(ctx, to.Bucket)
	if err != nil {
		return err
	}
	refusal := remote.Replace(ctx, to.Name, data, size)
	if !errors.Is(refusal, bucket.ErrInvalid) {
		return refusal
	}
	// Only now, since a role that may only create cannot ask for the layout.
	remote, err = s.Bucket(ctx, to.Bucket, "")
	if err != nil || !remote.Zonal {
		return refusal
	}
	return remote.Replace(ctx, to.Name, data, size)
}

func (m *Mount) openFile(ctx context.Context, name string) (snapshot.File, error) {
	if !config.IsURL(name) {
		return m.openLocal(name)
	}
	url, err := config.ParseObjectURL(name)
	if err != nil {
		return snapshot.File{}, err
	}
	remote, err := m.remote(ctx, url.Bucket)
	if err != nil {
		return snapshot.File{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, attachPatience)
	defer cancel()
	o, err := remote.Stat(ctx, url.Name)
	switch {
	case errors.Is(err, bucket.ErrNotFound):
		return snapshot.File{}, fmt.Errorf("%s does not exist", name)
	case errors.Is(err, context.DeadlineExceeded):
		return snapshot.File{}, m.withAdvice(fmt.Errorf("%s cannot be reached: %w", name, bucket.ErrUnavailable), checkNetwork)
	case err != nil:
		return snapshot.File{}, m.withAdvice(err, checkNetwork)
	}
	return snapshot.Remote(name, remote, o), nil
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
