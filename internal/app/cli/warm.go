package cli

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/app/pathlist"
)

func warmCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "warm [flags] PATH...",
		Short: "Load files and trees into the cache",
		Long: "Load the files at each PATH and all under it, as the bucket has them now. Symlinks are followed within the mount.\n" +
			"It fails if it finds no file.",
		Example: "  cistern warm /data/train\n  cistern warm --from-file manifest.txt --shard 0/8",
		Args:    operands(0, math.MaxInt),
	}
	var request control.WarmRequest
	c.Flags().BoolVar(&request.MetadataOnly, "metadata-only", false, "list, and download nothing")
	c.Flags().BoolVar(&request.Pin, "pin", false, "keep the files cached until cistern unpin")
	c.MarkFlagsMutuallyExclusive("metadata-only", "pin")
	list := c.Flags().String("from-file", "", "also load the paths in `LIST`, one a line; - is standard input")
	shard := c.Flags().String("shard", "", "load only share `I/N` of the files, with I from 0 to N-1")
	c.RunE = func(c *cobra.Command, paths []string) (err error) {
		if c.Flags().Changed("shard") {
			if request.Shard, request.Shards, err = parseShard(*shard); err != nil {
				return err
			}
		}
		if *list != "" {
			// A read of a terminal cannot be cancelled, and there is nothing to clean up yet.
			keepGoing := context.AfterFunc(c.Context(), func() { os.Exit(interruptedStatus) })
			listed, err := readList(*list)
			keepGoing()
			if err != nil {
				return err
			}
			paths = append(paths, listed...)
		} else if len(paths) == 0 {
			return usageError(c)
		}
		return forEachMount(paths, func(client *control.Client, inside control.PathsRequest) error {
			request.Paths = inside.Paths
			return warm(c, client, request)
		})
	}
	return c
}

func invalidateCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "invalidate PATH...",
		Short: "Make the next access see the bucket",
		Long: "Drop what the mount and the kernel know of each PATH and all under it.\n" +
			"Cached data stays, and is used again if its object turns out not to have changed.",
		Args:                  operands(1, math.MaxInt),
		DisableFlagsInUseLine: true,
		RunE: func(c *cobra.Command, args []string) error {
			return forEachMount(args, func(client *control.Client, r control.PathsRequest) error { return client.Invalidate(c.Context(), r) })
		},
	}
}

func parseShard(text string) (shard, shards uint32, err error) {
	first, second, _ := strings.Cut(text, "/")
	i, badI := strconv.ParseUint(strings.TrimSpace(first), 10, 32)
	n, badN := strconv.ParseUint(strings.TrimSpace(second), 10, 32)
	if badI != nil || badN != nil || i >= n {
		return 0, 0, fmt.Errorf("--shard cannot be %q; write I/N with I from 0 to N-1, such as 0/8", text)
	}
	return uint32(i), uint32(n), nil
}

func readList(name string) ([]string, error) {
	if name == "-" {
		return pathlist.Read(name, os.Stdin)
	}
	file, err := os.Open(name)
	if err != nil {
		return nil, fmt.Errorf("cannot read the list of paths: %w", err)
	}
	defer file.Close()
	return pathlist.Read(name, file)
}

func warm(c *cobra.Command, client *control.Client, request control.WarmRequest) error {
	out, start := c.OutOrStdout(), time.Now()
	display := newProgressDisplay(os.Stdout)
	var last control.Progress
	err := client.Warm(c.Context(), request, func(p control.Progress) {
		last = p
		if p.Warning != "" {
			display.clear()
			warn(c, p.Warning)
		}
		display.show(p)
	})
	display.clear()
	took := time.Since(start)
	switch {
	case errors.Is(err, context.Canceled):
		fmt.Fprintf(out, "stopped; %s (%s) stay cached\n", files(last.LoadedFiles), size(last.LoadedBytes))
	case err != nil && last.LoadedFiles == 0:
	case request.Pin:
		fmt.Fprintf(out, "pinned %s (%s) in %.1f s\n", files(last.LoadedFiles), size(last.LoadedBytes), took.Seconds())
	case request.MetadataOnly:
		fmt.Fprintf(out, "listed %s (%s) in %.1f s\n", files(last.Files), size(last.Bytes), took.Seconds())
	default:
		fmt.Fprintf(out, "warmed %s (%s) in %.1f s\n", files(last.LoadedFiles), size(last.LoadedBytes), took.Seconds())
	}
	return err
}
