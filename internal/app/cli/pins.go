package cli

import (
	"context"
	"fmt"
	"io"
	"math"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

func pinsCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "pins [flags] [PATH...]",
		Short: "List the pinned files",
		Long:  "List the pins that unpin would remove from each PATH. Without PATH, list all that the caches of all mounts hold.",
	}
	asJSON := c.Flags().Bool("json", false, "print JSON")
	c.RunE = func(c *cobra.Command, args []string) error {
		pins, err := listPins(c.Context(), args)
		switch {
		case err != nil:
			return err
		case *asJSON:
			return logging.NewJSONEncoder(c.OutOrStdout()).Encode(pins)
		case len(pins) == 0:
			return say(c, "no pinned files")
		}
		return printPins(c.OutOrStdout(), pins)
	}
	return c
}

// listPins gives each pin once, although mounts may share a cache.
func listPins(ctx context.Context, paths []string) ([]control.Pin, error) {
	targets, err := locateAll(paths)
	if len(paths) == 0 && err == nil {
		targets, err = everyMount()
	}
	pins, listed := []control.Pin{}, map[control.Pin]bool{}
	for i := 0; i < len(targets) && err == nil; i++ {
		var request control.PathsRequest
		if len(paths) > 0 {
			request.Paths = targets[i].paths
		}
		err = control.NewClient(targets[i].mount).Pins(ctx, request, func(pin control.Pin) {
			if !listed[pin] {
				listed[pin] = true
				pins = append(pins, pin)
			}
		})
	}
	return pins, err
}

func printPins(to io.Writer, pins []control.Pin) error {
	table := tabwriter.NewWriter(to, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "SIZE\tOBJECT\tNOTES")
	for _, pin := range pins {
		var notes []string
		if pin.Via != "" {
			notes = append(notes, "through "+pin.Via)
		}
		if pin.Owner != "" {
			notes = append(notes, "held by the volume "+pin.Owner)
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", size(pin.Bytes), logging.Printable(pin.Object), logging.Printable(strings.Join(notes, "; ")))
	}
	return table.Flush()
}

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
