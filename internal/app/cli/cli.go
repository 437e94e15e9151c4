// Package cli is the commands of the cistern program.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/mount"
	"github.com/cistern-fs/cistern/internal/app/version"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

// interruptedStatus is what a shell reports for SIGINT.
const interruptedStatus = 130

// exitStatus is a failure that has been reported already.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

// Main runs a command line, which starts with the program's name, and returns its exit status.
func Main(argv []string, hooks mount.Hooks) int {
	ctx, stop := signal.NotifyContext(context.Background(), stopSignals()...)
	defer stop()
	err := run(ctx, NewCommand(argv, hooks), argv)
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	switch {
	case err == nil, errors.Is(err, config.ErrFakeMount):
		return 0
	case ctx.Err() != nil && errors.Is(err, context.Canceled):
		return interruptedStatus
	}
	fmt.Fprintln(os.Stderr, "cistern:", logging.Printable(err.Error()))
	return 1
}

// stopSignals leaves SIGHUP alone under nohup.
func stopSignals() []os.Signal {
	if signal.Ignored(syscall.SIGHUP) {
		return []os.Signal{syscall.SIGINT, syscall.SIGTERM}
	}
	return []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP}
}

func run(ctx context.Context, root *cobra.Command, argv []string) error {
	args := config.NormalizeArgs(argv[1:])
	if strings.HasPrefix(filepath.Base(argv[0]), "mount.") {
		flags, err := config.MountHelperArgs(argv[1:])
		if err != nil {
			return err
		}
		args = append([]string{"mount"}, flags...)
	}
	root.SetArgs(args)
	return root.ExecuteContext(ctx)
}

const examples = `  cistern demo
  cistern --cache-dir /mnt/ssd -o ro my-bucket /data
  cistern warm /data/train
  cistern status /data/train
  cistern unmount /data`

// NewCommand returns the program's command, with all the others under it.
func NewCommand(argv []string, hooks mount.Hooks) *cobra.Command {
	root := mountCommand(argv, hooks)
	root.Use, root.Version, root.Example = "cistern [flags] [BUCKET] MOUNTPOINT", version.String(), examples
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetFlagErrorFunc(func(c *cobra.Command, err error) error { return config.FlagError(err, c.Flags()) })
	cobra.EnableCommandSorting = false
	for _, g := range []struct {
		title    string
		commands []*cobra.Command
	}{
		{"Mounting:", []*cobra.Command{mountCommand(argv, hooks), unmountCommand(), flushCommand(), snapshotCommand(), upgradeCommand(), rescueCommand(), demoCommand()}},
		{"Caches:", []*cobra.Command{warmCommand(), pinsCommand(), unpinCommand(), evictCommand(), statusCommand(), topCommand(), invalidateCommand(), cacheCommand(), fleetCommand()}},
	} {
		root.AddGroup(&cobra.Group{ID: g.title, Title: g.title})
		for _, c := range g.commands {
			c.GroupID = g.title
			root.AddCommand(c)
		}
	}
	return root
}

// operands requires between least and most arguments, and otherwise shows what the command takes.
func operands(least, most int) cobra.PositionalArgs {
	return func(c *cobra.Command, args []string) error {
		if len(args) < least || len(args) > most {
			return usageError(c)
		}
		return nil
	}
}

// parentCommand returns a command that only has others under it.
func parentCommand(use, short, long string) *cobra.Command {
	return &cobra.Command{Use: use, Short: short, Long: long, DisableFlagsInUseLine: true, RunE: func(c *cobra.Command, _ []string) error { return usageError(c) }}
}

func usageError(c *cobra.Command) error {
	return fmt.Errorf("usage: %s; see %s --help", c.UseLine(), c.CommandPath())
}
