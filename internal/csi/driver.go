package csi

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	csi "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/renameio/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/cistern-fs/cistern/internal/csi/cgroup"
	"github.com/cistern-fs/cistern/internal/csi/detach"
	"github.com/cistern-fs/cistern/internal/csi/volumespec"
)

type driver struct {
	csi.UnimplementedNodeServer
	opts    options
	node    volumespec.Node
	shares  shares
	cgroups cgroup.Tree // empty if mounts stay in the container
	program *detach.Program
	log     *slog.Logger
	ctx     context.Context // of work that outlasts a call
	metrics *driverMetrics
	relay   *logRelay

	registered   atomic.Bool
	releasing    sync.Mutex           // held while pins are released, so that no new volume pins meanwhile
	upgradeTried map[volume]time.Time // within upgradeRetry; only maintain uses it
	warming      sync.Map             // the set of volumes that this run of the plugin has begun to warm

	mu     sync.Mutex
	locked map[volume]chan struct{} // closed when the volume is unlocked
}

func newDriver(ctx context.Context, o options, log *slog.Logger) (d *driver, err error) {
	d = &driver{opts: o, log: log, ctx: ctx, relay: newLogRelay(os.Stdout), locked: map[volume]chan struct{}{}, upgradeTried: map[volume]time.Time{}}
	d.metrics = newDriverMetrics(d)
	for _, dir := range []string{o.runDir, o.tempDir, o.cacheDir} {
		if !filepath.IsAbs(dir) {
			return nil, fmt.Errorf("write the directory %q in full", dir)
		}
	}
	err = errors.Join(os.MkdirAll(d.volumesDir(), 0o700), os.MkdirAll(o.tempDir, 0o700))
	if err != nil {
		return nil, err
	}
	node, err := measure(&o)
	if err == nil {
		d.shares, err = o.shares.resolve(node)
	}
	if err == nil && o.leaveContainer {
		d.cgroups, err = cgroup.OfNode()
	}
	if err != nil {
		return nil, err
	}
	d.node = volumespec.Node{
		Flags: slices.Concat([]string{"--o=allow_other"}, d.limitFlags(), o.mountFlags),
		Fleet: o.fleet, MaxMetadataMB: o.metadataMB, MemoryMB: d.shares.memory,
		CacheFlags: []string{"--cache-dir=" + o.cacheDir, "--file-cache-max-size-mb=" + strconv.FormatInt(o.cacheMB, 10)},
	}
	d.node.FleetFlags, err = d.fleetFlags()
	if err != nil {
		return nil, err
	}
	sample := volumespec.Request{VolumeID: "_", Attributes: map[string]string{"fleetCache": strconv.FormatBool(o.fleet != "")}}
	_, err = volumespec.Parse(sample, d.node)
	if err != nil {
		return nil, fmt.Errorf("no mount would take the driver's flags: %w", err)
	}
	d.program, err = detach.Load(o.program)
	return d, err
}

var nameserver = regexp.MustCompile(`(?m)^nameserver\s+(\S+)`)

// fleetFlags gives mounts what only the container has: the authority, and the cluster's DNS server.
func (d *driver) fleetFlags() (flags []string, err error) {
	resolver, _ := os.ReadFile("/etc/resolv.conf")
	if found := nameserver.FindSubmatch(resolver); found != nil && d.opts.leaveContainer {
		flags = append(flags, "--fleet-cache-dns-server="+string(found[1]))
	}
	if d.opts.fleetCAFile == "" {
		return flags, nil
	}
	authority, err := os.ReadFile(d.opts.fleetCAFile)
	if err != nil {
		return nil, err
	}
	onNode := filepath.Join(d.opts.runDir, "fleet-ca.crt")
	return append(flags, "--fleet-cache-ca-file="+onNode), renameio.WriteFile(onNode, authority, 0o600)
}

// lock waits until no other operation is under way on v.
func (d *driver) lock(ctx context.Context, v volume) (unlock func(), err error) {
	for {
		d.mu.Lock()
		holder := d.locked[v]
		if holder == nil {
			d.locked[v] = make(chan struct{})
		}
		d.mu.Unlock()
		if holder == nil {
			return func() { d.unlock(v) }, nil
		}
		select {
		case <-holder:
		case <-ctx.Done():
			return nil, status.Error(codes.Aborted, "another operation on this volume is under way")
		}
	}
}

func (d *driver) unlock(v volume) {
	d.mu.Lock()
	defer d.mu.Unlock()
	close(d.locked[v])
	delete(d.locked, v)
}
