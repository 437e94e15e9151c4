package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	csi "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/cistern-fs/cistern/internal/csi/volumespec"
	"github.com/cistern-fs/cistern/internal/testing/identitytest"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

// plugin is the node plugin, called as kubelet would. e2e/cluster has a real one.
type plugin struct {
	*world
	google  *identitytest.Server
	url     string // of google
	process *exec.Cmd
	node    csi.NodeClient
	web     string
}

func newPlugin(t *testing.T) *plugin {
	t.Helper()
	p := preparePlugin(t)
	p.start()
	return p
}

func preparePlugin(t *testing.T) *plugin {
	t.Helper()
	needRoot(t)
	w := newWorld(t)
	p := &plugin{world: w, google: &identitytest.Server{Storage: w.server, TokenLife: time.Hour}}
	front := httptest.NewServer(p.google)
	t.Cleanup(front.Close)
	p.url = front.URL
	conn := value(grpc.NewClient("unix://"+w.path("socket"), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.WaitForReady(true)),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: 10 * time.Millisecond, Multiplier: 1}, MinConnectTimeout: time.Minute})))
	p.node = csi.NewNodeClient(conn)
	t.Cleanup(func() {
		_ = conn.Close()
		p.kill()
		if t.Failed() {
			t.Logf("the plugin's log:\n%s", p.log())
		}
	})
	return p
}

func (p *plugin) start(flags ...string) {
	p.t.Helper()
	log := value(os.OpenFile(p.path("plugin.log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600))
	defer log.Close()
	earlier := len(p.log())
	if p.s3 == nil {
		flags = append([]string{"--mount-flag=--custom-endpoint=" + p.url}, flags...)
	}
	p.process = p.command("--node-name=node --leave-container=false --http-address=127.0.0.1:0 --sts-audience=audience --socket="+p.path("socket"),
		"--run-dir="+p.path("run"), "--temp-dir="+p.path("temp"), "--cache-dir="+p.path("cache"),
		"--sts-url="+p.url+identitytest.STSPath, "--iam-url="+p.url+identitytest.IAMPath, "--oauth-url="+p.url+identitytest.OAuthPath, strings.Join(flags, " "))
	p.process.Args[0], p.process.Stdout, p.process.Stderr = "cistern-csi", log, log
	p.process.Env = append(p.process.Env, "KUBERNETES_SERVICE_HOST=")
	p.process.SysProcAttr.Pdeathsig = syscall.SIGKILL
	p.ok(p.process.Start())
	p.eventually("the plugin serves", func() bool {
		found := regexp.MustCompile(`"http":"(.*?)"`).FindStringSubmatch(p.log()[earlier:])
		if found != nil {
			p.web = "http://" + found[1]
		}
		return found != nil
	})
}

func (p *plugin) kill() {
	_ = p.process.Process.Kill()
	_ = p.process.Wait()
}

func (p *plugin) log() string {
	text, _ := os.ReadFile(p.path("plugin.log"))
	return string(text)
}

func (p *plugin) get(path string) string {
	p.t.Helper()
	res, err := http.Get(p.web + path)
	p.ok(err)
	defer res.Body.Close()
	return string(value(io.ReadAll(res.Body)))
}

type attributes = map[string]string

func tokensOf(account string) string {
	return string(value(json.Marshal(map[string]attributes{"pool": {"token": identitytest.Token(account)}})))
}

// inline returns the request for an inline volume of a new pod.
func (p *plugin) inline(account string, own attributes) *csi.NodePublishVolumeRequest {
	p.mounts++
	pod := fmt.Sprint("pod", p.mounts)
	must(os.MkdirAll(p.path(pod+"/data"), 0o755))
	all := attributes{
		"bucketName": "data", "csi.storage.k8s.io/ephemeral": "true", volumespec.PodKey: pod, volumespec.NamespaceKey: "default",
		volumespec.ServiceAccountKey: account, volumespec.TokensKey: tokensOf(account),
	}
	maps.Copy(all, own)
	return &csi.NodePublishVolumeRequest{
		VolumeId: "csi-" + pod, TargetPath: p.path(pod + "/data/mount"), VolumeContext: all,
		VolumeCapability: &csi.VolumeCapability{AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}}},
	}
}

func (p *plugin) tryPublish(req *csi.NodePublishVolumeRequest) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	_, err := p.node.NodePublishVolume(ctx, req)
	return err
}

func (p *plugin) publish(req *csi.NodePublishVolumeRequest) *mounted {
	p.t.Helper()
	p.ok(p.tryPublish(req))
	m := &mounted{Process: &mounttest.Process{Dir: req.GetTargetPath()}, world: p.world}
	p.t.Cleanup(func() { p.unpublish(m) })
	return m
}

func (p *plugin) unpublish(m *mounted) {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	_, err := p.node.NodeUnpublishVolume(ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: "any", TargetPath: m.Dir})
	p.ok(err)
}

func (p *plugin) refusesToPublish(req *csi.NodePublishVolumeRequest, words string) {
	p.t.Helper()
	err := p.tryPublish(req)
	p.want(err != nil && strings.Contains(err.Error(), words), "publishing gave %v, without %q", err, words)
	p.fails(errOf(os.Lstat(req.GetTargetPath())), os.ErrNotExist)
}

func errOf[T any](_ T, err error) error { return err }

// leftNothing checks that no volume's state remains, and that no process still serves one of this test's pods.
func (p *plugin) leftNothing() {
	p.t.Helper()
	left := value(filepath.Glob(p.path("run/volumes/*")))
	p.want(len(left) == 0, "the plugin has left %q", left)
	for _, path := range value(filepath.Glob("/proc/[0-9]*/cmdline")) {
		command, _ := os.ReadFile(path)
		p.want(!strings.Contains(string(command), p.path("pod")), "this is still running: %q", command)
	}
}
