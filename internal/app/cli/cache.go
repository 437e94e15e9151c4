package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

func cacheCommand() *cobra.Command {
	c := parentCommand("cache usage|verify|clear DIR", "Measure, verify or clear a cache directory",
		"Act on this user's entries in a --cache-dir. Mounts may be using it.")
	asJSON := c.PersistentFlags().Bool("json", false, "print JSON")
	add := func(name, short string, act func(context.Context, string) (diskcache.Report, error), describe func(diskcache.Report) string) {
		c.AddCommand(&cobra.Command{
			Use: name + " [flags] DIR", Short: short, Args: operands(1, 1),
			RunE: func(c *cobra.Command, args []string) error {
				report, err := act(c.Context(), args[0])
				if err != nil {
					return err
				}
				if *asJSON {
					return printJSON(c, report)
				}
				return say(c, describe(report))
			},
		})
	}
	add("usage", "Show how much is cached", diskcache.Usage, func(r diskcache.Report) string {
		text := fmt.Sprintf("%s in %s, %s partial", size(r.Bytes), counted(r.Entries, "entry", "entries"), number(r.Partial))
		if r.PinnedFiles > 0 {
			text += fmt.Sprintf("; %s pinned (%s)", files(r.PinnedFiles), size(r.PinnedBytes))
		}
		return text
	})
	add("verify", "Check every entry against its checksum, and remove the damaged ones", diskcache.Verify, func(r diskcache.Report) string {
		return fmt.Sprintf("checked %s: %s damaged, %s removed", counted(r.Entries, "entry", "entries"), number(r.Damaged), number(r.Removed))
	})
	add("clear", "Remove every entry and pin, and no other file", diskcache.Clear, func(r diskcache.Report) string {
		return fmt.Sprintf("removed %s of %s", number(r.Removed), counted(r.Entries, "entry", "entries"))
	})
	return c
}
