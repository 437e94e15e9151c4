package namespace

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/content"
	"github.com/cistern-fs/cistern/internal/upload"
)

// Nobody is the process of a change that no close is to commit: it waits for the last one.
const Nobody Process = 1<<32 - 1

// means is how a change was made. Only a change by a call is sure to be followed by its maker's close.
type means int

const (
	byCall means = iota
	byMapping
	byAttribute
)

// storedFile is a node as its draft sees it.
type storedFile struct {
	ns   *Namespace
	node *Node
}

func (s storedFile) Stored() upload.Stored {
	s.ns.mu.RLock()
	defer s.ns.mu.RUnlock()
	return s.ns.stored(s.node)
}

func (s storedFile) ReadStored(ctx context.Context, p []byte, off int64) error {
	return s.ns.readStored(ctx, s.node, p, off)
}

// stored, draft and changedBy require Namespace.mu.

func (ns *Namespace) stored(n *Node) upload.Stored {
	e := &n.entry
	s := upload.Stored{Name: n.path(), Generation: e.Generation, Size: e.Size, CRC32C: e.CRC32C, HasCRC32C: e.HasCRC32C}
	if f := ns.open[n]; f != nil && f.unlinked {
		s.Name = ""
	}
	return s
}

func (ns *Namespace) draft(n *Node, f *openFile) *upload.Writer {
	if f.draft == nil {
		f.draft = ns.opts.Spooler.NewWriter(n.volume().Remote, storedFile{ns, n}, ns.stored(n), f.attrs, n.entry.Mtime)
		n.object.Store(nil)
	}
	return f.draft
}

func (f *openFile) changedBy(by Process, how means) {
	if f.changers == nil {
		f.changers = map[Process]bool{}
	}
	f.changers[by], f.reported = true, false
	f.midWrite = f.midWrite || how == byCall && by != Nobody
}

// edit makes a change to a file that is open for writing.
func (ns *Namespace) edit(n *Node, by Process, how means, change func(*upload.Writer) error) error {
	ns.mu.Lock()
	f := ns.open[n]
	draft := ns.draft(n, f)
	ns.mu.Unlock()
	err := change(draft)
	if errors.Is(err, upload.ErrNoSpace) || errors.Is(err, upload.ErrSpool) {
		ns.disown(n)
	}
	// Afterwards, so that a commit which ran meanwhile cannot take this change for its own.
	ns.mu.Lock()
	defer ns.mu.Unlock()
	f.changedBy(by, how)
	return err
}

// Write writes all of data.
func (ns *Namespace) Write(ctx context.Context, n *Node, data []byte, off int64, by Process) error {
	return ns.edit(n, by, byCall, func(w *upload.Writer) error { return w.WriteAt(ctx, data, off) })
}

// WriteBack writes pages of a shared mapping. The kernel does not send them again after a failure.
func (ns *Namespace) WriteBack(ctx context.Context, n *Node, data []byte, off int64, by Process) error {
	return ns.edit(n, by, byMapping, func(w *upload.Writer) error {
		err := w.WriteAt(ctx, data, off)
		if err != nil {
			w.Lose(err)
			ns.disown(n)
		}
		return err
	})
}

// Truncate sets the size of a file that is open for writing.
func (ns *Namespace) Truncate(ctx context.Context, n *Node, size int64, by Process) error {
	return ns.edit(n, by, byCall, func(w *upload.Writer) error { return w.Truncate(ctx, size) })
}

// TruncateClosed sets the size of a file, and commits that unless a writer's close will.
func (ns *Namespace) TruncateClosed(ctx context.Context, n *Node, size int64, by Process) error {
	access := Access{Write: true}
	if err := ns.Open(ctx, n, access); err != nil {
		return err
	}
	return errors.Join(ns.Truncate(ctx, n, size, by), ns.Release(n, access))
}

// Flush follows the close of any copy of a descriptor. It commits only for a process that has
// changed the file: a child that merely inherited the descriptor must not publish half of it.
func (ns *Namespace) Flush(n *Node, by Process) error {
	ns.mu.RLock()
	f := ns.open[n]
	due := f.dirty() && (by == 0 || f.changers[by] || f.changers[0])
	ns.mu.RUnlock()
	if !due {
		return nil
	}
	return ns.Sync(n)
}

// Sync returns once the bucket holds the file as it is now.
func (ns *Namespace) Sync(n *Node) error {
	ns.mu.RLock()
	f := ns.open[n]
	due, abandoned := f.dirty(), f != nil && f.abandoned
	ns.mu.RUnlock()
	if !due && abandoned {
		return ErrStale
	} else if !due {
		return nil
	}
	release, _ := ns.claimNode(context.WithoutCancel(ns.ctx), n, false)
	defer release()
	return ns.commitClaimed(n)
}

func (ns *Namespace) commitClaimed(n *Node) error {
	ns.mu.RLock()
	f := ns.open[n]
	var draft *upload.Writer
	if f != nil {
		draft = f.draft
	}
	ns.mu.RUnlock()
	if draft == nil {
		return nil
	}
	var replaced *content.Object
	err := draft.Commit(ns.ctx, func(o *bucket.Object, current bool) {
		ns.mu.Lock()
		defer ns.mu.Unlock()
		if n.entry.Generation != 0 && !f.borrowed {
			replaced = ns.object(n)
		}
		n.entry = ns.record(n.parent, n.entry.Name, ns.opts.Index.StatOf(o))
		n.attach(n.parent, n.entry.Name)
		if f.attrs, f.borrowed = o.Attrs, false; current {
			f.changers, f.midWrite = nil, false
		}
	})
	if replaced != nil {
		replaced.Deleted()
	}
	if err != nil {
		ns.mu.Lock()
		f.reported = true
		ns.mu.Unlock()
	}
	if errors.Is(err, bucket.ErrPrecondition) || errors.Is(err, upload.ErrNoSpace) {
		ns.disown(n)
	}
	return err
}

// abandon gives a file's name back to what the bucket holds. Its readers may have seen changes that
// are now dropped, so they are not left to read on in the old object.
func (ns *Namespace) abandon(n *Node, f *openFile) {
	ns.mu.Lock()
	f.abandoned = true
	ns.mu.Unlock()
	ns.disown(n)
}

// drafts returns those of the open files that are wanted.
func (ns *Namespace) drafts(wanted func(*openFile) bool) map[*Node]*upload.Writer {
	ns.mu.RLock()
	defer ns.mu.RUnlock()
	drafts := map[*Node]*upload.Writer{}
	for n, f := range ns.open {
		if f.draft != nil && !f.unlinked && wanted(f) {
			drafts[n] = f.draft
		}
	}
	return drafts
}

func (ns *Namespace) commitPeriodically() {
	for {
		select {
		case <-ns.ctx.Done():
			return
		case <-time.After(ns.opts.CommitInterval):
		}
		var commits sync.WaitGroup
		for n := range ns.drafts(func(f *openFile) bool { return f.appenders > 0 && f.dirty() }) {
			commits.Go(func() { _ = ns.Sync(n) }) // a failure is logged, and met again at close
		}
		commits.Wait()
	}
}
