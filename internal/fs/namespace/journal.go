package namespace

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cistern-fs/cistern/internal/fs/journal"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/opendir"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	// stateFormat changes when a field of a record, or the number of a state, changes its meaning.
	stateFormat = 2
	// maxUnrecorded is how many changes may gather before RecordLater writes them.
	maxUnrecorded = 1024
)

// record holds the state that the mount's next server needs, or a change to that state.
type record struct {
	Stamp   index.Stamp
	Time    int64           // This is the time of Stamp, in nanoseconds since 1970.
	Volumes []volume.Record // All volumes are listed, or none if they have not changed.
	NoOpen  bool
	Nodes   nodes.Record
	Files   openfile.Record
	Dirs    []opendir.Cursor
	Intents []intent // Every record that has a Stamp lists all intents.
}

// Journal is where a namespace keeps its state for the mount's next server.
type Journal struct {
	// changes counts the changes to the tables, and recorded those that the journal holds.
	changes, recorded atomic.Uint64
	volumes           atomic.Int32 // This many volumes have been recorded. None is ever detached.
	noOpen            atomic.Bool

	mu     sync.Mutex // It guards the rest. The tables' locks are taken under it.
	store  *journal.Journal[record]
	next   record
	closed bool // The mount has been handed over, so only the next server may write.
	broken bool // A write has failed, so the next one must be a rewrite.
}

// OpenJournal refuses files that this program cannot read.
func OpenJournal(files journal.Files) (*Journal, error) {
	store, err := journal.Open[record](files, stateFormat)
	return &Journal{store: store}, err
}

// onUnrecorded returns the function that the tables call after a change, or nil if there is no journal.
func (j *Journal) onUnrecorded() func() {
	if j == nil {
		return nil
	}
	return func() { j.changes.Add(1) }
}

// inheritance is the state that an earlier server's records add up to.
type inheritance struct {
	last    record
	volumes []volume.Record
	nodes   nodes.Inherited
	files   openfile.Inherited
	dirs    []opendir.Cursor
}

// inherit reads the journal, and attaches its buckets without a request: the bucket may be out of reach.
func (ns *Namespace) inherit(ctx context.Context) (*inheritance, error) {
	in, j := &inheritance{}, ns.opts.Journal
	if j == nil {
		return in, nil
	}
	err := j.store.Replay(func(r *record) {
		in.last, in.dirs = *r, append(in.dirs, r.Dirs...)
		if r.Volumes != nil {
			in.volumes = r.Volumes
		}
		in.nodes.Add(&r.Nodes)
		in.files.Add(&r.Files)
	})
	if err != nil || in.last.Stamp == 0 {
		return in, err
	}
	j.noOpen.Store(in.last.NoOpen)
	ns.opts.Index.Resume(in.last.Stamp, ns.caches.Now().Sub(time.Unix(0, in.last.Time)))
	return in, ns.volumes.Restore(ctx, in.volumes)
}

// restore fills the tables with the earlier server's state. The kernel must be ready for notices.
func (ns *Namespace) restore() {
	in, j := ns.inherited, ns.opts.Journal
	ns.inherited = nil
	if j == nil {
		return
	}
	j.mu.Lock() // This keeps the delivery of a notice from recording a half-restored state.
	ns.Nodes.Restore(&in.nodes, ns.volumes.Attached())
	ns.Files.Restore(&in.files)
	if in.last.Stamp != 0 {
		ns.Files.CloseLeftBackings(&in.files, ns.kernel.NewestBacking(), ns.kernel.CloseBacking)
	}
	ns.Dirs.Restore(in.dirs)
	for _, unfinished := range in.last.Intents {
		ns.resume(unfinished)
	}
	ns.Files.RollBackLost()
	ns.noteOutcome(ns.rewrite())
	j.mu.Unlock()
}

