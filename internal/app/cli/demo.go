package cli

import (
	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/demo"
	"github.com/cistern-fs/cistern/internal/app/version"
)

func demoCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "demo [--fleet | DIR]",
		Short: "Try Cistern on a simulated bucket, with no account and no network",
		Long: "Mount a sample data set from a server inside this program, and time some passes over it.\n" +
			"With DIR, then stay mounted there until Ctrl-C.",
		Args:                  operands(0, 1),
		DisableFlagsInUseLine: true,
	}
	fleet := c.Flags().Bool("fleet", false, "show many mounts sharing one download; it needs nginx")
	c.RunE = func(c *cobra.Command, args []string) error {
		opts := demo.Options{Out: c.OutOrStdout(), Version: version.String()}
		switch {
		case *fleet && len(args) > 0:
			return usageError(c)
		case *fleet:
			return demo.RunFleet(c.Context(), opts)
		case len(args) > 0:
			opts.Dir = args[0]
		}
		return demo.Run(c.Context(), opts)
	}
	return c
}
