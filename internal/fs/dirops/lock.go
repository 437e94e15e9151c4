package dirops

import (
	"context"
	"errors"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/googleapis/gax-go/v2"
	"golang.org/x/sync/semaphore"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/fs/pathlock"
)

// A bucket without folders cannot rename a directory, so two mounts that moved objects at once could merge or split trees. Each
// mount first creates a lock object that names its two directories, and then looks for other mounts' locks. A lock lies among its
// mount's temporary objects, so it may be above or below the directories being renamed.
//
// A holder renews its lock. A lock that has not changed for lockLife belongs to a dead mount, so clocks need not agree.
const (
	lockRenewal = 5 * time.Second
	lockLife    = 4 * lockRenewal
	lockPoll    = 500 * time.Millisecond
	// A holder starts no change unless it has renewed its lock this recently.
	lockTrusted = 2 * lockRenewal
)

// These are the metadata keys of a lock object.
const (
	keyFrom = "from"
	keyTo   = "to"
)

var errLockLost = errors.New("another mount has taken this one for dead, and broken its lock")

// lease is one rename's ownership of a lock object. Its object is nil if the credentials may not create one.
type lease struct {
	*Rename
	object atomic.Pointer[bucket.Object]
	stop   context.CancelFunc
	// unbroken means that an earlier server had acquired this same lock, so every other rename is waiting for it.
	unbroken bool

	renewing *semaphore.Weighted // It is held across a renewal, and guards the rest.
	renewed  time.Time           // The last successful renewal was sent at this time.
	lost     bool
}

// lock waits until no other mount is renaming from or to a directory that overlaps this rename's. It returns the objects to move.
func (r *Rename) lock(planning, moving context.Context) (l *lease, objects []bucket.Object, err error) {
	if r.Lock == "" {
		objects, err = r.plan(planning)
		return &lease{Rename: r, stop: func() {}, renewing: semaphore.NewWeighted(1)}, objects, err
	}
	for {
		if l == nil {
			l, err = r.createLock(moving)
		}
		if err != nil {
			return nil, nil, err
		}
		var rival *bucket.Object
		if l.unbroken {
			objects, err = r.plan(planning)
		} else {
			objects, rival, err = r.survey(planning)
		}
		if err == nil && rival == nil {
			return l, slices.DeleteFunc(objects, func(o bucket.Object) bool { return isLock(o.Name) }), nil
		}
		// If two renames see each other's locks, the one whose lock has the later name releases it.
		if err != nil || rival.Name < r.Lock {
			l.release()
			l = nil
		}
		if err == nil {
			err = r.awaitUnlock(planning, rival)
		}
		if err != nil {
			l.release()
			return nil, nil, err
		}
	}
}

func (r *Rename) createLock(ctx context.Context) (*lease, error) {
	l := &lease{Rename: r, renewing: semaphore.NewWeighted(1), renewed: time.Now()}
	o, err := format.PutText(ctx, r.Bucket, r.Lock, "", map[string]string{keyFrom: r.From, keyTo: r.To}, r.Now())
	if errors.Is(err, bucket.ErrPrecondition) { // An earlier server made it.
		l.renewed, l.unbroken = time.Time{}, r.Stage == Moving
		o, err = r.Bucket.Stat(ctx, r.Lock)
	}
	if bucket.Unless(err, bucket.ErrPermission) != nil { // The role may be limited to other prefixes.
		return nil, err
	}
	l.object.Store(o)
	ctx, l.stop = context.WithCancel(ctx)
	go func() {
		for gax.Sleep(ctx, lockRenewal) == nil {
			_ = l.renewAfter(ctx, 0) // If this fails, check tries again before the next change.
		}
	}()
	return l, nil
}

// survey returns the objects to move, or another rename's lock that overlaps this one.
func (r *Rename) survey(ctx context.Context) (objects []bucket.Object, rival *bucket.Object, err error) {
	locks, err := r.locksAbove(ctx)
	if err != nil {
		return nil, nil, err
	}
	rival = r.firstRival(locks)
	if rival != nil {
		return nil, rival, nil
	}
	objects, err = r.plan(ctx)
	return objects, r.firstRival(objects), err
}

