package mount

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/app/service"
	"github.com/cistern-fs/cistern/internal/kernel/fusefs"
)

// describeTimeout is how long the mount that is there may take to say what it is.
const describeTimeout = 3 * time.Second

// Exists reports whether the mount that opts describe has been made already. It fails if Cistern has
// another mount on that directory. Whatever else is there is left for Start to clear or refuse.
func Exists(ctx context.Context, opts Options) (bool, error) {
	entry, mounted := fusefs.LiveMountAt(opts.MountPoint)
	if !mounted || entry.Root != "/" {
		return false, nil
	}
	asking, cancel := context.WithTimeout(ctx, describeTimeout)
	defer cancel()
	existing, err := control.NewClient(entry).Describe(asking)
	if err != nil {
		return false, ctx.Err()
	}
	storage := NewStorage(opts.Config, opts.Version, slog.New(slog.DiscardHandler))
	defer storage.Close()
	target, err := storage.resolveTarget(ctx, opts.Bucket) // a snapshot's file may have been replaced
	if err != nil {
		return false, err
	}
	difference := service.Difference(existing, service.Describe(target, *opts.Config))
	if difference != "" {
		return false, fmt.Errorf("the mount point %s is busy with %s; unmount that first, or choose another directory", opts.MountPoint, difference)
	}
	return true, nil
}
