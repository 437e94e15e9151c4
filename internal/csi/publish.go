package csi

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	csi "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/googleapis/gax-go/v2"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/csi/detach"
	"github.com/cistern-fs/cistern/internal/csi/identity"
	"github.com/cistern-fs/cistern/internal/csi/volumespec"
)

const processPoll = 10 * time.Millisecond

var readerModes = []csi.VolumeCapability_AccessMode_Mode{
	csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY, csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY,
}

// publication is one call of NodePublishVolume.
type publication struct {
	*driver
	volume
	target  string
	request volumespec.Request // without tokens
	pod     identity.Pod
}

// NodePublishVolume is called again every minute or so, with a fresh token.
func (d *driver) NodePublishVolume(ctx context.Context, req *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	switch {
	case req.GetVolumeId() == "":
		return nil, status.Error(codes.InvalidArgument, "the request has no volume ID")
	case !filepath.IsAbs(req.GetTargetPath()):
		return nil, status.Error(codes.InvalidArgument, "the request has no absolute target path")
	case req.GetVolumeCapability().GetMount() == nil:
		return nil, status.Error(codes.InvalidArgument, "a bucket can only be a volume of the mode Filesystem")
	}
	p := d.newPublication(req)
	unlock, err := d.lock(ctx, p.volume)
	if err != nil {
		return nil, err
	}
	defer unlock()
	err = p.run(ctx)
	if err != nil {
		return nil, err
	}
	return &csi.NodePublishVolumeResponse{}, nil
}

func (d *driver) newPublication(req *csi.NodePublishVolumeRequest) *publication {
	attributes, secrets, capability := maps.Clone(req.GetVolumeContext()), maps.Clone(req.GetSecrets()), req.GetVolumeCapability()
	tokens := cmp.Or(secrets[volumespec.TokensKey], attributes[volumespec.TokensKey]) // newer releases of Kubernetes can use either
	delete(attributes, volumespec.TokensKey)
	delete(secrets, volumespec.TokensKey)
	target := resolveTarget(req.GetTargetPath())
	return &publication{
		driver: d, volume: d.volumeAt(target), target: target,
		request: volumespec.Request{
			VolumeID: req.GetVolumeId(), Attributes: attributes, MountFlags: capability.GetMount().GetMountFlags(), Group: capability.GetMount().GetVolumeMountGroup(),
			ReadOnly: req.GetReadonly() || slices.Contains(readerModes, capability.GetAccessMode().GetMode()),
		},
		pod: identity.Pod{Namespace: attributes[volumespec.NamespaceKey], ServiceAccount: attributes[volumespec.ServiceAccountKey], Tokens: tokens, Secrets: secrets},
	}
}

// resolveTarget writes a target as the mount table does, and does not look at the target itself.
func resolveTarget(target string) string {
	target = filepath.Clean(target)
	parent, err := filepath.EvalSymlinks(filepath.Dir(target))
	if err != nil {
		return target
	}
	return filepath.Join(parent, filepath.Base(target))
}

func (p *publication) digest() string {
	r := &p.request
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q %q %q %t %q", r.VolumeID, r.Attributes, r.MountFlags, r.ReadOnly, r.Group)))
}

func (p *publication) run(ctx context.Context) (err error) {
	r, err := p.readRecord()
	_, mounted := mountAt(p.target)
	switch {
	case err != nil && mounted && p.isRunning(): // a failure would have some releases of kubelet remove the target
		p.log.Error("the volume is left as it is", "target", p.target, "error", err)
		source, _ := p.request.Source() // It was valid when the volume started.
		p.refreshCredentials(p.newRecord(&volumespec.Spec{Source: source}, published))
		return nil
	case err != nil:
		return status.Error(codes.Unavailable, err.Error())
	case r != nil && r.State == published && !p.isRunning():
		p.remount(ctx, r)
		return nil
	case r == nil || !p.isRunning():
		r, err = p.start(ctx)
	case r.State == stopping, r.State == published && !mounted:
		return status.Error(codes.Aborted, "the last mount on this target is still ending")
	case r.Request != p.digest():
		return status.Error(codes.AlreadyExists, "this target has been published with other arguments")
	default:
		p.refreshCredentials(r)
	}
	if err != nil || r.State == published {
		return err
	}
	err = p.awaitMount(ctx, r)
	if err == nil {
		err = p.startWarming(ctx, p.volume, r)
	}
	if ctx.Err() != nil { // the mount goes on starting, and the next call finds it
		return status.Error(codes.DeadlineExceeded, "the bucket is still being mounted")
	}
	if err != nil {
		return p.abandon(ctx, err)
	}
	r.State = published
	p.log.Info("published", "volume", r.String(), "bucket", r.Bucket)
	return p.writeRecord(r)
}

// abandon leaves nothing of a mount that has failed, and returns the error that becomes the pod's event.
func (p *publication) abandon(ctx context.Context, cause error) error {
	err := p.remove(ctx, p.volume, p.target)
	if err != nil {
		p.log.Warn("a failed volume is not yet cleared", "target", p.target, "error", err)
	}
	return status.Error(codes.FailedPrecondition, cause.Error())
}

// refreshCredentials does not fail the call, since some releases of kubelet would then remove the target.
func (p *publication) refreshCredentials(r *record) {
	if r.Anonymous {
		return
	}
	refresh := p.opts.identities.Refresh
	if bucket.IsS3(r.Bucket) {
		refresh = identity.RefreshAWS
	}
	err := refresh(p.dir, p.pod)
	if err != nil {
		p.log.Error("the volume keeps its old credentials", "volume", r.String(), "error", err)
	}
}

