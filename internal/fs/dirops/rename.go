package dirops

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
)

// A rename returns these errors as well as the bucket's.
var (
	ErrCannotMove  = errors.New("cannot be moved in place")
	ErrMovedInPart = errors.New("moved only in part")
)

// Stage is how far a rename has come.
type Stage uint8

// These are the stages of a rename.
const (
	Planning Stage = iota
	Moving         // The new name is reserved for this rename, and some objects may have moved.
)

// Rename is the rename of one directory. It returns bucket.ErrNotEmpty or bucket.ErrExists if the new
// name is taken, and bucket.ErrNotFound if the directory is gone.
type Rename struct {
	Dirs
	From, To string
	// Replace allows an empty directory to have the new name.
	Replace bool
	// BeforeReplacing is called once that directory is known to show no names.
	BeforeReplacing func() error
	// Local means that the directory exists for this mount, even if the bucket holds nothing of it.
	Local bool
	Limit int // This bounds the objects to move one by one, not counting the directory's own placeholder.
	// Held lists the files that the kernel holds, and Known those in the index. The keys are object names.
	Held, Known map[string]bucket.Version
	Lock        string // This is the name of the lock object, or "" for none.
	// Stage is Moving only for a rename that an earlier server began. OnMoving is called when this one gets there.
	Stage    Stage
	OnMoving func()
	Now      func() time.Time
	CleanUp  func(func(context.Context)) (wait func())

	deadLocks []string // These locks have expired, but the credentials may not remove them.
}

// Renamed returns the new name of an object.
func (r *Rename) Renamed(name string) string { return r.To + strings.TrimPrefix(name, r.From) }

// Run returns what became of each object, by its old name. The context planning can cancel the rename until objects begin to
// move. After that, only the context moving can.
func (r *Rename) Run(planning, moving context.Context) (map[string]*nodes.Move, error) {
	if r.Bucket.Capabilities().Folders {
		return r.renameFolder(moving)
	}
	lock, objects, err := r.lock(planning, moving)
	if err != nil {
		return nil, err
	}
	defer lock.release()
	if r.Stage == Moving {
		return r.moveTheRest(moving, lock, objects)
	}
	err = r.clearTarget(moving)
	if err != nil {
		return nil, err
	}
	r.OnMoving()
	return r.moveObjects(moving, lock, objects)
}

// moveTheRest finishes an earlier server's rename. Its result includes the Held files that that server had already moved.
func (r *Rename) moveTheRest(ctx context.Context, lock *lease, objects []bucket.Object) (map[string]*nodes.Move, error) {
	moves, err := r.moveObjects(ctx, lock, objects)
	if err != nil {
		return nil, err
	}
	var moved []string
	for name, v := range r.Held {
		if moves[name] == nil {
			moves[name], moved = &nodes.Move{From: v, To: v.VersionID}, append(moved, name)
		}
	}
	_ = inParallel(moved, func(name string) error { return r.confirm(ctx, name, moves[name]) })
	return moves, nil
}

// plan returns the objects to move, once all their new names are known to be valid.
func (r *Rename) plan(ctx context.Context) (objects []bucket.Object, err error) {
	limit := r.Limit
	err = bucket.EachObject(ctx, r.Bucket, bucket.Query{Prefix: r.From}, func(o *bucket.Object) error {
		objects = append(objects, *o)
		if o.Name != r.From { // The directory's own placeholder does not count.
			limit--
		}
		if limit < 0 {
			return fmt.Errorf("%w: it holds more than --rename-dir-limit objects", ErrCannotMove)
		}
		return nil
	})
	for i := 0; i < len(objects) && err == nil; i++ {
		err = format.CheckName(r.Renamed(objects[i].Name), false)
	}
	switch {
	case err != nil:
		return nil, err
	case len(objects) == 0 && !r.Local && r.Stage == Planning:
		return nil, bucket.ErrNotFound
	}
	return objects, nil
}

