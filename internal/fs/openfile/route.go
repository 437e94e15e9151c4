package openfile

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
)

const (
	// releaseWait is how long a writer waits for the releases of a file's readers, which the kernel sends late.
	releaseWait = time.Second
	releasePoll = 2 * time.Millisecond
)

// ErrPassedThrough refuses a writer whose changes the file's readers could not see.
var ErrPassedThrough = errors.New("the file is open or mapped in passthrough; write under another name and rename, or close it first")

// route is how the kernel reads through a descriptor. The kernel fails an open whose route differs from that of the node's other
// descriptors. A writer always goes through the page cache.
type route uint8

const (
	undecided route = iota
	pageCache
	passthrough
	routeCount
)

// Backing offers a cache file that holds one version of a node.
type Backing struct {
	VersionID bucket.VersionID
	// Register hands the file to the kernel, and returns its ID there, or 0.
	Register func() int32
}

// Route decides how a reader's descriptor reads. It returns the ID of the cache file that it is passed
// through to, or 0 for the page cache. offer may be nil.
func (t *Table) Route(h Handle, offer *Backing) (backing int32) {
	open, locked := t.lockHandle(h)
	defer t.unlock(locked)
	f := open.file
	if f.backing == 0 && offer != nil && f.routes[pageCache] == 0 && f.writers == 0 && !t.redirected.has(t.Nodes.Describe(f.node).Ino) {
		t.beginPassthrough(f, offer)
	}
	if f.backing == 0 {
		t.takeRoute(h, pageCache)
	} else {
		t.takeRoute(h, passthrough)
	}
	return f.backing
}

// PassedThrough returns how many files the kernel is reading straight from the cache.
func (t *Table) PassedThrough() int { return int(t.passedThrough.Load()) }

// excludePassthrough lets a writer go on only if nobody reads the file straight from the cache. It is called after the writer is
// registered, so no new passthrough can begin.
//
// Only the kernel knows of a mapping whose descriptor is closed, and it shows that by keeping the node. The writer keeps that
// node too, so it is first sent to a new one with nodes.ErrStale. That cannot split a file's locks between two nodes, since the
// old node has no descriptor by then.
func (t *Table) excludePassthrough(ctx context.Context, f *file) error {
	mayBeMapped := t.Nodes.MayBeMapped(f.node)
	if !slices.Contains(mayBeMapped, f.node) {
		return awaitReaders(ctx, func() bool { return !slices.ContainsFunc(mayBeMapped, t.KernelHolds) })
	}
	err := awaitReaders(ctx, func() bool { return t.retireIfUnread(f) })
	if err != nil {
		return err
	}
	return nodes.ErrStale
}

func awaitReaders(ctx context.Context, left func() bool) error {
	for since := time.Now(); !left(); {
		if time.Since(since) > releaseWait {
			return ErrPassedThrough
		}
		err := gax.Sleep(ctx, releasePoll)
		if err != nil {
			return err
		}
	}
	return nil
}

// retireIfUnread gives a file without readers a new node. That is not passed through before the writer's open arrives, since the
// kernel retries only once.
func (t *Table) retireIfUnread(f *file) (retired bool) {
	locked := t.lock(f.node)
	defer t.unlock(locked)
	if f.handles > f.writers {
		return false
	}
	t.redirected.add(t.Nodes.Describe(f.node).Ino)
	t.Nodes.Retire(f.node)
	return true
}

// closeBacking ends what Backing.Register began.
func (t *Table) closeBacking(n *nodes.Node, id int32) {
	t.CloseBacking(id)
	locked := t.lock(n)
	defer t.unlock(locked)
	locked.State.closing = slices.DeleteFunc(locked.State.closing, func(other int32) bool { return other == id })
}

// The methods below require the file's shard.

func (t *Table) beginPassthrough(f *file, offer *Backing) {
	frozen := t.Nodes.Freeze(f.node, offer.VersionID)
	if !frozen {
		return
	}
	f.backing = offer.Register()
	if f.backing == 0 {
		t.Nodes.Thaw(f.node)
		return
	}
	t.Nodes.NotePassedThrough(f.node)
	t.shardOf(f.node).State.lastBacking = f.backing
	t.passedThrough.Add(1)
}

func (t *Table) takeRoute(h Handle, r route) {
	open, _ := t.handles.Get(h)
	open.route = r
	open.file.routes[r]++
	t.handles.Set(h, open)
	t.markHandleUnrecorded(h, open.file)
}

// leaveRoute returns the ID of a cache file that no descriptor reads any more, or 0.
func (t *Table) leaveRoute(open handle) (unused int32) {
	f := open.file
	if open.route == undecided {
		return 0
	}
	f.routes[open.route]--
	if open.route != passthrough || f.routes[passthrough] > 0 {
		return 0
	}
	t.Nodes.Thaw(f.node)
	t.passedThrough.Add(-1)
	unused, f.backing = f.backing, 0
	s := &t.shardOf(f.node).State
	s.closing = append(s.closing, unused)
	return unused
}
