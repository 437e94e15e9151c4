package mount

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"time"

	"github.com/googleapis/gax-go/v2"
	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/prefetch"
	"github.com/cistern-fs/cistern/internal/data/rights"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	// attachTimeout keeps a wrong endpoint from being waited out as an outage.
	attachTimeout  = 10 * time.Second
	firstSweep     = time.Minute
	sweepInterval  = time.Hour
	removalsAtOnce = 64
)

// connection is the client, limits and retry policy that all buckets of a mount share.
type connection struct {
	once   sync.Once
	err    error
	client *gcsclient.Client
	runner request.Runner
}

// connect finds the credentials, the first time that it is called.
func (m *Mount) connect(ctx context.Context) error {
	c, auth, conn, r := &m.connection, &m.cfg.Auth, &m.cfg.Connection, &m.cfg.Retry
	c.once.Do(func() {
		c.client, c.err = gcsclient.NewClient(context.WithoutCancel(ctx), gcsclient.Options{
			Endpoint: conn.Endpoint, BillingProject: conn.BillingProject, UserAgent: m.userAgent(), ManagedFolders: m.cfg.FileSystem.ManagedFolders,
			Anonymous: auth.Anonymous, KeyFile: auth.KeyFile, TokenURL: auth.TokenURL, ReuseToken: auth.ReuseToken,
			LocalAddress: conn.LocalAddress, HTTP2: conn.Protocol == config.HTTP2, MaxConns: min(cmp.Or(conn.MaxConns, math.MaxInt), m.limits.sockets),
			MaxIdleConns: conn.MaxIdleConns, Timeout: conn.Timeout,
			GRPC: conn.Protocol == config.GRPC, DirectPathOnly: conn.DirectPathOnly, GRPCConns: conn.GRPCConns, GRPCMetrics: m.exporters.GRPCMetrics,
			OnDirectPath: m.logDirectPath,
		})
		if c.err == nil {
			m.onClose(c.client.Close)
		}
		if c.err == nil && conn.Protocol == config.GRPC && !c.client.UsesGRPC() {
			m.opts.Log.Warn("client-protocol is grpc, which the endpoint turns away; using http1")
		}
		c.runner = request.Runner{Limits: request.NewLimits(conn.OpsPerSec, conn.BytesPerSec), Metrics: m.metrics, Log: m.opts.Log, Policy: request.Policy{
			Deadline: r.Deadline, WriteDeadline: r.WriteDeadline, MaxAttempts: r.MaxAttempts, MaxSleep: r.MaxSleep, Multiplier: r.Multiplier,
			StallTimeout: r.ReadStall, WriteStallTimeout: r.WriteStall, Health: &m.health,
		}}
	})
	return c.err
}

func (m *Mount) logDirectPath(failure error) {
	if failure == nil {
		m.opts.Log.Info("DirectPath works again")
		return
	}
	m.opts.Log.Warn("DirectPath does not work, so gRPC takes the ordinary route until it does", "error", failure)
}

func (m *Mount) userAgent() string {
	agent := strings.TrimSpace("cistern/" + m.opts.Version + " " + m.cfg.Connection.AppName)
	if m.cfg.MountID != "" {
		agent += " (mount-id:" + m.cfg.MountID + ")"
	}
	return agent
}

// checkRunner is for requests that no rate limit may hold up. It follows connect.
func (m *Mount) checkRunner(deadline time.Duration) *request.Runner {
	runner := m.connection.runner
	runner.Limits, runner.Deadline = request.Limits{}, min(runner.Deadline, deadline)
	return &runner
}

// newBucket follows connect, and sends no request.
func (m *Mount) newBucket(name string, can bucket.Capabilities, runner *request.Runner) bucket.Bucket {
	return m.connection.client.Open(gcs.Options{Name: name, Root: m.root, Capabilities: can, Streams: m.cfg.Write.ParallelUploads, Log: m.opts.Log}, runner)
}

