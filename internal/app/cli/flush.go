package cli

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/fs/writeback"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

func flushCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "flush [flags] [PATH...]",
		Short: "Wait until the bucket has the changes of a write-back mount",
		Long: "Send the changes that wait at each PATH and under it, or in every mount, and name those that cannot be stored.\n" +
			"Changes that have failed are tried again first. Files that are still open are stored as of their last close or fsync.",
	}
	held := takeHeldFlag(c)
	c.RunE = func(c *cobra.Command, paths []string) error {
		choice, err := held()
		if err != nil {
			return err
		}
		targets, err := locateAll(paths)
		if err != nil {
			return err
		}
		for _, t := range targets {
			err = cmp.Or(flush(c, t.client(), control.FlushRequest{Paths: t.paths, Held: string(choice)}), err)
		}
		return err
	}
	return c
}

func takeHeldFlag(c *cobra.Command) func() (writeback.Held, error) {
	given := c.Flags().String("held", "", "give up the changes that have failed; `CHOICE` is send or rescue, for those that wait behind them")
	return func() (writeback.Held, error) {
		choice := writeback.Held(strings.ToLower(strings.TrimSpace(*given)))
		if choice != writeback.KeepHeld && choice != writeback.SendHeld && choice != writeback.RescueHeld {
			return "", fmt.Errorf("--held cannot be %q; use send or rescue", *given)
		}
		return choice, nil
	}
}

func flush(c *cobra.Command, client *control.Client, r control.FlushRequest) error {
	var last control.FlushProgress
	out, shown, erase := c.OutOrStdout(), time.Now(), ""
	err := client.Flush(c.Context(), r, func(p control.FlushProgress) {
		last = p
		switch text := describeWaiting(p.Changes, p.Bytes); {
		case p.Changes == 0:
		case onTerminal():
			erase = "\r\x1b[K"
			fmt.Fprint(out, erase+text)
		case time.Since(shown) >= lineInterval:
			shown = time.Now()
			fmt.Fprintln(out, text)
		}
	})
	fmt.Fprint(out, erase)
	return cmp.Or(err, reportFailures(c, last.Failures, last.Held))
}

func changes(count int) string { return counted(int64(count), "change", "changes") }

func describeWaiting(count int, bytes int64) string {
	return fmt.Sprintf("%s (%s) to send", changes(count), size(bytes))
}

func describeFailure(f control.WriteFailure) string {
	text := fmt.Sprintf("%s was not stored (%s): %s", f.Object, f.Change, f.Reason)
	if f.Kept != "" {
		text += "; its content is kept in " + f.Kept
	}
	return text
}

// reportFailures returns nil if there are none.
func reportFailures(c *cobra.Command, failures []control.WriteFailure, held int) error {
	for _, f := range failures {
		c.PrintErrln("cistern:", logging.Printable(describeFailure(f)))
	}
	switch {
	case held > 0:
		return fmt.Errorf("%s held back; remove the cause and run this again, or add --held=send or --held=rescue", counted(int64(held), "later change is", "later changes are"))
	case len(failures) > 0:
		return exitStatus(1)
	}
	return nil
}

// describeWriteBack returns the lines that status and top show.
func describeWriteBack(w *control.WriteBackStatus) []string {
	if w.Changes == 0 && len(w.Failures) == 0 {
		return []string{"nothing waits; " + changes(int(w.Stored)) + " stored"}
	}
	lines := []string{fmt.Sprintf("%s, the oldest for %.0f s; %s stored", describeWaiting(w.Changes, w.Bytes), w.OldestSeconds, number(w.Stored))}
	const mostFailures = 5
	for _, f := range w.Failures[:min(len(w.Failures), mostFailures)] {
		lines = append(lines, describeFailure(f))
	}
	if len(w.Failures) > 0 {
		lines = append(lines, fmt.Sprintf("%s failed, and %s held back; see cistern flush", changes(len(w.Failures)), number(int64(w.Held))))
	}
	return lines
}
