package upload

import (
	"context"
	"io"
	"log/slog"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// Remote is a bucket that files are written to, and the temporary objects that this mount has there.
type Remote struct {
	bucket.Bucket
	Name         string
	TempDir      string // ends in a slash
	Hierarchical bool
	Zonal        bool
	Log          *slog.Logger
	OnRefusal    func() // is told of each change that the bucket refuses; or nil

	askTerms  sync.Once
	freeParts bool
	grants    grants

	mu         sync.Mutex
	temps      map[string]*temp // by the random ends of their names
	movingDirs []string
}

func stamped(name string, now time.Time) bucket.Target {
	return bucket.Target{Name: name, Attrs: bucket.Attrs{Metadata: map[string]string{format.KeyMtime: format.MtimeText(format.Nanos(now))}}}
}

// store writes a whole object that nobody will add to.
func (r *Remote) store(ctx context.Context, t bucket.Target, data io.ReaderAt, c bucket.Content) (*bucket.Object, error) {
	var s sender = &direct{remote: r, data: data}
	if r.Zonal {
		s = r.newStaged(t, data, bucket.Finalize)
	}
	o, err := s.finish(ctx, t, c)
	cleaning, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpPatience)
	defer cancel()
	s.discard(cleaning)
	return o, err
}

// PutText creates a small object. The time in its metadata tells it from another client's like one.
func (r *Remote) PutText(ctx context.Context, name, body string, metadata map[string]string, now time.Time) (*bucket.Object, error) {
	target := stamped(name, now)
	maps.Copy(target.Metadata, metadata)
	return r.store(ctx, target, strings.NewReader(body), bucket.Content{Size: int64(len(body)), CRC32C: checksum.Of([]byte(body))})
}

// Replace stores size bytes under a name, in place of the object that has it now.
func (r *Remote) Replace(ctx context.Context, name string, data io.ReaderAt, size int64) error {
	var whole run
	err := whole.catchUp(data, size)
	if err != nil {
		return err
	}
	target := stamped(name, time.Now())
	live, err := r.Stat(ctx, name)
	if err == nil {
		target.IfGeneration, target.ACL, target.KMSKey = live.Generation, live.ACL, live.KMSKey
	}
	if bucket.Unless(bucket.Unless(err, bucket.ErrNotFound), bucket.ErrPermission) != nil { // a role may only create
		return err
	}
	_, err = r.store(ctx, target, data, bucket.Content{Size: size, CRC32C: whole.sum})
	return err
}
