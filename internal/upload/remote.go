package upload

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"log/slog"
	"regexp"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	tempRequests = 32
	// abandonedAfter is the age at which a temporary object is taken for a dead mount's.
	abandonedAfter = 24 * time.Hour
)

var tempSuffix = regexp.MustCompile(`^[0-9a-f]{16}$`)

// Remote is a bucket that files are written to, and the temporary objects that this mount has there.
type Remote struct {
	bucket.Bucket
	Name         string
	TempDir      string // ends in a slash
	Hierarchical bool
	Log          *slog.Logger

	mu    sync.Mutex
	temps map[string]int64 // their generations
}

func (r *Remote) tempName() string {
	var random [8]byte
	_, _ = rand.Read(random[:])
	return r.TempDir + hex.EncodeToString(random[:])
}

func (r *Remote) noteTemp(s bucket.Source) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.temps == nil {
		r.temps = map[string]int64{}
	}
	r.temps[s.Name] = s.Generation
}

// Duplicate copies an object, within the service, to a temporary one.
func (r *Remote) Duplicate(ctx context.Context, s Stored) (*bucket.Object, error) {
	name := r.tempName()
	sources := []bucket.Source{{Name: s.Name, Generation: s.Generation}}
	o, err := r.Compose(ctx, bucket.Target{Name: name}, sources, bucket.Content{Size: s.Size, CRC32C: s.CRC32C})
	if err != nil {
		return nil, err
	}
	r.noteTemp(bucket.Source{Name: name, Generation: o.Generation})
	return o, nil
}

// RemoveTemps leaves what it cannot remove to a later Sweep.
func (r *Remote) RemoveTemps(ctx context.Context, names ...string) {
	generations := make([]int64, len(names))
	r.mu.Lock()
	for i, name := range names {
		generations[i] = r.temps[name]
		delete(r.temps, name)
	}
	last := len(r.temps) == 0
	r.mu.Unlock()

	group, removing := errgroup.WithContext(ctx)
	group.SetLimit(tempRequests)
	for i, name := range names {
		group.Go(func() error { return r.removeTemp(removing, bucket.Source{Name: name, Generation: generations[i]}) })
	}
	if err := group.Wait(); err != nil {
		r.Log.Warn("temporary objects are left for a later sweep", "bucket", r.Name, "prefix", r.TempDir, "error", err)
	} else if r.Hierarchical && last && len(names) > 0 {
		_ = r.DeleteFolder(ctx, r.TempDir)
	}
}

func (r *Remote) removeTemp(ctx context.Context, s bucket.Source) (err error) {
	if s.Generation == 0 {
		var o *bucket.Object
		if o, err = r.Stat(ctx, s.Name); err == nil {
			s.Generation = o.Generation
		}
	}
	if s.Disposable = true; err == nil {
		err = r.Delete(ctx, s)
	}
	if errors.Is(err, bucket.ErrNotFound) {
		return nil
	}
	return err
}

// Sweep removes the temporary objects that mounts which died have left.
func (r *Remote) Sweep(ctx context.Context, now time.Time) error {
	for q := (bucket.Query{Prefix: r.TempDir}); ; {
		page, err := r.List(ctx, q)
		if err != nil {
			return err
		}
		for _, o := range page.Objects {
			r.mu.Lock()
			_, own := r.temps[o.Name]
			r.mu.Unlock()
			if own || now.Sub(o.Updated) < abandonedAfter || !tempSuffix.MatchString(strings.TrimPrefix(o.Name, r.TempDir)) {
				continue
			}
			if err := r.removeTemp(ctx, bucket.Source{Name: o.Name, Generation: o.Generation}); err != nil {
				return err
			}
		}
		if q.PageToken = page.NextToken; q.PageToken == "" {
			return nil
		}
	}
}
