package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/data/fleet"
	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
)

func fleetCommand() *cobra.Command {
	c := parentCommand("fleet config|status", "Set up and watch a cache that machines share", "")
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
				_ = printJSON(c, r)
			}
		} else {
			_ = printReports(c, reports)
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
		mounts, _ = everyMount(table)
	}
	for _, t := range mounts {
		err = t.client().Status(c.Context(), control.StatusRequest{Brief: true}, func(s control.Status) {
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

func printReports(c *cobra.Command, reports []fleet.Report) error {
	rows := [][]string{{"Node", "Hits", "Misses", "Hit rate", "Connections", "Access checks", "Health"}}
	for _, r := range reports {
		if !r.Up {
			rows = append(rows, []string{r.URL, "-", "-", "-", "-", "-", "down: " + r.Error})
			continue
		}
		checks := "off"
		if r.AccessChecks {
			checks = "on"
		}
		health := fmt.Sprintf("up, %.1f ms", r.LatencySeconds*1000)
		rows = append(rows, []string{r.URL, number(r.Hits), number(r.Misses), percent(r.Hits, r.Hits+r.Misses), number(r.Connections), checks, health})
	}
	return printTable(c, rows)
}
