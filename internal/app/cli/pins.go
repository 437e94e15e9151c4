package cli

import (
	"context"
	"fmt"
	"math"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/control"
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
			return printJSON(c, pins)
		case len(pins) == 0:
			return say(c, "no pinned files")
		}
		return printPins(c, pins)
	}
	return c
}

// listPins gives each pin once, although mounts may share a cache.
func listPins(ctx context.Context, paths []string) ([]control.Pin, error) {
	pins, listed := []control.Pin{}, map[control.Pin]bool{}
	err := forEachMount(paths, func(client *control.Client, request control.PathsRequest) error {
		return client.Pins(ctx, request, func(pin control.Pin) {
			if !listed[pin] {
				listed[pin] = true
				pins = append(pins, pin)
			}
		})
	})
	return pins, err
}

func printPins(c *cobra.Command, pins []control.Pin) error {
	rows := [][]string{{"SIZE", "OBJECT", "NOTES"}}
	for _, pin := range pins {
		var notes []string
		if pin.Via != "" {
			notes = append(notes, "through "+pin.Via)
		}
		if pin.Owner != "" {
			notes = append(notes, "pinned by the volume "+pin.Owner)
		}
		rows = append(rows, []string{size(pin.Bytes), pin.Object, strings.Join(notes, "; ")})
	}
	return printTable(c, rows)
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
		var total control.Progress
		err := forEachMount(args, func(client *control.Client, request control.PathsRequest) error {
			return call(client, c.Context(), request, func(p control.Progress) {
				total.Files, total.Bytes, total.PinnedFiles = total.Files+p.Files, total.Bytes+p.Bytes, total.PinnedFiles+p.PinnedFiles
			})
		})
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
