// Package namespace is the file system as the kernel sees it. Each operation is a few calls on the
// parts below it, which own their state and their locks.
//
// Locks, in order: a path lock, an upload.Writer's lock, Journal.mu, that of the intents, then those of openfile, opendir, nodes and
// the index. Only the first two are held across a request, and none is held across a call to the kernel that could wait for it.
package namespace

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/dirops"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/notify"
	"github.com/cistern-fs/cistern/internal/fs/opendir"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/fs/pathlock"
	"github.com/cistern-fs/cistern/internal/fs/reading"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// prunePause lets the kernel's answers to one round of pruning arrive before the next.
const prunePause = 10 * time.Millisecond

// The operations return these errors as well as those of the packages below.
var (
	ErrBucketRoot  = errors.New("buckets cannot be made, removed or renamed")
	ErrNoAttribute = errors.New("no such attribute")
	ErrTooMuch     = errors.New("more metadata than an object can have")
)

// Kernel drops what the kernel has cached. A call may wait for any operation that is under way.
type Kernel interface {
	Notify(notify.Notice)
	// Prune asks the kernel to forget those of the nodes that nobody is using.
	Prune([]nodes.Victim)
	// Holds reports whether the kernel still has a node.
	Holds(nodes.ID) bool
	// NewestBacking returns the last ID that the kernel has given a cache file, or 0.
	NewestBacking() int32
	CloseBacking(id int32)
}

// Options configures a Namespace.
type Options struct {
	Bucket  string // If it is "", the root shows every bucket.
	Attach  volume.Attach
	Index   *index.Cache
	Spooler *upload.Spooler
	Journal *Journal // It is nil unless the mount is to outlive its server.

	UID, GID          uint32
	FileMode, DirMode uint32
	NodeBytes         int64 // Above this much memory, the kernel is asked to forget nodes.
	ReadOnly          bool
	WriteBack         bool // Every volume has a queue.
	CheckAtOpen       bool
	StandardSymlinks  bool
	CreateEmpty       bool // A new file is stored at once.
	// NoKernelEntries says that the kernel caches no names, and so looks each one up every time.
	NoKernelEntries bool
	Hidden          dirops.Hidden
	RenameDirLimit  int
	CommitInterval  time.Duration // Logs are committed this often, or never if it is 0.
	Log             *slog.Logger
}

// Namespace is safe for concurrent use.
type Namespace struct {
	Nodes  *nodes.Table
	Files  *openfile.Table
	Dirs   *opendir.Table
	Reader *reading.Reader

	opts      Options
	caches    *index.Options
	volumes   *volume.Set
	pathLocks pathlock.Table
	intents   intents
	kernel    Kernel
	started   chan struct{} // Start closes it.
	inherited *inheritance  // It is nil after Start.

	ctx   context.Context // Requests that outlive their callers use it.
	stop  context.CancelFunc
	tasks sync.WaitGroup
}

// New returns a Namespace. For a mount of one bucket, it attaches that bucket.
func New(ctx context.Context, opts Options) (*Namespace, error) {
	ns := &Namespace{opts: opts, caches: opts.Index.Options(), started: make(chan struct{})}
	ns.intents.open, ns.intents.inherited = map[Request]intent{}, map[Request]func() error{}
	ns.ctx, ns.stop = context.WithCancel(context.WithoutCancel(ctx))
	ns.volumes = volume.NewSet(ns.ctx, ns.attach)
	var v *volume.Volume
	var err error
	ns.inherited, err = ns.inherit(ctx)
	if err == nil && opts.Bucket != "" {
		v, err = ns.volumes.Get(ctx, opts.Bucket)
	}
	if err != nil {
		ns.stop()
		return nil, err
	}
	ns.Nodes = nodes.New(nodes.Options{
		Index: opts.Index, UID: opts.UID, GID: opts.GID, FileMode: opts.FileMode, DirMode: opts.DirMode,
		MaxBytes: opts.NodeBytes, ReadOnly: opts.ReadOnly, Deliver: ns.deliver, Journal: opts.Journal.log(),
	}, v)
	ns.Reader = reading.New(ns.ctx, ns.Nodes)
	ns.Files = openfile.New(ns.ctx, openfile.Options{
		Nodes: ns.Nodes, PathLocks: &ns.pathLocks, Reader: ns.Reader, Index: opts.Index, Spooler: opts.Spooler, CheckAtOpen: opts.CheckAtOpen,
		CommitInterval: opts.CommitInterval,
		KernelHolds:    func(n *nodes.Node) bool { return ns.kernel.Holds(n.ID()) },
		CloseBacking:   ns.closeBacking, Journal: opts.Journal.log(), Log: opts.Log,
	})
	ns.Dirs = opendir.New(ns.Nodes, opts.Index, ns.volumes, opts.Journal.log())
	return ns, nil
}

func (ns *Namespace) attach(ctx context.Context, name string, earlier *volume.Record) (*volume.Volume, error) {
	v, err := ns.opts.Attach(ctx, name, earlier)
	if err != nil {
		return nil, err
	}
	if proofs := v.Content.Proofs; proofs != nil {
		proofs.Start(volumePages{ns, v})
	}
	if v.Queue != nil {
		v.Queue.Start(queueObserver{ns, v})
	}
	v.Tree.OnListed = func(dir string, found index.Summary) { ns.Nodes.Listed(v, dir, found) }
	return v, nil
}

