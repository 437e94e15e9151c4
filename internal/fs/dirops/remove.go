// Package dirops removes and renames directories in a bucket, where that takes many requests.
//
// It has no mutex. Its callers hold the path locks of the directories.
package dirops

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

const (
	// requestsAtOnce keeps a rename under the thousand moves a second at which the service starts to fail them.
	requestsAtOnce = 32
	// maxHidden bounds the hidden objects that are deleted with a directory.
	maxHidden = 200_000
)

// Hidden says what the removal of a directory does about objects whose names cannot be shown.
type Hidden bool

// These are the values of Hidden.
const (
	KeepHidden   Hidden = false // Hidden objects make the removal fail.
	RemoveHidden Hidden = true
)

// Dirs changes the directories of one bucket.
type Dirs struct {
	Bucket bucket.Bucket
	Hidden Hidden
	Log    *slog.Logger
}

// RemoveEmpty removes a directory that shows no names, or returns bucket.ErrNotEmpty. It deletes the directory's temporary
// objects too, so it first calls prepare, and stops if that fails.
func (d Dirs) RemoveEmpty(ctx context.Context, dir string, prepare func() error) error {
	b := d.Bucket
	placeholder, invisible, err := inspect(ctx, b, dir, d.Hidden)
	if err == nil {
		err = prepare()
	}
	if err != nil {
		return err
	}
	err = inParallel(invisible, func(o *bucket.Object) error {
		err := remove(ctx, b, o)
		if err == nil && !bucket.IsTemp(o.Name) {
			d.Log.Warn("removed an object that its directory could not show", "bucket", b.Name(), "object", o.Name)
		}
		return err
	})
	if err == nil && placeholder != nil {
		err = remove(ctx, b, placeholder)
	}
	if err == nil && b.Capabilities().Folders {
		err = removeFolders(ctx, b, dir, invisible)
	}
	return err
}

// inspect returns a directory's placeholder, if any, and its hidden objects. Any other object returns bucket.ErrNotEmpty.
func inspect(ctx context.Context, b bucket.Bucket, dir string, hidden Hidden) (placeholder *bucket.Object, invisible []*bucket.Object, err error) {
	for q := (bucket.Query{Prefix: dir, Limit: 2}); ; q.Limit = 0 {
		page, err := b.List(ctx, q)
		if err != nil {
			return nil, nil, err
		}
		for i := range page.Objects {
			o := &page.Objects[i]
			first, _, _ := strings.Cut(o.Name[len(dir):], "/")
			switch {
			case o.Name == dir:
				placeholder = o
			case bucket.IsTemp(first) && !b.Temps().MayBeInUse(o, time.Now()):
				invisible = append(invisible, o)
			case bucket.IsTemp(first) || format.Mappable(first) || hidden == KeepHidden || len(invisible) == maxHidden:
				return nil, nil, bucket.ErrNotEmpty
			default:
				invisible = append(invisible, o)
			}
		}
		q.PageToken = page.NextToken
		if q.PageToken == "" {
			return placeholder, invisible, nil
		}
	}
}

// removeFolders removes dir, after the folders in which its hidden objects lay.
func removeFolders(ctx context.Context, b bucket.Bucket, dir string, invisible []*bucket.Object) error {
	for _, o := range invisible {
		for folder := o.Name[:strings.LastIndexByte(o.Name, '/')+1]; len(folder) > len(dir); folder, _ = format.SplitDir(folder) {
			_ = b.DeleteFolder(ctx, folder) // If a folder stays, the deletion of dir fails.
		}
	}
	return bucket.Unless(b.DeleteFolder(ctx, dir), bucket.ErrNotFound)
}

func remove(ctx context.Context, b bucket.Bucket, o *bucket.Object) error {
	err := b.Delete(ctx, bucket.Ref{Name: o.Name, VersionID: o.VersionID})
	if errors.Is(err, bucket.ErrPrecondition) { // Another client has just written it.
		return bucket.ErrNotEmpty
	}
	return bucket.Unless(err, bucket.ErrNotFound)
}

// inParallel starts no more calls after one has failed, and lets those under way end.
func inParallel[T *bucket.Object | string](items []T, call func(T) error) error {
	group, failed := errgroup.WithContext(context.Background())
	group.SetLimit(requestsAtOnce)
	for i := 0; i < len(items) && failed.Err() == nil; i++ {
		group.Go(func() error { return call(items[i]) })
	}
	return group.Wait()
}