func (r *Rename) clearTarget(ctx context.Context) error {
	if r.Replace {
		return r.RemoveEmpty(ctx, r.To, r.BeforeReplacing)
	}
	placeholder, _, err := inspect(ctx, r.Bucket, r.To, KeepHidden)
	if placeholder != nil {
		return bucket.ErrExists
	}
	return err
}

// deepestFirst groups placeholders by depth. Removing them in this order leaves none without its parent if the rename fails.
// Also, a server with real directories refuses to remove one whose subdirectory is still there.
func deepestFirst(placeholders []*bucket.Object) (levels [][]*bucket.Object) {
	byDepth := map[int][]*bucket.Object{}
	for _, o := range placeholders {
		depth := strings.Count(o.Name, "/")
		byDepth[depth] = append(byDepth[depth], o)
	}
	for _, depth := range slices.Backward(slices.Sorted(maps.Keys(byDepth))) {
		levels = append(levels, byDepth[depth])
	}
	return levels
}

// moveObjects copies placeholders first and removes them last, so that every object stays reachable throughout.
func (r *Rename) moveObjects(ctx context.Context, lock *lease, objects []bucket.Object) (map[string]*nodes.Move, error) {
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
	each := func(objects []*bucket.Object, change func(*bucket.Object) error) error {
		return inParallel(objects, func(o *bucket.Object) error {
			err := lock.check(ctx)
			if err != nil {
				return err
			}
			return change(o)
		})
	}
	inner := placeholders
	if len(placeholders) > 0 && placeholders[0].Name == r.From && r.Stage == Planning {
		// The directory's own placeholder is copied first, since a client that takes no locks may have just made it.
		err := each(placeholders[:1], func(o *bucket.Object) error { return r.copyPlaceholder(ctx, o) })
		if errors.Is(err, bucket.ErrPrecondition) {
			return nil, bucket.ErrExists
		}
		if err != nil {
			return nil, err
		}
		inner = placeholders[1:]
	}
	err := each(inner, func(o *bucket.Object) error { return bucket.Unless(r.copyPlaceholder(ctx, o), bucket.ErrPrecondition) })
	if err == nil {
		err = each(files, func(o *bucket.Object) error {
			moved, err := r.MoveFile(ctx, bucket.Move{Name: o.Name, Version: o.Version, To: r.Renamed(o.Name)}, format.Mtime(o), r.Stage)
			if err == nil {
				*moves[o.Name] = nodes.Move{From: withChecksumOf(moved, o.Version), To: moved.VersionID, Presumed: moved.Presumed}
			}
			if errors.Is(err, bucket.ErrPrecondition) && o.AttrsID == 0 {
				err = r.moveHiddenSymlink(ctx, o, err)
			}
			if bucket.IsTemp(o.Name) { // Its writer may have finished with it.
				return bucket.Unless(err, bucket.ErrNotFound)
			}
			return err
		})
	}
	for _, level := range deepestFirst(placeholders) {
		if err == nil {
			err = each(level, func(o *bucket.Object) error { return remove(ctx, r.Bucket, o) })
		}
	}
	if err != nil {
		r.Log.Error("a directory was moved only in part; each object is under at least one of its two names",
			"bucket", r.Bucket.Name(), "from", r.From, "to", r.To, "error", err)
		// The cause is not wrapped, since the kernel would retry the rename after a conflict.
		return moves, fmt.Errorf("%w: %s", ErrMovedInPart, err.Error())
	}
	return moves, nil
}

// moveHiddenSymlink is for an object that a listing without metadata has shown as a file. It returns refusal unless that is a symlink.
func (r *Rename) moveHiddenSymlink(ctx context.Context, listed *bucket.Object, refusal error) error {
	live, err := r.Bucket.Stat(ctx, listed.Name)
	if err != nil {
		return err
	}
	if _, isLink := format.Symlink(live); !isLink {
		return refusal
	}
	_, err = r.MoveFile(ctx, bucket.Move{Name: live.Name, Version: live.Version, To: r.Renamed(live.Name)}, format.Mtime(live), r.Stage)
	return err
}

