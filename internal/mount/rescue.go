package mount

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/cistern-fs/cistern/internal/config"
	"github.com/cistern-fs/cistern/internal/metrics"
	"github.com/cistern-fs/cistern/internal/upload"
)

// Rescuer uploads rescued files over the connection that a mount with the same options would make.
// It is used by one goroutine.
type Rescuer struct {
	buckets *buckets
	spooler *upload.Spooler
	opened  map[string]openedBucket
}

// openedBucket keeps a failure too, so that a wrong endpoint is waited for once and not for each file.
type openedBucket struct {
	remote *upload.Remote
	err    error
}

// NewRescuer mounts nothing.
func NewRescuer(ctx context.Context, cfg *config.Config, version string, log *slog.Logger) (*Rescuer, error) {
	m := &Mount{opts: Options{Config: cfg, Version: version, Log: log}, cfg: cfg, metrics: metrics.New(), limits: chooseLimits(cfg)}
	buckets, err := m.connect(ctx)
	if err != nil {
		return nil, err
	}
	spooler := upload.New(upload.Options{
		TempDir: cfg.Write.TempDir, MaxBytes: cfg.Write.SpoolSize, Parallel: cfg.Write.ParallelUploads, Log: log, Now: time.Now,
	})
	return &Rescuer{buckets: buckets, spooler: spooler, opened: map[string]openedBucket{}}, nil
}

// Upload sends one file. It sets request.Attach.
func (r *Rescuer) Upload(ctx context.Context, request upload.Resend) (upload.Resent, error) {
	request.Attach = r.attach
	return r.spooler.Resend(ctx, request)
}

func (r *Rescuer) attach(ctx context.Context, name string) (*upload.Remote, error) {
	opened, tried := r.opened[name]
	if !tried {
		opened.remote, opened.err = r.buckets.open(ctx, name, nil)
		r.opened[name] = opened
	}
	if opened.err != nil {
		return nil, fmt.Errorf("bucket %s: %w", name, opened.err)
	}
	return opened.remote, nil
}

// Close gives the removal of temporary objects a moment, and ends the connection.
func (r *Rescuer) Close() {
	r.spooler.Close()
	r.buckets.client.Close()
}
