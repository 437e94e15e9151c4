package service

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"sync"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/observe/waits"
)

const (
	// listTimeout is how long a listing may go without an answer before status reports what it knows.
	listTimeout   = 2 * time.Second
	watchInterval = time.Second
	relistAfter   = time.Minute
)

// census counts the files of a tree.
type census struct {
	mu                   sync.Mutex
	files, bytes, cached int64
	complete             bool
	keep                 bool
	kept                 []*content.Object // so that a watch can count them again without a request
	taken                time.Time
}

func (c *census) add(o *content.Object) error {
	cached := o.Cached()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.files, c.bytes, c.cached = c.files+1, c.bytes+o.Size, c.cached+cached
	if c.keep {
		c.kept = append(c.kept, o)
	}
	return nil
}

func (c *census) recount() {
	c.cached = 0
	for _, o := range c.kept {
		c.cached += o.Cached()
	}
}

// Status implements control.Service.
func (s *Service) Status(ctx context.Context, r control.StatusRequest, report func(control.Status)) (err error) {
	for c := new(census); ; {
		if c.complete && time.Since(c.taken) < relistAfter {
			c.recount()
		} else if c, err = s.count(ctx, r); err != nil {
			return err
		}
		report(s.status(r.Path, c))
		if !r.Watch {
			return nil
		}
		if err = gax.Sleep(ctx, watchInterval); err != nil {
			return err
		}
	}
}

func (s *Service) count(ctx context.Context, r control.StatusRequest) (*census, error) {
	if r.Brief {
		return new(census), nil
	}
	if r.List {
		c, err := s.countListed(ctx, r)
		if errors.Is(err, bucket.ErrNotFound) {
			return nil, fmt.Errorf("%q does not exist in the mount", r.Path)
		} else if err == nil || ctx.Err() != nil || errors.Is(err, namespace.ErrBadLink) {
			return c, err
		}
	}
	c := new(census)
	return c, s.newWalk(namespace.WalkOptions{Freshness: namespace.Known, Visit: eachOnce(c.add)}).Path(ctx, r.Path)
}

func (s *Service) countListed(ctx context.Context, r control.StatusRequest) (*census, error) {
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	stalled := time.AfterFunc(listTimeout, giveUp)
	defer stalled.Stop()
	c := &census{complete: true, keep: r.Watch, taken: time.Now()}
	walk := s.newWalk(namespace.WalkOptions{Visit: eachOnce(func(o *content.Object) error {
		stalled.Reset(listTimeout)
		return c.add(o)
	})})
	return c, walk.Path(ctx, r.Path)
}

func (s *Service) status(inside string, c *census) control.Status {
	disk, store, names := s.diskStats(), s.Content.Stats(), s.Index.Stats()
	readPath, reason := s.ReadPath()
	report := control.Status{
		Version: s.Version, PID: os.Getpid(), Bucket: s.Bucket, MountPoint: s.MountPoint, ReadOnly: s.Config.Mount.ReadOnly,
		Path: path.Join("/", inside), Files: c.files, Bytes: c.bytes, CachedBytes: c.cached, Complete: c.complete,
		Supervisor: s.Supervisor(), Snapshot: s.snapshotStatus(), UptimeSeconds: time.Since(s.Started).Seconds(), Waits: s.waitStatus(), Billing: s.billingStatus(),
		Fleet: s.fleetStatus(), Notifications: s.notificationStatus(), ReadPath: string(readPath), ReadPathReason: reason,
		FileCache: control.FileCacheStatus{
			Dir: s.Config.FileCache.Dir, UsedBytes: disk.Used, LimitBytes: disk.Capacity, Hits: store.Hits, Misses: store.Misses, HitBytes: store.HitBytes,
			Evictions: disk.Evictions, EvictedBytes: disk.EvictedBytes, DamagedEntries: disk.Damaged, Disk: string(disk.Condition),
			PinnedFiles: disk.Pinned.Files, PinnedBytes: disk.Pinned.Bytes,
		},
		Metadata: control.MetadataStatus{UsedBytes: names.StatBytes + names.TypeBytes, Hits: names.Hits, Misses: names.Misses, Evictions: names.Evictions},
		Requests: s.Metrics.Requests(), RequestsSaved: store.Hits + names.Hits, DownloadedBytes: store.DownloadedBytes,
		PrefetchedBytes: store.PrefetchedBytes, PrefetchUsedBytes: store.PrefetchUsed, PrefetchUnusedBytes: store.PrefetchedBytes - store.PrefetchUsed,
		UncommittedFiles: s.Namespace.Files.Uncommitted(), SpoolBytes: s.Spooler.Bytes(), WriteBack: s.writeBackStatus(),
	}
	report.Advice = advise(s.Config, &report)
	return report
}

