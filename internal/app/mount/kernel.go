package mount

import (
	"cmp"
	"context"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/app/service"
	"github.com/cistern-fs/cistern/internal/kernel/fusefs"
	"github.com/cistern-fs/cistern/internal/kernel/readpath"
)

func (m *Mount) prepareMountPoint(context.Context) (err error) {
	if m.takesOver() {
		m.point = m.opts.Supervisor.Connection.Point()
	} else if m.point, err = fusefs.Prepare(m.opts.MountPoint, m.log); err != nil {
		return err
	}
	m.cfg.Mount.ReadOnly = m.cfg.Mount.ReadOnly || m.point.MountedReadOnly()
	if m.takesOver() {
		return nil
	}
	return checkDirs(m.cfg, m.point.String())
}

// commands is what the control socket serves. Mount adds the two methods that concern the process.
type commands struct {
	*service.Service
	*Mount
}

// serveKernel mounts the namespace, or takes its mount over, and opens the control socket.
func (m *Mount) serveKernel(context.Context) (err error) {
	if m.takesOver() {
		m.server, err = fusefs.Resume(m.opts.Supervisor.Connection, m.opts.Supervisor.Device, m.ns, m.kernelOptions())
	} else {
		m.server, err = fusefs.Mount(m.point, m.ns, m.kernelOptions())
	}
	if err != nil {
		return err
	}
	if m.server.Device != "" {
		m.control = control.Serve(m.server.Device, commands{m.service, m}, control.Options{Metrics: m.metrics.Handler(), OwnNamespace: m.cfg.Tenant != "", Log: m.log})
	} else {
		m.log.Warn("commands cannot reach this mount, since this kernel does not say which mount its descriptor belongs to")
	}
	go func() {
		defer close(m.served)
		m.server.Serve()
	}()
	if m.listener != nil && m.takesOver() { // the last server's subscription has received the latest changes
		m.ns.ExpireAll()
	}
	return nil
}

// source is what the mount table shows. It is as fstab has it, since mount -a compares the two.
func (m *Mount) source() string {
	if m.target.Bucket == "" {
		return "cistern"
	}
	return config.Source{Bucket: m.target.Bucket, Dir: m.target.Root}.String()
}

func (m *Mount) kernelOptions() fusefs.Options {
	given := &m.cfg.Mount
	opts := fusefs.Options{
		Settings: readpath.Settings{
			Want: given.ReadPath, ReadOnly: given.ReadOnly, DirectReads: given.DirectReads, WritablePassthroughFrom: given.WritablePassthroughFrom,
			CheckAtOpen: m.cfg.FileSystem.StrongConsistency, StopLoadAtClose: m.cfg.FileCache.StopLoadAtClose,
		},
		Source: m.source(), Type: cmp.Or(m.opts.Type, "cistern"), Words: given.Options, AllowOther: given.AllowOther,
		SerialDirOps: given.SerialDirOps, Xattrs: m.cfg.FileSystem.Xattrs, KernelParamsFile: given.KernelParamsFile,
		MaxBackground: given.MaxBackground, CongestionThreshold: given.CongestionThreshold, MaxReadAhead: given.MaxReadAhead,
		Deadline: m.cfg.Retry.Deadline, Outage: m.storage.health.Failing,
		NoKernelEntries: m.opts.Hooks.NoKernelEntries, Metrics: m.metrics, Waits: &m.waits, Log: m.log,
	}
	opts.DiskWorks = func() bool { return m.disk != nil && m.disk.Readable() }
	switch {
	case m.disk == nil:
		opts.NoPassthrough = "passthrough needs a file cache"
	case !m.disk.Local():
		opts.NoPassthrough = "passthrough needs a cache on a local disk"
	case !m.cfg.Mount.ReadOnly && m.cfg.Mount.WritablePassthroughFrom == config.Unlimited:
		opts.NoPassthrough = "--writable-passthrough-min-size-mb turns passthrough off"
	default:
		opts.StackedCache = m.disk.Stacked()
	}
	return opts
}
