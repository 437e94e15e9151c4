package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/cistern-fs/cistern/internal/control"
)

func warmCommand() *cobra.Command {
	c := &cobra.Command{
		Use:     "warm [flags] PATH...",
		Short:   "Load files and trees into the cache",
		Example: "  cistern warm /data/train\n  cistern warm --from-file manifest.txt --shard 0/8",
		Args:    operands(0, math.MaxInt),
	}
	var request control.WarmRequest
	c.Flags().BoolVar(&request.MetadataOnly, "metadata-only", false, "list, and download nothing")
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
		targets, err := locateAll(paths)
		for i := 0; i < len(targets) && err == nil; i++ {
			request.Paths = targets[i].paths
			err = warm(c, control.NewClient(targets[i].mount), request)
		}
		return err
	}
	return c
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

// readList keeps the spaces in a line, since a name may begin or end with one.
func readList(name string) (paths []string, err error) {
	file := os.Stdin
	if name != "-" {
		if file, err = os.Open(name); err != nil {
			return nil, fmt.Errorf("cannot read the list of paths: %w", err)
		}
		defer file.Close()
	}
	lines := bufio.NewScanner(transform.NewReader(file, unicode.BOMOverride(transform.Nop)))
	count, total := 0, 0
	for ; lines.Scan(); count++ {
		if total += len(lines.Bytes()) + 1; total > control.MaxRequestBytes {
			return nil, fmt.Errorf("the list %s is larger than %d MiB; name directories, or split it", name, control.MaxRequestBytes>>20)
		}
		if path := lines.Text(); strings.TrimSpace(path) != "" {
			paths = append(paths, path)
		}
	}
	if err := lines.Err(); errors.Is(err, bufio.ErrTooLong) {
		return nil, fmt.Errorf("%s: line %d is longer than any path; put one path on each line", name, count+1)
	} else if err != nil {
		return nil, fmt.Errorf("cannot read the list of paths: %w", err)
	}
	if len(paths) == 0 {
		return nil, fmt.Errorf("the list %s names no path", name)
	}
	return paths, nil
}

func warm(c *cobra.Command, client *control.Client, request control.WarmRequest) error {
	out, start := c.OutOrStdout(), time.Now()
	var display progressDisplay = &progressLines{out: out, shown: start}
	if onTerminal() {
		display = &progressBar{out: out}
	}
	var last control.Progress
	err := client.Warm(c.Context(), request, func(p control.Progress) {
		if last = p; p.Warning != "" {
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
	case request.MetadataOnly:
		fmt.Fprintf(out, "listed %s (%s) in %.1f s\n", files(last.Files), size(last.Bytes), took.Seconds())
	default:
		fmt.Fprintf(out, "warmed %s (%s) in %.1f s\n", files(last.LoadedFiles), size(last.LoadedBytes), took.Seconds())
	}
	return err
}
