package opendir

import (
	"context"
	"math"
	"time"

	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

type kernelState uint8

const (
	filling  kernelState = iota
	complete             // It may be served until it expires or the directory changes.
	diverged             // Its users no longer read the same listing, so the kernel must keep none.
)

// kernelListing is the listing that the kernel caches for a directory. The kernel takes a position
// in one listing for the same position in another, so only one at a time may be in its cache.
type kernelListing struct {
	state kernelState
	// names lets a reader go on here when the kernel drops the listing half way.
	names     []string
	started   index.Stamp
	changedAt index.Stamp // This was the directory's ChangedAt when the listing started.
	users     int
}

// Forgotten drops what is kept of the listing of a directory that the kernel has forgotten.
func (t *Table) Forgotten(n *nodes.Node) {
	s := t.lockListing(n)
	defer s.Unlock()
	delete(s.State, n)
}

func (t *Table) timeLeft(started index.Stamp) time.Duration {
	return t.index.Left(started, t.index.Options().ListTTL)
}

// joinKernelListing shares the kernel's listing if it is fresh, and starts one if nobody uses the old.
func (d *Dir) joinKernelListing() {
	t := d.table
	dir := t.nodes.ViewDir(d.node)
	if dir.Volume == nil {
		return
	}
	s := t.lockListing(d.node)
	old := s.State[d.node]
	switch {
	case old != nil && old.state == complete && old.changedAt == dir.ChangedAt && t.timeLeft(old.started) > 0:
		d.kernel, d.remembered = old, old.names
		d.expireWith(old.started)
	case old == nil || old.users == 0:
		d.kernel = &kernelListing{}
		s.State[d.node] = d.kernel
	}
	if d.kernel != nil {
		d.kernel.users++
	}
	s.Unlock()
	if old != nil && d.kernel != nil && d.kernel != old {
		d.dropKernelListing()
	}
}

// dropKernelListing returns once the kernel has dropped it, since the next reply must not be added to it.
func (d *Dir) dropKernelListing() { <-d.table.nodes.Changed(nodes.KernelCopyOf(d.node)).Done() }

// expireWith drops the kernel's listing when its TTL ends, since a reader that rewinds never calls Open again.
func (d *Dir) expireWith(started index.Stamp) {
	if d.expiry != nil {
		d.expiry.Stop()
	}
	if left := d.table.timeLeft(started); left != math.MaxInt64 {
		d.expiry = time.AfterFunc(left, d.dropKernelListing)
	}
}

// The methods below require Dir.mu.

func (d *Dir) leaveKernelListing() {
	if d.expiry != nil {
		d.expiry.Stop()
	}
	s := d.table.lockListing(d.node)
	defer s.Unlock()
	d.kernel.users--
}

func (d *Dir) restartKernelListing() {
	s := d.table.lockListing(d.node)
	defer s.Unlock()
	d.kernel.state = filling
	if d.kernel.users > 1 {
		d.kernel.state = diverged
	}
}

// endKernelListing is called before the empty reply that tells the kernel that its listing is complete.
func (d *Dir) endKernelListing(ctx context.Context) {
	k, p := d.kernel, d.pass
	if k == nil {
		return
	}
	entries, _ := p.listing.From(ctx, 0)
	started, _ := p.listing.Progress()
	names := append(make([]string, 0, len(p.own)+len(entries)), p.own...)
	for i := range entries {
		name := entries[i].Name
		if p.isOwn(name) {
			name = "" // It keeps its position.
		}
		names = append(names, name)
	}
	s := d.table.lockListing(d.node)
	if k.state != diverged {
		k.state, k.names, k.started, k.changedAt = complete, names, started, p.dir.ChangedAt
	}
	s.Unlock()
	d.recordStart(Cursor{Whole: names})
	d.expireWith(started)
	d.dropIfDiverged()
}

func (d *Dir) dropIfDiverged() {
	s := d.table.lockListing(d.node)
	state := d.kernel.state
	s.Unlock()
	if state == diverged {
		d.dropKernelListing()
	}
}

// resume goes on with a listing that the kernel has served so far.
func (d *Dir) resume(position int, sink Sink) {
	names := d.remembered
	d.table.nodes.InBatch(d.node, false, func(b nodes.Batch) {
		for ; position < len(names) && sink.Fits(names[position]); position++ {
			if names[position] != "" {
				sink.Add(b.Remembered(names[position]), position+1)
			}
		}
	})
	if d.kernel != nil {
		d.dropIfDiverged()
	}
}
