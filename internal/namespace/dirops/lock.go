package dirops

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"slices"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/format"
	"github.com/cistern-fs/cistern/internal/upload"
)

// A flat bucket has no rename of a directory, so two mounts that moved objects at once could merge or
// split trees. Each first creates a lock object for both directories. Its holder renews it, and one that
// has not changed for lockLife is a dead mount's. So no two clocks need agree.
const (
	lockRenewal = 5 * time.Second
	lockLife    = 4 * lockRenewal
	lockPoll    = 500 * time.Millisecond
)

// lockName has the form of a temporary object's, so a sweep removes a lock that nobody comes for.
func lockName(remote *upload.Remote, dir string) string {
	sum := sha256.Sum256([]byte(dir))
	return remote.TempDir + hex.EncodeToString(sum[:8])
}

// lock waits until no other mount is renaming from or to any of dirs.
func (r *Rename) lock(ctx context.Context, dirs ...string) (unlock func(), err error) {
	var held []*bucket.Object
	renewing, stopRenewing := context.WithCancel(ctx)
	unlock = func() {
		stopRenewing()
		r.CleanUp(func(ctx context.Context) {
			_ = inParallel(held, func(o *bucket.Object) error { return removeLock(ctx, r.Remote, o) })
		})()
	}
	slices.Sort(dirs)
	for _, dir := range dirs {
		o, err := r.createLock(ctx, lockName(r.Remote, dir))
		if errors.Is(err, bucket.ErrPermission) { // the role may be limited to other prefixes
			continue
		}
		if err != nil {
			unlock()
			return nil, err
		}
		held = append(held, o)
		go r.renew(renewing, o)
	}
	return unlock, nil
}

func (r *Rename) createLock(ctx context.Context, name string) (*bucket.Object, error) {
	for {
		o, err := r.Remote.PutText(ctx, name, "", nil, r.Now())
		if !errors.Is(err, bucket.ErrPrecondition) {
			return o, err
		}
		err = r.awaitUnlock(ctx, name)
		if err != nil {
			return nil, err
		}
	}
}

func (r *Rename) awaitUnlock(ctx context.Context, name string) error {
	var seen *bucket.Object
	var since time.Time
	for {
		o, err := r.Remote.Stat(ctx, name)
		switch {
		case err != nil:
			return bucket.Unless(err, bucket.ErrNotFound)
		case seen == nil || o.Generation != seen.Generation || o.Metageneration != seen.Metageneration:
			seen, since = o, time.Now()
		case time.Since(since) > lockLife:
			return removeLock(ctx, r.Remote, o)
		}
		err = gax.Sleep(ctx, lockPoll)
		if err != nil {
			return err
		}
	}
}

func (r *Rename) renew(ctx context.Context, o *bucket.Object) {
	for {
		err := gax.Sleep(ctx, lockRenewal)
		if err != nil {
			return
		}
		now := map[string]string{format.KeyMtime: format.MtimeText(format.Nanos(r.Now()))}
		_, _ = r.Remote.Patch(ctx, bucket.Patch{Source: bucket.Source{Name: o.Name, Generation: o.Generation}, Set: now})
	}
}

func removeLock(ctx context.Context, remote *upload.Remote, o *bucket.Object) error {
	err := remote.Delete(ctx, bucket.Source{Name: o.Name, Generation: o.Generation, Disposable: true})
	return bucket.Unless(bucket.Unless(err, bucket.ErrNotFound), bucket.ErrPrecondition)
}
