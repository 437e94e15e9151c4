// Package openfile holds the files that have descriptors, and decides when their changes are committed. Each file is in one
// state, which makes that decision. The table in state.go says what each event does to the state.
//
// Locks, in order: the file's path lock, its upload.Writer's lock, Table.mu, then that of package nodes. The first two are held
// across requests. Table.mu is split into shards by node, and an operation on a file locks only that file's shard.
package openfile

import (
	"context"
	"log/slog"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/journal"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/pathlock"
	"github.com/cistern-fs/cistern/internal/fs/reading"
	"github.com/cistern-fs/cistern/internal/fs/shards"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// Options configures a Table.
type Options struct {
	Nodes     *nodes.Table
	PathLocks *pathlock.Table
	Reader    *reading.Reader
	Index     *index.Cache
	Spooler   *upload.Spooler
	// CheckAtOpen makes every open ask the bucket, and not only one for writing.
	CheckAtOpen bool
	// CommitInterval is how often SyncLogs is called, or 0.
	CommitInterval time.Duration
	// CloseBacking ends what Backing.Register began. It is called with no lock held.
	CloseBacking func(id int32)
	// KernelHolds asks the kernel whether it still has a node. It is called with no lock held.
	KernelHolds func(*nodes.Node) bool
	// Journal takes the table's changes, or is told of them. If it is nil, nothing is noted.
	Journal *journal.Log
	Log     *slog.Logger
}

// Access is what a descriptor was opened for.
type Access struct{ Write, Append bool }

// Process identifies a caller's process.
type Process uint32

const (
	// Unseen is any process outside the mount's PID namespace.
	Unseen Process = 0
	// Nobody stands for no process. A change by Nobody is committed only when the last writer leaves.
	Nobody Process = 1<<32 - 1
)

// Handle names an open descriptor. The caller chooses it, above 0 and below firstOwnHandle. A handle is repeated only if the
// kernel resends an open, because an earlier server died before it replied.
type Handle uint64

// firstOwnHandle starts the handles that the table opens for itself, which the kernel never holds.
const firstOwnHandle Handle = 1 << 63

type handle struct {
	file *file
	Access
	opener Process
	route  route
	loss   loss
}

// file is guarded by the shard of its node.
type file struct {
	node                        *nodes.Node
	state                       state
	handles, writers, appenders int
	draft                       *upload.Writer // It is nil exactly in the states readOnly, unlinked and lost.
	// changedBy holds the processes that have changed the file since its last commit. A close by one of them commits it.
	changedBy map[Process]bool
	routes    [routeCount]int           // It counts the handles that take each route.
	backing   int32                     // This is the kernel's ID for the cache file, while any handle is passed through.
	copies    map[Handle]*upload.Writer // These drafts copy its object. The keys are the handles that they hold.
	closed    chan struct{}             // AwaitClose makes it, and the last release closes it.
}

func (f *file) count(access Access, n int) {
	f.handles += n
	if access.Write {
		f.writers += n
	}
	if access.Append {
		f.appenders += n
	}
}

// Table is safe for concurrent use.
type Table struct {
	Options
	ctx         context.Context // Commits use it, since an interrupt must not leave one half done.
	ownHandles  atomic.Uint64
	lostHandles atomic.Int64 // While it is 0, CheckReader and CheckWriter take no lock.

	mu            shards.Set[shardState]
	handles       shards.Map[Handle, handle] // An entry changes only under its file's shard.
	contended     expectedOpens[nameInDir]   // An open of each name has lost a race with a rename.
	redirected    expectedOpens[uint64]      // A writer of each inode has been sent to a new node.
	passedThrough atomic.Int64               // This many files are passed through.
}

// New returns a Table whose commits end with ctx.
func New(ctx context.Context, opts Options) *Table {
	t := &Table{Options: opts, ctx: ctx}
	for s := range t.mu.All() {
		s.State.files = map[*nodes.Node]*file{}
	}
	return t
}

// expectedOpens holds the opens that the kernel is about to retry, with the time until which each is expected. It is safe for
// concurrent use. There are few, and every lookup asks, so the map is replaced and never changed.
type expectedOpens[K comparable] struct {
	adding sync.Mutex
	until  atomic.Pointer[map[K]time.Time]
}

func (x *expectedOpens[K]) add(key K) {
	x.adding.Lock()
	defer x.adding.Unlock()
	now, next := time.Now(), map[K]time.Time{}
	maps.Copy(next, x.current())
	maps.DeleteFunc(next, func(_ K, until time.Time) bool { return !now.Before(until) })
	next[key] = now.Add(openFollows)
	x.until.Store(&next)
}

func (x *expectedOpens[K]) has(key K) bool {
	until, noted := x.current()[key]
	return noted && time.Now().Before(until)
}

func (x *expectedOpens[K]) current() map[K]time.Time {
	if until := x.until.Load(); until != nil {
		return *until
	}
	return nil
}

// IsOpen reports whether n has a descriptor that this mount knows of.
func (t *Table) IsOpen(n *nodes.Node) bool { return t.find(n).file != nil }

// Describe returns what a handle was opened for, and by whom.
func (t *Table) Describe(h Handle) (Access, Process) {
	open, _ := t.handles.Get(h)
	return open.Access, open.opener
}

// Uncommitted returns the number of files with changes that the bucket lacks.
func (t *Table) Uncommitted() int { return len(t.filesIn(state.uncommitted)) }

// fileView is a file at one moment. Its zero value stands for a node that is not open.
type fileView struct {
	file               *file
	state              state
	draft              *upload.Writer
	writers, appenders int
}

// view requires the file's shard.
func (f *file) view() fileView { return fileView{f, f.state, f.draft, f.writers, f.appenders} }

func (t *Table) find(n *nodes.Node) fileView {
	locked := t.readLock(n)
	defer locked.RUnlock()
	if f := t.fileOf(n); f != nil {
		return f.view()
	}
	return fileView{}
}

// filesIn returns the files that are in one of the wanted states.
func (t *Table) filesIn(wanted func(state) bool) (files []fileView) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for f := range t.allFiles {
		if wanted(f.state) {
			files = append(files, f.view())
		}
	}
	return files
}