// MoveFile renames an object whose file has mtime. In the stage Moving, an earlier server may have done that already.
func (d Dirs) MoveFile(ctx context.Context, m bucket.Move, mtime int64, stage Stage) (*bucket.Object, error) {
	moved, err := d.Bucket.Move(ctx, m)
	if stage == Moving && bucket.IsAny(err, bucket.ErrNotFound, bucket.ErrPrecondition) {
		moved, err = m.FindResult(ctx, d.Bucket.Stat, err)
	}
	if err != nil {
		return nil, err
	}
	corrected, err := format.AfterRename(ctx, d.Bucket, moved, m.Name, mtime)
	if err != nil { // The file is safe by now.
		d.Log.Warn("the file is renamed, but its time or content type could not be set", "bucket", d.Bucket.Name(), "object", moved.Name, "error", err)
		return moved, nil
	}
	return corrected, nil
}

// withChecksumOf completes a version that a listing gave without its checksum.
func withChecksumOf(moved *bucket.Object, listed bucket.Version) bucket.Version {
	complete := moved.Version
	complete.VersionID = listed.VersionID
	return complete
}

func (r *Rename) copyPlaceholder(ctx context.Context, o *bucket.Object) error {
	if o.AttrsID == 0 { // The listing has left its metadata out.
		live, err := r.Bucket.Stat(ctx, o.Name)
		if bucket.Unless(err, bucket.ErrNotFound) != nil {
			return err
		}
		o = cmp.Or(live, o)
	}
	metadata := map[string]string{}
	maps.Copy(metadata, o.Metadata)
	metadata[format.KeyMtime] = format.MtimeText(format.Mtime(o))
	_, err := format.PutText(ctx, r.Bucket, r.Renamed(o.Name), "", metadata, r.Now())
	return err
}

func (r *Rename) moveFolder(ctx context.Context) error {
	if r.Stage == Planning && r.Replace {
		err := r.RemoveEmpty(ctx, r.To, r.BeforeReplacing)
		if err != nil {
			return err
		}
	}
	r.OnMoving()
	err := r.Bucket.RenameFolder(ctx, r.From, r.To)
	if r.Stage == Planning || !errors.Is(err, bucket.ErrNotFound) && !errors.Is(err, bucket.ErrExists) {
		return err
	}
	_, gone := r.Bucket.StatFolder(ctx, r.From)
	if !errors.Is(gone, bucket.ErrNotFound) {
		return err
	}
	_, err = r.Bucket.StatFolder(ctx, r.To)
	return err
}

// confirm gives m the version of the object under its new name, if that has the file's content.
func (r *Rename) confirm(ctx context.Context, name string, m *nodes.Move) error {
	o, err := r.Bucket.Stat(ctx, r.Renamed(name))
	move := bucket.Move{Name: name, Version: m.From}
	if err == nil && (move.MayHaveMade(o) || m.From.Appendable && o.VersionID == m.From.VersionID) {
		m.To, m.Presumed = o.VersionID, o.VersionID != m.From.VersionID
	}
	return bucket.Unless(err, bucket.ErrNotFound)
}

// renameFolder renames a folder in one request, and then asks for the versions of the files that the kernel holds.
func (r *Rename) renameFolder(ctx context.Context) (map[string]*nodes.Move, error) {
	err := r.moveFolder(ctx)
	if err != nil {
		return nil, err
	}
	moves := map[string]*nodes.Move{}
	for _, files := range []map[string]bucket.Version{r.Known, r.Held} {
		for name, v := range files {
			moves[name] = &nodes.Move{From: v, To: v.VersionID}
		}
	}
	// The service does not promise that versions outlast the rename. One file shows whether they did.
	confirm := func(name string) error { return r.confirm(ctx, name, moves[name]) }
	held := slices.Sorted(maps.Keys(r.Held))
	if len(held) == 0 {
		return moves, nil
	}
	err = confirm(held[0])
	if first := moves[held[0]]; err == nil && first.To != first.From.VersionID {
		_ = inParallel(held[1:], confirm)
	}
	return moves, nil
}
