package service

import (
	"context"
	"errors"
	"strings"
	"sync"

	"github.com/cistern-fs/cistern/internal/app/pathlist"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
)

// newWalk sets opts.Reenter. It reads the mount table only if a symlink leaves the mount.
func (s *Service) newWalk(opts namespace.WalkOptions) *namespace.Walk {
	reentry := sync.OnceValue(s.Reentry)
	opts.Reenter = func(outside string) (string, bool) { return reentry()(outside) }
	return s.Namespace.NewWalk(opts)
}

// eachOnce passes on the objects that a walk reaches for the first time.
func eachOnce(visit func(*content.Object) error) func(namespace.WalkedFile) error {
	return func(f namespace.WalkedFile) error {
		if f.Again {
			return nil
		}
		return visit(f.Object)
	}
}

// walkListed walks a path from a list, whose lines may have stray spaces.
func walkListed(ctx context.Context, walk *namespace.Walk, path string) error {
	err := walk.Path(ctx, path)
	if trimmed := pathlist.Trim(path); errors.Is(err, bucket.ErrNotFound) && trimmed != path && !strings.HasSuffix("/"+trimmed, "/") {
		return walk.Path(ctx, trimmed)
	}
	return err
}
