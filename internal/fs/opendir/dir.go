// Package opendir holds the open directories, and follows the kernel's copies of their listings.
//
// Locks, in order: Dir.mu, which is held while a page is awaited; then Table.handles or Table.listings; then that of package nodes.
// Both are split into shards, and only a full record of the journal locks more than one shard.
package opendir

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/fs/journal"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/shards"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

var errMoved = fmt.Errorf("%w: the directory was renamed while it was being listed", nodes.ErrStale)

// Handle names an open directory. The caller chooses it.
type Handle uint64

// Table is safe for concurrent use.
type Table struct {
	nodes   *nodes.Table
	index   *index.Cache
	volumes *volume.Set
	journal *journal.Log // If it is nil, no cursor is kept.

	handles  shards.Set[handleShard]
	listings shards.Set[map[*nodes.Node]*kernelListing] // Each shard also guards every kernelListing of its nodes.
}

// handleShard is what the table keeps of some handles.
type handleShard struct {
	dirs       map[Handle]*Dir
	cursors    map[Handle]Cursor
	unrecorded []Cursor
}

// New returns an empty Table. log may be nil.
func New(table *nodes.Table, cache *index.Cache, volumes *volume.Set, log *journal.Log) *Table {
	t := &Table{nodes: table, index: cache, volumes: volumes, journal: log}
	for s := range t.handles.All() {
		s.State = handleShard{dirs: map[Handle]*Dir{}, cursors: map[Handle]Cursor{}}
	}
	for s := range t.listings.All() {
		s.State = map[*nodes.Node]*kernelListing{}
	}
	return t
}

// lockHandle locks the shard of a handle.
func (t *Table) lockHandle(h Handle) *shards.Shard[handleShard] {
	s := t.handles.Of(uint64(h))
	s.Lock()
	return s
}

// lockListing locks the shard of a directory's listings in the kernel.
func (t *Table) lockListing(n *nodes.Node) *shards.Shard[map[*nodes.Node]*kernelListing] {
	s := t.listings.Of(uint64(n.ID()))
	s.Lock()
	return s
}

// Dir is an open directory.
type Dir struct {
	table      *Table
	handle     Handle
	node       *nodes.Node
	kernel     *kernelListing // It is nil unless the kernel may serve and keep the listing.
	remembered []string       // The kernel had cached these names when the directory was opened.

	mu     sync.Mutex // It guards the rest.
	pass   *pass      // It is nil until the first read.
	expiry *time.Timer
}

// pass is one reading of a directory from its start.
type pass struct {
	dir nodes.DirView // This was the directory at the start.
	// own are the names that only this mount knows of. They come first, in order.
	own         []string
	listing     *index.Listing // It is nil for the root of a dynamic mount.
	firstListed int            // This is the position of the listing's first name.
	arrived     bool           // All pages have arrived, so a rename can no longer cut the listing short.
}

// Open opens a directory without a request. If cached is true, the kernel may serve and keep the listing.
func (t *Table) Open(h Handle, n *nodes.Node) (cached bool) {
	d := &Dir{table: t, handle: h, node: n}
	t.nodes.DirOpened(n)
	if t.index.Options().ListTTL > 0 {
		d.joinKernelListing()
	}
	if d.remembered != nil {
		d.recordStart(Cursor{Whole: d.remembered})
	}
	s := t.lockHandle(h)
	defer s.Unlock()
	s.State.dirs[h] = d
	return d.kernel != nil
}

// Get returns an open directory. For a handle that an earlier server gave out, it opens n anew.
func (t *Table) Get(h Handle, n *nodes.Node) *Dir {
	s := t.lockHandle(h)
	d, known := s.State.dirs[h]
	if !known {
		d = &Dir{table: t, handle: h, node: n, remembered: s.State.cursors[h].Whole}
		s.State.dirs[h] = d
	}
	s.Unlock()
	if !known {
		t.nodes.DirOpened(n)
	}
	return d
}

// Close closes a directory. It ignores an unknown handle.
func (t *Table) Close(h Handle) {
	s := t.lockHandle(h)
	d := s.State.dirs[h]
	delete(s.State.dirs, h)
	if _, recorded := s.State.cursors[h]; recorded {
		t.recordCursor(&s.State, Cursor{Handle: h})
	}
	s.Unlock()
	if d == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.endPass()
	t.nodes.DirClosed(d.node)
	if d.kernel != nil {
		d.leaveKernelListing()
	}
}

// Sink takes the entries of a listing.
type Sink interface {
	// Fits reports whether there is room for one more entry with this name.
	Fits(name string) bool
	// Add takes an entry, and the position after it.
	Add(e nodes.DirEntry, next int)
}

// reply is one call of Read.
type reply struct {
	Sink
	lookups bool
}