// locksAbove returns the locks of the mounts that can see either directory.
func (r *Rename) locksAbove(ctx context.Context) (locks []bucket.Object, err error) {
	var roots []string
	for _, dir := range []string{r.From, r.To} {
		for dir != "" {
			dir, _ = format.SplitDir(dir)
			roots = append(roots, dir)
		}
	}
	slices.Sort(roots)
	var mu sync.Mutex
	err = inParallel(slices.Compact(roots), func(root string) error {
		err := bucket.EachObject(ctx, r.Bucket, bucket.Query{Prefix: root + bucket.TempDir + bucket.LockPrefix}, func(o *bucket.Object) error {
			mu.Lock()
			defer mu.Unlock()
			locks = append(locks, *o)
			return nil
		})
		return bucket.Unless(err, bucket.ErrPermission)
	})
	return locks, err
}

func isLock(object string) bool {
	dir, name := path.Split(object)
	return strings.HasSuffix(dir, bucket.TempDir) && strings.HasPrefix(name, bucket.LockPrefix)
}

// firstRival returns the lock with the earliest name among those that overlap this rename, or nil.
func (r *Rename) firstRival(objects []bucket.Object) (first *bucket.Object) {
	overlaps := func(dir string) bool {
		return dir != "" && (pathlock.Covers(dir, r.From) || pathlock.Covers(dir, r.To) || pathlock.Covers(r.From, dir) || pathlock.Covers(r.To, dir))
	}
	for i := range objects {
		o := &objects[i]
		if isLock(o.Name) && o.Name != r.Lock && !slices.Contains(r.deadLocks, o.Name) && (overlaps(o.Metadata[keyFrom]) || overlaps(o.Metadata[keyTo])) && (first == nil || o.Name < first.Name) {
			first = o
		}
	}
	return first
}

// awaitUnlock returns once a lock is gone, or has been made anew.
func (r *Rename) awaitUnlock(ctx context.Context, seen *bucket.Object) error {
	for since := time.Now(); ; {
		err := gax.Sleep(ctx, lockPoll)
		if err != nil {
			return err
		}
		o, err := r.Bucket.Stat(ctx, seen.Name)
		switch {
		case err != nil:
			return bucket.Unless(err, bucket.ErrNotFound)
		case o.VersionID != seen.VersionID:
			return nil
		case o.AttrsID != seen.AttrsID:
			seen, since = o, time.Now()
		case time.Since(since) > lockLife:
			err = removeLock(ctx, r.Bucket, o)
			if errors.Is(err, bucket.ErrPermission) {
				r.deadLocks = append(r.deadLocks, o.Name)
			}
			return bucket.Unless(err, bucket.ErrPermission)
		}
	}
}

// check fails unless the lock is still held. It is called before each change.
func (l *lease) check(ctx context.Context) error { return l.renewAfter(ctx, lockTrusted) }

// renewAfter renews a lock that was last renewed at least that long ago.
func (l *lease) renewAfter(ctx context.Context, age time.Duration) error {
	err := l.renewing.Acquire(ctx, 1)
	if err != nil {
		return err
	}
	defer l.renewing.Release(1)
	for l.object.Load() != nil && !l.lost && time.Since(l.renewed) >= age {
		sent := time.Now()
		now := map[string]string{format.KeyMtime: format.MtimeText(format.Nanos(l.Now()))}
		patched, err := l.Bucket.Patch(ctx, bucket.Patch{Ref: l.object.Load().Ref(), Set: now})
		if err == nil { // A patch may give the object another version.
			l.object.Store(patched)
		}
		if errors.Is(err, bucket.ErrPermission) { // This role cannot renew, but can still see that the lock is there.
			_, err = l.Bucket.Stat(ctx, l.Lock)
		}
		l.lost = errors.Is(err, bucket.ErrNotFound) || errors.Is(err, bucket.ErrPrecondition)
		if err != nil && !l.lost {
			return err
		}
		l.renewed, age = sent, lockLife // Renew again if the reply took so long that the lock may have expired.
	}
	if l.lost {
		return errLockLost
	}
	return nil
}

// release removes the lock object. It does nothing for a nil lease.
func (l *lease) release() {
	if l == nil {
		return
	}
	l.stop()
	if o := l.object.Load(); o != nil {
		l.CleanUp(func(ctx context.Context) { _ = removeLock(ctx, l.Bucket, o) })()
	}
}

func removeLock(ctx context.Context, b bucket.Bucket, o *bucket.Object) error {
	err := b.Delete(ctx, bucket.Ref{Name: o.Name, VersionID: o.VersionID, Disposable: true})
	return bucket.Unless(err, bucket.ErrNotFound, bucket.ErrPrecondition)
}
