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
	server *gcssim.Server
	config *config.Config
}

// Run leaves nothing behind, apart from a Dir that it had to make.
func Run(ctx context.Context, opts Options) error {
	scratch, err := makeScratch()
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	d := &demo{Options: opts, config: config.Default()}
	if d.Dir == "" {
		d.Dir = filepath.Join(scratch, "mount")
	}
	_ = os.Mkdir(d.Dir, 0o755) // the mount explains whatever is wrong with it
	if d.server, err = gcssim.Start(); err != nil {
		return err
	}
	defer d.server.Close()
	loads := fill(d.server.Bucket(bucketName))
	d.server.SetShape(gcssim.Regional)
	d.config.Auth.Anonymous, d.config.Connection.Endpoint = true, d.server.Endpoint
	d.config.FileCache.Dir, d.config.Write.TempDir, d.config.Mount.ReadOnly = scratch, scratch, true
	d.config.Mount.ListCacheTTL = time.Minute

	err = d.mounted(ctx, func(*mount.Mount) error {
		fmt.Fprintf(d.Out, "A simulated bucket (%v a request, %s/s a stream), mounted read-only with a file cache.\n\n",
			gcssim.Regional.Latency, humanize.IBytes(uint64(gcssim.Regional.StreamRate)))
		fmt.Fprintf(d.Out, rowFormat, "Read", "Pass", "Time", "Requests", "Downloaded")
		return d.measure(ctx, loads, "cold", "warm")
	})
	if err == nil {
		err = d.mounted(ctx, func(*mount.Mount) error { return d.measure(ctx, loads, "after a remount") })
	}
	if err != nil || opts.Dir == "" {
		return err
	}
	d.config.Mount.ReadOnly = false
	return d.mounted(ctx, func(m *mount.Mount) error {
		fmt.Fprintf(d.Out, "\nThe bucket is mounted on %[1]s, writable, until Ctrl-C. In another terminal, try:\n\n"+
			"  cistern status %[1]s\n  cistern warm %[1]s/%[2]s\n  time cat %[1]s/%[2]s/* | wc -c\n", d.Dir, unreadDir)
		select {
		case <-ctx.Done():
		case <-m.Unmounted():
		}
		return nil
	})
}

func makeScratch() (string, error) {
	scratch, err := os.MkdirTemp("", "cistern-demo-")
	if err != nil {
		return "", fmt.Errorf("%w; set TMPDIR to a directory that this user may write to", err)
	}
	return scratch, nil
}

func logFrom(least slog.Level) *slog.Logger {
	return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: least}))
}

func (d *demo) mounted(ctx context.Context, use func(*mount.Mount) error) error {
	m, err := mount.Start(ctx, mount.Options{Bucket: bucketName, MountPoint: d.Dir, Config: d.config, Version: d.Version, Log: logFrom(slog.LevelWarn)})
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
