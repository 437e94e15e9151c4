package mount

import (
	"context"
	"fmt"
	"strings"

	"github.com/cistern-fs/cistern/internal/app/pathlist"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/snapshot"
)

// wantedFiles visits those of the files in --file-cache-prefetch-list that lie in a volume.
type wantedFiles func(ctx context.Context, v *volume.Volume, visit func(*content.Object) error) error

func (m *Mount) openPrefetchList(ctx context.Context) error {
	name := m.cfg.FileCache.PrefetchList
	if name == "" {
		return nil
	}
	file, err := m.openFile(ctx, name)
	if err != nil {
		return fmt.Errorf("cannot open --file-cache-prefetch-list: %w", err)
	}
	if file.IsSnapshot(ctx) {
		s, err := snapshot.Open(ctx, file)
		m.wanted = filesOfSnapshot(s)
		return err
	}
	paths, err := pathlist.ReadWithin(name, file.Reader(ctx), m.limits.lists)
	if err != nil {
		return err
	}
	m.wanted = m.filesAt(paths)
	for i, path := range paths {
		inside, known := m.pathInside(path)
		if !known {
			return fmt.Errorf("the list %s names %q, which is not in the mount; write paths from the mount's root, or in full", name, path)
		}
		paths[i] = inside
	}
	return nil
}

// pathInside takes a path from the mount's root, an absolute one, or a gs:// URL.
func (m *Mount) pathInside(path string) (inside string, known bool) {
	switch {
	case strings.HasPrefix(path, "/"):
		return strings.CutPrefix(path, m.point.String()+"/")
	case !strings.HasPrefix(path, "gs://"):
		return strings.TrimPrefix(path, "./"), true
	case m.bucket == "":
		return strings.CutPrefix(path, "gs://")
	}
	return strings.CutPrefix(path, "gs://"+m.bucket+"/"+m.root)
}

func filesOfSnapshot(s *snapshot.Snapshot) wantedFiles {
	return func(ctx context.Context, v *volume.Volume, visit func(*content.Object) error) error {
		if v.Name != s.Bucket {
			return nil
		}
		return s.Each(ctx, v.Root, func(o *bucket.Object) error { return visit(v.Content.Object(o.Name, o.Version)) })
	}
}

func (m *Mount) filesAt(paths []string) wantedFiles {
	return func(ctx context.Context, v *volume.Volume, visit func(*content.Object) error) error {
		walk := m.newWalk(namespace.WalkOptions{Visit: eachOnce(visit)})
		return forEach(ctx, paths, pathsAtOnce, func(ctx context.Context, path string) error {
			if m.bucket == "" && !strings.HasPrefix(path+"/", v.Name+"/") {
				return nil
			}
			return bucket.Unless(walkListed(ctx, walk, path), bucket.ErrNotFound, namespace.ErrBadLink)
		})
	}
}
