// Package mount puts one mount together, runs it, and answers the commands that are sent to it.
//
// Locks: Mount.ending is held across an upgrade, and comes before all others. Those of one command guard its own counts, and are held across no request.
package mount

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/data/fleet"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/dirops"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/kernel/fusefs"
	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
	"github.com/cistern-fs/cistern/internal/kernel/readpath"
	"github.com/cistern-fs/cistern/internal/kernel/supervisor"
	"github.com/cistern-fs/cistern/internal/meta/events"
	"github.com/cistern-fs/cistern/internal/meta/index"
	"github.com/cistern-fs/cistern/internal/meta/snapshot"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/observe/telemetry"
	"github.com/cistern-fs/cistern/internal/observe/waits"
)

const (
	mib = 1 << 20
	// unlimitedWorkers stands for a count of -1, where something has to be allocated for each.
	unlimitedWorkers = 1024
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
	opts         Options
	cfg          *config.Config
	bucket, root string             // what is mounted, which a snapshot may decide
	snapshot     *snapshot.Snapshot // or nil
	wanted       wantedFiles        // or nil
	connection   connection
	waits        waits.Recorder
	began        time.Time
	point        fusefs.MountPoint
	metrics      *metrics.Set
	exporters    telemetry.Exporters
	disk         *diskcache.Cache // nil without a file cache
	fleet        *fleet.Fleet     // or nil
	listener     *events.Listener // or nil
	store        *content.Store
	index        *index.Cache
	spooler      *upload.Spooler
	health       request.Health
	limits       limits
	ns           *namespace.Namespace
	server       *fusefs.Server
	control      *control.Server // nil if the mount's device is unknown

	ctx       context.Context // of the work that the mount starts by itself
	cancel    context.CancelFunc
	closers   []func() // run last to first
	closeOnce sync.Once
	served    chan struct{} // closed when the kernel has let go
	phase     atomic.Int32
	ending    sync.Mutex // keeps a stop and an upgrade apart
}

// Start returns once the mount works. ctx bounds only the start.
func Start(ctx context.Context, opts Options) (_ *Mount, err error) {
	if opts.Hooks.Now == nil {
		opts.Hooks.Now = time.Now
	}
	m := &Mount{opts: opts, cfg: opts.Config, metrics: metrics.New(), limits: chooseLimits(opts.Config), served: make(chan struct{})}
	m.bucket, m.root, m.began = opts.Bucket, m.cfg.FileSystem.OnlyDir, time.Now()
	m.ctx, m.cancel = context.WithCancel(context.WithoutCancel(ctx))
	defer func() {
		if err != nil {
			m.close(context.WithoutCancel(ctx))
		}
	}()
	steps := []func(context.Context) error{
		m.prepareMountPoint, m.startExports, m.openSnapshot, m.openPrefetchList, m.openCaches, m.joinFleet, m.openNamespace,
		m.checkCredentials, m.checkOnlyDir, m.subscribe, m.serveMetrics, m.listOnMount, m.mount, m.forgetInherited, m.announce,
	}
	for _, step := range steps {
		err = step(ctx)
		if err != nil {
			return nil, err
		}
	}
	m.phase.Store(int32(serving))
	if m.inherited() == nil {
		m.opts.Log.Info("mounted", "bucket", m.bucket, "dir", m.point.String(), "version", opts.Version)
	} else {
		m.opts.Log.Warn("took the mount over", "dir", m.point.String(), "cause", opts.Supervisor.History.Cause, "version", opts.Version)
	}
	return m, nil
}

func (m *Mount) prepareMountPoint(context.Context) (err error) {
	if connection := m.inherited(); connection != nil {
		m.point = connection.Point()
	} else {
		m.point, err = fusefs.Prepare(m.opts.MountPoint, m.opts.Log)
	}
	if err != nil {
		return err
	}
	m.cfg.Mount.ReadOnly = m.cfg.Mount.ReadOnly || m.point.MountedReadOnly()
	if m.inherited() != nil {
		return nil
	}
	return m.checkDirs()
}

func (m *Mount) onClose(closer func()) { m.closers = append(m.closers, closer) }

func (m *Mount) runClosers() {
	for _, closer := range slices.Backward(m.closers) {
		closer()
	}
}

