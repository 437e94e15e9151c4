package namespace

import (
	"context"
	"errors"
	"os"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/format"
	"github.com/cistern-fs/cistern/internal/index"
	"github.com/cistern-fs/cistern/internal/upload"
)

// Access is what a descriptor was opened for.
type Access struct{ Write, Append bool }

// Process identifies a caller's process. It is 0 if that cannot be seen from here.
type Process uint32

// openFile is the state of a file that has descriptors on a writable mount.
type openFile struct {
	handles, writers, appenders int
	attrs                       bucket.Attrs   // of the stored object, while there are writers
	draft                       *upload.Writer // from the first change until the last writer closes
	// changers have changed the file since its last commit, so their close commits it.
	changers map[Process]bool
	midWrite bool // one of them has written to it, and so has not closed it yet
	reported bool // the last commit failed, its caller was told, and nothing has changed since
	// borrowed means that the file has never been stored, and was renamed over the object whose
	// generation it now has. That object stays until the file's first commit.
	borrowed  bool
	unlinked  bool
	keptAs    string // the temporary object that an unlinked file is read from
	abandoned bool   // it had changes that could not be stored
	closed    chan struct{}
}

func (f *openFile) dirty() bool { return f != nil && f.draft != nil && f.draft.Dirty() }

func closeFile(file *os.File) { _ = file.Close() }

// Size returns the size of a file's object.
func (ns *Namespace) Size(n *Node) int64 {
	ns.mu.RLock()
	defer ns.mu.RUnlock()
	return n.entry.Size
}

// Pin returns the cache file that holds all of n, or nil. The caller closes it.
func (ns *Namespace) Pin(ctx context.Context, n *Node) *os.File { return ns.view(n).object.Pin(ctx) }

// Open gives ErrStale for a node that no longer has its name, so that the kernel looks it up again.
func (ns *Namespace) Open(ctx context.Context, n *Node, access Access) error {
	if access.Write {
		release, err := ns.claimNode(ctx, n, false)
		if err != nil {
			return err
		}
		defer release()
	}
	doubted, err := ns.register(ctx, n, access)
	if err == nil && !access.Write {
		ns.view(n).object.Touch()
	}
	if err != nil || !doubted {
		return err
	}
	if err = ns.revalidate(ctx, n); err != nil && !ns.opts.ReadOnly {
		ns.unregister(n, access)
	}
	return err
}

// register reports whether the bucket must confirm the node. A writer always asks: its commit would
// fail over a change that came before the open.
func (ns *Namespace) register(ctx context.Context, n *Node, access Access) (doubted bool, err error) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	if err := ns.awaitMoves(ctx, n); err != nil {
		return false, err
	}
	f := ns.open[n]
	if !n.attached() && (f == nil || !f.unlinked) {
		return false, ErrStale
	}
	doubted = n.entry.Fetched == 0 || ns.opts.CheckAtOpen || access.Write && (f == nil || f.writers == 0)
	if ns.opts.ReadOnly {
		return doubted, nil
	}
	f = ns.count(n, access)
	return doubted && !f.dirty() && !f.unlinked, nil
}

// count requires Namespace.mu.
func (ns *Namespace) count(n *Node, access Access) *openFile {
	f := ns.open[n]
	if f == nil {
		f = &openFile{}
		ns.open[n] = f
	}
	f.add(access, 1)
	return f
}

func (f *openFile) add(access Access, n int) {
	if f.handles += n; access.Write {
		f.writers += n
	}
	if access.Append {
		f.appenders += n
	}
}

func (ns *Namespace) revalidate(ctx context.Context, n *Node) error {
	for {
		before, started := ns.view(n).object, ns.opts.Index.Stamp()
		o, err := before.Source.Stat(ctx, before.Name)
		if err != nil && !errors.Is(err, bucket.ErrNotFound) {
			return err
		}
		if err == nil && o.Generation == before.Generation {
			ns.mu.Lock()
			defer ns.mu.Unlock()
			if f := ns.open[n]; f != nil && f.draft == nil {
				f.attrs = o.Attrs
			}
			if n.entry.Fetched == 0 {
				n.entry.Fetched = started
			}
			return nil
		}
		if ns.view(n).draft != nil { // its commit has just landed, or will find the conflict
			return nil
		}
		if err := ns.follow(ctx, n, before); err != nil {
			return err
		}
	}
}

// Create makes a file that reaches the bucket when it is first committed, and opens it.
func (ns *Namespace) Create(parent *Node, name string, owner format.Owner, access Access, by Process) (Info, error) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	if err := checkName(parent, name); err != nil {
		return Info{}, err
	}
	metadata := ns.ownerMetadata(owner)
	n := ns.newNode(parent, index.Entry{Name: name, Stat: index.Stat{Kind: index.File, Extra: ns.opts.Index.ExtraOf(metadata)}})
	access.Write = true
	f := ns.count(n, access)
	f.attrs.Metadata, n.entry.Mtime = metadata, format.Nanos(ns.opts.Now())
	ns.draft(n, f)
	f.changedBy(by, byCall)
	ns.touch(parent)
	return ns.info(n), nil
}

// checkName requires Namespace.mu. A directory's name ends in a slash.
func checkName(parent *Node, name string) error {
	v := parent.dir.volume
	if v == nil {
		return ErrBucketRoot
	}
	return format.CheckName(parent.dir.path+name, v.Remote.Hierarchical)
}

func (ns *Namespace) ownerMetadata(owner format.Owner) map[string]string {
	metadata := map[string]string{}
	if ns.opts.Owners {
		owner.AddTo(metadata)
	}
	return metadata
}

// Release closes a descriptor. The last writer's commits whatever no close has.
func (ns *Namespace) Release(n *Node, access Access) (err error) {
	if ns.opts.ReadOnly {
		return nil
	}
	if access.Write {
		release, _ := ns.claimNode(context.WithoutCancel(ns.ctx), n, false)
		defer release()
		ns.mu.RLock()
		f := ns.open[n]
		last, reported := f.writers == 1 && f.draft != nil, f.reported
		ns.mu.RUnlock()
		if last && !reported {
			err = ns.commitClaimed(n)
		}
		if last {
			ns.closeDraft(n, f)
		}
	}
	ns.unregister(n, access)
	return err
}

// closeDraft requires the node's claim. An unlinked file's draft stays for as long as it has readers.
func (ns *Namespace) closeDraft(n *Node, f *openFile) {
	ns.mu.RLock()
	draft, unlinked := f.draft, f.unlinked
	ns.mu.RUnlock()
	if unlinked {
		return
	}
	if draft.Dirty() {
		ns.abandon(n, f)
	}
	draft.Close(ns.view(n).object.Ingest)
	ns.mu.Lock()
	defer ns.mu.Unlock()
	f.draft, f.changers, f.midWrite = nil, nil, false
}

func (ns *Namespace) unregister(n *Node, access Access) {
	ns.mu.Lock()
	f, v := ns.open[n], n.volume()
	if f.add(access, -1); f.handles > 0 {
		ns.mu.Unlock()
		return
	}
	delete(ns.open, n)
	if f.closed != nil {
		close(f.closed)
	}
	e := n.entry
	ns.mu.Unlock()
	if f.draft != nil {
		f.draft.Close(closeFile)
	}
	if f.keptAs != "" {
		v.Remote.RemoveTemps(ns.ctx, f.keptAs)
		v.Source.Object(f.keptAs, version(&e)).Deleted()
	}
}
