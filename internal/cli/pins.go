package cli

import (
	"context"
	"fmt"
	"math"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/control"
)

type pathsCall func(*control.Client, context.Context, control.PathsRequest, func(control.Progress)) error

func unpinCommand() *cobra.Command {
	return pathsCommand(&cobra.Command{
		Use:   "unpin PATH...",
		Short: "Let pinned files be evicted again",
		Long:  "Remove the pins that warm --pin put on each PATH and all under it. The data stays until its room is needed.",
	}, (*control.Client).Unpin, "unpinned")
}

func evictCommand() *cobra.Command {
	return pathsCommand(&cobra.Command{
		Use:   "evict PATH...",
		Short: "Remove files and trees from the cache",
		Long:  "Remove the cached data of each PATH and all under it, unless it is pinned. Readers are not disturbed.",
	}, (*control.Client).Evict, "evicted")
}

func pathsCommand(c *cobra.Command, call pathsCall, did string) *cobra.Command {
	c.Args, c.DisableFlagsInUseLine = operands(1, math.MaxInt), true
	c.RunE = func(c *cobra.Command, args []string) error {
		targets, err := locateAll(args)
		var total control.Progress
		for i := 0; i < len(targets) && err == nil; i++ {
			err = call(control.NewClient(targets[i].mount), c.Context(), control.PathsRequest{Paths: targets[i].paths}, func(p control.Progress) {
				total.Files, total.Bytes, total.PinnedFiles = total.Files+p.Files, total.Bytes+p.Bytes, total.PinnedFiles+p.PinnedFiles
			})
		}
		if err != nil {
			return err
		}
		if total.PinnedFiles > 0 {
			warn(c, "left "+counted(total.PinnedFiles, "pinned file", "pinned files")+"; run cistern unpin first")
		}
		return say(c, fmt.Sprintf("%s %s (%s)", did, files(total.Files), size(total.Bytes)))
	}
	return c
}
