package e2e

import (
	"context"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	csi "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-test/v5/pkg/sanity"
	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"
	"google.golang.org/grpc"

	"github.com/cistern-fs/cistern/internal/csi/volumespec"
)

// staticVolumes passes calls on to the plugin, and adds a controller that stands in for a user's
// PersistentVolumes. Without one, csi-sanity would skip every test that publishes.
type staticVolumes struct {
	csi.UnimplementedIdentityServer
	csi.UnimplementedControllerServer
	csi.UnimplementedNodeServer
	node csi.NodeClient
}

func (staticVolumes) GetPluginCapabilities(context.Context, *csi.GetPluginCapabilitiesRequest) (*csi.GetPluginCapabilitiesResponse, error) {
	service := &csi.PluginCapability_Service{Type: csi.PluginCapability_Service_CONTROLLER_SERVICE}
	return &csi.GetPluginCapabilitiesResponse{Capabilities: []*csi.PluginCapability{{Type: &csi.PluginCapability_Service_{Service: service}}}}, nil
}

func (staticVolumes) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	rpc := &csi.ControllerServiceCapability_RPC{Type: csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME}
	return &csi.ControllerGetCapabilitiesResponse{Capabilities: []*csi.ControllerServiceCapability{{Type: &csi.ControllerServiceCapability_Rpc{Rpc: rpc}}}}, nil
}

func (s staticVolumes) NodeGetInfo(ctx context.Context, req *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return s.node.NodeGetInfo(ctx, req)
}

func (s staticVolumes) NodeGetCapabilities(ctx context.Context, req *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	return s.node.NodeGetCapabilities(ctx, req)
}

func (s staticVolumes) NodePublishVolume(ctx context.Context, req *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	return s.node.NodePublishVolume(ctx, req)
}

func (s staticVolumes) NodeUnpublishVolume(ctx context.Context, req *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	return s.node.NodeUnpublishVolume(ctx, req)
}

func (staticVolumes) CreateVolume(_ context.Context, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	return &csi.CreateVolumeResponse{Volume: &csi.Volume{VolumeId: "data:" + req.GetName(), VolumeContext: attributes{volumespec.TokensKey: tokensOf("reader")}}}, nil
}

func (staticVolumes) DeleteVolume(context.Context, *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	return &csi.DeleteVolumeResponse{}, nil
}

func TestCSISanity(t *testing.T) {
	p := newPlugin(t)
	front, volumes := grpc.NewServer(), staticVolumes{node: p.node}
	csi.RegisterIdentityServer(front, volumes)
	csi.RegisterControllerServer(front, volumes)
	csi.RegisterNodeServer(front, volumes)
	socket := value(net.Listen("unix", p.path("front")))
	go func() { _ = front.Serve(socket) }()
	defer front.Stop()
	t.Logf("%s", regexp.MustCompile(`SUCCESS.*`).Find(p.run(exec.Command("csi-sanity", p.dir))))
	p.leftNothing()
}

// suiteStatus is an exit status that Ginkgo can fail.
type suiteStatus int

func (s *suiteStatus) Fail() { *s = 1 }

// runSanity is a program, since Ginkgo runs only once in a process, and not beside parallel tests.
func runSanity() int {
	dir, config := os.Args[1], sanity.NewTestConfig()
	config.Address = "unix://" + filepath.Join(dir, "front")
	config.TargetPath, config.StagingPath = filepath.Join(dir, "pod"), filepath.Join(dir, "staging")
	defer sanity.GinkgoTest(&config).Finalize()
	suite, reporter := ginkgo.GinkgoConfiguration()
	suite.FocusStrings, suite.FailOnEmpty, reporter.NoColor = []string{"Node Service"}, true, true
	gomega.RegisterFailHandler(ginkgo.Fail)
	var status suiteStatus
	ginkgo.RunSpecs(&status, "csi-sanity", suite, reporter)
	return int(status)
}