// deliver passes a notice to the kernel. It waits for Start, since a bucket's notification may cause a notice before then.
func (ns *Namespace) deliver(n notify.Notice) {
	<-ns.started
	ns.Record()
	ns.kernel.Notify(n)
}

// closeBacking records the closing first. Otherwise the next server could use an ID that the kernel no longer knows.
func (ns *Namespace) closeBacking(id int32) {
	ns.Record()
	ns.kernel.CloseBacking(id)
}

// Start restores an earlier server's state and starts the background tasks. It must precede the first operation.
func (ns *Namespace) Start(kernel Kernel) {
	ns.kernel = kernel
	ns.restore()
	close(ns.started)
	ns.inheritPages()
	if ns.opts.Journal != nil && ns.caches.ListTTL > 0 { // The kernel may have listings from an earlier server.
		for _, dir := range ns.Nodes.Dirs() {
			<-ns.Nodes.Changed(nodes.KernelCopyOf(dir)).Done()
		}
	}
	go ns.prune() // Close does not wait for it, since the kernel may block it.
	if ns.opts.CommitInterval > 0 {
		ns.tasks.Go(ns.commitPeriodically)
	}
}

func (ns *Namespace) prune() {
	for {
		select {
		case <-ns.ctx.Done():
			return
		case <-ns.Nodes.TooLarge():
		}
		ns.kernel.Prune(ns.Nodes.Victims())
		_ = gax.Sleep(ns.ctx, prunePause)
	}
}

func (ns *Namespace) commitPeriodically() {
	for gax.Sleep(ns.ctx, ns.opts.CommitInterval) == nil {
		ns.Files.SyncLogs()
		ns.Queues().Hurry()
		ns.Record()
	}
}

// Forget takes back references that lookups gave out.
func (ns *Namespace) Forget(n *nodes.Node, lookups uint32) {
	gone := ns.Nodes.Forget(n, lookups)
	switch {
	case gone && n.IsDir():
		ns.Dirs.Forgotten(n)
	case gone:
		ns.Files.Forgotten(n)
	}
	ns.RecordLater()
}

// ChangesUnderWay returns the number of changes that are on their way to the bucket.
func (ns *Namespace) ChangesUnderWay() int { return ns.pathLocks.Count() }

// Close ends every request, and keeps on disk what has not been committed.
func (ns *Namespace) Close() {
	ns.stop()
	ns.Files.Close()
	ns.tasks.Wait()
	for _, q := range ns.Queues() {
		q.Close()
	}
	ns.Nodes.DrainNotices()
}

// uninterrupted returns the context for a change to the bucket. An interrupt must not leave the change half done, so the context
// ends with the caller's only if that has timed out during an outage.
func (ns *Namespace) uninterrupted(caller context.Context) (ctx context.Context, done func()) {
	ctx, cancel := context.WithCancelCause(ns.ctx)
	stopWatching := context.AfterFunc(caller, func() {
		if cause := context.Cause(caller); errors.Is(cause, bucket.ErrUnavailable) {
			cancel(cause)
		}
	})
	return ctx, func() {
		stopWatching()
		cancel(nil)
	}
}

// checkName says whether a name can be made in parent. A directory's ends in a slash.
func (ns *Namespace) checkName(parent *nodes.Node, name string) error {
	dir := ns.Nodes.ViewDir(parent)
	if dir.Volume == nil {
		return ErrBucketRoot
	}
	if bucket.IsTemp(name) { // Such a name could not be listed, and would be deleted as a leftover.
		return format.ErrBadName
	}
	if _, needed := ns.opts.Spooler.NeededNames(dir.Volume.Name)[dir.Path+name]; needed {
		return openfile.ErrBusy
	}
	return format.CheckName(dir.Path+name, dir.Volume.Folders)
}

func (ns *Namespace) ownerMetadata(owner format.Owner) map[string]string {
	metadata := map[string]string{}
	if ns.caches.Owners {
		owner.AddTo(metadata)
	}
	return metadata
}

// failed invalidates the names that a failed change touched, and returns the error for the caller. After a conflict that is
// nodes.ErrStale, so that the kernel looks the names up and tries again.
func (ns *Namespace) failed(err error, names ...nodes.Change) error {
	conflict := bucket.IsAny(err, bucket.ErrPrecondition, bucket.ErrNotFound, bucket.ErrExists)
	mayHaveChanged := bucket.IsAny(err, bucket.ErrUnavailable, bucket.ErrPermission, dirops.ErrMovedInPart)
	for _, c := range names {
		ns.Nodes.VolumeOf(c).NoteOutcome(err)
		if mayHaveChanged {
			c.Extent = nodes.WholeTree
		}
		if conflict || mayHaveChanged {
			ns.Nodes.Changed(c)
		}
	}
	if conflict {
		return nodes.ErrStale
	}
	return err
}

func oneName(parent *nodes.Node, name string) nodes.Change {
	return nodes.ChangeIn(parent, name, nodes.OneName)
}

// Attached returns the volumes so far, by the names of their buckets.
func (ns *Namespace) Attached() map[string]*volume.Volume { return ns.volumes.Attached() }
