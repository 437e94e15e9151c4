package mount

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/service"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/data/fleet"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/dirops"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/meta/events"
	"github.com/cistern-fs/cistern/internal/meta/index"
	"github.com/cistern-fs/cistern/internal/observe/telemetry"
)

func (m *Mount) telemetryOptions() telemetry.Options {
	auth := &m.cfg.Auth
	return telemetry.Options{
		Export: telemetry.Export(m.cfg.Export), Version: m.opts.Version, MountID: m.cfg.MountID, Metrics: m.metrics.Gatherer(), Log: m.log,
		KeyFile: auth.KeyFile, NoMetadataServer: auth.Anonymous || m.cfg.Offline || m.cfg.Connection.Endpoint != "" || bucket.IsS3(m.opts.Bucket),
	}
}

func (m *Mount) readPrefetchList(ctx context.Context) (*service.PrefetchList, error) {
	if m.cfg.FileCache.PrefetchList == "" {
		return nil, nil
	}
	file, err := m.storage.OpenFile(ctx, m.cfg.FileCache.PrefetchList)
	if err != nil {
		return nil, fmt.Errorf("cannot open --file-cache-prefetch-list: %w", err)
	}
	return service.ReadPrefetchList(ctx, file, m.target, m.point.String(), m.limits.lists)
}

func (m *Mount) openDisk() (*diskcache.Cache, error) {
	files := &m.cfg.FileCache
	if files.Dir == "" {
		return nil, nil
	}
	disk, err := diskcache.Open(diskcache.Options{
		Dir: files.Dir, Limit: files.MaxSize, Epoch: files.Eviction == config.EvictionEpoch, MaxFiles: m.limits.cacheFiles,
		MinFreePercent: int64(m.cfg.MinFreePercent), Log: m.log, Fail: m.opts.Hooks.Fail,
	})
	if err != nil {
		return nil, m.withoutCache("file cache", fmt.Errorf("%w; give --cache-dir a directory that this user may write to", err))
	}
	m.closers.add(disk.Close)
	return disk, nil
}

// withoutCache fails a new mount whose cache cannot be used. A mount that is being taken over goes on, since it has open files.
func (m *Mount) withoutCache(name string, cause error) error {
	if !m.takesOver() {
		return cause
	}
	m.log.Error("going on without the "+name, "error", cause)
	return nil
}

func (m *Mount) contentOptions() content.Options {
	files := &m.cfg.FileCache
	return content.Options{
		Disk: m.disk, Include: files.Include, Exclude: files.Exclude, LoadOnRangeRead: files.CacheForRangeRead, StoppableLoads: files.StopLoadAtClose,
		Memory: m.limits.buffers, DownloadsPerFile: files.DownloadsPerFile, MaxRequest: files.ChunkSize,
		MaxDownloads: int64(min(files.MaxDownloads, m.limits.sockets)), // loads then leave some connections to readers
		Metrics:      m.metrics, Log: m.log,
		// m.ns is built later, but before the first read.
		OnDamage:     func(o *content.Object) bool { return m.ns.Damaged(o) },
		OnUnverified: func(o *content.Object) { m.ns.DropPages(o) },
		OnMostlyRead: func(o *content.Object) { m.ns.MostlyRead(o) },
	}
}

func (m *Mount) indexOptions() index.Options {
	meta, fs := &m.cfg.Metadata, &m.cfg.FileSystem
	opts := index.Options{
		TTL: meta.TTL, NegativeTTL: meta.NegativeTTL, ListTTL: m.cfg.Mount.ListCacheTTL, StatBytes: meta.StatCacheSize, TypeBytes: meta.TypeCacheSize,
		ImplicitDirs: fs.ImplicitDirs, Owners: fs.PosixMetadata, Xattrs: fs.Xattrs, CheckSymlinks: fs.StrongConsistency, SoleWriter: m.writesBack(),
		Now: m.opts.Hooks.Now,
	}
	if meta.Prefetch {
		opts.ListAhead, opts.BurstEntries = min(meta.PrefetchWorkers, unlimitedWorkers), meta.PrefetchEntries
	}
	return opts
}

func (m *Mount) joinFleet(ctx context.Context) (*fleet.Fleet, error) {
	nodes := &m.cfg.Fleet
	if len(nodes.URLs) == 0 {
		return nil, nil
	}
	if err := cmp.Or(m.onlyOnCloudStorage("--fleet-cache"), m.cfg.CheckTLS()); err != nil {
		return nil, err
	}
	if err := m.storage.connect(ctx, m.target.Bucket); err != nil {
		return nil, err
	}
	f, err := fleet.New(ctx, fleet.Options{
		URLs: nodes.URLs, CAFile: nodes.CAFile, DNSServer: nodes.DNSServer, Authorize: m.storage.gcs.Authorize,
		MaxIdleConns: min(m.limits.sockets/2, unlimitedWorkers), Log: m.log,
	})
	if err != nil {
		return nil, m.withoutCache("fleet cache", err)
	}
	m.closers.add(f.Close)
	return f, nil
}

