package service

// RegisterMetrics exports the figures that status shows. It is called once.
func (s *Service) RegisterMetrics() {
	s.registerWaits()
	gauge := func(name, help string, value func() int64) {
		s.Metrics.Gauge("cistern_"+name, help, func() float64 { return float64(value()) })
	}
	counter := func(name, help string, value func() int64) {
		s.Metrics.Counter("cistern_"+name+"_total", help, func() float64 { return float64(value()) })
	}
	gauge("file_cache_bytes", "Disk space that the file cache takes, for all mounts that share it.", func() int64 { return s.diskStats().Used })
	gauge("file_cache_limit_bytes", "Disk space that the file cache may take.", func() int64 { return s.diskStats().Capacity })
	gauge("file_cache_pinned_bytes", "Size of the pinned files.", func() int64 { return s.diskStats().Pinned.Bytes })
	counter("file_cache_evictions", "Entries that this mount has evicted.", func() int64 { return s.diskStats().Evictions })
	counter("file_cache_evicted_bytes", "Bytes that this mount has evicted.", func() int64 { return s.diskStats().EvictedBytes })
	counter("file_cache_damaged", "Entries that failed their checksum.", func() int64 { return s.diskStats().Damaged })
	counter("file_cache_repair_failures", "Counts of the cache's disk use that failed.", func() int64 { return s.diskStats().RepairFailures })
	counter("prefetched_bytes", "Bytes downloaded before they were asked for.", func() int64 { return s.Content.Stats().PrefetchedBytes })
	counter("prefetch_used_bytes", "Bytes read from those fetched ahead.", func() int64 { return s.Content.Stats().PrefetchUsed })
	gauge("buffer_bytes", "Memory that holds downloads.", func() int64 { return s.Content.Stats().BufferBytes })
	gauge("stat_cache_bytes", "Memory of the stat cache.", func() int64 { return s.Index.Stats().StatBytes })
	gauge("type_cache_bytes", "Memory of the type cache.", func() int64 { return s.Index.Stats().TypeBytes })
	counter("metadata_cache_hits", "Lookups that the metadata caches answered.", func() int64 { return s.Index.Stats().Hits })
	counter("metadata_cache_misses", "Lookups that went to the bucket.", func() int64 { return s.Index.Stats().Misses })
	counter("metadata_cache_evictions", "Entries that the stat cache has evicted.", func() int64 { return s.Index.Stats().Evictions })
	gauge("inodes", "Files and directories that the kernel holds.", func() int64 {
		count, _ := s.Namespace.Nodes.Usage()
		return int64(count)
	})
	gauge("inode_bytes", "Memory for the files and directories that the kernel holds.", func() int64 {
		_, bytes := s.Namespace.Nodes.Usage()
		return bytes
	})
	gauge("uncommitted_files", "Open files with changes that the bucket does not hold yet.", func() int64 { return int64(s.Namespace.Files.Uncommitted()) })
	gauge("spool_bytes", "Disk space that staged writes take.", s.Spooler.Bytes)
	gauge("file_cache_disk_out", "1 while the cache disk hangs or fails, and is left out.", func() int64 { return oneIf(s.Disk != nil && s.Disk.Err() != nil) })
	if s.Namespace.WritesBack() {
		gauge("write_back_changes", "Changes that wait for the bucket.", func() int64 { return int64(s.writeBackStatus().Changes) })
		gauge("write_back_bytes", "Disk space that they take.", func() int64 { return s.writeBackStatus().Bytes })
		gauge("write_back_oldest_seconds", "How long the oldest has waited.", func() int64 { return int64(s.writeBackStatus().OldestSeconds) })
		gauge("write_back_held_changes", "Changes that wait behind one that has failed.", func() int64 { return int64(s.writeBackStatus().Held) })
		counter("write_back_stored", "Changes that the bucket has taken.", func() int64 { return s.writeBackStatus().Stored })
		counter("write_back_failures", "Changes that the bucket has refused, or that met a conflict.", func() int64 { return s.writeBackStatus().Failed })
	}
	if s.Fleet != nil {
		counter("fleet_hits", "Requests for slices that a node had.", func() int64 { return s.Fleet.Stats().Hits })
		counter("fleet_misses", "Requests for slices that a node had to download.", func() int64 { return s.Fleet.Stats().Misses })
		counter("fleet_read_bytes", "Bytes read from the fleet cache.", func() int64 { return s.Fleet.Stats().Bytes })
		counter("fleet_bypassed_bytes", "Bytes read from the bucket instead.", func() int64 { return s.Fleet.Stats().BypassedBytes })
		gauge("fleet_nodes_out", "Nodes that are being left out.", func() int64 { return s.fleetStatus().NodesOut() })
	}
	if s.Listener != nil {
		counter("notifications", "Messages received from Pub/Sub.", func() int64 { return s.Listener.Stats().Messages })
		gauge("notifications_lost", "1 while notifications are not arriving.", func() int64 { return oneIf(s.Listener.Stats().Err != nil) })
	}
}

func oneIf(condition bool) int64 {
	if condition {
		return 1
	}
	return 0
}

func (s *Service) registerWaits() {
	s.Metrics.Counters("cistern_wait_seconds_total", "Time during which at least one caller was waiting.", "on", func() map[string]float64 {
		figures := s.waitStatus()
		return map[string]float64{"anything": figures.Seconds, "bucket": figures.BucketSeconds, "cache_disk": figures.CacheDiskSeconds, "uploads": figures.UploadSeconds}
	})
	s.Metrics.PrivateGauges("cistern_recent_wait_by_command_seconds", "Waits in about the last minute, of the ten processes that waited most.", "command", func() map[string]float64 {
		seconds := map[string]float64{}
		for _, p := range s.waitStatus().Processes {
			seconds[p.Command] += p.Seconds
		}
		return seconds
	})
	s.Metrics.PrivateGauges("cistern_recent_wait_by_directory_seconds", "Waits in about the last minute, in the ten directories with most.", "directory", func() map[string]float64 {
		seconds := map[string]float64{}
		for _, d := range s.waitStatus().Directories {
			seconds[d.URL] = d.Seconds
		}
		return seconds
	})
	s.Metrics.Counters("cistern_billed_requests_total", "Requests by billing class.", "class", func() map[string]float64 {
		figures := s.billingStatus()
		return map[string]float64{"A": float64(figures.ClassA), "B": float64(figures.ClassB), "free": float64(figures.Free)}
	})
	s.Metrics.Counter("cistern_request_cost_total", "Cost of those requests at --price-class-a and --price-class-b.", func() float64 { return s.billingStatus().Cost })
}
