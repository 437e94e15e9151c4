package upload

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"io"
	"log/slog"
	"maps"
	"regexp"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/checksum"
	"github.com/cistern-fs/cistern/internal/format"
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

	askTerms  sync.Once
	freeParts bool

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

// PutText creates a small object. The time in its metadata tells it from another client's like one.
func (r *Remote) PutText(ctx context.Context, name, body string, metadata map[string]string, now time.Time) (*bucket.Object, error) {
	target := bucket.Target{Name: name, Attrs: bucket.Attrs{Metadata: map[string]string{format.KeyMtime: format.MtimeText(format.Nanos(now))}}}
	maps.Copy(target.Metadata, metadata)
	return r.Put(ctx, target, strings.NewReader(body), bucket.Content{Size: int64(len(body)), CRC32C: checksum.Of([]byte(body))})
}

// Replace stores size bytes under a name, in place of the object that has it now.
func (r *Remote) Replace(ctx context.Context, name string, data io.ReaderAt, size int64) error {
	var whole run
	err := whole.catchUp(data, size)
	if err != nil {
		return err
	}
	target := bucket.Target{Name: name, Attrs: bucket.Attrs{Metadata: map[string]string{format.KeyMtime: format.MtimeText(format.Nanos(time.Now()))}}}
	live, err := r.Stat(ctx, name)
	if err == nil {
		target.IfGeneration = live.Generation
	}
	if bucket.Unless(bucket.Unless(err, bucket.ErrNotFound), bucket.ErrPermission) != nil { // a role may only create
		return err
	}
	s := &direct{remote: r, data: data}
	defer s.discard(context.WithoutCancel(ctx))
	_, err = s.finish(ctx, target, bucket.Content{Size: size, CRC32C: whole.sum})
	return err
}

// Duplicate copies an object whose checksum is known, within the service, to a temporary one.
func (r *Remote) Duplicate(ctx context.Context, s Stored) (*bucket.Object, error) {
	name := r.tempName()
	sources := []bucket.Source{{Name: s.Name, Generation: s.Generation}}
	o, err := r.Compose(ctx, bucket.Target{Name: name}, sources, s.Content())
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
	err := group.Wait()
	if err != nil {
		r.Log.Warn("temporary objects are left for a later sweep", "bucket", r.Name, "prefix", r.TempDir, "error", err)
	} else if r.Hierarchical && last && len(names) > 0 {
		_ = r.DeleteFolder(ctx, r.TempDir)
	}
}

func (r *Remote) removeTemp(ctx context.Context, s bucket.Source) error {
	if s.Generation == 0 { // its reply never came
		o, err := r.Stat(ctx, s.Name)
		if err != nil {
			return bucket.Unless(err, bucket.ErrNotFound)
		}
		s.Generation = o.Generation
	}
	s.Disposable = true
	return bucket.Unless(r.Delete(ctx, s), bucket.ErrNotFound)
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
			err := r.removeTemp(ctx, bucket.Source{Name: o.Name, Generation: o.Generation})
			if err != nil {
				return err
			}
		}
		q.PageToken = page.NextToken
		if q.PageToken == "" {
			return nil
		}
	}
}