func advise(cfg *config.Config, report *control.Status) []string {
	advice, files := []string{}, &report.FileCache
	switch thrashing := files.EvictedBytes > files.LimitBytes; {
	case files.Dir == "":
		advice = append(advice, "There is no file cache. Mount with --cache-dir to keep what is read.")
	case files.Disk != string(diskcache.Working):
		advice = append(advice, "The cache disk "+files.Disk+", and is left out until it recovers. Reads go on from the bucket.")
	case thrashing && cfg.FileCache.Eviction == config.EvictionLRU:
		advice = append(advice, "The cache has evicted more than it can hold. Give it more room or, for repeated passes over one data set, use --file-cache-eviction=epoch.")
	case thrashing:
		advice = append(advice, "The cache has evicted more than it can hold. Give it more room.")
	case report.Bytes > files.LimitBytes:
		advice = append(advice, fmt.Sprintf("This tree (%s) is larger than the cache (%s). Raise --file-cache-max-size-mb or free space.", size(report.Bytes), size(files.LimitBytes)))
	}
	if report.Metadata.Evictions > 0 && cfg.Metadata.StatCacheSize > 0 {
		advice = append(advice, "The stat cache is full. Raise --stat-cache-max-size-mb; 1 MiB holds about 10,000 files.")
	}
	if files.DamagedEntries > 0 {
		advice = append(advice, "Cache entries have failed their checksums and were fetched again. Check the cache's disk.")
	}
	return advice
}

func (s *Service) waitStatus() control.WaitStatus {
	r := s.Waits.Report()
	status := control.WaitStatus{
		Seconds: r.Anything.Seconds(), BucketSeconds: r.ByCause[waits.Bucket].Seconds(),
		CacheDiskSeconds: r.ByCause[waits.CacheDisk].Seconds(), UploadSeconds: r.ByCause[waits.Uploads].Seconds(),
		Processes: []control.ProcessWait{}, Directories: []control.DirectoryWait{},
	}
	for _, p := range r.Processes {
		status.Processes = append(status.Processes, control.ProcessWait{PID: p.Key.ID, Command: p.Key.Command, Seconds: p.Waited.Seconds()})
	}
	for _, d := range r.Dirs {
		status.Directories = append(status.Directories, control.DirectoryWait{URL: d.Key, Seconds: d.Waited.Seconds()})
	}
	return status
}

func (s *Service) billingStatus() control.BillingStatus {
	a, b, prices := s.Metrics.Billed(metrics.ClassA), s.Metrics.Billed(metrics.ClassB), &s.Config.Metrics
	return control.BillingStatus{
		ClassA: a, ClassB: b, Free: s.Metrics.Billed(metrics.Free),
		Cost: (float64(a)*prices.PriceClassA + float64(b)*prices.PriceClassB) / 1000,
	}
}

func (s *Service) fleetStatus() *control.FleetStatus {
	if s.Fleet == nil {
		return nil
	}
	stats := s.Fleet.Stats()
	status := &control.FleetStatus{
		URLs: s.Config.Fleet.URLs, CAFile: s.Config.Fleet.CAFile, Nodes: []control.FleetNode{},
		Hits: stats.Hits, Misses: stats.Misses, Bytes: stats.Bytes, BypassedBytes: stats.BypassedBytes,
	}
	for _, n := range stats.Nodes {
		status.Nodes = append(status.Nodes, control.FleetNode{URL: n.URL, Up: n.Err == nil, Error: errorText(n.Err), Hits: n.Hits, Misses: n.Misses})
	}
	return status
}

func (s *Service) notificationStatus() *control.NotificationStatus {
	if s.Listener == nil {
		return nil
	}
	stats := s.Listener.Stats()
	return &control.NotificationStatus{
		Subscription: stats.Subscription, Live: stats.Err == nil, Error: errorText(stats.Err), Messages: stats.Messages, Malformed: stats.Malformed,
		FallbackTTLSeconds: s.Config.Notifications.FallbackTTL.Seconds(),
	}
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func (s *Service) snapshotStatus() *control.SnapshotStatus {
	if s.Snapshot == nil {
		return nil
	}
	return &control.SnapshotStatus{File: s.Config.Snapshot, ID: s.Snapshot.ID, Created: s.Snapshot.Created.Format(time.RFC3339), Offline: s.Config.Offline}
}

func (s *Service) diskStats() diskcache.Stats {
	if s.Disk == nil {
		return diskcache.Stats{}
	}
	return s.Disk.Stats()
}
