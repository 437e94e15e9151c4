package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/data/fleet"
	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

func fleetCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "fleet config|status",
		Short: "Set up and watch a cache that machines share",
		RunE:  func(c *cobra.Command, _ []string) error { return usageError(c) },

		DisableFlagsInUseLine: true,
	}
	c.AddCommand(fleetConfigCommand(), fleetStatusCommand())
	return c
}

func fleetStatusCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "status [flags] [URL...|MOUNT]",
		Short: "Show the health and the hits of each node",
		Long:  "Ask the nodes that are named, or else those of this machine's mounts. The exit status is 1 if any is down.",
		Args:  operands(0, math.MaxInt),
	}
	asJSON := c.Flags().Bool("json", false, "print JSON, one line for each node")
	load := takeMountFlags(c, "fleet-cache", "fleet-cache-ca-file", "config-file")
	c.RunE = func(c *cobra.Command, args []string) error {
		fleets, err := fleetsToAsk(c, args, load)
		if err != nil {
			return err
		}
		reports, err := survey(c.Context(), fleets)
		if err != nil {
			return err
		}
		if *asJSON {
			for _, r := range reports {
				_ = logging.NewJSONEncoder(c.OutOrStdout()).Encode(r)
			}
		} else {
			printReports(c, reports)
		}
		if slices.ContainsFunc(reports, func(r fleet.Report) bool { return !r.Up }) {
			return exitStatus(1)
		}
		return nil
	}
	return c
}

func fleetsToAsk(c *cobra.Command, args []string, load func() (*config.Config, error)) (fleets []config.Fleet, err error) {
	table, err := mounttable.Read()
	if err != nil {
		return nil, err
	}
	var mounts []target
	for _, arg := range args {
		place, err := locate(table, arg)
		if err == nil {
			mounts = append(mounts, target{mount: place.Mount})
			continue
		}
		_ = c.Flags().Set("fleet-cache", arg) // load checks it
	}
	cfg, err := load()
	if err != nil {
		return nil, err
	}
	if len(cfg.Fleet.URLs) > 0 {
		fleets = append(fleets, cfg.Fleet)
	} else if len(mounts) == 0 {
		mounts, _ = everyMount()
	}
	for _, t := range mounts {
		err = control.NewClient(t.mount).Status(c.Context(), control.StatusRequest{Brief: true}, func(s control.Status) {
			if s.Fleet != nil {
				fleets = append(fleets, config.Fleet{URLs: s.Fleet.URLs, CAFile: s.Fleet.CAFile})
			}
		})
		if err != nil && len(args) > 0 {
			return nil, err
		}
	}
	if len(fleets) == 0 {
		return nil, errors.New("found no mount with --fleet-cache; name the nodes, as in cistern fleet status https://cache-1:8443")
	}
	return fleets, nil
}

func survey(ctx context.Context, fleets []config.Fleet) (reports []fleet.Report, err error) {
	for _, named := range fleets {
		f, err := fleet.New(ctx, fleet.Options{URLs: named.URLs, CAFile: named.CAFile, DNSServer: named.DNSServer, Log: slog.New(slog.DiscardHandler)})
		if err != nil {
			return nil, err
		}
		for _, r := range f.Survey(ctx) {
			if !slices.ContainsFunc(reports, func(seen fleet.Report) bool { return seen.URL == r.URL }) {
				reports = append(reports, r)
			}
		}
		f.Close()
	}
	return reports, nil
}

func printReports(c *cobra.Command, reports []fleet.Report) {
	table := tabwriter.NewWriter(c.OutOrStdout(), 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "Node\tHits\tMisses\tHit rate\tConnections\tAccess checks\tHealth")
	for _, r := range reports {
		if !r.Up {
			fmt.Fprintf(table, "%s\t-\t-\t-\t-\t-\tdown: %s\n", logging.Printable(r.URL), logging.Printable(r.Error))
			continue
		}
		checks := "off"
		if r.AccessChecks {
			checks = "on"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\tup, %.1f ms\n",
			logging.Printable(r.URL), number(r.Hits), number(r.Misses), percent(r.Hits, r.Hits+r.Misses), number(r.Connections), checks, r.LatencySeconds*1000)
	}
	_ = table.Flush()
}
