package mount

import (
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/observe/waits"
)

func (m *Mount) waitStatus() control.WaitStatus {
	r := m.waits.Report()
	s := control.WaitStatus{
		Seconds: r.Anything.Seconds(), BucketSeconds: r.ByCause[waits.Bucket].Seconds(),
		CacheDiskSeconds: r.ByCause[waits.CacheDisk].Seconds(), UploadSeconds: r.ByCause[waits.Uploads].Seconds(),
		Processes: []control.ProcessWait{}, Directories: []control.DirectoryWait{},
	}
	for _, p := range r.Processes {
		s.Processes = append(s.Processes, control.ProcessWait{PID: p.Key.ID, Command: p.Key.Command, Seconds: p.Waited.Seconds()})
	}
	for _, d := range r.Dirs {
		s.Directories = append(s.Directories, control.DirectoryWait{URL: d.Key, Seconds: d.Waited.Seconds()})
	}
	return s
}

func (m *Mount) billingStatus() control.BillingStatus {
	a, b, prices := m.metrics.Billed(metrics.ClassA), m.metrics.Billed(metrics.ClassB), &m.cfg.Metrics
	return control.BillingStatus{
		ClassA: a, ClassB: b, Free: m.metrics.Billed(metrics.Free),
		Cost: (float64(a)*prices.PriceClassA + float64(b)*prices.PriceClassB) / 1000,
	}
}

func (m *Mount) registerWaits() {
	m.metrics.Counters("cistern_wait_seconds_total", "Time during which at least one caller was waiting.", "on", func() map[string]float64 {
		s := m.waitStatus()
		return map[string]float64{"anything": s.Seconds, "bucket": s.BucketSeconds, "cache_disk": s.CacheDiskSeconds, "uploads": s.UploadSeconds}
	})
	m.metrics.PrivateGauges("cistern_recent_wait_by_command_seconds", "Waits in about the last minute, of the ten processes that waited most.", "command", func() map[string]float64 {
		seconds := map[string]float64{}
		for _, p := range m.waitStatus().Processes {
			seconds[p.Command] += p.Seconds
		}
		return seconds
	})
	m.metrics.PrivateGauges("cistern_recent_wait_by_directory_seconds", "Waits in about the last minute, in the ten directories with most.", "directory", func() map[string]float64 {
		seconds := map[string]float64{}
		for _, d := range m.waitStatus().Directories {
			seconds[d.URL] = d.Seconds
		}
		return seconds
	})
	m.metrics.Counters("cistern_billed_requests_total", "Requests by billing class.", "class", func() map[string]float64 {
		s := m.billingStatus()
		return map[string]float64{"A": float64(s.ClassA), "B": float64(s.ClassB), "free": float64(s.Free)}
	})
	m.metrics.Counter("cistern_request_cost_total", "Cost of those requests at --price-class-a and --price-class-b.", func() float64 { return m.billingStatus().Cost })
}
