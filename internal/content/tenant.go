package content

import (
	"context"
	"errors"
	"fmt"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/diskcache"
)

// keptRights is for how many objects a Source remembers that it may read them.
const keptRights = 1 << 16

// A tenant shares the disk cache with others, whose rights may differ from one object to the next.
// It is served a large object only once the bucket has allowed it that very one. For a small object
// that would take as long as a download, so each tenant has its own copies of those.

// rights is the objects that the bucket has let a tenant read.
type rights struct {
	live     bucket.Bucket
	snapshot bool // the Source's own Stat does not ask live
	allowed  *lru.Cache[bucket.Source, struct{}]
}

func newRights(live bucket.Bucket) *rights {
	allowed, _ := lru.New[bucket.Source, struct{}](keptRights) // it fails only for a size below 1
	return &rights{live: live, allowed: allowed}
}

// CheckRightsWith is for a Source that answers from a snapshot, and so proves no right itself.
func (src *Source) CheckRightsWith(live bucket.Bucket) {
	if src.rights != nil {
		src.rights.live, src.rights.snapshot = live, true
	}
}

// isShared reports whether tenants share one copy of a version.
func isShared(v bucket.Version) bool { return v.Size > diskcache.SmallSize || !v.HasCRC32C }

// noteStat saves a request for an object that has just been looked up.
func (src *Source) noteStat(o *bucket.Object) {
	if r := src.rights; r != nil && !r.snapshot && isShared(o.Version) {
		r.allowed.Add(bucket.Source{Name: o.Name, Generation: o.Generation}, struct{}{})
	}
}

// checkAccess returns once this mount has shown that it may be served o from the disk cache.
func (o *Object) checkAccess(ctx context.Context) error {
	r := o.Source.rights
	if r == nil || !isShared(o.Version) {
		return o.Source.checkAccess(ctx, o.Name)
	}
	generation := bucket.Source{Name: o.Name, Generation: o.Generation} // each has its own access control list
	if r.allowed.Contains(generation) {
		return nil
	}
	live, err := r.live.Stat(ctx, o.Name)
	if errors.Is(err, bucket.ErrNotFound) || err == nil && live.Generation != o.Generation { // the bucket may still keep it
		err = r.readFirstByte(ctx, o)
	}
	if err != nil {
		return fmt.Errorf("checking the right to read: %w", err)
	}
	r.allowed.Add(generation, struct{}{})
	o.Source.proven.Store(true)
	return nil
}

func (r *rights) readFirstByte(ctx context.Context, o *Object) error {
	body, err := r.live.Read(ctx, bucket.Range{Name: o.Name, Generation: o.Generation, Length: 1})
	if err != nil {
		return err
	}
	return body.Close()
}
