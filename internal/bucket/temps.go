package bucket

import (
	"context"
	"errors"
	"log/slog"
	"regexp"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	removalsAtOnce = 32
	// abandonedAfter is the age at which a temporary object is taken for a dead mount's. An hourly sweep then removes it within a day.
	abandonedAfter = 22 * time.Hour
	// renewAfter is the age at which a mount updates its own markers, so that no other takes them for abandoned.
	renewAfter = abandonedAfter / 4
	// inUseFor is how long another mount's temporary object keeps its directory from being removed.
	inUseFor = 10 * time.Minute
	// LockPrefix starts the names of the objects in TempDir that are locks.
	LockPrefix = "lock-"
	// keyMarked is the key of a marker's metadata that holds the prefix of its temporary objects.
	keyMarked = "cistern_temp_prefix"
	// keyUpload holds the ID of the multipart upload that is to make the object with the marker's own random end.
	keyUpload  = "cistern_upload_id"
	keyRenewed = "cistern_renewed"
)

var sweepable = regexp.MustCompile(`^(` + LockPrefix + `)?[0-9a-f]{16}$`)

// Temps is the temporary objects that one mount has in a bucket. It is safe for concurrent use.
//
// Such an object lies beside its file, where no sweep could afford to look for it. So one that is large or
// long-lived gets a marker in Dir first. Any other that a crash leaves is removed when a listing meets it.
type Temps struct {
	Bucket Bucket
	Dir    string // TempDir under the mount's root
	// PutEmpty creates an empty object, and needs no temporary one for it.
	PutEmpty    func(ctx context.Context, name string, metadata map[string]string) (VersionID, error)
	AbortUpload func(ctx context.Context, u Multipart) error
	Log         *slog.Logger

	mu         sync.Mutex
	own        map[string]*temp         // by the random ends of their names, which the rename of a directory does not change
	movingDirs map[string]chan struct{} // each is closed at the end of that directory's rename
}

type temp struct {
	Ref                // without a version until the reply has come
	marker   Ref       // without a name if there is none
	upload   Multipart // without an ID if there is none
	unwanted bool      // its removal has been tried, and Sweep is to try again
}

// NewLockName returns a new name for a lock.
func (t *Temps) NewLockName() string { return t.Dir + LockPrefix + NewID() }

func (t *Temps) edit(name string, edit func(*temp)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	_, id := SplitTemp(name)
	if t.own == nil {
		t.own = map[string]*temp{}
	}
	if t.own[id] == nil {
		t.own[id] = &temp{Ref: Ref{Name: name}}
	}
	edit(t.own[id])
}

// Add makes a temporary object this mount's, which spares it from Sweep.
func (t *Temps) Add(r Ref) { t.edit(r.Name, func(own *temp) { own.Ref = r }) }

// Inherit is Add for an object that an earlier server has made or begun, after its marker.
func (t *Temps) Inherit(r Ref) {
	_, id := SplitTemp(r.Name)
	t.edit(r.Name, func(own *temp) { *own = temp{Ref: r, marker: Ref{Name: t.Dir + id}} })
}

// Mark writes the marker for name, and for the other temporary objects of its file. A role may have no right to
// Dir, so a failure is ignored.
func (t *Temps) Mark(ctx context.Context, name string) { _ = t.MarkUpload(ctx, Multipart{Name: name}) }

// MarkUpload is Mark for the object that a multipart upload is to make. No listing shows its parts, so none may be sent after a failure.
func (t *Temps) MarkUpload(ctx context.Context, u Multipart) error {
	prefix, id := SplitTemp(u.Name)
	metadata := map[string]string{keyMarked: prefix}
	if u.ID != "" {
		metadata[keyUpload] = u.ID
	}
	version, err := t.PutEmpty(ctx, t.Dir+id, metadata)
	t.edit(u.Name, func(own *temp) { own.marker, own.upload = Ref{Name: t.Dir + id, VersionID: version}, u })
	return err
}

// RemoveUpload is Remove for an upload that has no parts, and may have no marker.
func (t *Temps) RemoveUpload(ctx context.Context, u Multipart) {
	_ = t.AbortUpload(ctx, u) // without parts it costs nothing
	t.Moved(ctx, u.Name)
}

// Locate returns the name that one of this mount's temporary objects has, once no rename of its directory is under way.
func (t *Temps) Locate(ctx context.Context, name string) string {
	_, id := SplitTemp(name)
	for {
		t.mu.Lock()
		if own := t.own[id]; own != nil {
			name = own.Name
		}
		renamed := t.renameOf(name)
		t.mu.Unlock()
		if renamed == nil {
			return name
		}
		select {
		case <-renamed:
		case <-ctx.Done():
			return name
		}
	}
}

// renameOf returns nil unless name lies in a directory that is being renamed. It requires t.mu.
func (t *Temps) renameOf(name string) <-chan struct{} {
	for dir, ended := range t.movingDirs {
		if strings.HasPrefix(name, dir) {
			return ended
		}
	}
	return nil
}

// forget returns the markers of temporary objects that are gone. One that may have moved with its directory is kept.
func (t *Temps) forget(gone ...Ref) (markers []Ref) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, r := range gone {
		_, id := SplitTemp(r.Name)
		own := t.own[id]
		if own == nil || own.unwanted && (own.Name != r.Name || t.renameOf(r.Name) != nil) {
			continue
		}
		delete(t.own, id)
		if own.marker.Name != "" {
			markers = append(markers, own.marker)
		}
	}
	return markers
}

