package mount

import (
	"context"
	"errors"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/service"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/prefetch"
	"github.com/cistern-fs/cistern/internal/data/rights"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// attach builds the layers between the namespace and one bucket.
func (m *Mount) attach(ctx context.Context, name string, earlier *volume.Record) (_ *volume.Volume, err error) {
	if parsed, err := config.ParseBucket(name); m.target.Bucket == "" && (err != nil || parsed != name) {
		return nil, bucket.ErrNotFound
	}
	var b bucket.Bucket
	saved := m.target.Snapshot
	switch {
	case saved != nil:
		b, err = m.snapshotBucket(ctx, earlier)
	case earlier != nil:
		b, err = m.storage.knownBucket(ctx, name, earlier.Capabilities)
	case m.cfg.Retry.AtMount && m.target.Bucket != "":
		b, err = m.awaitBucket(ctx, name)
	default:
		b, err = m.storage.Bucket(ctx, name, m.target.Root)
	}
	if err == nil && earlier == nil && !m.cfg.Mount.ReadOnly {
		err = m.storage.client(name).checkWrites(ctx, name, m.target.Root, m.storage.checkRunner(firstAnswerTimeout))
	}
	if err != nil {
		return nil, err
	}
	v := &volume.Volume{Name: name, Root: m.target.Root}
	v.Queue, err = m.openQueue(ctx, b, earlier)
	if err != nil {
		return nil, err
	}
	access := m.accessTo(ctx, v, earlier)
	var reader bucket.Reader
	if b != nil {
		reader = access.Proofs.Observe(b)
	}
	if v.Queue != nil {
		b, reader = v.Queue, v.Queue.Over(reader)
	}
	if saved != nil {
		v.Snapshot, v.Folders, reader = saved.ID, saved.Hierarchical, saved.View(reader, m.log)
	} else {
		v.Bucket, v.Capabilities = b, b.Capabilities()
	}
	v.Content = m.content.Bucket(m.storage.endpoint(name), name, reader, access)
	if m.fleet != nil {
		v.Content.Fleet = m.fleet.Bucket(name, reader)
	}
	tree := index.TreeOptions{Hierarchical: v.Folders, Hidden: v.Root + bucket.TempDir}
	if !m.cfg.Mount.ReadOnly {
		tree.OnTemp = service.RemoveAbandonedTemps(m.ctx, b, m.opts.Hooks.Now, m.log)
	}
	v.Tree = m.index.Tree(v.Content, tree)
	v.Watcher = prefetch.NewWatcher(m.ctx, v.Scope(), m.prefetchOptions(v))
	return v, nil
}

// accessTo keeps the identity of an earlier server, since the metadata server may be out of reach by now.
func (m *Mount) accessTo(ctx context.Context, v *volume.Volume, earlier *volume.Record) content.Access {
	if m.cfg.Offline {
		return content.Access{}
	}
	identity := m.cfg.Tenant
	if identity == "" && earlier != nil {
		identity = earlier.Identity
	}
	if identity == "" && m.disk != nil {
		identity = m.storage.client(v.Name).Identity(ctx)
	}
	if m.cfg.Tenant == "" && m.disk != nil {
		m.disk.NoteIdentity(identity)
	}
	var checked bucket.Reader = m.storage.client(v.Name).open(v.Name, bucket.Capabilities{}, m.storage.checkRunner(config.Forever))
	if v.Queue != nil {
		checked = v.Queue.Following(checked)
	}
	proofs := rights.New(m.ctx, rights.Options{Bucket: checked, TTL: m.cfg.RightsTTL})
	return content.Access{Identity: identity, Proofs: proofs}
}

var wholeFiles = map[config.LoadAtOpen]prefetch.WholeFiles{
	config.LoadAtOpenAuto: prefetch.Weights, config.LoadAtOpenAlways: prefetch.Always, config.LoadAtOpenNever: prefetch.Never,
}

func (m *Mount) prefetchOptions(v *volume.Volume) prefetch.Options {
	files := &m.cfg.FileCache
	opts := prefetch.Options{Bucket: v.Name, Siblings: files.Prefetch != config.PrefetchOff, WholeFiles: wholeFiles[files.LoadAtOpen], Loads: m.loads()}
	if m.disk == nil {
		return opts
	}
	opts.Fits, opts.Room, opts.Datasets = m.disk.Fits, m.disk.Room, files.Prefetch == config.PrefetchDataset
	if files.StopLoadAtClose && files.LoadAtOpen == config.LoadAtOpenAuto { // the user wants a look at a file to be cheap
		opts.WholeFiles = prefetch.Never
	}
	if m.wanted != nil { // the user has said what will be read
		opts.Siblings = false
		opts.Wanted = func(ctx context.Context, visit func(*content.Object) error) error {
			return m.service.VisitListed(ctx, m.wanted, v, visit)
		}
	}
	return opts
}

// loads is how many files are loaded at once when nobody is waiting to read them.
func (m *Mount) loads() int { return min(m.cfg.FileCache.MaxDownloads, unlimitedWorkers) }

// awaitBucket is Storage.Bucket for a bucket, or a right to it, that may be made after the mount starts.
func (m *Mount) awaitBucket(ctx context.Context, name string) (bucket.Bucket, error) {
	r := &m.cfg.Retry
	pause := gax.Backoff{Initial: min(time.Second, r.MaxSleep), Max: r.MaxSleep, Multiplier: r.Multiplier}
	for attempt := 1; ; attempt++ {
		b, err := m.storage.Bucket(ctx, name, m.target.Root)
		mayPass := errors.Is(err, bucket.ErrNotFound) || errors.Is(err, bucket.ErrPermission) || errors.Is(err, bucket.ErrUnavailable)
		if !mayPass || attempt == r.MaxAttempts {
			return b, err
		}
		if attempt == 1 {
			m.warn("the bucket cannot be mounted yet, and is waited for: " + err.Error())
		} else {
			m.log.Warn("the bucket cannot be mounted yet", "bucket", name, "error", err)
		}
		if gax.Sleep(m.ctx, pause.Pause()) != nil {
			return nil, err
		}
	}
}