// knownBucket returns a bucket whose capabilities are known or do not matter, without a request.
func (m *Mount) knownBucket(ctx context.Context, name string, can bucket.Capabilities) (bucket.Bucket, error) {
	err := m.connect(ctx)
	if err != nil {
		return nil, err
	}
	return m.newBucket(name, can, &m.connection.runner), nil
}

// openBucket returns a bucket once it has answered for dir, and said what it can do.
func (m *Mount) openBucket(ctx context.Context, name, dir string) (bucket.Bucket, error) {
	parsed, err := config.ParseBucket(name)
	if err != nil || parsed != name {
		return nil, bucket.ErrNotFound
	}
	err = m.connect(ctx)
	if err != nil {
		return nil, err
	}
	client := m.connection.client
	can, err := client.Probe(ctx, name, dir, m.checkRunner(attachTimeout))
	if err != nil {
		return nil, m.withAdvice(err, checkNetwork)
	}
	if m.cfg.Connection.DirectPathOnly && (client.UsesGRPC() || can.Append && !m.cfg.Mount.ReadOnly) {
		err = client.CheckDirectPath(ctx, name)
	}
	if err != nil {
		return nil, err
	}
	can.Folders = can.Folders && m.cfg.FileSystem.HNS
	return m.knownBucket(ctx, name, can)
}

// awaitBucket is openBucket for a bucket, or a right to it, that may be made after the mount starts.
func (m *Mount) awaitBucket(ctx context.Context, name string) (bucket.Bucket, error) {
	r := &m.cfg.Retry
	pause := gax.Backoff{Initial: min(time.Second, r.MaxSleep), Max: r.MaxSleep, Multiplier: r.Multiplier}
	for attempt := 1; ; attempt++ {
		b, err := m.openBucket(ctx, name, m.root)
		passing := errors.Is(err, bucket.ErrNotFound) || errors.Is(err, bucket.ErrPermission) || errors.Is(err, bucket.ErrUnavailable)
		if !passing || attempt == r.MaxAttempts {
			return b, err
		}
		if attempt == 1 {
			m.warn("the bucket cannot be mounted yet, and is waited for: " + err.Error())
		} else {
			m.opts.Log.Warn("the bucket cannot be mounted yet", "bucket", name, "error", err)
		}
		stopped := gax.Sleep(m.ctx, pause.Pause())
		if stopped != nil {
			return nil, err
		}
	}
}

const checkNetwork = "check the network and --custom-endpoint"

// withAdvice explains the failure of a first request. inOutage is the advice for a service that does not answer.
func (m *Mount) withAdvice(err error, inOutage string) error {
	switch noToken := m.connection.client.CredentialsFault(); {
	case err == nil, errors.Is(err, context.Canceled):
	case noToken != nil:
		return noToken
	case errors.Is(err, bucket.ErrUnavailable):
		return fmt.Errorf("%w; %s", err, inOutage)
	case errors.Is(err, bucket.ErrPermission):
		return fmt.Errorf("%w; give these credentials the role storage.objectViewer, or choose others with --key-file", err)
	}
	return err
}

// attach builds the layers between the namespace and one bucket.
func (m *Mount) attach(ctx context.Context, name string, earlier *volume.Record) (_ *volume.Volume, err error) {
	var b bucket.Bucket
	switch {
	case m.snapshot != nil:
		b, err = m.snapshotBucket(ctx, earlier)
	case earlier != nil:
		b, err = m.knownBucket(ctx, name, earlier.Capabilities)
	case m.cfg.Retry.AtMount && m.bucket != "":
		b, err = m.awaitBucket(ctx, name)
	default:
		b, err = m.openBucket(ctx, name, m.root)
	}
	if err != nil {
		return nil, err
	}
	v, access := &volume.Volume{Name: name, Root: m.root}, m.accessTo(ctx, name, earlier)
	var reader bucket.Reader
	if b != nil {
		reader = access.Proofs.Observe(b)
	}
	if m.snapshot != nil {
		v.Snapshot, v.Folders, reader = m.snapshot.ID, m.snapshot.Hierarchical, m.snapshot.View(reader, m.opts.Log)
	} else {
		v.Bucket, v.Capabilities = b, b.Capabilities()
	}
	v.Content = m.store.Bucket(m.cfg.Connection.Endpoint, name, reader, access)
	if m.fleet != nil {
		v.Content.Fleet = m.fleet.Bucket(name, reader)
	}
	v.Tree = m.index.Tree(v.Content, index.TreeOptions{Hierarchical: v.Folders, Hidden: m.root + bucket.TempDir, OnTemp: m.tempRemover(b)})
	v.Watcher = prefetch.NewWatcher(m.ctx, v.Scope(), m.prefetchOptions(v))
	if !m.cfg.Mount.ReadOnly {
		go m.sweep(b)
	}
	return v, nil
}

