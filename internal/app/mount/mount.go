// Package mount puts the parts of one mount together, serves them to the kernel, and stops them.
// Start and build show the whole. Package service does the work of the commands.
//
// Locks: Mount.ending is held across an upgrade, and comes before all others.
package mount

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/app/service"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/data/fleet"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/kernel/fusefs"
	"github.com/cistern-fs/cistern/internal/kernel/readpath"
	"github.com/cistern-fs/cistern/internal/kernel/supervisor"
	"github.com/cistern-fs/cistern/internal/meta/events"
	"github.com/cistern-fs/cistern/internal/meta/index"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/observe/telemetry"
	"github.com/cistern-fs/cistern/internal/observe/waits"
)

// Options describes a mount.
type Options struct {
	Bucket     string // "" shows every bucket
	MountPoint string
	Config     *config.Config
	Version    string
	Type       string // what follows "fuse." in the mount table
	Log        *slog.Logger
	Hooks      Hooks
	Supervisor *supervisor.Server // nil without --supervise
	// ShowWarning, if set, shows a warning of the start to whoever is waiting for it. The log has it too.
	ShowWarning func(text string)
}

// Hooks lets a test set the clock and fail calls to the disk.
type Hooks struct {
	Now  func() time.Time
	Fail func(call string) error
	// NoKernelEntries keeps the kernel, which has its own clock, from caching names.
	NoKernelEntries bool
}

type phase int32

const (
	starting phase = iota
	serving
	stopping
	handedOver // to the mount's next server
)

// Mount is a running file system.
type Mount struct {
	opts   Options
	cfg    *config.Config
	log    *slog.Logger
	limits limits
	point  fusefs.MountPoint

	// The parts, in the order in which they are built.
	metrics  *metrics.Set
	waits    waits.Recorder
	storage  *Storage
	target   service.Target
	wanted   *service.PrefetchList // or nil
	disk     *diskcache.Cache      // nil without a file cache
	content  *content.Store
	index    *index.Cache
	fleet    *fleet.Fleet // or nil
	spooler  *upload.Spooler
	ns       *namespace.Namespace
	listener *events.Listener // or nil
	service  *service.Service
	server   *fusefs.Server
	control  *control.Server // nil if the mount's device is unknown

	ctx       context.Context // of the work that the mount starts by itself
	cancel    context.CancelFunc
	closers   closers
	closeOnce sync.Once
	served    chan struct{} // closed when the kernel sends no more requests
	phase     atomic.Int32
	ending    sync.Mutex // keeps a stop and an upgrade apart
}

func newMount(opts Options) *Mount {
	if opts.Hooks.Now == nil {
		opts.Hooks.Now = time.Now
	}
	m := &Mount{opts: opts, cfg: opts.Config, log: opts.Log, limits: chooseLimits(opts.Config), metrics: metrics.New(), served: make(chan struct{})}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	return m
}

// Start returns once the mount works. ctx bounds only the start.
func Start(ctx context.Context, opts Options) (*Mount, error) {
	m := newMount(opts)
	for _, step := range []func(context.Context) error{m.prepareMountPoint, m.build, m.serveMetrics, m.listOnMount, m.serveKernel, m.announce} {
		if err := step(ctx); err != nil {
			m.close(context.WithoutCancel(ctx))
			return nil, err
		}
	}
	return m, nil
}

// build makes every part below the kernel, each from those before it. They are closed in the opposite order.
func (m *Mount) build(ctx context.Context) (err error) {
	started := time.Now()
	exporters := telemetry.Start(ctx, m.telemetryOptions())
	m.closers.add(exporters.Close)
	m.log, m.metrics.Tracer = exporters.Log, exporters.Tracer

	// The way to the buckets, and the files that say what to show and what to prefetch.
	m.storage = &Storage{cfg: m.cfg, version: m.opts.Version, log: m.log, metrics: m.metrics, grpcMetrics: exporters.GRPCMetrics, sockets: m.limits.sockets}
	m.closers.add(m.storage.Close)
	if m.target, err = m.storage.resolveTarget(ctx, m.opts.Bucket); err != nil {
		return err
	}
	if m.wanted, err = m.readPrefetchList(ctx); err != nil {
		return err
	}

	// Reads: the caches of content and metadata, which all of the mount's buckets share.
	if m.disk, err = m.openDisk(); err != nil {
		return err
	}
	if m.content, err = content.NewStore(m.contentOptions()); err != nil {
		return err
	}
	m.closers.add(m.content.Close)
	m.index = index.New(m.indexOptions())
	m.closers.add(m.index.Close)
	if m.fleet, err = m.joinFleet(ctx); err != nil {
		return err
	}

	// Writes.
	m.spooler = upload.New(m.spoolOptions())
	m.closers.add(m.spooler.Close)
	if err = m.prepareSpool(); err != nil {
		return err
	}

	// The file system. It calls m.attach for each bucket that it shows.
	if m.ns, err = m.openNamespace(ctx); err != nil {
		return err
	}
	if err = m.checkCredentials(ctx); err != nil {
		return err
	}
	m.checkOnlyDir(ctx)
	if m.listener, err = m.subscribe(ctx); err != nil {
		return err
	}

	// The commands.
	m.service = &service.Service{
		Target: m.target, Config: m.cfg, Version: m.opts.Version, MountPoint: m.point.String(), Started: started, Loads: m.loads(), ListMemory: m.limits.lists,
		Namespace: m.ns, Index: m.index, Content: m.content, Spooler: m.spooler, Disk: m.disk, Fleet: m.fleet, Listener: m.listener,
		Metrics: m.metrics, Waits: &m.waits, Reentry: m.point.Reentry, Supervisor: m.supervisorStatus,
		ReadPath: func() (readpath.Path, string) { return m.server.ReadPath() },
	}
	m.service.RegisterMetrics()
	return nil
}

// closers are run from the last to the first.
type closers []func()

func (c *closers) add(closer func()) { *c = append(*c, closer) }

func (c *closers) run() {
	for _, closer := range slices.Backward(*c) {
		closer()
	}
}