// LockPath waits for the sole right to change the object of a file or symlink, or the tree of a directory.
func (t *Table) LockPath(ctx context.Context, n *nodes.Node) (release func(), err error) {
	return t.PathLocks.Acquire(ctx, func() []string {
		v := t.Nodes.View(n)
		return []string{v.FullPath()}
	})
}

func (t *Table) ownHandle() Handle { return firstOwnHandle + Handle(t.ownHandles.Add(1)) }

// register and apply require the file's shard.

func (t *Table) register(h Handle, n *nodes.Node, access Access, opener Process) *file {
	f := t.fileOf(n)
	if f == nil {
		f = &file{node: n}
		t.shardOf(n).State.files[n] = f
	}
	f.count(access, 1)
	t.handles.Set(h, handle{file: f, Access: access, opener: opener})
	t.markHandleUnrecorded(h, f)
	return f
}

func (t *Table) apply(f *file, e event) {
	if next := f.state.after(e); next != f.state {
		f.state = next
		t.markUnrecorded(f)
	}
}

// storedFile is a node as its draft sees it.
type storedFile struct {
	table *Table
	node  *nodes.Node
}

func (s storedFile) Stored() bucket.Stored {
	v := s.table.Nodes.View(s.node)
	if v.Fate == nodes.Unlinked {
		return bucket.Stored{Version: v.Version}
	}
	return bucket.Stored{Name: v.Path, Version: v.Version}
}

func (s storedFile) ReadStored(ctx context.Context, p []byte, off int64) error {
	return s.table.Reader.ReadAt(ctx, s.node, p, off)
}

func (s storedFile) StoredWasDamaged() {
	v := s.table.Nodes.View(s.node)
	v.Object().Discard()
	s.table.Nodes.Changed(nodes.Change{Volume: v.Volume, Dir: v.Dir, Name: v.Name, VersionID: v.VersionID, Extent: nodes.Pages})
}
