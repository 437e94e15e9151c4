package demo

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/data/fleet"
	"github.com/cistern-fs/cistern/internal/sim/fleetsim"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

const (
	fleetMounts, fleetNodes = 8, 3
	fleetModelBytes         = 64 << 20
	fleetBucketRate         = 64 << 20
	fleetRowFormat          = "%-32s %8s %20s\n"
)

// RunFleet loads one model on many mounts, which stand for machines, without a fleet cache and with one.
func RunFleet(ctx context.Context, opts Options) error {
	d, err := start(opts)
	if err != nil {
		return err
	}
	defer d.close()
	model := load{dir: "model", bucket: d.server.Bucket(bucketName)}
	model.bucket.PutSynthetic("model/weights.bin", fleetModelBytes)
	shape := gcssim.Regional
	shape.TotalRate = fleetBucketRate
	d.server.SetShape(shape)

	var nodes []*fleetsim.Node
	var urls []string
	nodeConfig := fleet.NodeConfig{MaxSizeMB: 256, Buckets: []string{bucketName}, Endpoint: d.server.Endpoint, AccessChecks: true}
	for i := range fleetNodes {
		node, err := fleetsim.StartConfigured(filepath.Join(d.scratch, fmt.Sprint("node", i)), nodeConfig)
		if err != nil {
			return err
		}
		defer node.Kill()
		nodes, urls = append(nodes, node), append(urls, "http://"+node.Address)
	}
	fmt.Fprintf(d.Out, "%d mounts load one model of %s at once, from a simulated bucket that sends %s/s in all.\n\n",
		fleetMounts, humanize.IBytes(fleetModelBytes), humanize.IBytes(fleetBucketRate))
	fmt.Fprintf(d.Out, fleetRowFormat, "Through", "Time", "Sent by the bucket")
	for _, pass := range []struct {
		title  string
		urls   []string
		before func()
	}{
		{"no fleet cache", nil, func() {}},
		{fmt.Sprint(fleetNodes, " nginx nodes, cold"), urls, func() {}},
		{"the same nodes, on new mounts", urls, func() {}},
		{"the same, with one node killed", urls, nodes[0].Kill},
	} {
		pass.before()
		took, err := d.loadOnAll(ctx, model, pass.urls)
		if err != nil {
			return err
		}
		fmt.Fprintf(d.Out, fleetRowFormat, pass.title, fmt.Sprintf("%.1f s", took.Seconds()), humanize.IBytes(uint64(d.server.Settle().Downloaded)))
	}
	return nil
}

func (d *demo) loadOnAll(ctx context.Context, model load, urls []string) (took time.Duration, err error) {
	var dirs []string
	for i := range fleetMounts {
		dir := filepath.Join(d.scratch, fmt.Sprint("mount", i))
		cfg := config.Default()
		cfg.Mount.ReadOnly, cfg.Fleet.URLs = true, urls
		m, startErr := d.mount(ctx, dir, cfg, slog.LevelError)
		if startErr != nil {
			return 0, startErr
		}
		defer func() { err = errors.Join(err, m.Close(context.WithoutCancel(ctx))) }()
		dirs = append(dirs, dir)
	}
	start := time.Now()
	var loading errgroup.Group
	for _, dir := range dirs {
		loading.Go(func() error { return model.run(ctx, dir) })
	}
	err = loading.Wait()
	return time.Since(start), err
}
