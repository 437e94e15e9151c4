// Package volume holds the buckets of a mount, and attaches each of them once.
//
// Locks: Set.mu, which is held across no request.
package volume

import (
	"context"
	"maps"
	"sync"
	"sync/atomic"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/singleflight"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/prefetch"
	"github.com/cistern-fs/cistern/internal/fs/writeback"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// Volume is the mounted part of one bucket.
type Volume struct {
	Name string
	bucket.Capabilities
	Bucket   bucket.Bucket    // Changes go through it. It is nil for a snapshot.
	Queue    *writeback.Queue // With write-back it is the Bucket, and otherwise nil.
	Content  *content.Bucket
	Tree     *index.Tree
	Watcher  *prefetch.Watcher
	Root     string // It has the form "" or "a/b/".
	Snapshot string // This is the ID of the mounted snapshot, or "".

	grants atomic.Pointer[lru.Cache[grant, struct{}]] // These were confirmed since the last refusal. It is nil before the first.
}

// Scope is all that is mounted of the bucket.
func (v *Volume) Scope() prefetch.Scope {
	return prefetch.Scope{Tree: v.Tree, Content: v.Content, Dir: v.Root}
}

// Record is what the mount's next server needs to attach a bucket that may be out of reach.
type Record struct {
	Name         string
	Capabilities bucket.Capabilities
	Snapshot     string
	Identity     string
	Queue        string // This is the name of the write-back queue, or "".
}

// Attach connects to a bucket, or returns bucket.ErrNotFound. Given an earlier server's record, it sends no request.
type Attach func(ctx context.Context, name string, earlier *Record) (*Volume, error)

// Set holds the attached volumes. It is safe for concurrent use.
type Set struct {
	ctx      context.Context // Attempts to attach use it, so that they outlive a caller that leaves.
	attach   Attach
	attempts singleflight.Group

	mu       sync.Mutex                         // mu orders the changes to attached.
	attached atomic.Pointer[map[string]*Volume] // The map is replaced and never changed, so readers take no lock.
}

// NewSet returns an empty Set.
func NewSet(ctx context.Context, attach Attach) *Set {
	s := &Set{ctx: ctx, attach: attach}
	s.attached.Store(&map[string]*Volume{})
	return s
}

// Attached returns the volumes so far, by the names of their buckets. The caller must not change the map.
func (s *Set) Attached() map[string]*Volume { return *s.attached.Load() }

// Get returns a bucket's volume. Callers that race share one attempt to attach it.
func (s *Set) Get(ctx context.Context, name string) (*Volume, error) {
	if v := s.Attached()[name]; v != nil {
		return v, nil
	}
	select {
	case attempt := <-s.attempts.DoChan(name, func() (any, error) { return nil, s.add(s.ctx, name, nil) }):
		return s.Attached()[name], attempt.Err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// add attaches a bucket, unless an attempt that has just ended did so.
func (s *Set) add(ctx context.Context, name string, earlier *Record) error {
	if s.Attached()[name] != nil {
		return nil
	}
	v, err := s.attach(ctx, name, earlier)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	attached := maps.Clone(s.Attached())
	attached[name] = v
	s.attached.Store(&attached)
	return nil
}

// Records returns a record of every attached volume.
func (s *Set) Records() (records []Record) {
	for name, v := range s.Attached() {
		r := Record{Name: name, Capabilities: v.Capabilities, Snapshot: v.Snapshot, Identity: v.Content.Identity}
		if v.Queue != nil {
			r.Queue = v.Queue.QueueName()
		}
		records = append(records, r)
	}
	return records
}

// Restore attaches an earlier server's volumes to an empty Set.
func (s *Set) Restore(ctx context.Context, records []Record) (err error) {
	for i := 0; i < len(records) && err == nil; i++ {
		err = s.add(ctx, records[i].Name, &records[i])
	}
	return err
}
