package namespace

import (
	"context"
	"errors"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/fs/dirops"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// renaming is one rename.
type renaming struct {
	*Namespace
	node, target *nodes.Node // The target is nil if the new name is free.
	to           *nodes.Node // This is the new directory.
	newName      string
	intent       intent
	keep         openfile.Keep // It keeps the target's content for its readers.

	// These are set once the paths are locked.
	source  nodes.View
	newPath string
}

// Rename moves a file or directory, and replaces what has the new name if replace is set. It returns nodes.ErrStale if another
// client has changed either name, so that the kernel looks both up and tries again.
func (ns *Namespace) Rename(ctx context.Context, request Request, from *nodes.Node, oldName string, to *nodes.Node, newName string, replace bool) error {
	if wait := ns.inheritedOutcome(request); wait != nil {
		return wait()
	}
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
	r := &renaming{Namespace: ns, node: n, to: to, newName: newName, keep: openfile.Duplicate}
	r.intent = intent{Request: request, Node: n.ID(), To: to.ID(), NewName: newName, Temp: bucket.NewTempName(ns.Nodes.ViewDir(to).Path + newName)}
	switch {
	case n.IsDir() && ns.opts.WriteBack: // A lock would be gone before the objects have moved.
		r.intent.Temp = ""
	case n.IsDir():
		r.intent.Temp = fromVolume.Bucket.Temps().NewLockName()
	}
	target := ns.Nodes.Find(to, newName).Node
	_, held := ns.Nodes.Hold(to, newName, target)
	if held {
		r.target, r.intent.Target = target, target.ID()
		defer ns.Forget(target, 1)
	}
	err = r.prepare(replace)
	if err != nil {
		return err
	}
	end, err := r.beginSettled(ctx)
	if err != nil {
		return err
	}
	defer end()
	return r.run(ctx)
}

// resumeRename returns a function that finishes a rename which an earlier server began.
func (ns *Namespace) resumeRename(n, to *nodes.Node, in intent) (finish func() error) {
	r := &renaming{Namespace: ns, node: n, target: ns.Nodes.Get(in.Target), to: to, newName: in.NewName, intent: in}
	r.keep = openfile.Keep(openfile.Duplicate).Resuming()
	end, _ := r.begin(context.Background())
	return func() error {
		defer end()
		if r.source.Path != r.newPath {
			return r.run(ns.ctx)
		}
		ns.finishRemoval(r.target, in, r.keep)
		return nil
	}
}

// suffix returns the slash that ends a directory's path, or "" for a file.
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
	case r.node.IsDir() && r.mayTakeNeededName():
		return openfile.ErrBusy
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

// mayTakeNeededName reports whether the directory could put another file under a name that an upload needs.
func (r *renaming) mayTakeNeededName() bool {
	source, dir := r.Nodes.View(r.node), r.Nodes.View(r.to)
	for first, present := range r.opts.Spooler.NeededNames(dir.Volume.Name) {
		inner, under := strings.CutPrefix(first, dir.Path+r.newName+"/")
		if under && present != source.Path+inner {
			return true
		}
	}
	return false
}

// begin locks both paths, and makes the readers of both nodes wait until end is called.
func (r *renaming) begin(ctx context.Context) (end func(), err error) {
	release, err := r.pathLocks.Acquire(ctx, func() []string {
		dir := r.Nodes.View(r.to)
		r.source, r.newPath = r.Nodes.View(r.node), dir.Path+r.newName+r.suffix()
		return []string{r.source.FullPath(), dir.FullPath() + r.newName + r.suffix()}
	})
	if err != nil {
		return nil, err
	}
	endMove := r.Nodes.BeginMove(r.node, r.target)
	r.source = r.Nodes.View(r.node) // Nothing can change the node from here on.
	return func() {
		endMove()
		release()
	}, nil
}

func (r *renaming) run(ctx context.Context) error {
	defer r.fulfilled(r.intent.Request)
	err := r.move(ctx)
	if errors.Is(err, bucket.ErrNotEmpty) && r.target != nil {
		r.Nodes.Changed(nodes.ChangeIn(r.target, "", nodes.Listing))
	} else if errors.Is(err, bucket.ErrNotEmpty) {
		r.Nodes.Changed(oneName(r.to, r.newName))
	}
	return r.failed(err, oneName(r.source.Parent, r.source.Name), oneName(r.to, r.newName))
}

// intendMoving records that objects are about to move. It leaves r.intent.Stage alone, which says how far an earlier server got.
func (r *renaming) intendMoving() {
	moving := r.intent
	moving.Stage = dirops.Moving
	r.intend(moving)
}

func (r *renaming) move(ctx context.Context) error {
	if !r.source.Attached {
		return nodes.ErrStale
	}
	release, err := r.Files.KeepMovable(&r.source)
	if err != nil {
		return err
	}
	defer release()
	changing, done := r.uninterrupted(ctx)
	defer done()
	if r.node.IsDir() {
		return r.moveDir(ctx, changing)
	}
	return r.moveFile(changing)
}

func (r *renaming) moveFile(ctx context.Context) (err error) {
	neverStored := r.Files.NeverStored(r.node)
	if !neverStored { // A file that was never stored has no object to move.
		r.intendMoving()
	}
	var replaced *openfile.Removal
	var replacedVersion bucket.VersionID
	if r.target != nil {
		replacedVersion = r.Nodes.View(r.target).VersionID
		replaced = r.Files.PrepareRemoval(ctx, r.target, r.keep, r.intent.Temp)
	}
	var moved *bucket.Object
	if neverStored {
		err = deleteObject(ctx, &r.source) // An earlier rename may have left an object for it to replace.
	} else {
		move := bucket.Move{Name: r.source.Path, Version: r.source.Version, To: r.newPath, IfVersion: replacedVersion}
		moved, err = r.dirsOf(r.source.Volume).MoveFile(ctx, move, r.source.Mtime, r.intent.Stage)
	}
	if err != nil {
		replaced.Cancel()
		return err
	}
	r.Nodes.FileMoved(r.node, r.to, r.newName, moved, replacedVersion)
	replaced.Finish()
	if moved == nil {
		return nil
	}
	r.source.Volume.Content.NotePages(moved.Name, moved.Version)
	r.moveCached(r.source.Object(), moved.Name, moved.Version, moved.Presumed)
	return nil
}

// moveCached gives the cached content of an object its new name, unless the move's result is only presumed to match it.
func (ns *Namespace) moveCached(from *content.Object, name string, to bucket.Version, presumed bool) {
	if presumed {
		ns.Files.NotePresumed()
		from.Discard()
	} else {
		from.MovedTo(from.Bucket.Object(name, to))
	}
}

func (r *renaming) moveDir(planning, moving context.Context) error {
	if r.target != nil && len(r.Nodes.OwnNames(r.target)) > 0 {
		return bucket.ErrNotEmpty
	}
	v := r.source.Volume
	rename := &dirops.Rename{
		Dirs: r.dirsOf(v), From: r.source.Path, To: r.newPath, Replace: r.target != nil, Local: r.Nodes.ExistsLocally(r.node),
		Limit: r.opts.RenameDirLimit, Now: r.caches.Now, CleanUp: r.opts.Spooler.CleanUp,
		Lock: r.intent.Temp, Stage: r.intent.Stage, OnMoving: r.intendMoving,
		BeforeReplacing: func() error { return r.Files.SpoolCopiesUnder(planning, r.target) },
	}
	r.intend(r.intent)
	if v.Folders || r.intent.Stage == dirops.Moving {
		rename.Held, rename.Known = r.Nodes.FilesUnder(r.node), knownFiles(v.Tree, r.source.Path)
	}
	endMove := v.Bucket.Temps().BeginDirMove(rename.From)
	defer r.opts.Spooler.CleanUp(v.Bucket.Temps().RemoveUnwanted)
	moves, err := rename.Run(planning, moving)
	if err == nil {
		endMove(rename.To)
	} else {
		endMove(rename.From)
	}
	for name, m := range moves {
		if to := m.From; m.To != 0 {
			to.VersionID = m.To
			r.moveCached(v.Content.Object(name, m.From), rename.Renamed(name), to, m.Presumed)
		}
	}
	if err == nil {
		r.Nodes.DirMoved(r.node, r.to, r.newName, moves)
		for name, version := range r.Nodes.FilesUnder(r.node) {
			v.Content.NotePages(name, version)
		}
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
