package namespace

import (
	"context"
	"errors"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/format"
	"github.com/cistern-fs/cistern/internal/index"
	"github.com/cistern-fs/cistern/internal/namespace/dirops"
	"github.com/cistern-fs/cistern/internal/namespace/nodes"
	"github.com/cistern-fs/cistern/internal/namespace/openfile"
	"github.com/cistern-fs/cistern/internal/upload"
)

// renaming is one rename.
type renaming struct {
	*Namespace
	node, target *nodes.Node // target is nil if the new name is free
	to           *nodes.Node // the new directory
	newName      string

	// Once the paths are claimed:
	source  nodes.View
	newPath string
}

// Rename replaces what has the new name, if replace is set. It gives nodes.ErrStale if another client
// has changed either name, so that the kernel looks both up and tries again.
func (ns *Namespace) Rename(ctx context.Context, from *nodes.Node, oldName string, to *nodes.Node, newName string, replace bool) error {
	fromVolume, toVolume := ns.Nodes.ViewDir(from).Volume, ns.Nodes.ViewDir(to).Volume
	switch {
	case fromVolume == nil || toVolume == nil:
		return ErrBucketRoot
	case fromVolume != toVolume:
		return dirops.ErrCannotMove
	}
	n, err := ns.child(ctx, from, oldName)
	if err != nil {
		return err
	}
	defer ns.Forget(n, 1)
	r := &renaming{Namespace: ns, node: n, to: to, newName: newName}
	target := ns.Nodes.Find(to, newName).Node
	_, held := ns.Nodes.Hold(to, newName, target)
	if held {
		r.target = target
		defer ns.Forget(target, 1)
	}
	err = r.prepare(replace)
	if err != nil {
		return err
	}
	err = r.run(ctx)
	if errors.Is(err, bucket.ErrNotEmpty) && r.target != nil {
		ns.Nodes.Changed(nodes.ChangeIn(r.target, "", nodes.Listing))
	} else if errors.Is(err, bucket.ErrNotEmpty) {
		ns.Nodes.Changed(oneName(to, newName))
	}
	return ns.failed(err, oneName(from, oldName), oneName(to, newName))
}

// suffix ends the path of a directory.
func (r *renaming) suffix() string {
	if r.node.IsDir() {
		return "/"
	}
	return ""
}

func (r *renaming) prepare(replace bool) error {
	err := r.checkName(r.to, r.newName+r.suffix())
	switch {
	case err != nil:
		return err
	case r.target == nil:
	case !replace:
		return bucket.ErrExists
	case r.target.IsDir() != r.node.IsDir():
		return nodes.ErrStale
	default:
		r.Files.AwaitClose(r.target)
	}
	return r.Files.SyncIfStored(r.node)
}

func (r *renaming) run(ctx context.Context) error {
	release, err := r.claims.Acquire(ctx, func() []string {
		dir := r.Nodes.View(r.to)
		r.source, r.newPath = r.Nodes.View(r.node), dir.Path+r.newName+r.suffix()
		return []string{r.source.ClaimPath(), dir.ClaimPath() + r.newName + r.suffix()}
	})
	if err != nil {
		return err
	}
	defer release()
	endMove := r.Nodes.BeginMove(r.node, r.target)
	defer endMove()
	r.source = r.Nodes.View(r.node) // nothing can change it from here on
	if !r.source.Attached {
		return nodes.ErrStale
	}
	letGo, err := r.Files.KeepMovable(&r.source)
	if err != nil {
		return err
	}
	defer letGo()
	changing, done := r.uninterrupted(ctx)
	defer done()
	if r.node.IsDir() {
		return r.moveDir(ctx, changing)
	}
	return r.moveFile(changing)
}

func (r *renaming) moveFile(ctx context.Context) (err error) {
	var replaced *openfile.Removal
	var replacedGeneration int64
	if r.target != nil {
		replacedGeneration = r.Nodes.View(r.target).Generation
		replaced = r.Files.PrepareRemoval(ctx, r.target, (*upload.Remote).Duplicate)
	}
	var moved *bucket.Object
	if r.Files.NeverStored(r.node) {
		err = deleteObject(ctx, &r.source) // one that an earlier rename left for it to replace
	} else {
		moved, err = r.source.Volume.Remote.Move(ctx, bucket.Move{Name: r.source.Path, Version: r.source.Version, To: r.newPath, IfGeneration: replacedGeneration})
	}
	if err != nil {
		replaced.Cancel()
		return err
	}
	r.Nodes.FileMoved(r.node, r.to, r.newName, moved, replacedGeneration)
	replaced.Finish()
	if moved != nil {
		r.source.Object().MovedTo(r.source.Volume.Source.Object(moved.Name, moved.Version))
	}
	return nil
}

func (r *renaming) moveDir(waiting, changing context.Context) error {
	if r.target != nil && len(r.Nodes.OwnNames(r.target)) > 0 {
		return bucket.ErrNotEmpty
	}
	v := r.source.Volume
	rename := &dirops.Rename{
		Remote: v.Remote, From: r.source.Path, To: r.newPath, Replace: r.target != nil, Local: r.Nodes.ExistsLocally(r.node),
		Hidden: r.opts.Hidden, Limit: r.opts.RenameDirLimit, Now: r.caches.Now, CleanUp: r.opts.Spooler.CleanUp,
	}
	if v.Remote.Hierarchical {
		rename.Held, rename.Known = r.Nodes.FilesUnder(r.node), knownFiles(v.Tree, r.source.Path)
	}
	moves, err := rename.Run(waiting, changing)
	for name, m := range moves {
		if to := m.From; m.To != 0 {
			to.Generation = m.To
			v.Source.Object(name, m.From).MovedTo(v.Source.Object(rename.Renamed(name), to))
		}
	}
	if err == nil {
		r.Nodes.DirMoved(r.node, r.to, r.newName, moves)
	}
	return err
}

func knownFiles(tree *index.Tree, top string) map[string]bucket.Version {
	files := map[string]bucket.Version{}
	_ = tree.ScanKnown(top, func(dir string, entries []index.Entry) error {
		for i := range entries {
			if e := &entries[i]; e.Kind != index.Dir {
				files[format.ObjectName(dir, e.Name)] = e.Version
			}
		}
		return nil
	})
	return files
}
