// Package demo shows a mount at work, on a bucket that a server in this process simulates.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/mount"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

const (
	bucketName = "demo"
	rowFormat  = "%-22s %-16s %10s %10s %12s\n"
)

// Options configures a demo.
type Options struct {
	Dir     string // where to stay mounted; "" ends after the measurements
	Version string
	Out     io.Writer
}

type demo struct {
	Options
	server  *gcssim.Server
	scratch string
}

// start returns a demo that the caller closes.
func start(opts Options) (*demo, error) {
	scratch, err := os.MkdirTemp("", "cistern-demo-")
	if err != nil {
		return nil, fmt.Errorf("%w; set TMPDIR to a directory that this user may write to", err)
	}
	server, err := gcssim.Start()
	if err != nil {
		return nil, errors.Join(err, os.Remove(scratch))
	}
	return &demo{Options: opts, server: server, scratch: scratch}, nil
}

func (d *demo) close() {
	d.server.Close()
	_ = os.RemoveAll(d.scratch)
}

// mount makes dir if it is missing, and logs from the level least on.
func (d *demo) mount(ctx context.Context, dir string, cfg *config.Config, least slog.Level) (*mount.Mount, error) {
	_ = os.Mkdir(dir, 0o755) // the mount explains whatever is wrong with it
	cfg.Auth.Anonymous, cfg.Connection.Endpoint = true, d.server.Endpoint
	log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: least}))
	return mount.Start(ctx, mount.Options{Bucket: bucketName, MountPoint: dir, Config: cfg, Version: d.Version, Log: log})
}

// Run leaves nothing behind, apart from a Dir that it had to make.
func Run(ctx context.Context, opts Options) error {
	d, err := start(opts)
	if err != nil {
		return err
	}
	defer d.close()
	if d.Dir == "" {
		d.Dir = filepath.Join(d.scratch, "mount")
	}
	loads := fill(d.server.Bucket(bucketName))
	d.server.SetShape(gcssim.Regional)
	cfg := config.Default()
	cfg.FileCache.Dir, cfg.Write.TempDir, cfg.Mount.ReadOnly, cfg.Mount.ListCacheTTL = d.scratch, d.scratch, true, time.Minute

	err = d.mounted(ctx, cfg, func(*mount.Mount) error {
		fmt.Fprintf(d.Out, "A simulated bucket (%v a request, %s/s a stream), mounted read-only with a file cache.\n\n",
			gcssim.Regional.Latency, humanize.IBytes(uint64(gcssim.Regional.StreamRate)))
		fmt.Fprintf(d.Out, rowFormat, "Read", "Pass", "Time", "Requests", "Downloaded")
		return d.measure(ctx, loads, "cold", "warm")
	})
	if err == nil {
		err = d.mounted(ctx, cfg, func(*mount.Mount) error { return d.measure(ctx, loads, "after a remount") })
	}
	if err != nil || opts.Dir == "" {
		return err
	}
	cfg.Mount.ReadOnly = false
	return d.mounted(ctx, cfg, func(m *mount.Mount) error {
		fmt.Fprintf(d.Out, "\nThe bucket is mounted on %[1]s, writable, until Ctrl-C. In another terminal, try:\n\n"+
			"  cistern status %[1]s\n  cistern warm %[1]s/%[2]s\n  time cat %[1]s/%[2]s/* | wc -c\n", d.Dir, unreadDir)
		select {
		case <-ctx.Done():
		case <-m.Unmounted():
		}
		return nil
	})
}

func (d *demo) mounted(ctx context.Context, cfg *config.Config, use func(*mount.Mount) error) error {
	m, err := d.mount(ctx, d.Dir, cfg, slog.LevelWarn)
	if err != nil {
		return err
	}
	return errors.Join(use(m), m.Close(context.WithoutCancel(ctx)))
}

func (d *demo) measure(ctx context.Context, loads []load, passes ...string) error {
	for _, pass := range passes {
		for _, l := range loads {
			d.server.Take()
			start := time.Now()
			if err := l.run(ctx, d.Dir); err != nil {
				return err
			}
			took, traffic := time.Since(start), d.server.Settle()
			fmt.Fprintf(d.Out, rowFormat, l.title, pass, fmt.Sprintf("%.3f s", took.Seconds()),
				humanize.Comma(int64(traffic.Requests())), humanize.IBytes(uint64(traffic.Downloaded)))
		}
	}
	return nil
}
