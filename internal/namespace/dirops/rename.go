package dirops

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/format"
	"github.com/cistern-fs/cistern/internal/namespace/nodes"
	"github.com/cistern-fs/cistern/internal/upload"
)

// Errors of a rename, besides the bucket's.
var (
	ErrCannotMove  = errors.New("cannot be moved in place")
	ErrMovedInPart = errors.New("moved only in part")
)

// Rename is the rename of one directory. It gives bucket.ErrNotEmpty or bucket.ErrExists if the new
// name is taken, and bucket.ErrNotFound if the directory is gone.
type Rename struct {
	Remote   *upload.Remote
	From, To string
	// Replace allows an empty directory to have the new name.
	Replace bool
	// Local means that the directory exists for this mount, even if the bucket holds nothing of it.
	Local  bool
	Hidden Hidden
	Limit  int // of the objects in a flat bucket, not counting the directory's own placeholder
	// Held are the files that the kernel holds, and Known those that the index does, by their objects' names.
	Held, Known map[string]bucket.Version
	Now         func() time.Time
	CleanUp     func(func(context.Context)) (wait func())
}

// Renamed returns the new name of an object.
func (r *Rename) Renamed(name string) string { return r.To + strings.TrimPrefix(name, r.From) }

// Run returns what became of each object, by its old name. Only planning heeds waiting; the changes heed changing.
func (r *Rename) Run(waiting, changing context.Context) (map[string]*nodes.Move, error) {
	if r.Remote.Hierarchical {
		return r.renameFolder(changing)
	}
	unlock, err := r.lock(changing, r.From, r.To)
	if err != nil {
		return nil, err
	}
	defer unlock()
	objects, err := r.plan(waiting)
	if err == nil {
		err = r.clearTarget(changing)
	}
	if err != nil {
		return nil, err
	}
	return r.moveObjects(changing, objects)
}

// plan returns the objects to move, once all their new names are known to be valid.
func (r *Rename) plan(ctx context.Context) (objects []bucket.Object, err error) {
	for q := (bucket.Query{Prefix: r.From}); ; {
		page, err := r.Remote.List(ctx, q)
		if err != nil {
			return nil, err
		}
		objects = append(objects, page.Objects...)
		count := len(objects)
		if count > 0 && objects[0].Name == r.From {
			count--
		}
		if count > r.Limit {
			return nil, fmt.Errorf("%w: it holds more than --rename-dir-limit objects", ErrCannotMove)
		}
		q.PageToken = page.NextToken
		if q.PageToken == "" {
			break
		}
	}
	if len(objects) == 0 && !r.Local {
		return nil, bucket.ErrNotFound
	}
	for i := range objects {
		err := format.CheckName(r.Renamed(objects[i].Name), false)
		if err != nil {
			return nil, err
		}
	}
	return objects, nil
}

func (r *Rename) clearTarget(ctx context.Context) error {
	if r.Replace {
		return RemoveEmpty(ctx, r.Remote, r.To, r.Hidden)
	}
	placeholder, _, err := inspect(ctx, r.Remote, r.To, KeepHidden)
	if placeholder != nil {
		return bucket.ErrExists
	}
	return err
}

// moveObjects copies placeholders first and removes them last, so that every object stays reachable throughout.
func (r *Rename) moveObjects(ctx context.Context, objects []bucket.Object) (map[string]*nodes.Move, error) {
	moves := make(map[string]*nodes.Move, len(objects))
	var files, placeholders []*bucket.Object
	for i := range objects {
		o := &objects[i]
		moves[o.Name] = &nodes.Move{From: o.Version}
		if strings.HasSuffix(o.Name, "/") && o.Size == 0 {
			placeholders = append(placeholders, o)
		} else {
			files = append(files, o)
		}
	}
	inner := placeholders
	if len(placeholders) > 0 && placeholders[0].Name == r.From {
		// This goes alone: a client that takes no locks may have just made the new directory.
		err := r.copyPlaceholder(ctx, placeholders[0])
		if errors.Is(err, bucket.ErrPrecondition) {
			return nil, bucket.ErrExists
		}
		if err != nil {
			return nil, err
		}
		inner = placeholders[1:]
	}
	err := inParallel(inner, func(o *bucket.Object) error { return bucket.Unless(r.copyPlaceholder(ctx, o), bucket.ErrPrecondition) })
	if err == nil {
		err = inParallel(files, func(o *bucket.Object) error {
			moved, err := r.Remote.Move(ctx, bucket.Move{Name: o.Name, Version: o.Version, To: r.Renamed(o.Name)})
			if err == nil {
				moves[o.Name].From, moves[o.Name].To = withChecksumOf(moved, o.Version), moved.Generation
			}
			return err
		})
	}
	if err == nil {
		slices.Reverse(placeholders)
		err = inParallel(placeholders, func(o *bucket.Object) error { return remove(ctx, r.Remote, o) })
	}
	if err != nil {
		r.Remote.Log.Error("a directory was moved only in part; each object is under one of its two names",
			"bucket", r.Remote.Name, "from", r.From, "to", r.To, "error", err)
		// Not as a conflict, which the kernel would try again.
		return moves, fmt.Errorf("%w: %s", ErrMovedInPart, err.Error())
	}
	return moves, nil
}

// withChecksumOf completes a version that a listing gave without its checksum.
func withChecksumOf(moved *bucket.Object, listed bucket.Version) bucket.Version {
	complete := moved.Version
	complete.Generation = listed.Generation
	return complete
}

func (r *Rename) copyPlaceholder(ctx context.Context, o *bucket.Object) error {
	metadata := maps.Clone(o.Metadata)
	delete(metadata, format.KeyMtime)
	_, err := r.Remote.PutText(ctx, r.Renamed(o.Name), "", metadata, r.Now())
	return err
}

// renameFolder takes one step, and then asks what became of the files that the kernel holds.
func (r *Rename) renameFolder(ctx context.Context) (map[string]*nodes.Move, error) {
	var err error
	if r.Replace {
		err = RemoveEmpty(ctx, r.Remote, r.To, r.Hidden)
	}
	if err == nil {
		err = r.Remote.RenameFolder(ctx, r.From, r.To)
	}
	if err != nil {
		return nil, err
	}
	moves := map[string]*nodes.Move{}
	for _, files := range []map[string]bucket.Version{r.Known, r.Held} {
		for name, v := range files {
			moves[name] = &nodes.Move{From: v, To: v.Generation}
		}
	}
	// The service does not promise that generations outlast the rename. One file shows whether they did.
	confirm := func(name string) error {
		m := moves[name]
		o, err := r.Remote.Stat(ctx, r.Renamed(name))
		if err == nil && (o.Size == m.From.Size || m.From.Unfinalized && o.Generation == m.From.Generation) && (!m.From.HasCRC32C || o.Holds(m.From.Content())) {
			m.To = o.Generation
		}
		return bucket.Unless(err, bucket.ErrNotFound)
	}
	held := slices.Sorted(maps.Keys(r.Held))
	if len(held) == 0 {
		return moves, nil
	}
	err = confirm(held[0])
	if first := moves[held[0]]; err == nil && first.To != first.From.Generation {
		_ = inParallel(held[1:], confirm)
	}
	return moves, nil
}
