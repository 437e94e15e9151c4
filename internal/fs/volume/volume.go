// Package volume holds the buckets of a mount, and attaches each of them once.
//
// Locks: Set.mu, which is held across no call.
package volume

import (
	"context"
	"maps"
	"sync"
	"sync/atomic"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/prefetch"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// Volume is the mounted part of one bucket.
type Volume struct {
	Name string
	bucket.Capabilities
	Bucket   bucket.Bucket // for changes; nil for a snapshot
	Content  *content.Bucket
	Tree     *index.Tree
	Watcher  *prefetch.Watcher
	Root     string // "" or "a/b/"
	Snapshot string // the ID of the one that is mounted, or ""

	grants atomic.Pointer[lru.Cache[grant, struct{}]] // confirmed since the last refusal; nil before the first
}

// Scope is all that is mounted of the bucket.
func (v *Volume) Scope() prefetch.Scope {
	return prefetch.Scope{Tree: v.Tree, Content: v.Content, Dir: v.Root}
}

// Attach connects to a bucket, or returns bucket.ErrNotFound. Given what an earlier server knew, it sends no request.
type Attach func(ctx context.Context, name string, earlier *Record) (*Volume, error)

// Set is safe for concurrent use.
type Set struct {
	ctx    context.Context // of attempts to attach, which outlive a caller that leaves
	attach Attach
	count  atomic.Int32 // of attached

	mu       sync.Mutex
	attached map[string]*Volume
	attempts map[string]*attempt
}

type attempt struct {
	done   chan struct{}
	volume *Volume
	err    error
}

// NewSet returns an empty Set.
func NewSet(ctx context.Context, attach Attach) *Set {
	return &Set{ctx: ctx, attach: attach, attached: map[string]*Volume{}, attempts: map[string]*attempt{}}
}

// Get returns a bucket's volume. Callers that race share one attempt to attach it.
func (s *Set) Get(ctx context.Context, name string) (*Volume, error) {
	s.mu.Lock()
	v, a := s.attached[name], s.attempts[name]
	if v == nil && a == nil {
		a = &attempt{done: make(chan struct{})}
		s.attempts[name] = a
		go s.run(name, a)
	}
	s.mu.Unlock()
	if v != nil {
		return v, nil
	}
	select {
	case <-a.done:
		return a.volume, a.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (s *Set) run(name string, a *attempt) {
	defer close(a.done)
	a.volume, a.err = s.attach(s.ctx, name, nil)
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.attempts, name)
	if a.err == nil {
		s.attached[name] = a.volume
		s.count.Add(1)
	}
}

// Attached returns the volumes so far, by the names of their buckets.
func (s *Set) Attached() map[string]*Volume {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.attached)
}
