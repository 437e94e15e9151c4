package cli

import (
	"context"
	"encoding/json"
	"errors"
	"os"

	"github.com/coreos/go-systemd/v22/daemon"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/mount"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/kernel/fusefs"
	"github.com/cistern-fs/cistern/internal/kernel/supervisor"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

// supervise runs the servers of a mount until it is unmounted or ctx ends.
func supervise(ctx context.Context, argv []string, settings config.Settings, opts mount.Options) error {
	encoded, err := json.Marshal(settings)
	if err != nil {
		return err
	}
	supervising := supervisor.Options{
		Argv: argv, Settings: encoded, Stdout: os.Stdout,
		OnMounted:  func() { announceMounted(opts.Config) },
		OnStopping: func() { _, _ = daemon.SdNotify(false, daemon.SdNotifyStopping) },
		NextStop:   func() (context.Context, context.CancelFunc) { return untilNextSignal(ctx) },
	}
	if inBackground() { // the parent reads standard output to its end
		supervising.Stdout, err = os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	}
	if err != nil {
		return err
	}
	supervising.Device, err = fusefs.MountedByParent(opts.MountPoint)
	if err != nil {
		return err
	}
	err = supervisor.Run(ctx, supervising)
	if errors.Is(err, supervisor.ErrCrashLoop) {
		logFailure(opts.Config, err)
	}
	return err
}

// logFailure opens the log, which is otherwise the server's.
func logFailure(cfg *config.Config, failure error) {
	log, logFile, err := logging.New(cfg.Log, logDestination())
	if err == nil {
		log.Error(failure.Error())
		_ = logFile.Close()
	}
}

// serveSupervised is the whole life of a process that a supervisor has started. That reports its errors.
func serveSupervised(ctx context.Context, source config.Source, opts mount.Options) error {
	link, err := supervisor.Join()
	if err != nil {
		return err
	}
	err = serveJoined(ctx, source, opts, link)
	if err != nil {
		link.Fail(err)
		return exitStatus(1)
	}
	return nil
}

func serveJoined(ctx context.Context, source config.Source, opts mount.Options, link *supervisor.Server) error {
	var settings config.Settings
	err := json.Unmarshal(link.Settings, &settings)
	if err != nil {
		return err
	}
	cfg, warnings, err := settings.Load(source)
	if err != nil {
		return err
	}
	_, err = namespace.OpenJournal(link.Journal) // so that an upgrade to a program which cannot read it is refused
	if err != nil {
		return err
	}
	err = link.Begin()
	if err != nil {
		return err
	}
	opts.Config, opts.Supervisor = cfg, link
	if link.Connection != nil {
		warnings = nil // the first server has logged them
	} else if link.Device != nil {
		opts.MountPoint, err = fusefs.Adopt(link.Device)
	}
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	context.AfterFunc(link.Stop, stop)
	return serve(ctx, opts, warnings)
}