func (t *Temps) owns(name string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	_, id := SplitTemp(name)
	return t.own[id] != nil
}

// BeginDirMove comes before the rename of a directory, which takes the temporary objects in it along.
// end is given the directory's name by then, and should be followed by RemoveUnwanted.
func (t *Temps) BeginDirMove(from string) (end func(now string)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.movingDirs == nil {
		t.movingDirs = map[string]chan struct{}{}
	}
	ended := make(chan struct{})
	t.movingDirs[from] = ended
	return func(now string) {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.movingDirs, from)
		close(ended)
		for _, own := range t.own {
			if rest, inside := strings.CutPrefix(own.Name, from); inside {
				own.Ref = Ref{Name: now + rest}
			}
		}
	}
}

// RemoveUnwanted repeats the removals that have failed, or have met the rename of a directory.
func (t *Temps) RemoveUnwanted(ctx context.Context) {
	var names []string
	t.mu.Lock()
	for _, own := range t.own {
		if own.unwanted {
			names = append(names, own.Name)
		}
	}
	t.mu.Unlock()
	t.Remove(ctx, names...)
}

// Remove leaves what it cannot remove to a later Sweep.
func (t *Temps) Remove(ctx context.Context, names ...string) {
	var objects []Ref
	var uploads []Multipart
	for _, name := range names {
		t.edit(name, func(own *temp) {
			own.unwanted = true
			objects, uploads = append(objects, own.Ref), append(uploads, own.upload)
		})
	}
	err := t.abortAll(ctx, uploads...) // first, so that no request that is still on its way can make the object
	if err == nil {
		err = t.deleteAll(ctx, objects)
	}
	if err != nil {
		t.Log.Warn("temporary objects are left for a later sweep", "bucket", t.Bucket.Name(), "error", err)
		return
	}
	t.unmark(ctx, objects...)
}

func (t *Temps) abortAll(ctx context.Context, uploads ...Multipart) (err error) {
	for _, u := range uploads {
		if u.ID != "" {
			err = errors.Join(err, Unless(t.AbortUpload(ctx, u), ErrNotFound))
		}
	}
	return err
}

// Moved follows the move of a temporary object into place.
func (t *Temps) Moved(ctx context.Context, name string) { t.unmark(ctx, Ref{Name: name}) }

// unmark removes the markers of temporary objects that are gone.
func (t *Temps) unmark(ctx context.Context, objects ...Ref) {
	markers := t.forget(objects...)
	err := t.deleteAll(ctx, markers)
	if err == nil && t.Bucket.Capabilities().Folders && len(markers) > 0 {
		_ = t.Bucket.DeleteFolder(ctx, t.Dir) // it fails while others use it
	}
}

func (t *Temps) deleteAll(ctx context.Context, objects []Ref) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(removalsAtOnce)
	for _, r := range objects {
		group.Go(func() error { return t.delete(ctx, r) })
	}
	return group.Wait()
}

func (t *Temps) delete(ctx context.Context, r Ref) error {
	if r.VersionID == 0 {
		o, err := t.Bucket.Stat(ctx, r.Name)
		if err != nil {
			return Unless(err, ErrNotFound)
		}
		r = o.Ref()
	}
	r.Disposable = true
	return Unless(t.Bucket.Delete(ctx, r), ErrNotFound)
}

// IsAbandoned reports whether a temporary object, a marker or a lock is one that a dead mount has left.
func (t *Temps) IsAbandoned(o *Object, now time.Time) bool {
	return now.Sub(o.Updated) >= abandonedAfter && !t.owns(o.Name)
}

// MayBeInUse reports whether a temporary object may be part of another mount's upload.
func (t *Temps) MayBeInUse(o *Object, now time.Time) bool {
	return now.Sub(o.Updated) < inUseFor && !t.owns(o.Name)
}

// Sweep removes what mounts that died have left in Dir, and the temporary objects that its markers lead to.
func (t *Temps) Sweep(ctx context.Context, now time.Time) error {
	t.RemoveUnwanted(ctx)
	return EachObject(ctx, t.Bucket, Query{Prefix: t.Dir}, func(o *Object) error {
		name := strings.TrimPrefix(o.Name, t.Dir)
		if !sweepable.MatchString(name) && !IsTemp(name) {
			return nil
		}
		if t.owns(o.Name) && now.Sub(o.Updated) >= renewAfter {
			_, _ = t.Bucket.Patch(ctx, Patch{Ref: o.Ref(), Set: map[string]string{keyRenewed: now.UTC().Format(time.RFC3339)}}) // the next sweep tries again
		}
		if !t.IsAbandoned(o, now) {
			return nil
		}
		err := t.abortAll(ctx, Multipart{Name: o.Metadata[keyMarked] + name, ID: o.Metadata[keyUpload]})
		if err != nil {
			return Unless(err, ErrPermission) // a mount with other rights may do better
		}
		left, err := t.sweepMarked(ctx, o.Metadata[keyMarked], now)
		if left || err != nil {
			return err
		}
		return t.delete(ctx, o.Ref())
	})
}

// sweepMarked reports whether it has left any temporary object that is too young.
func (t *Temps) sweepMarked(ctx context.Context, prefix string, now time.Time) (left bool, err error) {
	if prefix == "" {
		return false, nil
	}
	err = EachObject(ctx, t.Bucket, Query{Prefix: prefix}, func(o *Object) error {
		if !IsTemp(o.Name) {
			return nil
		}
		if !t.IsAbandoned(o, now) {
			left = true
			return nil
		}
		return t.delete(ctx, o.Ref())
	})
	return left, err
}
