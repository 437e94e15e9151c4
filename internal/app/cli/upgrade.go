package cli

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"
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
		before, after, err := targets[0].client().HandOver(c.Context(), program)
		if err != nil {
			return err
		}
		return say(c, fmt.Sprintf("upgraded %s from version %s to %s", targets[0].mount.Dir, before.Version, after.Version))
	}
	return c
}