func (m *Mount) spoolOptions() upload.Options {
	write := &m.cfg.Write
	opts := upload.Options{
		TempDir: write.TempDir, MaxBytes: write.SpoolSize, MaxFiles: int64(m.limits.spoolFiles), MinFreePercent: int64(m.cfg.MinFreePercent),
		Streaming: write.Streaming, Streams: write.ParallelUploads, TakeOver: write.RapidAppends, Finalize: write.Finalize,
		Endpoint: m.storage.endpoint, Log: m.log, Now: m.opts.Hooks.Now, Fail: m.opts.Hooks.Fail,
	}
	if m.writesBack() {
		opts.Backlog = backlog{m}
	}
	return opts
}

func (m *Mount) prepareSpool() error {
	if m.cfg.Mount.ReadOnly {
		return nil
	}
	if m.takesOver() {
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

func (m *Mount) openNamespace(ctx context.Context) (_ *namespace.Namespace, err error) {
	cfg, fs := m.cfg, &m.cfg.FileSystem
	if !cfg.Offline || bucket.IsS3(m.target.Bucket) { // the cache keys need S3's endpoint, which takes no request
		err = m.storage.connect(ctx, m.target.Bucket)
	}
	var journal *namespace.Journal
	if err == nil && m.opts.Supervisor != nil {
		journal, err = namespace.OpenJournal(m.opts.Supervisor.Journal)
	}
	if err != nil {
		return nil, err
	}
	return namespace.New(ctx, namespace.Options{
		Bucket: m.target.Bucket, Attach: m.attach, Index: m.index, Spooler: m.spooler, Journal: journal,
		UID: fs.UID, GID: fs.GID, FileMode: fs.FileMode, DirMode: fs.DirMode, NodeBytes: m.limits.nodes,
		ReadOnly: cfg.Mount.ReadOnly, WriteBack: m.writesBack(), CheckAtOpen: fs.StrongConsistency, StandardSymlinks: fs.StandardSymlinks, NoKernelEntries: m.opts.Hooks.NoKernelEntries,
		Hidden: dirops.Hidden(fs.RemoveHidden), RenameDirLimit: fs.RenameDirLimit, CommitInterval: cfg.Write.CommitInterval, CreateEmpty: cfg.Write.CreateEmpty, Log: m.log,
	})
}

// subscribe comes before anything is cached, since a subscription receives only later changes.
func (m *Mount) subscribe(ctx context.Context) (*events.Listener, error) {
	if m.cfg.Notifications.Name == "" {
		return nil, nil
	}
	if err := m.onlyOnCloudStorage("--notifications"); err != nil {
		return nil, err
	}
	dial, onRefusal, err := pubSub(ctx, &m.cfg.Auth)
	if err != nil {
		return nil, fmt.Errorf("cannot use --notifications: %w", err)
	}
	m.index.LimitTTL(m.cfg.Notifications.FallbackTTL)
	listener := events.Listen(ctx, events.Options{
		Name: m.cfg.Notifications.Name, Bucket: m.target.Bucket, Prefix: m.target.Root, Dial: dial, OnUnauthenticated: onRefusal, Log: m.log,
		OnState: m.followNotifications, OnEvent: func(e events.Event) { m.ns.Expire(namespace.OutsideChange(e)) },
	})
	m.closers.add(listener.Close)
	if m.takesOver() {
		return listener, nil
	}
	return listener, listener.AwaitStart(ctx)
}

// followNotifications drops all metadata at either change. When notifications are lost, the kernel would keep
// some for too long. When they return, messages may have been missed, so nothing older may get the full TTL.
func (m *Mount) followNotifications(live bool) {
	if live {
		m.ns.ExpireAll()
		m.index.LimitTTL(config.Forever)
		return
	}
	m.index.LimitTTL(m.cfg.Notifications.FallbackTTL)
	m.ns.ExpireAll()
}

func (m *Mount) listOnMount(ctx context.Context) error {
	v, when := m.ns.Attached()[m.target.Bucket], m.cfg.Metadata.PrefetchOnMount
	if v == nil || when == config.MountPrefetchDisabled { // a mount of every bucket has nothing to list
		return nil
	}
	list := func(ctx context.Context) error {
		return v.Tree.Scan(ctx, v.Root, index.ForUser, func(string, []index.Entry) error { return nil })
	}
	if when == config.MountPrefetchSync && !m.takesOver() {
		return list(ctx)
	}
	go func() {
		if err := list(m.ctx); err != nil && m.ctx.Err() == nil {
			m.log.Warn("the bucket was not listed in full", "error", err)
		}
	}()
	return nil
}
