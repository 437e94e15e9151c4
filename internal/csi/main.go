// Package csi is the Kubernetes node plugin. It starts a supervised mount for each volume, outside
// its own container, and speaks to them only as the commands do.
//
// All that it knows of a volume is in that volume's directory, so any run of the plugin can take over.
//
// Locks: a volume's (driver.lock), which is held for each operation on it, then driver.releasing. driver.mu is held across no call.
package csi

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/version"
	"github.com/cistern-fs/cistern/internal/csi/detach"
	"github.com/cistern-fs/cistern/internal/csi/identity"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

// DriverName is what manifests call the driver.
const DriverName = "csi.cistern-fs.github.io"

// options are the operator's. Paths are the same in the container and on the node.
type options struct {
	node, socket, httpAddress string
	program                   string
	leaveContainer            bool
	runDir, tempDir, cacheDir string
	cacheMB, metadataMB       int64
	shares                    shares
	minFreePercent            int
	rightsTTL                 time.Duration
	fleet, fleetCAFile        string
	mountFlags                []string
	identities                identity.Services
}

// Main runs a command line, which starts with the program's name, and returns its exit status.
func Main(argv []string) int {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	var err error
	if argv[0] == detach.Role {
		err = detach.Main(argv[1:])
	} else {
		c := NewCommand()
		c.SetArgs(argv[1:])
		err = c.ExecuteContext(ctx)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "cistern-csi:", logging.Printable(err.Error()))
		return 1
	}
	return 0
}

// NewCommand returns the plugin's command.
func NewCommand() *cobra.Command {
	c := &cobra.Command{
		Use: "cistern-csi --node-name=NAME [flags]", Short: "Serve Cistern volumes to the pods of one Kubernetes node",
		Version: version.String(), Args: cobra.NoArgs, SilenceErrors: true, SilenceUsage: true,
	}
	self, _ := os.Executable()
	var o options
	flags := c.Flags()
	flags.SortFlags = false
	flags.StringVar(&o.node, "node-name", "", "this node's `NAME` in Kubernetes")
	flags.StringVar(&o.identities.Audience, "sts-audience", "", "the cluster's workload identity provider, as STS knows it")
	flags.StringVar(&o.cacheDir, "cache-dir", "/var/lib/cistern/cache", "the node's one file cache")
	flags.Int64Var(&o.cacheMB, "cache-max-size-mb", 10<<10, "its limit; -1 is what the disk can spare, and 0 is off")
	flags.StringVar(&o.tempDir, "temp-dir", "/var/lib/cistern/temp", "for writes on their way, and those that could not be stored")
	flags.Int64Var(&o.metadataMB, "metadata-cache-max-size-mb", 1024, "the most that a volume may ask for its stat cache, and for its type cache")
	flags.Int64Var(&o.shares.pins, "volume-pins-mb", 0, "the most that a volume may pin; 0 is a quarter of the cache, and -1 no limit")
	flags.Int64Var(&o.shares.spool, "volume-spool-mb", 0, "the most that a volume may stage and rescue; 0 is a quarter of the disk, and -1 no limit")
	flags.Int64Var(&o.shares.memory, "volume-memory-mb", 0, "the memory of a volume's processes; 0 is an eighth of the node's, at least 512, and -1 no limit")
	flags.Int64Var(&o.shares.rescued, "namespace-rescued-mb", 0, "the rescued files of ended volumes at which a namespace gets no new writable volume; 0 is an eighth of the disk, and -1 no limit")
	flags.IntVar(&o.minFreePercent, "min-free-percent", 15, "the share of the disk that cache and spool leave free; keep it above kubelet's eviction threshold")
	flags.DurationVar(&o.rightsTTL, "rights-ttl", time.Hour, "the longest that a volume serves cached files without asking the bucket whether it still may")
	flags.StringVar(&o.fleet, "fleet-cache", "", "the nodes that a volume with fleetCache reads through")
	flags.StringVar(&o.fleetCAFile, "fleet-cache-ca-file", "", "the authority that signed their certificates")
	flags.StringArrayVar(&o.mountFlags, "mount-flag", nil, "give every mount this `FLAG`, such as --file-cache-eviction=epoch")
	flags.StringVar(&o.httpAddress, "http-address", ":19920", "serve /metrics, /healthz and /readyz here")
	flags.StringVar(&o.socket, "socket", "/var/lib/kubelet/plugins_registry/"+DriverName+".sock", "where kubelet finds the driver")
	flags.StringVar(&o.runDir, "run-dir", "/run/cistern", "for the state and credentials of volumes; it should be in memory")
	flags.StringVar(&o.program, "program", filepath.Join(filepath.Dir(self), "cistern"), "the program that serves a mount")
	flags.BoolVar(&o.leaveContainer, "leave-container", true, "run mounts on the node, so that they outlive this container")
	flags.StringVar(&o.identities.STS, "sts-url", "https://sts.googleapis.com/v1/token", "where a pod's token is exchanged")
	flags.StringVar(&o.identities.IAM, "iam-url", "https://iamcredentials.googleapis.com", "where a service account is impersonated")
	flags.StringVar(&o.identities.OAuth, "oauth-url", "https://oauth2.googleapis.com/token", "where a Secret's key is exchanged")
	_ = c.MarkFlagRequired("node-name")
	c.RunE = func(c *cobra.Command, _ []string) error {
		api := identity.APIServer{Dir: "/var/run/secrets/kubernetes.io/serviceaccount"}
		if host := os.Getenv("KUBERNETES_SERVICE_HOST"); host != "" {
			api.Address = net.JoinHostPort(host, os.Getenv("KUBERNETES_SERVICE_PORT"))
		}
		o.identities.Annotation = api.Annotation
		d, err := newDriver(c.Context(), o, logging.To(os.Stdout, logging.Options{Format: "json", Level: slog.LevelInfo}))
		if err != nil {
			return err
		}
		return d.serve(c.Context())
	}
	return c
}
