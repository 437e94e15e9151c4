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
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
	"github.com/cistern-fs/cistern/internal/bucket/limit"
	"github.com/cistern-fs/cistern/internal/bucket/meter"
	"github.com/cistern-fs/cistern/internal/bucket/retry"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/prefetch"
	"github.com/cistern-fs/cistern/internal/data/rights"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	// attachPatience keeps a wrong endpoint from being waited out as an outage.
	attachPatience = 10 * time.Second
	firstSweep     = time.Minute
	sweepInterval  = time.Hour
	removalsAtOnce = 64
)

// connection is the client, limits and retry policy that all buckets of a mount share.
type connection struct {
	once    sync.Once
	err     error
	client  *gcsclient.Client
	limiter *limit.Limiter
	policy  retry.Policy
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
		c.limiter, c.policy = limit.New(conn.OpsPerSec, conn.BytesPerSec), retry.Policy{
			Deadline: r.Deadline, WriteDeadline: r.WriteDeadline, MaxAttempts: r.MaxAttempts, MaxSleep: r.MaxSleep, Multiplier: r.Multiplier,
			StallTimeout: r.ReadStall, WriteStallTimeout: r.WriteStall, Health: &m.health,
			OnRetry: func(method string, err error, stalled bool) {
				m.metrics.Retry(stalled)
				m.opts.Log.Debug("trying a request again", "method", method, "error", err)
			},
		}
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

// metered and impatient follow connect.

func (m *Mount) metered(name string) bucket.Bucket {
	return meter.Wrap(m.connection.client.Bucket(name), m.metrics, m.opts.Log)
}

func (m *Mount) impatient(metered bucket.Bucket) bucket.Bucket {
	policy := m.connection.policy
	policy.Deadline = min(policy.Deadline, attachPatience)
	return retry.Wrap(metered, policy)
}

func (m *Mount) patient(name string, metered bucket.Bucket) *upload.Remote {
	return &upload.Remote{
		Bucket: m.connection.limiter.Wrap(retry.Wrap(metered, m.connection.policy)), Name: name, TempDir: m.root + format.TempDir, Log: m.opts.Log,
	}
}

// remote returns a bucket behind the limits and retries, without a request.
func (m *Mount) remote(ctx context.Context, name string) (*upload.Remote, error) {
	err := m.connect(ctx)
	if err != nil {
		return nil, err
	}
	return m.patient(name, m.metered(name)), nil
}

// openBucket is remote for a bucket that has answered for dir, and said how it is laid out.
func (m *Mount) openBucket(ctx context.Context, name, dir string) (*upload.Remote, error) {
	parsed, err := config.ParseBucket(name)
	if err != nil || parsed != name {
		return nil, bucket.ErrNotFound
	}
	err = m.connect(ctx)
	if err != nil {
		return nil, err
	}
	metered := m.metered(name)
	layout, err := m.impatient(metered).Layout(ctx, dir)
	if err != nil {
		return nil, m.withAdvice(err, checkNetwork)
	}
	if client := m.connection.client; m.cfg.Connection.DirectPathOnly && (client.UsesGRPC() || layout.Zonal && !m.cfg.Mount.ReadOnly) {
		err = client.CheckDirectPath(ctx, name)
	}
	if err != nil {
		return nil, err
	}
	remote := m.patient(name, metered)
	remote.Hierarchical, remote.Zonal = layout.Hierarchical && m.cfg.FileSystem.HNS, layout.Zonal
	return remote, nil
}

// awaitBucket is openBucket for a bucket, or a right to it, that may be made after the mount starts.
func (m *Mount) awaitBucket(ctx context.Context, name string) (*upload.Remote, error) {
	r := &m.cfg.Retry
	pause := gax.Backoff{Initial: min(time.Second, r.MaxSleep), Max: r.MaxSleep, Multiplier: r.Multiplier}
	for attempt := 1; ; attempt++ {
		remote, err := m.openBucket(ctx, name, m.root)
		passing := errors.Is(err, bucket.ErrNotFound) || errors.Is(err, bucket.ErrPermission) || errors.Is(err, bucket.ErrUnavailable)
		if !passing || attempt == r.MaxAttempts {
			return remote, err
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

// reopenBucket is openBucket for one that has answered an earlier server.
func (m *Mount) reopenBucket(ctx context.Context, earlier *volume.Saved) (*upload.Remote, error) {
	err := m.connect(ctx)
	if err != nil {
		return nil, err
	}
	handle := m.connection.client.KnownBucket(earlier.Name, bucket.Layout{Hierarchical: earlier.Hierarchical, Zonal: earlier.Zonal})
	remote := m.patient(earlier.Name, meter.Wrap(handle, m.metrics, m.opts.Log))
	remote.Hierarchical, remote.Zonal = earlier.Hierarchical, earlier.Zonal
	return remote, nil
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
func (m *Mount) attach(ctx context.Context, name string, earlier *volume.Saved) (_ *volume.Volume, err error) {
	v := &volume.Volume{Root: m.root}
	switch {
	case m.snapshot != nil:
		v.Remote, err = m.snapshotBucket(ctx, earlier)
	case earlier != nil:
		v.Remote, err = m.reopenBucket(ctx, earlier)
	case m.cfg.Retry.AtMount && m.bucket != "":
		v.Remote, err = m.awaitBucket(ctx, name)
	default:
		v.Remote, err = m.openBucket(ctx, name, m.root)
	}
	if err != nil {
		return nil, err
	}
	access := m.accessTo(ctx, name, earlier)
	if access.Proofs != nil {
		v.Remote.Bucket = access.Proofs.Observe(v.Remote.Bucket)
		v.Remote.OnRefusal = func() { access.Proofs.Refused(m.root) }
	}
	if m.snapshot != nil {
		v.Snapshot, v.Remote.Bucket = m.snapshot.ID, m.snapshot.View(v.Remote.Bucket, m.opts.Log)
	}
	v.Source = m.store.Source(m.cfg.Connection.Endpoint, name, v.Remote.Bucket, access)
	if m.fleet != nil {
		v.Source.Fleet = m.fleet.Bucket(name, v.Remote.Bucket)
	}
	v.Tree = m.index.Tree(v.Source, index.TreeOptions{Hierarchical: v.Remote.Hierarchical, Hidden: m.root + format.TempDir, OnTemp: m.tempRemover(v.Remote)})
	v.Watcher = prefetch.NewWatcher(m.ctx, v.Scope(), m.prefetchOptions(v))
	if !m.cfg.Mount.ReadOnly {
		go m.sweep(v.Remote)
	}
	return v, nil
}

// accessTo keeps the identity of an earlier server, since the metadata server may be out of reach by now.
func (m *Mount) accessTo(ctx context.Context, name string, earlier *volume.Saved) content.Access {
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
	proofs := rights.New(m.ctx, rights.Options{Bucket: retry.Wrap(m.metered(name), m.connection.policy), TTL: m.cfg.RightsTTL})
	return content.Access{Identity: identity, Proofs: proofs}
}

var wholeFiles = map[config.LoadAtOpen]prefetch.WholeFiles{
	config.LoadAtOpenAuto: prefetch.OnEvidence, config.LoadAtOpenAlways: prefetch.Always, config.LoadAtOpenNever: prefetch.Never,
}

func (m *Mount) prefetchOptions(v *volume.Volume) prefetch.Options {
	files := &m.cfg.FileCache
	opts := prefetch.Options{Bucket: v.Remote.Name, Siblings: files.Prefetch != config.PrefetchOff, WholeFiles: wholeFiles[files.LoadAtOpen], Loads: m.loads()}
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

// tempRemover returns what removes an abandoned temporary object that a listing meets, or nil.
func (m *Mount) tempRemover(remote *upload.Remote) func(*bucket.Object) {
	if m.cfg.Mount.ReadOnly {
		return nil
	}
	var removals errgroup.Group
	removals.SetLimit(removalsAtOnce)
	return func(o *bucket.Object) {
		if name := o.Name; remote.IsAbandoned(o, m.opts.Hooks.Now()) {
			removals.TryGo(func() error { // a later listing meets those that are left
				remote.RemoveTemps(m.ctx, name)
				return nil
			})
		}
	}
}