// checkDirs refuses a directory that the mount would hide, since the mount would then wait for itself.
func (m *Mount) checkDirs() error {
	dirs := map[string]string{"--cache-dir": m.cfg.FileCache.Dir, "--log-file": m.cfg.Log.File}
	if !m.cfg.Mount.ReadOnly {
		dirs["--temp-dir"] = m.cfg.Write.TempDir
	}
	table, err := mounttable.Read()
	if err != nil {
		return err
	}
	table[m.point.String()] = mounttable.Entry{Dir: m.point.String(), Type: "fuse"}
	for flag, dir := range dirs {
		if place, err := table.Locate(dir); dir != "" && err == nil && place.Mount.Dir == m.point.String() {
			return fmt.Errorf("%s %s lies inside the mount point; choose a place outside it", flag, dir)
		}
	}
	return nil
}

func (m *Mount) openCaches(context.Context) (err error) {
	files, meta := &m.cfg.FileCache, &m.cfg.Metadata
	if files.Dir != "" {
		m.disk, err = diskcache.Open(diskcache.Options{
			Dir: files.Dir, Limit: files.MaxSize, Epoch: files.Eviction == config.EvictionEpoch, MaxFiles: m.limits.cacheFiles,
			MinFreePercent: int64(m.cfg.MinFreePercent), Log: m.opts.Log, Fail: m.opts.Hooks.Fail,
		})
		switch {
		case err == nil:
			m.onClose(m.disk.Close)
		case m.inherited() != nil: // a slow mount is better than a dead one
			m.opts.Log.Error("going on without the file cache", "error", err)
		default:
			return fmt.Errorf("%w; give --cache-dir a directory that this user may write to", err)
		}
	}
	m.store, err = content.NewStore(content.Options{
		Disk: m.disk, Include: files.Include, Exclude: files.Exclude, LoadOnRangeRead: files.CacheForRangeRead,
		Memory: m.limits.buffers, MaxDownloads: int64(files.MaxDownloads), DownloadsPerFile: files.DownloadsPerFile, MaxRequest: files.ChunkSize,
		Metrics: m.metrics, Log: m.opts.Log, OnDamage: func(o *content.Object) bool { return m.ns.Damaged(o) },
		OnUnverified:   func(o *content.Object) { m.ns.DropPages(o) },
		StoppableLoads: files.StopLoadAtClose, OnMostlyRead: func(o *content.Object) { m.ns.MostlyRead(o) },
	})
	if err != nil {
		return err
	}
	m.onClose(m.store.Close)

	fs := &m.cfg.FileSystem
	opts := index.Options{
		TTL: meta.TTL, NegativeTTL: meta.NegativeTTL, ListTTL: m.cfg.Mount.ListCacheTTL, StatBytes: meta.StatCacheSize, TypeBytes: meta.TypeCacheSize,
		ImplicitDirs: fs.ImplicitDirs, Owners: fs.PosixMetadata, Xattrs: fs.Xattrs, CheckSymlinks: fs.StrongConsistency, Now: m.opts.Hooks.Now,
	}
	if meta.Prefetch {
		opts.ListAhead, opts.BurstEntries = min(meta.PrefetchWorkers, unlimitedWorkers), meta.PrefetchEntries
	}
	m.index = index.New(opts)
	m.onClose(m.index.Close)
	return nil
}

func (m *Mount) openNamespace(ctx context.Context) error {
	cfg, fs := m.cfg, &m.cfg.FileSystem
	m.spooler = upload.New(upload.Options{
		TempDir: cfg.Write.TempDir, MaxBytes: cfg.Write.SpoolSize, MaxFiles: int64(m.limits.spoolFiles), MinFreePercent: int64(cfg.MinFreePercent),
		Streaming: cfg.Write.Streaming, TakeOver: cfg.Write.RapidAppends, Finalize: cfg.Write.Finalize,
		Log: m.opts.Log, Now: m.opts.Hooks.Now, Fail: m.opts.Hooks.Fail,
	})
	err := m.prepareSpool()
	if err != nil {
		return err
	}
	if !cfg.Offline {
		err = m.connect(ctx)
	}
	if err != nil {
		return err
	}
	m.onClose(m.spooler.Close)
	journal, err := m.openJournal()
	if err != nil {
		return err
	}
	m.ns, err = namespace.New(ctx, namespace.Options{
		Bucket: m.bucket, Attach: m.attach, Index: m.index, Spooler: m.spooler, Journal: journal,
		UID: fs.UID, GID: fs.GID, FileMode: fs.FileMode, DirMode: fs.DirMode, NodeBytes: m.limits.nodes,
		ReadOnly: cfg.Mount.ReadOnly, CheckAtOpen: fs.StrongConsistency, StandardSymlinks: fs.StandardSymlinks, NoKernelEntries: m.opts.Hooks.NoKernelEntries,
		Hidden: dirops.Hidden(fs.RemoveHidden), RenameDirLimit: fs.RenameDirLimit, CommitInterval: cfg.Write.CommitInterval, CreateEmpty: cfg.Write.CreateEmpty, Log: m.opts.Log,
	})
	return err
}