// Read passes sink the entries from position on, which are none only at the end. With lookups, each may come with its node.
func (d *Dir) Read(ctx context.Context, position int, lookups bool, sink Sink) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if position > 0 && d.pass == nil && d.remembered != nil {
		d.resume(position, sink)
		return nil
	}
	if position > 0 && d.pass == nil {
		err := d.beginPassAt(ctx, position)
		if err != nil {
			return err
		}
	}
	for {
		if position == 0 {
			d.beginPass()
			d.recordStart(Cursor{Own: d.pass.own})
		}
		err := d.read(ctx, position, reply{sink, lookups})
		if position > 0 || !errors.Is(err, errMoved) {
			return err
		}
	}
}

// The methods below require Dir.mu.

func (d *Dir) beginPass() {
	d.endPass()
	t := d.table
	p := &pass{dir: t.nodes.ViewDir(d.node)}
	d.pass = p
	if p.dir.Volume == nil {
		p.own = slices.Sorted(maps.Keys(t.volumes.Attached()))
		return
	}
	p.own, p.listing = t.nodes.OwnNames(d.node), p.dir.Volume.Tree.List(p.dir.Path)
	p.firstListed = len(p.own)
	if d.kernel != nil {
		d.restartKernelListing()
	}
}

// beginPassAt starts a pass for a reader that has reached position with an earlier server, or by a seek.
func (d *Dir) beginPassAt(ctx context.Context, position int) error {
	d.beginPass()
	err := d.align(ctx, position)
	if err != nil {
		d.endPass()
		d.pass = nil
	}
	return err
}

func (d *Dir) endPass() {
	if d.pass != nil && d.pass.listing != nil {
		d.pass.listing.Close()
	}
}

func (d *Dir) read(ctx context.Context, position int, r reply) error {
	p := d.pass
	answered, err := d.addOwn(ctx, position, r)
	if err != nil || answered {
		return err
	}
	position = max(position, p.firstListed)
	cursor := d.cursorAt(position)
	for !answered && p.listing != nil {
		entries, err := p.listing.From(ctx, position-p.firstListed)
		if err == nil && !p.arrived {
			err = d.checkUnmoved(ctx)
		}
		if err != nil {
			return err
		}
		if len(entries) == 0 {
			d.endKernelListing(ctx)
			return nil
		}
		var passed []index.Entry
		passed, answered = d.addListed(entries, position, r)
		d.advance(&cursor, passed)
		position += len(entries)
	}
	return nil
}

// checkUnmoved fails if the directory was renamed while its pages were arriving, since the listing would end too early.
func (d *Dir) checkUnmoved(ctx context.Context) error {
	_, done := d.pass.listing.Progress()
	now, err := d.table.nodes.ViewAtRest(ctx, d.node)
	if err != nil {
		return err
	}
	if now.MovedAt != d.pass.dir.MovedAt {
		return errMoved
	}
	d.pass.arrived = done
	return nil
}

func (d *Dir) addOwn(ctx context.Context, position int, r reply) (answered bool, err error) {
	for own := d.pass.own; position < len(own); position++ {
		if !r.Fits(own[position]) {
			return true, nil
		}
		added, err := d.addOwnName(ctx, own[position], position+1, r)
		if err != nil && answered { // The next call returns the error.
			return true, nil
		}
		if err != nil {
			return false, err
		}
		answered = answered || added
	}
	return answered, nil
}

// addOwnName looks up a name that the kernel no longer holds. Its file may have been committed too late for the listing.
func (d *Dir) addOwnName(ctx context.Context, name string, next int, r reply) (added bool, err error) {
	add := func(e nodes.DirEntry, exists bool) {
		added = exists
		if exists {
			r.Add(e, next)
		}
	}
	d.table.nodes.InBatch(d.node, r.lookups, func(b nodes.Batch) { add(b.Own(name)) })
	if added {
		return true, nil
	}
	dir := d.table.nodes.ViewDir(d.node)
	found, err := dir.Volume.Tree.Lookup(ctx, dir.Path, name)
	if err != nil {
		return false, err
	}
	d.table.nodes.InBatch(d.node, r.lookups, func(b nodes.Batch) { add(b.Listed(found.Entry, dir.Path, found.Fetched)) })
	return added, nil
}

// addListed adds listed entries to the reply until it is full, and returns those that it has added or skipped.
func (d *Dir) addListed(entries []index.Entry, position int, r reply) (passed []index.Entry, answered bool) {
	p := d.pass
	started, _ := p.listing.Progress()
	passed = entries
	d.table.nodes.InBatch(d.node, r.lookups, func(b nodes.Batch) {
		for i := range entries {
			if !r.Fits(entries[i].Name) {
				passed, answered = entries[:i], true
				return
			}
			if p.isOwn(entries[i].Name) {
				continue
			}
			e, exists := b.Listed(entries[i], p.dir.Path, started)
			if exists {
				r.Add(e, position+i+1)
				answered = true
			}
		}
	})
	return passed, answered
}

func (p *pass) isOwn(name string) bool {
	_, found := slices.BinarySearch(p.own, name)
	return found
}
