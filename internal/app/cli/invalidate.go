package cli

import (
	"math"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/control"
)

func invalidateCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "invalidate PATH...",
		Short: "Make the next access see the bucket",
		Long: "Drop what the mount and the kernel know of each PATH and all under it.\n" +
			"Cached data stays, and is used again if its object turns out not to have changed.",
		Args:                  operands(1, math.MaxInt),
		DisableFlagsInUseLine: true,
		RunE: func(c *cobra.Command, args []string) error {
			targets, err := locateAll(args)
			for i := 0; i < len(targets) && err == nil; i++ {
				err = control.NewClient(targets[i].mount).Invalidate(c.Context(), control.PathsRequest{Paths: targets[i].paths})
			}
			return err
		},
	}
}
