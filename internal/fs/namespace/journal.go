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
	// stateFormat changes with the fields of a brief record, and when any field, or the number of a state, changes its meaning.
	stateFormat = 3
	// maxUnrecorded is how many changes may gather before RecordLater writes them.
	maxUnrecorded = 1024
)

// record is a full record of the journal. It holds the state that the mount's next server needs, or a change to that state.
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
	store   *journal.Journal[record] // The tables add brief records to it. Any other use requires Namespace.pause.
	volumes atomic.Int32             // This many volumes have been recorded. None is ever detached.
	noOpen  atomic.Bool

	mu     sync.Mutex // It guards the rest, and is taken only for a full record. The tables' locks are taken under it.
	next   record
	closed bool // The mount has been handed over, so only the next server may write.
	broken bool // A write has failed, so the next one must be a rewrite.
}

// OpenJournal refuses files that this program cannot read.
func OpenJournal(files journal.Files) (*Journal, error) {
	store, err := journal.Open[record](files, stateFormat)
	return &Journal{store: store}, err
}

// log returns what the tables write to, or nil if there is no journal.
func (j *Journal) log() *journal.Log {
	if j == nil {
		return nil
	}
	return &j.store.Log
}

// inheritance is the state that an earlier server's records add up to.
type inheritance struct {
	last    record
	volumes []volume.Record
	nodes   nodes.Inherited
	files   openfile.Inherited
	dirs    []opendir.Cursor
}

func (in *inheritance) addFull(r *record) {
	in.last, in.dirs = *r, append(in.dirs, r.Dirs...)
	if r.Volumes != nil {
		in.volumes = r.Volumes
	}
	in.nodes.Add(&r.Nodes)
	in.files.Add(&r.Files)
}

func (in *inheritance) addBrief(kind journal.Kind, c *journal.Codec) {
	switch kind {
	case journal.ChangedNodes:
		var r nodes.Record
		r.Code(c)
		in.nodes.Add(&r)
	case journal.RepeatedLookup:
		var r nodes.LookupRecord
		r.Code(c)
		in.nodes.AddLookup(r)
	case journal.ChangedHandles:
		var r openfile.Record
		r.Code(c)
		in.files.Add(&r)
	case journal.MovedCursor:
		var r opendir.Cursor
		r.Code(c)
		in.dirs = append(in.dirs, r)
	default: // Replay refuses a record that has not been decoded.
	}
}

// inherit reads the journal, and attaches its buckets without a request: the bucket may be out of reach.
func (ns *Namespace) inherit(ctx context.Context) (*inheritance, error) {
	in, j := &inheritance{}, ns.opts.Journal
	if j == nil {
		return in, nil
	}
	err := j.store.Replay(in.addFull, in.addBrief)
	if err != nil || in.last.Stamp == 0 {
		return in, err
	}
	j.noOpen.Store(in.last.NoOpen)
	newest := max(in.last.Stamp, in.nodes.Newest) // Brief records have no time, and may be later than the last full one.
	ns.opts.Index.Resume(newest, ns.caches.Now().Sub(time.Unix(0, in.last.Time+int64(newest-in.last.Stamp))))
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
	ns.recordDeferred() // This is a rewrite, since there has been none.
	j.mu.Unlock()
}

// Record writes the deferred changes to the journal. It is called between an operation and its reply, so that the kernel never
// holds what the next server would not know. The next server may know of more, which costs only memory.
//
// Lookups, listings, opens and releases write their own brief records, so after them it usually has nothing to do.
func (ns *Namespace) Record() {
	j := ns.opts.Journal
	if j == nil || ns.allRecorded() {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if !j.closed && !ns.allRecorded() {
		ns.recordDeferred()
	}
}

func (ns *Namespace) allRecorded() bool {
	return ns.opts.Journal.store.Deferred() == 0 && ns.volumesRecorded()
}

func (ns *Namespace) volumesRecorded() bool {
	return int(ns.opts.Journal.volumes.Load()) == len(ns.volumes.Attached())
}

// RecordLater is Record for an operation that only frees something. Losing that is harmless, so it writes in batches.
func (ns *Namespace) RecordLater() {
	if j := ns.opts.Journal; j != nil && j.store.Deferred() > maxUnrecorded {
		ns.Record()
	}
}

// NoteNoOpen records that the kernel opens files by itself from now on.
func (ns *Namespace) NoteNoOpen() {
	j := ns.opts.Journal
	if j == nil {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.noOpen.Store(true)
	if !j.closed {
		ns.recordDeferred()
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
	for _, q := range ns.Queues() {
		q.HandOver()
	}
	j := ns.opts.Journal
	j.mu.Lock()
	defer j.mu.Unlock()
	ns.recordDeferred()
	last := ns.stamp(&record{Nodes: ns.Nodes.RecordForgotten(), Files: files})
	ns.closeJournal()
	if !j.broken {
		ns.noteOutcome(ns.add(last))
	}
}

// The methods below require Journal.mu.

// pause locks all that the journal describes, so that nothing changes and no brief record is written until resume is called.
func (ns *Namespace) pause() (resume func()) {
	ns.intents.mu.Lock()
	ns.Files.Pause()
	ns.Dirs.Pause()
	ns.Nodes.Pause()
	return func() {
		ns.Nodes.Resume()
		ns.Dirs.Resume()
		ns.Files.Resume()
		ns.intents.mu.Unlock()
	}
}

// closeJournal keeps Record and the tables from writing anything more.
func (ns *Namespace) closeJournal() {
	resume := ns.pause()
	defer resume()
	j := ns.opts.Journal
	j.closed = true
	j.store.Defer() // No brief record is written while a change is deferred.
}

// recordDeferred writes a full record, or rewrites the journal. The tables stay paused until that is done. Otherwise the changes
// made meanwhile would be deferred in turn, and a busy mount would never get back to brief records.
func (ns *Namespace) recordDeferred() {
	resume := ns.pause()
	defer resume()
	j := ns.opts.Journal
	ns.takeUnrecorded(&j.next)
	if j.broken || j.store.NeedsRewrite() {
		ns.noteOutcome(j.store.Rewrite(ns.recordAll))
	} else {
		ns.noteOutcome(ns.add(&j.next))
	}
	j.store.CaughtUp()
}

func (ns *Namespace) stamp(r *record) *record {
	r.Stamp, r.Time, r.NoOpen = ns.opts.Index.Stamp(), ns.caches.Now().UnixNano(), ns.NoOpen()
	return r
}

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

// recordAll fills a new journal. The nodes go into brief records, since there may be millions and the mount is paused.
func (ns *Namespace) recordAll() error {
	err := ns.add(ns.stamp(&record{Volumes: ns.volumes.Records(), Files: ns.Files.RecordAll(), Dirs: ns.Dirs.RecordAll(), Intents: ns.intents.all()}))
	ns.Nodes.RecordAll(func(s *nodes.Record) bool {
		if err == nil {
			err = ns.opts.Journal.store.AppendBrief(journal.ChangedNodes, s)
		}
		return err == nil
	})
	return err
}
