package mount

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/limit"
	"github.com/cistern-fs/cistern/internal/bucket/meter"
	"github.com/cistern-fs/cistern/internal/bucket/retry"
	"github.com/cistern-fs/cistern/internal/config"
	"github.com/cistern-fs/cistern/internal/format"
	"github.com/cistern-fs/cistern/internal/index"
	"github.com/cistern-fs/cistern/internal/namespace/volume"
	"github.com/cistern-fs/cistern/internal/prefetch"
	"github.com/cistern-fs/cistern/internal/upload"
)

const (
	// attachPatience keeps a wrong endpoint from being waited out as an outage.
	attachPatience = 10 * time.Second
	firstSweep     = time.Minute
	sweepInterval  = time.Hour
)

// buckets is the connection, limits and retry policy that all buckets of a mount share.
type buckets struct {
	*Mount
	client  *gcs.Client
	limiter *limit.Limiter
	policy  retry.Policy
}

func (m *Mount) connect(ctx context.Context) (*buckets, error) {
	auth, conn, r := &m.cfg.Auth, &m.cfg.Connection, &m.cfg.Retry
	client, err := gcs.NewClient(context.WithoutCancel(ctx), gcs.Options{
		Endpoint: conn.Endpoint, BillingProject: conn.BillingProject, UserAgent: strings.TrimSpace("cistern/" + m.opts.Version + " " + conn.AppName),
		Anonymous: auth.Anonymous, KeyFile: auth.KeyFile, TokenURL: auth.TokenURL, ReuseToken: auth.ReuseToken,
		LocalAddress: conn.LocalAddress, HTTP2: conn.HTTP2, MaxConns: min(cmp.Or(conn.MaxConns, math.MaxInt), m.limits.sockets),
		MaxIdleConns: conn.MaxIdleConns, Timeout: conn.Timeout,
	})
	if err != nil {
		return nil, err
	}
	m.onClose(client.Close)
	return &buckets{Mount: m, client: client, limiter: limit.New(conn.OpsPerSec, conn.BytesPerSec), policy: retry.Policy{
		Deadline: r.Deadline, WriteDeadline: r.WriteDeadline, MaxAttempts: r.MaxAttempts, MaxSleep: r.MaxSleep, Multiplier: r.Multiplier,
		StallTimeout: r.ReadStall, WriteStallTimeout: r.WriteStall, Health: &m.health,
		OnRetry: func(method string, err error, stalled bool) {
			m.metrics.Retry(stalled)
			m.opts.Log.Debug("trying a request again", "method", method, "error", err)
		},
	}}, nil
}

// open returns a bucket behind the limits and retries, once it has answered this server or an earlier one.
func (b *buckets) open(ctx context.Context, name string, earlier *volume.Saved) (_ *upload.Remote, err error) {
	if parsed, err := config.ParseBucket(name); err != nil || parsed != name {
		return nil, bucket.ErrNotFound
	}
	metered := meter.Wrap(b.client.Bucket(name), b.metrics, b.opts.Log)
	hierarchical := earlier != nil && earlier.Hierarchical
	if earlier == nil {
		hierarchical, err = b.isHierarchical(ctx, name, metered)
	}
	if err != nil {
		return nil, err
	}
	return &upload.Remote{
		Bucket: b.limiter.Wrap(retry.Wrap(metered, b.policy)), Name: name,
		TempDir: b.cfg.FileSystem.OnlyDir + format.TempDir, Hierarchical: hierarchical, Log: b.opts.Log,
	}, nil
}

// attach builds the layers between the namespace and one bucket.
func (b *buckets) attach(ctx context.Context, name string, earlier *volume.Saved) (*volume.Volume, error) {
	remote, err := b.open(ctx, name, earlier)
	if err != nil {
		return nil, err
	}
	files := &b.cfg.FileCache
	source := b.store.Source(b.cfg.Connection.Endpoint, name, remote.Bucket)
	remote.Bucket = source
	v := &volume.Volume{
		Root: b.cfg.FileSystem.OnlyDir, Source: source, Remote: remote,
		Tree: b.index.Tree(source, index.TreeOptions{Hierarchical: remote.Hierarchical, Hidden: remote.TempDir}),
	}
	opts := prefetch.Options{Bucket: name, Siblings: files.Prefetch != config.PrefetchOff, Loads: b.loads()}
	if files.Prefetch == config.PrefetchDataset && b.disk != nil {
		opts.Fits = b.disk.Fits
	} else if opts.Siblings && b.disk != nil {
		opts.Room = b.disk.Room
	}
	v.Watcher = prefetch.NewWatcher(b.ctx, v.Scope(), opts)
	if !b.cfg.Mount.ReadOnly {
		go b.sweep(v.Remote)
	}
	return v, nil
}

// loads is how many files are loaded at once when nobody is waiting to read them.
func (m *Mount) loads() int { return min(m.cfg.FileCache.MaxDownloads, unlimitedWorkers) }

func (b *buckets) isHierarchical(ctx context.Context, name string, remote bucket.Bucket) (bool, error) {
	policy := b.policy
	policy.Deadline = min(policy.Deadline, attachPatience)
	layout, err := retry.Wrap(remote, policy).Layout(ctx, b.cfg.FileSystem.OnlyDir)
	switch {
	case errors.Is(err, bucket.ErrUnavailable):
		return false, fmt.Errorf("%w; check the network and --custom-endpoint", err)
	case errors.Is(err, bucket.ErrPermission):
		return false, fmt.Errorf("%w; give these credentials the role storage.objectViewer, or choose others with --key-file", err)
	case err != nil:
		return false, err
	case layout.Zonal:
		return false, fmt.Errorf("%q is a zonal bucket, which needs gRPC; Cistern mounts regional and multi-region buckets", name)
	}
	return layout.Hierarchical && b.cfg.FileSystem.HNS, nil
}

func (m *Mount) sweep(remote *upload.Remote) {
	for pause := firstSweep; ; pause = sweepInterval {
		select {
		case <-m.ctx.Done():
			return
		case <-time.After(pause):
		}
		err := remote.Sweep(m.ctx, m.opts.Hooks.Now())
		if err != nil {
			m.opts.Log.Debug("temporary objects were not swept", "bucket", remote.Name, "error", err)
		}
	}
}
