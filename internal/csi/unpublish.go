package csi

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	csi "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/googleapis/gax-go/v2"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
)

// endTimeout is how long a mount may take to end by itself. It never would if another mount namespace has a copy.
const endTimeout = 2 * time.Second

// NodeUnpublishVolume returns once no mount and no process of the volume is left.
func (d *driver) NodeUnpublishVolume(ctx context.Context, req *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	if req.GetVolumeId() == "" || !filepath.IsAbs(req.GetTargetPath()) {
		return nil, status.Error(codes.InvalidArgument, "the request needs a volume ID and an absolute target path")
	}
	target := resolveTarget(req.GetTargetPath())
	v := d.volumeAt(target)
	unlock, err := d.lock(ctx, v)
	if err != nil {
		return nil, err
	}
	defer unlock()
	err = d.remove(ctx, v, target)
	if err != nil {
		return nil, err
	}
	return &csi.NodeUnpublishVolumeResponse{}, nil
}

// remove can be repeated, and requires the volume's lock.
func (d *driver) remove(ctx context.Context, v volume, target string) error {
	r, err := v.readRecord()
	if err != nil { // its processes must still be waited for
		d.log.Warn("the volume is removed without its record", "target", target, "error", err)
		r = &record{Target: target, State: published}
	}
	if r != nil && len(r.Pin) > 0 {
		r.Pin = nil
		_ = v.writeRecord(r)
		d.releasePins(ctx, r)
	}
	err = unmount(target)
	if err == nil && r != nil {
		err = awaitEnd(ctx, v, r)
	}
	if err == nil {
		err = unmount(target) // a mount that was starting may have come meanwhile
	}
	if err != nil {
		return err
	}
	d.relay.drain(v)
	if r != nil {
		_ = d.reportOOMKills(v, r)
	}
	_ = d.cgroups.Remove(v.id()) // if a process is still exiting, sweep tries again
	files, err := v.clearTempDir()
	d.logLeftovers(v, target, files, err)
	err = unix.Rmdir(target)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return status.Errorf(codes.Internal, "cannot remove %s: %v", target, err)
	}
	if r != nil && r.State != starting {
		d.log.Info("unpublished", "volume", r.String())
	}
	d.warming.Delete(v)
	return os.RemoveAll(v.dir)
}

func unmount(target string) error {
	for {
		_, mounted := mountAt(target)
		if !mounted {
			return nil
		}
		err := mounttable.Unmount(target, true)
		if errors.Is(err, unix.EINVAL) { // the mount has just removed itself
			return nil
		}
		if err != nil {
			return status.Errorf(codes.Internal, "cannot unmount %s: %v", target, err)
		}
	}
}

// awaitEnd signals only once, since a second signal would cut uploads short.
func awaitEnd(ctx context.Context, v volume, r *record) error {
	for since := time.Now(); v.isRunning(); {
		if r.State != stopping && time.Since(since) > endTimeout {
			v.signal(unix.SIGTERM)
			r.State = stopping
			_ = v.writeRecord(r)
		}
		err := gax.Sleep(ctx, processPoll)
		if err != nil {
			return status.Error(codes.Unavailable, "the mount is still storing what was written")
		}
	}
	return nil
}
