package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/googleapis/gax-go/v2"
	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/control"
)

const (
	// successorPatience outlasts the start of a server that inherits millions of files.
	successorPatience = 2 * time.Minute
	successorPoll     = 20 * time.Millisecond
)

func upgradeCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "upgrade [flags] MOUNTPOINT",
		Short: "Hand a supervised mount to this program, with its files open",
		Long: "Hand a mount that was made with --supervise to the program that runs this command. Calls pause for a moment,\n" +
			"and open files stay open, with their changes. The mount keeps its settings.",
		Args: operands(1, 1),
	}
	binary := c.Flags().String("binary", "", "hand it to the program at `PATH` instead")
	c.RunE = func(c *cobra.Command, args []string) error {
		self, _ := os.Executable() // without /proc, no mount can be found either
		program, err := filepath.Abs(cmp.Or(*binary, self))
		if err != nil {
			return err
		}
		targets, err := locateAll(args)
		if err != nil {
			return err
		}
		before, after, err := upgrade(c.Context(), control.NewClient(targets[0].mount), program)
		if err != nil {
			return err
		}
		return say(c, fmt.Sprintf("upgraded %s from version %s to %s", targets[0].mount.Dir, before.Version, after.Version))
	}
	return c
}

func upgrade(ctx context.Context, client *control.Client, program string) (before, after control.Status, err error) {
	err = client.Status(ctx, control.StatusRequest{Brief: true}, func(s control.Status) { before = s })
	if err != nil {
		return before, after, err
	}
	err = client.Upgrade(ctx, control.UpgradeRequest{Program: program})
	if err != nil && !errors.Is(err, control.ErrEnded) { // the old server may leave before its reply does
		return before, after, err
	}
	for since := time.Now(); after.PID == 0 || after.PID == before.PID; {
		if time.Since(since) > successorPatience {
			return before, after, errors.New("no new server answers; see the mount's log")
		}
		err = gax.Sleep(ctx, successorPoll)
		if err != nil {
			return before, after, err
		}
		_ = client.Status(ctx, control.StatusRequest{Brief: true}, func(s control.Status) { after = s })
	}
	switch {
	case after.Supervisor == nil || before.Supervisor == nil:
		err = errors.New("the mount has lost its supervisor; see its log")
	case after.Supervisor.Restarts > before.Supervisor.Restarts:
		err = fmt.Errorf("the mount is served by version %s, since %s", after.Version, cmp.Or(after.Supervisor.UpgradeError, "a server died during the upgrade"))
	}
	return before, after, err
}
