package namespace

import (
	"context"
	"errors"
	"maps"
	"strings"
	"unicode/utf8"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/checksum"
	"github.com/cistern-fs/cistern/internal/format"
	"github.com/cistern-fs/cistern/internal/index"
)

// Mkdir makes a placeholder object or, in a hierarchical bucket, a folder.
func (ns *Namespace) Mkdir(ctx context.Context, parent *Node, name string, owner format.Owner) (Info, error) {
	return ns.make(ctx, parent, name+"/", func(v *Volume, path string) (index.Stat, error) {
		if v.Remote.Hierarchical {
			return v.Tree.DirStat(nil), v.Remote.CreateFolder(ns.ctx, path)
		}
		o, err := ns.put(v, path, ns.ownerMetadata(owner), "")
		return v.Tree.DirStat(o), err
	})
}

// Symlink makes a symbolic link.
func (ns *Namespace) Symlink(ctx context.Context, parent *Node, name, target string, owner format.Owner) (Info, error) {
	// The target is kept in metadata too, which is JSON text.
	if !utf8.ValidString(target) {
		return Info{}, format.ErrBadName
	}
	return ns.make(ctx, parent, name, func(v *Volume, path string) (index.Stat, error) {
		metadata, body := format.NewSymlink(target, ns.opts.StandardSymlinks)
		maps.Copy(metadata, ns.ownerMetadata(owner))
		o, err := ns.put(v, path, metadata, body)
		if err != nil {
			return index.Stat{}, err
		}
		return v.Tree.StatOf(o), nil
	})
}

// Mknod makes an empty file.
func (ns *Namespace) Mknod(ctx context.Context, parent *Node, name string, owner format.Owner) (Info, error) {
	return ns.make(ctx, parent, name, func(v *Volume, path string) (index.Stat, error) {
		metadata := ns.ownerMetadata(owner)
		metadata[format.KeyMtime] = format.MtimeText(format.Nanos(ns.opts.Now()))
		o, err := ns.put(v, path, metadata, "")
		if err != nil {
			return index.Stat{}, err
		}
		return v.Tree.StatOf(o), nil
	})
}

func (ns *Namespace) put(v *Volume, path string, metadata map[string]string, body string) (*bucket.Object, error) {
	target := bucket.Target{Name: path, Attrs: bucket.Attrs{Metadata: metadata}}
	return v.Remote.Put(ns.ctx, target, strings.NewReader(body), bucket.Content{Size: int64(len(body)), CRC32C: checksum.Of([]byte(body))})
}

// make gives a node to what create stores under a new name. A directory's name ends in a slash.
func (ns *Namespace) make(ctx context.Context, parent *Node, name string, create func(*Volume, string) (index.Stat, error)) (Info, error) {
	ns.mu.RLock()
	v, err := parent.dir.volume, checkName(parent, name)
	ns.mu.RUnlock()
	if err != nil {
		return Info{}, err
	}
	var path string
	release, err := ns.claim(ctx, v, false, func() []string {
		path = parent.dir.path + name
		return []string{path}
	})
	if err != nil {
		return Info{}, err
	}
	defer release()
	s, err := create(v, path)
	name = strings.TrimSuffix(name, "/")
	ns.unsettle(err, parent, name)

	ns.mu.Lock()
	defer ns.mu.Unlock()
	if errors.Is(err, bucket.ErrPrecondition) || errors.Is(err, bucket.ErrExists) {
		ns.doubt(parent, name)
		go ns.kernel.DropEntry(parent.id, name)
		return Info{}, bucket.ErrExists
	} else if err != nil {
		return Info{}, err
	}
	e := ns.record(parent, name, s)
	if s.Kind == index.Dir {
		v.Tree.KnowEmpty(path, e.Fetched)
	}
	ns.touch(parent)
	return ns.info(ns.newNode(parent, e)), nil
}
