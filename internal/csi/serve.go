package csi

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"time"

	csi "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/wrapperspb"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/cistern-fs/cistern/internal/app/version"
)

// stopTimeout is how long calls under way may take once the plugin is told to stop. kubelet repeats the others.
const stopTimeout = 5 * time.Second

// serve answers kubelet until ctx ends, and leaves every mount as it is.
func (d *driver) serve(ctx context.Context) error {
	web, err := new(net.ListenConfig).Listen(ctx, "tcp", d.opts.httpAddress)
	if err != nil {
		return fmt.Errorf("%w; choose another --http-address", err)
	}
	probes := &http.Server{Handler: d.httpHandler(), ReadHeaderTimeout: time.Minute}
	defer probes.Close()
	go func() { _ = probes.Serve(web) }()

	_ = os.Remove(d.opts.socket) // a plugin that was killed has left it
	socket, err := new(net.ListenConfig).Listen(ctx, "unix", d.opts.socket)
	if err != nil {
		return err
	}
	// One socket serves both the registration and the driver, so no sidecar is needed.
	server := grpc.NewServer(grpc.UnaryInterceptor(d.metrics.observe))
	csi.RegisterIdentityServer(server, identityService{})
	csi.RegisterNodeServer(server, d)
	registration.RegisterRegistrationServer(server, &registrar{driver: d})
	go d.maintain(ctx)
	go d.relayLogs(ctx)
	context.AfterFunc(ctx, func() {
		time.AfterFunc(stopTimeout, server.Stop)
		server.GracefulStop()
	})
	d.log.Info("serving", "socket", d.opts.socket, "http", web.Addr().String(), "version", version.String(),
		"volume-pins-mb", d.shares.pins, "volume-spool-mb", d.shares.spool, "volume-memory-mb", d.shares.memory, "namespace-rescued-mb", d.shares.rescued)
	return server.Serve(socket)
}

func (d *driver) httpHandler() http.Handler {
	mux := http.NewServeMux()
	// During an upgrade, mounts of two releases may describe one metric differently.
	mux.Handle("GET /metrics", promhttp.HandlerFor(d.metrics, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		_, err := os.Stat(d.opts.socket)
		answerProbe(w, err == nil, "the driver's socket is gone")
	})
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		answerProbe(w, d.registered.Load(), "kubelet has not registered the driver")
	})
	return mux
}

func answerProbe(w http.ResponseWriter, good bool, otherwise string) {
	if !good {
		http.Error(w, otherwise, http.StatusServiceUnavailable)
		return
	}
	fmt.Fprintln(w, "ok")
}

type registrar struct {
	registration.UnimplementedRegistrationServer
	driver *driver
}

func (*registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: DriverName, SupportedVersions: []string{"1.0.0"}}, nil
}

func (r *registrar) NotifyRegistrationStatus(_ context.Context, s *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	r.driver.registered.Store(s.GetPluginRegistered())
	if !s.GetPluginRegistered() {
		r.driver.log.Error("kubelet did not register the driver", "error", s.GetError())
	}
	return &registration.RegistrationStatusResponse{}, nil
}

type identityService struct {
	csi.UnimplementedIdentityServer
}

func (identityService) GetPluginInfo(context.Context, *csi.GetPluginInfoRequest) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: DriverName, VendorVersion: version.String()}, nil
}

func (identityService) GetPluginCapabilities(context.Context, *csi.GetPluginCapabilitiesRequest) (*csi.GetPluginCapabilitiesResponse, error) {
	return &csi.GetPluginCapabilitiesResponse{}, nil
}

func (identityService) Probe(context.Context, *csi.ProbeRequest) (*csi.ProbeResponse, error) {
	return &csi.ProbeResponse{Ready: wrapperspb.Bool(true)}, nil
}

// NodeGetInfo implements csi.NodeServer.
func (d *driver) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: d.opts.node}, nil
}

// NodeGetCapabilities asks for fsGroup, which kubelet would otherwise apply with a chown of every object.
func (d *driver) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	group := &csi.NodeServiceCapability_RPC{Type: csi.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP}
	return &csi.NodeGetCapabilitiesResponse{Capabilities: []*csi.NodeServiceCapability{{Type: &csi.NodeServiceCapability_Rpc{Rpc: group}}}}, nil
}
