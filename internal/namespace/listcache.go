package namespace

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/cistern-fs/cistern/internal/index"
)

// kernelListing is the listing that the kernel caches for a directory. The kernel takes a position
// in one listing for the same position in another, so only one at a time may be in its cache.
// Namespace.mu guards it.
type kernelListing struct {
	// names lets a reader go on here when the kernel drops the listing half way.
	names     []string
	complete  bool
	started   index.Stamp
	changedAt index.Stamp // the directory's, then
	users     int
	// diverged means that its users no longer read the same listing, so the kernel must keep none.
	diverged bool
}

func (k *kernelListing) expire() {
	if k != nil {
		k.complete, k.changedAt = false, -1
	}
}

func (k *kernelListing) restart(changedAt index.Stamp) {
	k.complete, k.changedAt, k.diverged = false, changedAt, k.users > 1
}

// joinKernelListing shares the kernel's listing if it is fresh, and starts one if nobody uses the old.
func (h *Dir) joinKernelListing() {
	ns := h.ns
	ns.mu.Lock()
	d := h.node.dir
	k, expired := d.listing, false
	switch {
	case d.volume == nil:
	case k != nil && k.complete && k.changedAt == d.changedAt && ns.opts.Index.Left(k.started, ns.opts.ListTTL) > 0:
		h.kernel, h.names = k, k.names
		h.expireWith(k.started)
	case k == nil || k.users == 0:
		d.listing, expired = &kernelListing{}, k != nil
		h.kernel = d.listing
	}
	if h.Cached = h.kernel != nil; h.Cached {
		h.kernel.users++
	}
	ns.mu.Unlock()
	if expired {
		h.dropKernelListing()
	}
}

// dropKernelListing waits for no operation: a listing's pages are never locked across one.
func (h *Dir) dropKernelListing() { h.ns.kernel.DropContent(h.node.id) }

// expireWith is for a reader that rewinds, and so never comes back to OpenDir.
func (h *Dir) expireWith(started index.Stamp) {
	if h.expiry != nil {
		h.expiry.Stop()
	}
	if left := h.ns.opts.Index.Left(started, h.ns.opts.ListTTL); left != math.MaxInt64 {
		h.expiry = time.AfterFunc(left, h.dropKernelListing)
	}
}

func (h *Dir) leaveKernelListing() {
	if h.expiry != nil {
		h.expiry.Stop()
	}
	h.ns.mu.Lock()
	defer h.ns.mu.Unlock()
	h.kernel.users--
}

// endKernelListing comes before the empty reply after which the kernel takes its listing for whole.
func (h *Dir) endKernelListing(ctx context.Context) {
	k := h.kernel
	if k == nil {
		return
	}
	entries, _ := h.listing.From(ctx, 0)
	names := append(make([]string, 0, len(h.own)+len(entries)), h.own...)
	for i := range entries {
		if _, twice := slices.BinarySearch(h.own, entries[i].Name); twice {
			names = append(names, "")
		} else {
			names = append(names, entries[i].Name)
		}
	}
	h.ns.mu.Lock()
	diverged := k.diverged
	k.names, k.started, k.complete = names, h.listing.Started, !diverged && k.changedAt == h.changedAt
	h.ns.mu.Unlock()
	if h.expireWith(h.listing.Started); diverged {
		h.dropKernelListing()
	}
}

// resume goes on with a listing that the kernel has served so far.
func (h *Dir) resume(position int, sink Sink) {
	h.ns.mu.RLock()
	d, diverged := h.node.dir, h.kernel.diverged
	for ; position < len(h.names) && sink.Fits(h.names[position]); position++ {
		e := DirEntry{Name: h.names[position], Next: position + 1}
		if n := d.children[e.Name]; n != nil {
			e.Kind, e.Ino = n.entry.Kind, n.ino
		}
		if e.Name != "" {
			sink.Add(e, Info{})
		}
	}
	h.ns.mu.RUnlock()
	if diverged {
		h.dropKernelListing()
	}
}
