// Package service does the work of the commands that are sent to a running mount, and the mount's own
// background work. It acts on parts that package mount has built, and needs no kernel.
//
// Locks: each run of a command has one for its own counts, which is held across no request.
package service

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/app/pathlist"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/data/fleet"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/kernel/readpath"
	"github.com/cistern-fs/cistern/internal/meta/events"
	"github.com/cistern-fs/cistern/internal/meta/index"
	"github.com/cistern-fs/cistern/internal/meta/snapshot"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/observe/waits"
)

// Target is what a mount shows.
type Target struct {
	Bucket   string             // "" is every bucket
	Root     string             // "" or "a/b/"
	Snapshot *snapshot.Snapshot // nil shows the bucket as it is
}

// URL names the target for a user.
func (t Target) URL() string {
	return config.ObjectURL{Bucket: cmp.Or(t.Bucket, "*"), Name: t.Root}.String()
}

// Service is the parts of one mount that commands act on. Its fields do not change once it is in use.
type Service struct {
	Target
	Config              *config.Config
	Version, MountPoint string
	Started             time.Time
	Loads               int   // how many files a warm loads at once
	ListMemory          int64 // bytes, for the names of the files of one warm

	Namespace *namespace.Namespace
	Index     *index.Cache
	Content   *content.Store
	Spooler   *upload.Spooler
	Disk      *diskcache.Cache // nil without a file cache
	Fleet     *fleet.Fleet     // or nil
	Listener  *events.Listener // or nil
	Metrics   *metrics.Set
	Waits     *waits.Recorder

	// ReadPath says how the kernel reads files, and why.
	ReadPath func() (current readpath.Path, reason string)
	// Reentry returns a function for namespace.WalkOptions.Reenter.
	Reentry func() func(outside string) (inside string, returns bool)
	// Supervisor returns nil unless the mount has a living supervisor.
	Supervisor func() *control.SupervisorStatus
}

// Invalidate implements control.Service.
func (s *Service) Invalidate(ctx context.Context, r control.PathsRequest) error {
	for _, path := range r.Paths {
		s.Namespace.Invalidate(ctx, path)
	}
	return ctx.Err()
}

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