func (m *Mount) prepareSpool() error {
	if m.cfg.Mount.ReadOnly {
		return nil
	}
	if m.inherited() != nil {
		go m.clearDeadSpools()
		return nil
	}
	err := m.spooler.Prepare()
	switch {
	case err == nil:
	case m.cfg.Write.TempDir == filepath.Clean(os.TempDir()): // a container that only reads may have no /tmp that it can write to
		m.warn("files cannot be written until --temp-dir can: " + err.Error())
	default:
		return fmt.Errorf("%w; give --temp-dir a directory that this user may write to", err)
	}
	return nil
}

func (m *Mount) listOnMount(ctx context.Context) error {
	list := func(ctx context.Context) error {
		v := m.ns.Attached()[m.bucket]
		if v == nil { // a mount of every bucket
			return nil
		}
		return v.Tree.Scan(ctx, v.Root, index.ForUser, func(string, []index.Entry) error { return nil })
	}
	when := m.cfg.Metadata.PrefetchOnMount
	if when == config.MountPrefetchSync && m.inherited() != nil { // callers are waiting
		when = config.MountPrefetchAsync
	}
	switch when {
	case config.MountPrefetchSync:
		return list(ctx)
	case config.MountPrefetchAsync:
		go func() {
			if err := list(m.ctx); err != nil && m.ctx.Err() == nil {
				m.opts.Log.Warn("the bucket was not listed in full", "error", err)
			}
		}()
	case config.MountPrefetchDisabled:
	}
	return nil
}

func (m *Mount) mount(context.Context) (err error) {
	given := &m.cfg.Mount
	opts := fusefs.Options{
		Settings: readpath.Settings{
			Want: readpath.Path(given.ReadPath), ReadOnly: given.ReadOnly, DirectReads: given.DirectReads, WritablePassthroughFrom: given.WritablePassthroughFrom,
			CheckAtOpen: m.cfg.FileSystem.StrongConsistency, StopLoadAtClose: m.cfg.FileCache.StopLoadAtClose,
		},
		Source: cmp.Or(m.bucket, "cistern"), Type: cmp.Or(m.opts.Type, "cistern"), Words: given.Options, AllowOther: given.AllowOther,
		SerialDirOps: given.SerialDirOps, Xattrs: m.cfg.FileSystem.Xattrs, KernelParamsFile: given.KernelParamsFile,
		MaxBackground: given.MaxBackground, CongestionThreshold: given.CongestionThreshold, MaxReadAhead: given.MaxReadAhead,
		Deadline: m.cfg.Retry.Deadline, Outage: m.health.Failing,
		NoKernelEntries: m.opts.Hooks.NoKernelEntries, Metrics: m.metrics, Waits: &m.waits, Log: m.opts.Log,
	}
	opts.DiskWorks = func() bool { return m.disk != nil && m.disk.Readable() }
	switch {
	case m.disk == nil:
		opts.NoPassthrough = "passthrough needs a file cache"
	case !m.disk.Local():
		opts.NoPassthrough = "passthrough needs a cache on a local disk"
	case !m.cfg.Mount.ReadOnly && m.cfg.Mount.WritablePassthroughFrom == config.Unlimited:
		opts.NoPassthrough = "--writable-passthrough-min-size-mb turns passthrough off"
	default:
		opts.StackedCache = m.disk.Stacked()
	}
	if connection := m.inherited(); connection != nil {
		m.server, err = fusefs.Resume(connection, m.opts.Supervisor.Device, m.ns, opts)
	} else {
		m.server, err = fusefs.Mount(m.point, m.ns, opts)
	}
	if err != nil {
		return err
	}
	if m.server.Device != "" {
		m.control = control.Serve(m.server.Device, m, control.Options{Metrics: m.metrics.Handler(), OwnNamespace: m.cfg.Tenant != "", Log: m.opts.Log})
	} else {
		m.opts.Log.Warn("commands cannot reach this mount, since this kernel does not say which one its descriptor is")
	}
	go func() {
		defer close(m.served)
		m.server.Serve()
	}()
	return nil
}
