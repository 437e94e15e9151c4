package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
)

func unmountCommand() *cobra.Command {
	c := &cobra.Command{
		Use:     "unmount [flags] MOUNTPOINT",
		Aliases: []string{"umount"},
		Short:   "Unmount, and wait until the cache and the changes have been written",
		Args:    operands(1, 1),
	}
	lazy := c.Flags().BoolP("lazy", "z", false, "hide a mount that is in use; it ends when its last file is closed")
	c.RunE = func(c *cobra.Command, args []string) error { return unmount(c, args[0], *lazy) }
	return c
}

func unmount(c *cobra.Command, path string, lazy bool) error {
	ctx := c.Context()
	table, err := mounttable.Read()
	if err != nil {
		return err
	}
	place, err := locate(table, path)
	if err != nil {
		return err
	}
	if place.Path != place.Mount.Dir {
		return fmt.Errorf("%s is not a mount point; its mount is at %s", path, place.Mount.Dir)
	}
	// A mount that is dead has nobody to wait for, and one that is also bound elsewhere goes on.
	var done io.ReadCloser
	if !lazy && table.Count(place.Mount.Device) == 1 {
		asking, giveUp := context.WithCancel(ctx)
		defer giveUp()
		unanswered := time.AfterFunc(answerTimeout, giveUp)
		if done, err = control.NewClient(place.Mount).Done(asking); err == nil {
			defer done.Close()
		}
		unanswered.Stop()
	}
	var unstored error
	if done != nil { // the mount would send its changes by itself, but could not report on them
		unstored = flush(c, control.NewClient(place.Mount), control.FlushRequest{})
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if err := mounttable.Unmount(place.Path, lazy); errors.Is(err, unix.EBUSY) {
		return fmt.Errorf("%[1]s is in use; end the programs that fuser -m %[1]s shows, or unmount with --lazy", place.Path)
	} else if err != nil {
		return fmt.Errorf("cannot unmount %s: %w", place.Path, err)
	}
	if done != nil {
		awaitEnd(done)
	}
	if unstored != nil && ctx.Err() == nil {
		return fmt.Errorf("%s is unmounted, but not all of its changes are stored; see cistern rescue list", place.Path)
	}
	return ctx.Err()
}

const (
	// A process that does not answer within answerTimeout is stopped.
	answerTimeout = 3 * time.Second
	// endTimeout outlasts a mount's closing. One that takes longer lives on in another mount namespace.
	endTimeout = 15 * time.Second
)

func awaitEnd(done io.ReadCloser) {
	defer time.AfterFunc(endTimeout, func() { _ = done.Close() }).Stop()
	_, _ = io.Copy(io.Discard, done)
}