// Record writes the pending changes to the journal. It is called between an operation and its reply, so that the kernel never
// holds what the next server would not know. The next server may know of more, which costs only memory.
func (ns *Namespace) Record() {
	j := ns.opts.Journal
	if j == nil {
		return
	}
	needed := j.changes.Load()
	if j.recorded.Load() >= needed && ns.volumesRecorded() {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.closed || j.recorded.Load() >= needed && ns.volumesRecorded() {
		return
	}
	covered := j.changes.Load()
	ns.takeUnrecorded(&j.next)
	if j.broken || j.store.Outgrown() {
		ns.noteOutcome(ns.rewrite())
	} else {
		ns.noteOutcome(ns.add(&j.next))
	}
	j.recorded.Store(covered)
}

func (ns *Namespace) volumesRecorded() bool {
	return int(ns.opts.Journal.volumes.Load()) == len(ns.volumes.Attached())
}

// RecordLater is Record for an operation that only frees something. Losing that is harmless, so it writes in batches.
func (ns *Namespace) RecordLater() {
	if j := ns.opts.Journal; j != nil && j.changes.Load() > j.recorded.Load()+maxUnrecorded {
		ns.Record()
	}
}

// NoteNoOpen records that the kernel opens files by itself from now on.
func (ns *Namespace) NoteNoOpen() {
	if j := ns.opts.Journal; j != nil {
		j.noOpen.Store(true)
		j.changes.Add(1)
		ns.Record()
	}
}

// NoOpen reports whether NoteNoOpen has been called, by this server or an earlier one.
func (ns *Namespace) NoOpen() bool { return ns.opts.Journal != nil && ns.opts.Journal.noOpen.Load() }

// AwaitChanges returns when the changes that are under way now have reached the bucket, or failed.
func (ns *Namespace) AwaitChanges(ctx context.Context) error { return ns.pathLocks.AwaitCurrent(ctx) }

// HandOver leaves the open files, with their changes, to the next server. No operation may follow it.
func (ns *Namespace) HandOver() {
	files := ns.Files.HandOver()
	ns.stop()
	ns.tasks.Wait()
	ns.Record()
	j := ns.opts.Journal
	j.mu.Lock()
	defer j.mu.Unlock()
	if !j.broken {
		ns.noteOutcome(ns.add(ns.stamp(&record{Nodes: ns.Nodes.RecordForgotten(), Files: files})))
	}
	j.closed = true
}

// The methods below require Journal.mu.

func (ns *Namespace) stamp(r *record) *record {
	r.Stamp, r.Time, r.NoOpen = ns.opts.Index.Stamp(), ns.caches.Now().UnixNano(), ns.NoOpen()
	return r
}

// takeUnrecorded reads the nodes after the tables that refer to them, so that the record has every node that it names.
func (ns *Namespace) takeUnrecorded(r *record) {
	r.Intents = ns.intents.all()
	ns.Files.TakeUnrecorded(&r.Files)
	r.Dirs = ns.Dirs.TakeUnrecorded()
	ns.Nodes.TakeUnrecorded(&r.Nodes)
	r.Volumes = nil
	if !ns.volumesRecorded() {
		r.Volumes = ns.volumes.Records()
	}
	ns.stamp(r)
}

func (ns *Namespace) noteOutcome(err error) {
	j := ns.opts.Journal
	if err != nil && !j.broken {
		ns.opts.Log.Error("the mount's state cannot be recorded, so it would not outlive its server", "error", err)
	}
	j.broken = err != nil
}

func (ns *Namespace) add(r *record) error {
	j := ns.opts.Journal
	err := j.store.Append(r)
	if r.Volumes != nil {
		j.volumes.Store(int32(len(r.Volumes)))
	}
	return err
}

func (ns *Namespace) rewrite() error {
	j := ns.opts.Journal
	var volumes []volume.Record
	intents := ns.intents.all()
	err := j.store.Rewrite(func(yield func(*record) bool) {
		wanted := yield(&record{Files: ns.Files.RecordAll(), Dirs: ns.Dirs.RecordAll()})
		ns.Nodes.RecordAll(func(s *nodes.Record) bool {
			wanted = wanted && yield(&record{Nodes: *s})
			return wanted
		})
		volumes = ns.volumes.Records()
		_ = wanted && yield(ns.stamp(&record{Volumes: volumes, Intents: intents}))
	})
	j.volumes.Store(int32(len(volumes)))
	return err
}
