package reading

import (
	"context"
	"strconv"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	// maxTail bounds what is downloaded to prove an append. A file that has grown by more since it was
	// last looked at has most likely been replaced.
	maxTail   = 64 << 20
	tailPiece = 1 << 20
)

// MayGrow reports whether a node could follow another client's append.
func MayGrow(v *nodes.View) bool {
	return v.Kind == index.File && v.Fate == nodes.Live && !v.Drafted && !v.Frozen
}

// Check asks the bucket what has become of a file, in the background, and brings its node up to date.
// Callers share one check. The channel yields one empty result when that has ended, whatever the outcome.
func (r *Reader) Check(n *nodes.Node) <-chan singleflight.Result {
	return r.checks.DoChan(strconv.FormatUint(uint64(n.ID()), 10), func() (any, error) {
		r.check(n)
		return nil, nil
	})
}

func (r *Reader) check(n *nodes.Node) {
	before := r.nodes.View(n)
	found, err := before.Volume.Tree.Refresh(r.ctx, before.Dir, before.Name)
	if err != nil {
		return
	}
	if found.Kind == index.File && before.Covers(found.Version) {
		r.nodes.Confirmed(n, found.Stat, found.Fetched)
		return
	}
	followed, err := r.Follow(r.ctx, n, found.Entry)
	if followed || err != nil || found.VersionID == before.VersionID {
		return
	}
	now, err := r.nodes.ViewAtRest(r.ctx, n)
	if err == nil && MayGrow(&now) && now.Unmoved(&before) {
		r.nodes.Disown(n, nodes.Superseded)
	}
}

// Follow moves n to the version that now has its name, if that is proven to start with the bytes of the old.
func (r *Reader) Follow(ctx context.Context, n *nodes.Node, newer index.Entry) (followed bool, err error) {
	old := r.nodes.View(n)
	if !MayGrow(&old) || newer.Kind != index.File || newer.Fetched < old.Fetched || newer.Size < old.Size {
		return false, nil
	}
	proven := newer.VersionID == old.VersionID || newer.Appendable && old.Size == 0
	if !proven {
		newer.Version, proven, err = proveAppend(ctx, &old, newer.Version)
	}
	if !proven {
		return false, err
	}
	var last [1]byte
	if newer.Size > old.Size {
		err = old.Volume.Content.Object(old.Path, newer.Version).ReadAt(ctx, last[:], newer.Size-1)
	}
	if err != nil {
		return false, err
	}
	shown, followed := r.nodes.Grew(n, old.Version, newer, last[0])
	if !followed { // another call may have come first
		return r.nodes.View(n).Covers(newer.Version), nil
	}
	select {
	case <-shown:
	case <-time.After(nodes.KernelTimeout):
	}
	return true, nil
}

// proveAppend joins the old checksum with that of the tail, which must give the new one. It returns newer with its checksum.
func proveAppend(ctx context.Context, old *nodes.View, newer bucket.Version) (_ bucket.Version, proven bool, _ error) {
	tail := newer.Size - old.Size
	if tail > maxTail || !old.HasCRC32C() && old.Size > 0 {
		return newer, false, nil
	}
	o, err := old.Volume.Content.Object(old.Path, newer).WithChecksum(ctx)
	if err != nil || !o.HasCRC32C() {
		return newer, false, err
	}
	sum, buf := old.Checksum, make([]byte, min(tail, tailPiece))
	for off := old.Size; off < o.Size; off += tailPiece {
		piece := buf[:min(o.Size-off, tailPiece)]
		err = o.ReadAt(ctx, piece, off)
		if err != nil {
			return newer, false, err
		}
		sum = checksum.Extend(sum, piece)
	}
	return o.Version, o.Holds(bucket.Content{Size: newer.Size, CRC32C: sum}), nil
}
