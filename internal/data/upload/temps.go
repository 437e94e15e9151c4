package upload

import (
	"context"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// A temporary object lies beside its file, where no sweep could afford to look for it. So one that is large or
// long-lived gets a marker in TempDir first. Any other that a crash leaves is removed when a listing meets it.

const (
	tempRequests = 32
	// abandonedAfter is the age at which a temporary object is taken for a dead mount's.
	abandonedAfter = 24 * time.Hour
	// inUseFor is how long another mount's temporary object keeps its directory from being removed.
	inUseFor = 10 * time.Minute
	// LockPrefix starts the names of the objects in TempDir that are locks.
	LockPrefix = "lock-"
	// keyMarked is the key of a marker's metadata that holds the prefix of its temporary objects.
	keyMarked = "cistern_temp_prefix"
)

var sweepable = regexp.MustCompile(`^(` + LockPrefix + `)?[0-9a-f]{16}$`)

// temp is what this mount knows of one of its temporary objects.
type temp struct {
	bucket.Source // without a generation until the reply has come
	marker        bucket.Source
	unwanted      bool // its removal has failed, and Sweep is to try again
}

// LockName returns a new name for a lock.
func (r *Remote) LockName() string { return r.TempDir + LockPrefix + format.NewID() }

// editTemp finds a temporary object by the end of its name, which the rename of a directory does not change.
func (r *Remote) editTemp(name string, edit func(*temp)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, id := format.SplitTemp(name)
	if r.temps == nil {
		r.temps = map[string]*temp{}
	}
	if r.temps[id] == nil {
		r.temps[id] = &temp{Source: bucket.Source{Name: name}}
	}
	edit(r.temps[id])
}

// keepTemp makes a temporary object this mount's, which spares it from Sweep.
func (r *Remote) keepTemp(s bucket.Source) { r.editTemp(s.Name, func(t *temp) { t.Source = s }) }

// InheritCopy is keepTemp for a copy that an earlier server has made or begun, after its marker.
func (r *Remote) InheritCopy(s bucket.Source) {
	_, id := format.SplitTemp(s.Name)
	r.editTemp(s.Name, func(t *temp) { *t = temp{Source: s, marker: bucket.Source{Name: r.TempDir + id}} })
}

// forgetUnlessMoved returns the marker of a temporary object. One whose directory has been renamed meanwhile is still there.
func (r *Remote) forgetUnlessMoved(name string) (marker bucket.Source) {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, id := format.SplitTemp(name)
	t := r.temps[id]
	if t == nil || t.Name != name || t.unwanted && r.mayBeMoving(name) {
		return marker
	}
	delete(r.temps, id)
	return t.marker
}

func (r *Remote) unwantedTemps() (names []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, t := range r.temps {
		if t.unwanted {
			names = append(names, t.Name)
		}
	}
	return names
}

func (r *Remote) ownsTemp(name string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, id := format.SplitTemp(name)
	return r.temps[id] != nil
}

// mayBeMoving requires r.mu.
func (r *Remote) mayBeMoving(name string) bool {
	return slices.ContainsFunc(r.movingDirs, func(dir string) bool { return strings.HasPrefix(name, dir) })
}

// BeginDirMove comes before the rename of a directory, which takes the temporary objects in it along.
// end is given the directory's name by then, and should be followed by RemoveUnwanted.
func (r *Remote) BeginDirMove(from string) (end func(now string)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.movingDirs = append(r.movingDirs, from)
	return func(now string) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.movingDirs = slices.DeleteFunc(r.movingDirs, func(dir string) bool { return dir == from })
		for _, t := range r.temps {
			if rest, inside := strings.CutPrefix(t.Name, from); inside {
				t.Source = bucket.Source{Name: now + rest}
			}
		}
	}
}

// RemoveUnwanted repeats the removals that have failed, or have met the rename of a directory.
func (r *Remote) RemoveUnwanted(ctx context.Context) { r.RemoveTemps(ctx, r.unwantedTemps()...) }

// mark writes the marker for name, and for the other temporary objects of its file. A role may have no right to
// TempDir, so a failure is ignored.
func (r *Remote) mark(ctx context.Context, name string) {
	prefix, id := format.SplitTemp(name)
	marker, target := bucket.Source{Name: r.TempDir + id}, stamped(r.TempDir+id, time.Now())
	target.Metadata[keyMarked] = prefix
	if r.Zonal { // an empty object needs no staging
		v, _ := r.Append(target, bucket.Version{}).Flush(ctx, strings.NewReader(""), 0, bucket.Leave)
		marker.Generation = v.Generation
	} else if o, err := r.Put(ctx, target, strings.NewReader(""), bucket.Content{}); err == nil {
		marker.Generation = o.Generation
	}
	r.editTemp(name, func(t *temp) { t.marker = marker })
}

