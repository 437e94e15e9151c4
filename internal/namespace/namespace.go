// Package namespace is the file system as the kernel sees it: nodes, open files and the operations on them.
//
// A file's node stands for one generation of its object. A change by another client gives the name
// a new node, so no descriptor and no cached page mixes two generations. This mount's own commits
// and renames carry the node over to the new generation.
//
// Locks, in order: a claim on a path, a writer's lock, Namespace.mu, the index's lock. The last two
// are never held across a request or a call to the kernel.
package namespace

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/content"
	"github.com/cistern-fs/cistern/internal/format"
	"github.com/cistern-fs/cistern/internal/index"
	"github.com/cistern-fs/cistern/internal/prefetch"
	"github.com/cistern-fs/cistern/internal/upload"
)

// Errors of the operations, besides those of the packages below.
var (
	ErrStale       = errors.New("the object was replaced or removed by another client")
	ErrCannotMove  = errors.New("cannot be moved in place")
	ErrMovedInPart = errors.New("moved only in part")
	ErrBusy        = errors.New("the file is being streamed under its present name")
	ErrBucketRoot  = errors.New("buckets cannot be made, removed or renamed")
	ErrNoAttribute = errors.New("no such attribute")
	ErrTooMuch     = errors.New("more metadata than an object can have")
)

// Kernel drops what the kernel has cached. A call may wait for any operation that is under way.
type Kernel interface {
	DropEntry(parent ID, name string)
	// ExpireEntry makes the kernel look a name up before it uses it again, if this kernel can.
	ExpireEntry(parent ID, name string)
	// DropContent drops attributes, and pages or a listing.
	DropContent(id ID)
}

// Options configures a Namespace.
type Options struct {
	Bucket string // "" shows every bucket under the root
	// Attach connects to a bucket, or returns bucket.ErrNotFound.
	Attach  func(ctx context.Context, name string) (*Volume, error)
	Index   *index.Cache
	Spooler *upload.Spooler

	UID, GID          uint32
	FileMode, DirMode uint32
	TTL, ListTTL      time.Duration
	NoStatCache       bool
	ReadOnly          bool
	Owners            bool // modes and owners are kept in metadata
	CheckAtOpen       bool
	StandardSymlinks  bool
	RenameDirLimit    int
	CommitInterval    time.Duration // for files open for appending; 0 is off
	Now               func() time.Time
	Log               *slog.Logger
}

// Volume is the mounted part of one bucket.
type Volume struct {
	Remote  *upload.Remote
	Source  *content.Source
	Tree    *index.Tree
	Watcher *prefetch.Watcher
	Root    string // "" or "a/b/"
}

// Namespace is safe for concurrent use.
type Namespace struct {
	opts   Options
	kernel Kernel
	root   *Node
	born   int64
	// ctx is for requests that change the bucket, which an interrupt must not leave half done.
	ctx   context.Context
	stop  context.CancelFunc
	tasks sync.WaitGroup

	mu      sync.RWMutex // guards the rest, and every node and open file
	nodes   table
	open    map[*Node]*openFile
	claims  []*claim
	volumes map[string]*Volume
}

// New attaches the bucket of a static mount.
func New(ctx context.Context, opts Options) (*Namespace, error) {
	ns := &Namespace{opts: opts, born: format.Nanos(opts.Now()), open: map[*Node]*openFile{}, volumes: map[string]*Volume{}}
	ns.root = &Node{entry: index.Entry{Fetched: opts.Index.Stamp(), Stat: index.Stat{Kind: index.Dir}}, dir: &directory{}, lookups: 1}
	ns.nodes.add(ns.root)
	if opts.Bucket != "" {
		v, err := ns.volume(ctx, opts.Bucket)
		if err != nil {
			return nil, err
		}
		ns.root.dir.volume, ns.root.dir.path = v, v.Root
	}
	ns.ctx, ns.stop = context.WithCancel(context.WithoutCancel(ctx))
	return ns, nil
}

// Start comes before the first operation.
func (ns *Namespace) Start(kernel Kernel) {
	ns.kernel = kernel
	if ns.opts.CommitInterval > 0 {
		ns.tasks.Go(ns.commitPeriodically)
	}
}

// Activity returns the number of files that have uncommitted changes, and of changes on their way to the bucket.
func (ns *Namespace) Activity() (dirty, underWay int) {
	dirty = len(ns.drafts((*openFile).dirty))
	ns.mu.RLock()
	defer ns.mu.RUnlock()
	return dirty, len(ns.claims)
}

// Nodes returns how many files and directories the kernel holds.
func (ns *Namespace) Nodes() int {
	ns.mu.RLock()
	defer ns.mu.RUnlock()
	return ns.nodes.count()
}

func (ns *Namespace) volume(ctx context.Context, name string) (*Volume, error) {
	ns.mu.RLock()
	v := ns.volumes[name]
	ns.mu.RUnlock()
	if v != nil {
		return v, nil
	}
	v, err := ns.opts.Attach(ctx, name)
	if err != nil {
		return nil, err
	}
	ns.mu.Lock()
	defer ns.mu.Unlock()
	if ns.volumes[name] == nil {
		ns.volumes[name] = v
	}
	return ns.volumes[name], nil
}