// accessTo keeps the identity of an earlier server, since the metadata server may be out of reach by now.
func (m *Mount) accessTo(ctx context.Context, name string, earlier *volume.Record) content.Access {
	if m.cfg.Offline {
		return content.Access{}
	}
	identity := m.cfg.Tenant
	if identity == "" && earlier != nil {
		identity = earlier.Identity
	}
	if identity == "" && m.disk != nil {
		identity = m.connection.client.Identity(ctx)
	}
	if m.cfg.Tenant == "" && m.disk != nil {
		m.disk.NoteIdentity(identity)
	}
	proofs := rights.New(m.ctx, rights.Options{Bucket: m.newBucket(name, bucket.Capabilities{}, m.checkRunner(config.Forever)), TTL: m.cfg.RightsTTL})
	return content.Access{Identity: identity, Proofs: proofs}
}

var wholeFiles = map[config.LoadAtOpen]prefetch.WholeFiles{
	config.LoadAtOpenAuto: prefetch.OnEvidence, config.LoadAtOpenAlways: prefetch.Always, config.LoadAtOpenNever: prefetch.Never,
}

func (m *Mount) prefetchOptions(v *volume.Volume) prefetch.Options {
	files := &m.cfg.FileCache
	opts := prefetch.Options{Bucket: v.Name, Siblings: files.Prefetch != config.PrefetchOff, WholeFiles: wholeFiles[files.LoadAtOpen], Loads: m.loads()}
	if m.disk == nil {
		return opts
	}
	opts.Fits, opts.Datasets = m.disk.Fits, files.Prefetch == config.PrefetchDataset
	switch {
	case m.wanted != nil: // no guess can do better
		opts.Siblings = false
		opts.Wanted = func(ctx context.Context, visit func(*content.Object) error) error { return m.wanted(ctx, v, visit) }
	case files.Prefetch == config.PrefetchSiblings:
		opts.Room = m.disk.Room
	}
	return opts
}

// loads is how many files are loaded at once when nobody is waiting to read them.
func (m *Mount) loads() int { return min(m.cfg.FileCache.MaxDownloads, unlimitedWorkers) }

func (m *Mount) sweep(b bucket.Bucket) {
	for pause := firstSweep; ; pause = sweepInterval {
		select {
		case <-m.ctx.Done():
			return
		case <-time.After(pause):
		}
		err := b.Temps().Sweep(m.ctx, m.opts.Hooks.Now())
		if err != nil {
			m.opts.Log.Debug("temporary objects were not swept", "bucket", b.Name(), "error", err)
		}
	}
}

// tempRemover returns what removes an abandoned temporary object that a listing meets, or nil.
func (m *Mount) tempRemover(b bucket.Bucket) func(*bucket.Object) {
	if m.cfg.Mount.ReadOnly {
		return nil
	}
	var removals errgroup.Group
	removals.SetLimit(removalsAtOnce)
	return func(o *bucket.Object) {
		if name := o.Name; b.Temps().IsAbandoned(o, m.opts.Hooks.Now()) {
			removals.TryGo(func() error { // a later listing meets those that are left
				b.Temps().Remove(m.ctx, name)
				return nil
			})
		}
	}
}