func (p *publication) newRecord(spec *volumespec.Spec, s state) *record {
	return &record{
		Target: p.target, Request: p.digest(), Namespace: p.pod.Namespace, Pod: p.request.Attributes[volumespec.PodKey],
		Name:   filepath.Base(filepath.Dir(p.target)), // kubelet's targets end in NAME/mount
		Bucket: spec.Bucket, Anonymous: spec.Anonymous, NoMetrics: spec.NoMetrics, Warm: spec.Warm, Pin: spec.Pin, Program: p.program.Digest, State: s,
	}
}

func (p *publication) start(ctx context.Context) (*record, error) {
	spec, err := volumespec.Parse(p.request, p.node)
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	if !spec.ReadOnly {
		err = p.admitWriter(p.pod.Namespace)
		if err != nil {
			return nil, err
		}
	}
	r := p.newRecord(spec, starting)
	for _, warning := range spec.Warnings {
		p.log.Warn(warning, "volume", r.String())
	}
	err = p.launch(ctx, spec, r)
	if err != nil {
		return nil, p.abandon(ctx, err)
	}
	return r, nil
}

// remount serves the containers that restart after a mount has died. If it fails, the next call tries again.
func (p *publication) remount(ctx context.Context, dead *record) {
	p.log.Error("the volume's mount has died, and is made again; its containers need a restart", "volume", dead.String())
	_ = p.reportOOMKills(p.volume, dead)
	_ = p.cgroups.Remove(p.id()) // so that its count of kills starts again, as the record's does
	p.relay.drain(p.volume)
	spec, err := volumespec.Parse(p.request, p.node)
	if err == nil {
		err = p.blockTarget()
	}
	if err == nil {
		err = p.launch(ctx, spec, p.newRecord(spec, published))
	}
	if err == nil {
		err = p.awaitMount(ctx, dead)
	}
	if err != nil {
		p.log.Error("the volume could not be mounted again", "volume", dead.String(), "error", err)
	}
	p.warming.Delete(p.volume)
}

// blockTarget replaces a dead mount with one that refuses writes, which would otherwise go to the node's disk.
func (p *publication) blockTarget() error {
	err := unmount(p.target)
	if err != nil {
		return err
	}
	return unix.Mount("cistern-unmounted", p.target, "tmpfs", unix.MS_RDONLY, "mode=0")
}

// credentials always chooses some, so that a mount never falls back on the node's.
func (p *publication) credentials(ctx context.Context, spec *volumespec.Spec) (flags, environment []string, err error) {
	p.pod.Pool, p.pod.Provider, p.pod.Role = spec.Pool, spec.Provider, spec.Role
	tenant := "anonymous"
	switch {
	case spec.Anonymous:
	case bucket.IsS3(spec.Bucket):
		tenant, environment, err = p.opts.identities.WriteAWS(ctx, p.dir, p.pod)
	default:
		tenant, err = p.opts.identities.Write(ctx, p.dir, p.pod)
		flags = []string{"--key-file=" + identity.KeyFile(p.dir)}
	}
	var certificates []string
	if err == nil && bucket.IsS3(spec.Bucket) {
		certificates, err = identity.CopyAWSCertificates(p.dir)
	}
	return append(flags, "--tenant="+tenant), slices.Concat(identity.WithoutAWSCredentials(os.Environ()), environment, certificates), err
}

func (p *publication) launch(ctx context.Context, spec *volumespec.Spec, r *record) error {
	err := errors.Join(os.MkdirAll(p.dir, 0o700), p.makeTempDir(r.Namespace), p.writeRecord(r))
	if err != nil {
		return err
	}
	_ = os.Mkdir(p.target, 0o750) // the mount explains whatever is wrong with it
	credentials, environment, err := p.credentials(ctx, spec)
	if err != nil {
		return err
	}
	lock, err := p.openRunLock()
	if err != nil {
		return err
	}
	defer lock.Close()
	stderr, err := os.Create(p.errorFile())
	if err != nil {
		return err
	}
	defer stderr.Close()
	var place *detach.Place
	if p.opts.leaveContainer {
		place = &detach.Place{Cgroup: p.id(), Limits: p.shares.cgroupLimits()}
	}
	cmd := p.program.Command(slices.Concat([]string{"cistern", "mount"}, spec.Flags, credentials, []string{
		"--foreground", "--supervise", "--mount-id=" + r.String(), "--temp-dir=" + p.tempDir,
		"--log-file=" + p.logFile(), "--log-rotate-max-file-size-mb=4", "--log-rotate-backup-file-count=1", "--log-rotate-compress=false",
		"--", spec.String(), p.target,
	}), lock, place)
	cmd.Stderr, cmd.Env = stderr, slices.Concat(environment, p.shares.environment())
	err = cmd.Start()
	if err == nil {
		go func() { _ = cmd.Wait() }()
	}
	return err
}

func (p *publication) awaitMount(ctx context.Context, r *record) error {
	for r.client() == nil {
		if !p.isRunning() {
			said, _ := os.ReadFile(p.errorFile())
			return errors.New(cmp.Or(strings.TrimSpace(string(said)), "the mount's process ended with no message"))
		}
		err := gax.Sleep(ctx, processPoll)
		if err != nil {
			return err
		}
	}
	return nil
}
