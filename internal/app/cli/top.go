package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

func topCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "top [flags] [MOUNTPOINT]",
		Short: "Show what callers are waiting for, and what the requests cost",
		Long:  "Show each second what a mount's callers wait for, until Ctrl-C. status --json has the same figures.",
		Args:  operands(0, 1),
	}
	frames := c.Flags().UintP("count", "n", 0, "stop after `N` views")
	c.RunE = func(c *cobra.Command, args []string) error {
		targets, err := locateAll(args)
		if err != nil {
			return err
		}
		if len(targets) > 1 {
			return errSeveralMounts
		}
		ctx, stop := context.WithCancel(c.Context())
		defer stop()
		var before control.Status
		var shown uint
		err = targets[0].client().Status(ctx, control.StatusRequest{Watch: true, Brief: true}, func(now control.Status) {
			separator := "\n"
			if onTerminal() {
				separator = clearScreen
			}
			_, _ = io.WriteString(c.OutOrStdout(), separator+describeWaits(&before, &now))
			before, shown = now, shown+1
			if shown == *frames {
				stop()
			}
		})
		if ctx.Err() != nil {
			return nil
		}
		return err
	}
	return c
}

// describeWaits shows the time between two reports beside the time since the mount's start.
func describeWaits(before, now *control.Status) string {
	var b strings.Builder
	line := func(format string, values ...any) {
		b.WriteString(logging.Printable(fmt.Sprintf(format, values...)) + "\n")
	}
	span := now.UptimeSeconds - before.UptimeSeconds
	share := func(label string, earlier, total float64) {
		line("%-16s %7.0f%% %11.0f%%", label, min(100*(total-earlier)/span, 100), 100*total/now.UptimeSeconds)
	}
	old, w := &before.Waits, &now.Waits
	line("%s on %s", bucket.PathURL(cmp.Or(now.Bucket, "*")), now.MountPoint)
	line("")
	line("%-16s %8s %12s", "WAITING ON", "NOW", "SINCE START")
	share("anything", old.Seconds, w.Seconds)
	share("the bucket", old.BucketSeconds, w.BucketSeconds)
	share("the cache disk", old.CacheDiskSeconds, w.CacheDiskSeconds)
	share("uploads", old.UploadSeconds, w.UploadSeconds)
	line("")
	line("%-12s %s/s; %s in all", "Downloads", size(int64(float64(now.DownloadedBytes-before.DownloadedBytes)/span)), size(now.DownloadedBytes))
	line("%-12s %s, of which %s has not been used", "Read ahead", size(now.PrefetchedBytes), size(now.PrefetchUnusedBytes))
	line("%-12s %s", "Requests", describeBilling(&now.Billing))
	if now.WriteBack != nil {
		for _, text := range describeWriteBack(now.WriteBack) {
			line("%-12s %s", "Write-back", text)
		}
	}
	line("")
	line("%10s %8s  %s", "WAITED", "PID", "PROCESS, IN THE LAST MINUTE")
	for _, p := range w.Processes {
		line("%8.2f s %8d  %s", p.Seconds, p.PID, cmp.Or(p.Command, "(cannot be seen)"))
	}
	line("")
	line("%10s  %s", "WAITED", "DIRECTORY, IN THE LAST MINUTE")
	for _, d := range w.Directories {
		line("%8.2f s  %s", d.Seconds, d.URL)
	}
	return b.String()
}

func describeBilling(b *control.BillingStatus) string {
	return fmt.Sprintf("%s of class A, %s of class B and %s free, which cost %.4f", number(b.ClassA), number(b.ClassB), number(b.Free), b.Cost)
}
