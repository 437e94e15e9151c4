package cli

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"log/syslog"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/mount"
	"github.com/cistern-fs/cistern/internal/app/version"
	"github.com/cistern-fs/cistern/internal/kernel/supervisor"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

func mountCommand(argv []string, hooks mount.Hooks) *cobra.Command {
	flags := config.NewFlags()
	c := &cobra.Command{
		Use:   "mount [flags] [BUCKET] MOUNTPOINT",
		Short: "Mount a bucket; the word is needed only for a bucket named like a command",
		Long: "Mount a Cloud Storage bucket or, without BUCKET, every bucket under its own name. For S3, write s3://BUCKET[/PREFIX].\n" +
			"gcsfuse's flags and config files work too. All options: man cistern, or docs/configuration.md.",
		Args: operands(1, 2),
	}
	c.Flags().AddFlagSet(flags.Set())
	c.RunE = func(c *cobra.Command, args []string) (err error) {
		opts := mount.Options{MountPoint: args[len(args)-1], Version: version.String(), Type: mountSubtype(argv[0]), Hooks: hooks}
		var source config.Source
		if len(args) == 2 {
			if source, err = config.ParseSource(args[0]); err != nil {
				return err
			}
		}
		opts.Bucket = source.Bucket
		if supervisor.IsServer() {
			return serveSupervised(c.Context(), source, opts)
		}
		settings, err := flags.Settings()
		if err != nil {
			return err
		}
		var warnings []string
		opts.Config, warnings, err = settings.Load(source)
		if err != nil {
			return err
		}
		if !inBackground() { // the parent has looked already
			exists, err := mount.Exists(c.Context(), opts)
			if err != nil {
				return err
			}
			if exists {
				return say(c, opts.MountPoint+" is already mounted in this way")
			}
		}
		switch {
		case !opts.Config.Foreground && !inBackground():
		case opts.Config.Supervise:
			return supervise(c.Context(), argv, settings, opts)
		default:
			return serve(c.Context(), opts, warnings)
		}
		if file := c.Flag("config-file").Value.String(); readableOnlyHere(file) {
			return fmt.Errorf("a pipe or a descriptor can be the config file only with --foreground; copy %s to a file", file)
		}
		return startInBackground(c.Context(), argv)
	}
	return c
}

// mountSubtype follows the name that the program was run under, since other programs look for fuse.gcsfuse.
func mountSubtype(program string) string {
	name := filepath.Base(program)
	if name == "gcsfuse" || strings.HasSuffix(name, ".gcsfuse") {
		return "gcsfuse"
	}
	return "cistern"
}

// readableOnlyHere reports whether a background process would find something else at path.
func readableOnlyHere(path string) bool {
	info, err := os.Stat(path)
	return err == nil && (info.Mode()&os.ModeNamedPipe != 0 || path == "/dev/stdin" || strings.HasPrefix(path, "/dev/fd/") || strings.HasPrefix(path, "/proc/self/"))
}

// serve runs a mount until it is unmounted or ctx ends.
func serve(ctx context.Context, opts mount.Options, warnings []string) error {
	signal.Ignore(syscall.SIGPIPE) // a log reader that leaves must not take the mount with it
	tuneCollector()
	log, logFile, err := logging.New(opts.Config.Log, logDestination())
	if err != nil {
		return err
	}
	defer logFile.Close()
	if id := opts.Config.MountID; id != "" {
		log = log.With("mount-id", id)
	}
	opts.Log, opts.ShowWarning = log, warningDisplay(opts.Config.Log)
	for _, text := range warnings {
		log.Warn(text)
		opts.ShowWarning(text)
	}
	m, err := mount.Start(ctx, opts)
	if err != nil {
		return err
	}
	_ = os.Chdir("/") // so as to keep no other file system busy
	announceMounted(opts.Config)
	if opts.Supervisor != nil {
		context.AfterFunc(opts.Supervisor.Gone, func() { log.Warn("the supervisor has died, so the mount will end with this server") })
	}

	select {
	case <-m.Unmounted():
	case <-ctx.Done():
		log.Info("stopping", "cause", context.Cause(ctx))
	}
	if opts.Supervisor != nil { // only it counts signals, since a terminal sends each to both processes
		return m.Close(opts.Supervisor.Hurry)
	}
	_, _ = daemon.SdNotify(false, daemon.SdNotifyStopping)
	hurry, stop := untilNextSignal(ctx)
	defer stop()
	return m.Close(hurry)
}

// warningDisplay prints warnings on standard error, unless the log puts them on standard output.
// A process in the background has its parent's standard error until it has mounted.
func warningDisplay(log logging.Options) func(text string) {
	if !inBackground() && log.File == "" && log.Level <= slog.LevelWarn {
		return func(string) {}
	}
	return func(text string) { printWarning(os.Stderr, text) }
}

// announceMounted tells whoever has started this process.
func announceMounted(cfg *config.Config) {
	if inBackground() {
		leaveParent(cfg.Log.File)
	}
	_, _ = daemon.SdNotify(false, fmt.Sprintf("%s\nMAINPID=%d", daemon.SdNotifyReady, os.Getpid()))
}

func untilNextSignal(ctx context.Context) (context.Context, context.CancelFunc) {
	return signal.NotifyContext(context.WithoutCancel(ctx), syscall.SIGINT, syscall.SIGTERM)
}

func logDestination() io.Writer {
	if !inBackground() {
		return os.Stdout
	}
	if system, err := syslog.New(syslog.LOG_DAEMON|syslog.LOG_INFO, "cistern"); err == nil {
		return system
	}
	return io.Discard
}
