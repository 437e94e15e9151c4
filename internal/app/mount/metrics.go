package mount

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/observe/telemetry"
)

const portPoll = 50 * time.Millisecond

func (m *Mount) startExports(ctx context.Context) error {
	auth := &m.cfg.Auth
	m.exporters = *telemetry.Start(ctx, telemetry.Options{
		Export: telemetry.Export(m.cfg.Export), Version: m.opts.Version, MountID: m.cfg.MountID, Metrics: m.metrics.Gatherer(), Log: m.opts.Log,
		KeyFile: auth.KeyFile, NoMetadataServer: auth.Anonymous || m.cfg.Offline || m.cfg.Connection.Endpoint != "",
	})
	m.opts.Log, m.metrics.Tracer = m.exporters.Log, m.exporters.Tracer
	m.onClose(m.exporters.Close)
	return nil
}

func (m *Mount) serveMetrics(ctx context.Context) error {
	m.registerMetrics()
	m.registerWaits()
	if m.cfg.Metrics.Port == 0 {
		return nil
	}
	m.metrics.SetHealth(m.healthCheck)
	handler := m.metrics.PublicHandler()
	if m.cfg.Metrics.ShowNames {
		handler = m.metrics.Handler()
	}
	server := &http.Server{Handler: handler, ReadHeaderTimeout: time.Minute}
	m.onClose(func() { _ = server.Close() })
	if m.inherited() != nil {
		go m.serveMetricsOnceFree(server)
		return nil
	}
	l, err := m.listenForMetrics(ctx)
	if err != nil {
		return fmt.Errorf("cannot serve metrics (%w); choose another --prometheus-port", err)
	}
	go func() { _ = server.Serve(l) }()
	return nil
}

func (m *Mount) listenForMetrics(ctx context.Context) (net.Listener, error) {
	return new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(m.cfg.Metrics.Address, strconv.Itoa(m.cfg.Metrics.Port)))
}

// serveMetricsOnceFree waits for the mount's last server to give the port up.
func (m *Mount) serveMetricsOnceFree(server *http.Server) {
	for {
		l, err := m.listenForMetrics(m.ctx)
		if err == nil {
			_ = server.Serve(l)
			return
		}
		select {
		case <-m.ctx.Done():
			return
		case <-time.After(portPoll):
		}
	}
}

// healthCheck stays good in an outage: a restart would cure nothing, and break every open file.
func (m *Mount) healthCheck() error {
	switch phase(m.phase.Load()) {
	case starting:
		return errors.New("not mounted yet")
	case stopping:
		return errors.New("stopping")
	default:
		return nil
	}
}

func (m *Mount) diskStats() diskcache.Stats {
	if m.disk == nil {
		return diskcache.Stats{}
	}
	return m.disk.Stats()
}

func (m *Mount) registerMetrics() {
	gauge := func(name, help string, value func() int64) {
		m.metrics.Gauge("cistern_"+name, help, func() float64 { return float64(value()) })
	}
	counter := func(name, help string, value func() int64) {
		m.metrics.Counter("cistern_"+name+"_total", help, func() float64 { return float64(value()) })
	}
	gauge("file_cache_bytes", "Disk space that the file cache takes, for all mounts that share it.", func() int64 { return m.diskStats().Used })
	gauge("file_cache_limit_bytes", "Disk space that the file cache may take.", func() int64 { return m.diskStats().Capacity })
	gauge("file_cache_pinned_bytes", "Size of the pinned files.", func() int64 { return m.diskStats().Pinned.Bytes })
	counter("file_cache_evictions", "Entries that this mount has evicted.", func() int64 { return m.diskStats().Evictions })
	counter("file_cache_evicted_bytes", "Bytes that this mount has evicted.", func() int64 { return m.diskStats().EvictedBytes })
	counter("file_cache_damaged", "Entries that failed their checksum.", func() int64 { return m.diskStats().Damaged })
	counter("file_cache_repair_failures", "Counts of the cache's disk use that failed.", func() int64 { return m.diskStats().RepairFailures })
	counter("prefetched_bytes", "Bytes downloaded before they were asked for.", func() int64 { return m.store.Stats().PrefetchedBytes })
	counter("prefetch_used_bytes", "Bytes read from those fetched ahead.", func() int64 { return m.store.Stats().PrefetchUsed })
	gauge("buffer_bytes", "Memory that holds downloads.", func() int64 { return m.store.Stats().BufferBytes })
	gauge("stat_cache_bytes", "Memory of the stat cache.", func() int64 { return m.index.Stats().StatBytes })
	gauge("type_cache_bytes", "Memory of the type cache.", func() int64 { return m.index.Stats().TypeBytes })
	counter("metadata_cache_hits", "Lookups that the metadata caches answered.", func() int64 { return m.index.Stats().Hits })
	counter("metadata_cache_misses", "Lookups that went to the bucket.", func() int64 { return m.index.Stats().Misses })
	counter("metadata_cache_evictions", "Entries that the stat cache has evicted.", func() int64 { return m.index.Stats().Evictions })
	gauge("inodes", "Files and directories that the kernel holds.", func() int64 {
		count, _ := m.ns.Nodes.Usage()
		return int64(count)
	})
	gauge("inode_bytes", "Memory for the files and directories that the kernel holds.", func() int64 {
		_, bytes := m.ns.Nodes.Usage()
		return bytes
	})
	gauge("uncommitted_files", "Open files with changes that the bucket does not hold yet.", func() int64 { return int64(m.ns.Files.Uncommitted()) })
	gauge("spool_bytes", "Disk space that staged writes take.", m.spooler.Bytes)
	if s := m.opts.Supervisor; s != nil {
		counter("server_restarts", "Servers of this mount that have died.", func() int64 { return int64(s.History.Restarts) })
	}
	gauge("file_cache_disk_out", "1 while the cache disk hangs or fails, and is left out.", func() int64 {
		if m.disk != nil && m.disk.Err() != nil {
			return 1
		}
		return 0
	})
	if m.fleet != nil {
		counter("fleet_hits", "Requests for slices that a node had.", func() int64 { return m.fleet.Stats().Hits })
		counter("fleet_misses", "Requests for slices that a node had to download.", func() int64 { return m.fleet.Stats().Misses })
		counter("fleet_read_bytes", "Bytes read from the fleet cache.", func() int64 { return m.fleet.Stats().Bytes })
		counter("fleet_bypassed_bytes", "Bytes read from the bucket instead.", func() int64 { return m.fleet.Stats().BypassedBytes })
		gauge("fleet_nodes_out", "Nodes that are being left out.", func() int64 { return m.fleetStatus().NodesOut() })
	}
	if m.listener != nil {
		counter("notifications", "Messages received from Pub/Sub.", func() int64 { return m.listener.Stats().Messages })
		gauge("notifications_lost", "1 while notifications are not arriving.", func() int64 {
			if m.listener.Stats().Err != nil {
				return 1
			}
			return 0
		})
	}
}
