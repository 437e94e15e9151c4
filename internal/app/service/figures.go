package service

import (
	"time"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/observe/waits"
)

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