// RemoveTemps leaves what it cannot remove to a later Sweep.
func (r *Remote) RemoveTemps(ctx context.Context, names ...string) {
	var objects, markers []bucket.Source
	for _, name := range names {
		var t temp
		r.editTemp(name, func(own *temp) {
			own.unwanted = true
			t = *own
		})
		objects = append(objects, t.Source)
		if t.marker.Name != "" {
			markers = append(markers, t.marker)
		}
	}
	err := r.removeAll(ctx, objects)
	if err != nil {
		r.Log.Warn("temporary objects are left for a later sweep", "bucket", r.Name, "error", err)
		return
	}
	for _, s := range objects {
		r.forgetUnlessMoved(s.Name)
	}
	r.removeMarkers(ctx, markers...)
}

func (r *Remote) removeMarkers(ctx context.Context, markers ...bucket.Source) {
	err := r.removeAll(ctx, markers)
	if err == nil && r.Hierarchical && len(markers) > 0 {
		_ = r.DeleteFolder(ctx, r.TempDir) // it fails while others use it
	}
}

func (r *Remote) removeAll(ctx context.Context, objects []bucket.Source) error {
	group, removing := errgroup.WithContext(ctx)
	group.SetLimit(tempRequests)
	for _, s := range objects {
		group.Go(func() error { return r.removeTemp(removing, s) })
	}
	return group.Wait()
}

func (r *Remote) removeTemp(ctx context.Context, s bucket.Source) error {
	if s.Generation == 0 {
		o, err := r.Stat(ctx, s.Name)
		if err != nil {
			return bucket.Unless(err, bucket.ErrNotFound)
		}
		s.Generation = o.Generation
	}
	s.Disposable = true
	return bucket.Unless(r.Delete(ctx, s), bucket.ErrNotFound)
}

// IsAbandoned reports whether a temporary object, a marker or a lock is one that a dead mount has left.
func (r *Remote) IsAbandoned(o *bucket.Object, now time.Time) bool {
	return now.Sub(o.Updated) >= abandonedAfter && !r.ownsTemp(o.Name)
}

// MayBeInUse reports whether a temporary object may be part of another mount's upload.
func (r *Remote) MayBeInUse(o *bucket.Object, now time.Time) bool {
	return now.Sub(o.Updated) < inUseFor && !r.ownsTemp(o.Name)
}

// Sweep removes what mounts that died have left in TempDir, and the temporary objects that its markers lead to.
func (r *Remote) Sweep(ctx context.Context, now time.Time) error {
	r.RemoveUnwanted(ctx)
	return r.eachObject(ctx, r.TempDir, func(o *bucket.Object) error {
		name := strings.TrimPrefix(o.Name, r.TempDir)
		if !sweepable.MatchString(name) && !format.IsTemp(name) || !r.IsAbandoned(o, now) {
			return nil
		}
		left, err := r.sweepMarked(ctx, o.Metadata[keyMarked], now)
		if left || err != nil {
			return err
		}
		return r.removeTemp(ctx, bucket.Source{Name: o.Name, Generation: o.Generation})
	})
}

// sweepMarked reports whether it has left any temporary object that is too young.
func (r *Remote) sweepMarked(ctx context.Context, prefix string, now time.Time) (left bool, err error) {
	if prefix == "" {
		return false, nil
	}
	err = r.eachObject(ctx, prefix, func(o *bucket.Object) error {
		if !format.IsTemp(o.Name) {
			return nil
		}
		if !r.IsAbandoned(o, now) {
			left = true
			return nil
		}
		return r.removeTemp(ctx, bucket.Source{Name: o.Name, Generation: o.Generation})
	})
	return left, err
}

func (r *Remote) eachObject(ctx context.Context, prefix string, visit func(*bucket.Object) error) error {
	for q := (bucket.Query{Prefix: prefix}); ; {
		page, err := r.List(ctx, q)
		for i := 0; err == nil && i < len(page.Objects); i++ {
			err = visit(&page.Objects[i])
		}
		if err != nil || page.NextToken == "" {
			return err
		}
		q.PageToken = page.NextToken
	}
}
