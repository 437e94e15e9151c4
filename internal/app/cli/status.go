package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

const clearScreen = "\x1b[H\x1b[2J"

var errSeveralMounts = errors.New("there are several mounts; name the one to watch")

func statusCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "status [flags] [PATH]",
		Short: "Show how much is cached, and how well the caches work",
		Long: "List the tree at PATH and show how much of it is cached.\n" +
			"Without PATH, show every mount and count only the files that it has looked up or listed.",
		Args: operands(0, 1),
	}
	asJSON := c.Flags().Bool("json", false, "print JSON, one line for each report")
	watch := c.Flags().BoolP("watch", "w", false, "report every second until Ctrl-C")
	c.RunE = func(c *cobra.Command, args []string) error {
		targets, err := locateAll(args)
		if err != nil {
			return err
		}
		if *watch && len(targets) > 1 {
			return errSeveralMounts
		}
		out, before := c.OutOrStdout(), ""
		show := func(s control.Status) {
			if *asJSON {
				_ = printJSON(c, s)
				return
			}
			if *watch && onTerminal() {
				before = clearScreen
			}
			_, _ = io.WriteString(out, before+describeStatus(&s))
			before = "\n"
		}
		for _, t := range targets {
			request := control.StatusRequest{Path: cmp.Or(t.paths...), List: len(args) > 0, Watch: *watch}
			err = cmp.Or(err, t.client().Status(c.Context(), request, show))
		}
		if *watch && errors.Is(err, context.Canceled) {
			return nil
		}
		return err
	}
	return c
}

func describeStatus(s *control.Status) string {
	var b strings.Builder
	row := func(label, text string) { fmt.Fprintf(&b, "%-12s %s\n", label, logging.Printable(text)) }
	hitRate := func(hits, misses int64, what string) string {
		return fmt.Sprintf("%s of %s %s hit", percent(hits, hits+misses), number(hits+misses), what)
	}
	url, mode, unlisted := bucket.PathURL(cmp.Or(s.Bucket, "*")), "writable", ""
	if s.ReadOnly {
		mode = "read-only"
	}
	if !s.Complete {
		unlisted = "; not listed, so there may be more"
	}
	row("Mount", fmt.Sprintf("%s on %s, %s, process %d", url, s.MountPoint, mode, s.PID))
	if parent := s.Supervisor; parent != nil {
		row("Supervisor", fmt.Sprintf("process %d; %s", parent.PID, counted(int64(parent.Restarts), "restart", "restarts")))
	}
	if snapshot := s.Snapshot; snapshot != nil && snapshot.Offline {
		row("Snapshot", fmt.Sprintf("%s of %s, from %s; offline", snapshot.ID, snapshot.Created, snapshot.File))
	} else if snapshot != nil {
		row("Snapshot", fmt.Sprintf("%s of %s, from %s", snapshot.ID, snapshot.Created, snapshot.File))
	}
	row("Tree", fmt.Sprintf("%s has %s, %s%s", s.Path, files(s.Files), size(s.Bytes), unlisted))
	row("Cached", fmt.Sprintf("%s (%s)", size(s.CachedBytes), percent(s.CachedBytes, s.Bytes)))
	if f := &s.FileCache; f.Dir != "" {
		row("File cache", fmt.Sprintf("%s of %s in %s", size(f.UsedBytes), size(f.LimitBytes), f.Dir))
		row("", fmt.Sprintf("%s; %s evicted (%s)", hitRate(f.Hits, f.Misses, "reads"), counted(f.Evictions, "entry", "entries"), size(f.EvictedBytes)))
	}
	if f := &s.FileCache; f.PinnedFiles > 0 {
		row("Pinned", fmt.Sprintf("%s (%s), for all mounts of the cache", files(f.PinnedFiles), size(f.PinnedBytes)))
	}
	if f := s.Fleet; f != nil {
		row("Fleet cache", fmt.Sprintf("%d of %d nodes up; %s; %s read, and %s from the bucket instead",
			int64(len(f.Nodes))-f.NodesOut(), len(f.Nodes), hitRate(f.Hits, f.Misses, "slices"), size(f.Bytes), size(f.BypassedBytes)))
		for _, n := range f.Nodes {
			if !n.Up {
				row("", n.URL+" is left out: "+n.Error)
			}
		}
	}
	if n := s.Notifications; n != nil && n.Live {
		row("Changes", fmt.Sprintf("notifications are live; %s, %s malformed", counted(n.Messages, "message", "messages"), number(n.Malformed)))
	} else if n != nil {
		row("Changes", fmt.Sprintf("notifications are lost, so the TTL is at most %.0f s until they are back: %s", n.FallbackTTLSeconds, n.Error))
	}
	m := &s.Metadata
	row("Metadata", fmt.Sprintf("%s; %s; %s evicted", size(m.UsedBytes), hitRate(m.Hits, m.Misses, "lookups"), number(m.Evictions)))
	row("Requests", fmt.Sprintf("%s sent, %s avoided, not counting the kernel's own hits", number(s.Requests), number(s.RequestsSaved)))
	row("", describeBilling(&s.Billing))
	row("Waiting", fmt.Sprintf("%.1f s of %.0f; cistern top shows on what", s.Waits.Seconds, s.UptimeSeconds))
	row("Downloaded", fmt.Sprintf("%s; %s read ahead, %s of that used", size(s.DownloadedBytes), size(s.PrefetchedBytes), percent(s.PrefetchUsedBytes, s.PrefetchedBytes)))
	if s.UncommittedFiles > 0 {
		row("Uncommitted", files(int64(s.UncommittedFiles)))
	}
	if s.WriteBack != nil {
		for _, line := range describeWriteBack(s.WriteBack) {
			row("Write-back", line)
		}
	}
	row("Kernel path", s.ReadPath+": "+s.ReadPathReason)
	for _, advice := range s.Advice {
		row("Advice", advice)
	}
	return b.String()
}
