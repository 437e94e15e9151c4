package mount

import (
	"context"
	"fmt"
	"os"

	"github.com/dustin/go-humanize/english"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/fs/writeback"
)

func (m *Mount) writesBack() bool { return m.cfg.Write.Back && !m.cfg.Mount.ReadOnly }

// openQueue returns nil without write-back.
func (m *Mount) openQueue(ctx context.Context, b bucket.Bucket, earlier *volume.Record) (*writeback.Queue, error) {
	if b == nil {
		return nil, nil
	}
	place := writeback.Place{Endpoint: m.storage.endpoint(b.Name()), Bucket: b.Name(), Dir: m.target.Root}
	if !m.writesBack() {
		m.warnOfLeftQueues(place)
		return nil, nil
	}
	if b.Capabilities().Append {
		return nil, fmt.Errorf("--write-back does not work on the zonal bucket %s, whose objects grow in place; leave it out", b.Name())
	}
	opts := writeback.Options{
		TempDir: m.cfg.Write.TempDir, Place: place, Interval: m.cfg.Write.CommitInterval, Memory: m.limits.lists, Sockets: m.limits.sockets,
		PartsPerFile: m.cfg.Write.ParallelUploads, Log: m.log, Fail: m.opts.Hooks.Fail,
	}
	if m.opts.Supervisor != nil {
		opts.Supervisor = os.Getppid()
	}
	if earlier != nil {
		opts.Inherit = earlier.Queue
	}
	q, err := writeback.Open(ctx, b, opts)
	if err != nil {
		return nil, err
	}
	if m.ns == nil { // the start may yet fail
		m.closers.add(q.Close)
	}
	return q, nil
}

// BucketAt returns the bucket of a queue, and refuses one of the same name at another endpoint.
func (s *Storage) BucketAt(ctx context.Context, p writeback.Place) (bucket.Bucket, error) {
	err := s.CheckEndpoint(ctx, p.Bucket, p.Endpoint)
	if err != nil {
		return nil, err
	}
	return s.Bucket(ctx, p.Bucket, p.Dir)
}

func (m *Mount) warnOfLeftQueues(place writeback.Place) {
	if m.cfg.Mount.ReadOnly || m.takesOver() {
		return
	}
	left, _ := writeback.ListLeft(m.cfg.Write.TempDir)
	for _, l := range left {
		if l.Place == place {
			m.warn(fmt.Sprintf("an earlier mount has left %s in %s, which only a mount with --write-back shows and sends", english.Plural(l.Changes, "change", ""), l.Path))
		}
	}
}

// backlog implements upload.Backlog. The spooler is built before the namespace that has the queues.
type backlog struct{ m *Mount }

func (b backlog) Bytes() int64 { return b.m.ns.Queues().Bytes() }

func (b backlog) AwaitRoom(ctx context.Context) bool { return b.m.ns.Queues().AwaitRoom(ctx) }
