package cli

import (
	"context"
	"errors"
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/service"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/rescue"
	"github.com/cistern-fs/cistern/internal/fs/writeback"
)

// sendQueue gives writeback.ErrUnknown if no queue has the name.
func sendQueue(c *cobra.Command, storage *connection, name string, held writeback.Held) (outcome string, err error) {
	cfg := storage.cfg
	opts := writeback.Options{TempDir: cfg.Write.TempDir, Inherit: name, PartsPerFile: cfg.Write.ParallelUploads, Log: slog.New(slog.DiscardHandler)}
	report, err := writeback.SendLeft(c.Context(), opts, held, func(ctx context.Context, p writeback.Place) (bucket.Bucket, error) {
		return storage.BucketAt(ctx, p)
	})
	if err != nil {
		return "", err
	}
	err = reportFailures(c, service.DescribeFailures(report.Failures), report.Held)
	if _, reported := errors.AsType[exitStatus](err); reported {
		err = errors.New("some of its changes were not stored")
	}
	return "its changes are stored", err
}

func dropRescued(dir rescue.Dir, name string) error {
	err := writeback.DropLeft(string(dir), name)
	if errors.Is(err, writeback.ErrUnknown) {
		return dir.Drop(name)
	}
	return err
}
