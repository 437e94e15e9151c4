package service

import (
	"context"
	"fmt"
	"strings"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/pathlist"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/snapshot"
)

// PrefetchList is the files that --file-cache-prefetch-list names, as a snapshot or as paths in the mount.
type PrefetchList struct {
	snapshot *snapshot.Snapshot
	paths    []string
}

// ReadPrefetchList refuses a list of paths that would take more than memory bytes.
func ReadPrefetchList(ctx context.Context, file snapshot.File, t Target, mountPoint string, memory int64) (*PrefetchList, error) {
	if file.IsSnapshot(ctx) {
		s, err := snapshot.Open(ctx, file)
		return &PrefetchList{snapshot: s}, err
	}
	paths, err := pathlist.ReadWithin(file.Name, file.Reader(ctx), memory)
	if err != nil {
		return nil, err
	}
	for i, path := range paths {
		inside, known := t.pathInside(path, mountPoint)
		if !known {
			return nil, fmt.Errorf("the list %s names %q, which is not in the mount; write paths from the mount's root, or in full", file.Name, path)
		}
		paths[i] = inside
	}
	return &PrefetchList{paths: paths}, nil
}

// pathInside takes a path from the mount's root, an absolute one, or a URL.
func (t Target) pathInside(path, mountPoint string) (inside string, known bool) {
	switch {
	case strings.HasPrefix(path, "/"):
		return strings.CutPrefix(path, mountPoint+"/")
	case !config.IsURL(path):
		return strings.TrimPrefix(path, "./"), true
	case t.Bucket == "":
		return strings.CutPrefix(path, bucket.PathURL(""))
	}
	return strings.CutPrefix(path, t.URL())
}

// VisitListed visits those of a list's files that lie in v, and skips those that do not exist.
func (s *Service) VisitListed(ctx context.Context, list *PrefetchList, v *volume.Volume, visit func(*content.Object) error) error {
	if list.snapshot != nil && list.snapshot.Bucket == v.Name {
		return list.snapshot.Each(ctx, v.Root, func(o *bucket.Object) error { return visit(v.Content.Object(o.Name, o.Version)) })
	}
	walk := s.newWalk(namespace.WalkOptions{Visit: eachOnce(visit)})
	return forEach(ctx, list.paths, pathsAtOnce, func(ctx context.Context, path string) error {
		if s.Bucket == "" && !strings.HasPrefix(path+"/", v.Name+"/") {
			return nil
		}
		return bucket.Unless(walkListed(ctx, walk, path), bucket.ErrNotFound, namespace.ErrBadLink)
	})
}
