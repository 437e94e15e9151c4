package mount

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/meta/events"
)

// This file has all that the package knows of Cloud Storage.

// gcsClient implements storeClient.
type gcsClient struct {
	*gcsclient.Client
	cfg *config.Config
	log *slog.Logger
}

// newGCSClient finds the credentials.
func (s *Storage) newGCSClient(ctx context.Context) (*gcsClient, error) {
	c, auth, conn := &gcsClient{cfg: s.cfg, log: s.log}, &s.cfg.Auth, &s.cfg.Connection
	var err error
	c.Client, err = gcsclient.NewClient(context.WithoutCancel(ctx), gcsclient.Options{
		Endpoint: conn.Endpoint, BillingProject: conn.BillingProject, UserAgent: s.userAgent(), ManagedFolders: s.cfg.FileSystem.ManagedFolders,
		Anonymous: auth.Anonymous, KeyFile: auth.KeyFile, TokenURL: auth.TokenURL, ReuseToken: auth.ReuseToken,
		LocalAddress: conn.LocalAddress, HTTP2: conn.Protocol == config.HTTP2, MaxConns: s.maxConns(),
		MaxIdleConns: conn.MaxIdleConns, Timeout: conn.Timeout,
		GRPC: conn.Protocol == config.GRPC, DirectPathOnly: conn.DirectPathOnly, GRPCConns: conn.GRPCConns, GRPCMetrics: s.grpcMetrics,
		OnDirectPath: c.logDirectPath,
	})
	if err != nil {
		return nil, err
	}
	if conn.Protocol == config.GRPC && !c.UsesGRPC() {
		s.log.Warn("client-protocol is grpc, which the endpoint turns away; using http1")
	}
	return c, nil
}

func (c *gcsClient) logDirectPath(failure error) {
	if failure == nil {
		c.log.Info("DirectPath works again")
		return
	}
	c.log.Warn("DirectPath does not work, so gRPC takes the ordinary route until it does", "error", failure)
}

func (c *gcsClient) open(name string, can bucket.Capabilities, runner *request.Runner) bucket.Bucket {
	return c.Open(gcs.Options{Name: name, Root: c.cfg.FileSystem.OnlyDir, Capabilities: can, Log: c.log}, runner)
}

func (c *gcsClient) capabilities(ctx context.Context, name, dir string, runner *request.Runner) (bucket.Capabilities, error) {
	can, err := c.Probe(ctx, name, dir, runner)
	if err != nil {
		return can, c.withAdvice(err, checkNetwork)
	}
	can.Folders = can.Folders && c.cfg.FileSystem.HNS
	if c.cfg.Connection.DirectPathOnly && (c.UsesGRPC() || can.Append && !c.cfg.Mount.ReadOnly) {
		return can, c.CheckDirectPath(ctx, name)
	}
	return can, nil
}

func (c *gcsClient) withAdvice(err error, inOutage string) error {
	switch noToken := c.CredentialsFault(); {
	case err == nil, errors.Is(err, context.Canceled):
	case noToken != nil:
		return noToken
	case errors.Is(err, bucket.ErrUnavailable):
		return fmt.Errorf("%w; %s", err, inOutage)
	case errors.Is(err, bucket.ErrPermission):
		return fmt.Errorf("%w; give these credentials the role storage.objectViewer, or choose others with --key-file", err)
	}
	return err
}

// pubSub returns the way to the service that announces the changes to a bucket.
func pubSub(ctx context.Context, auth *config.Auth) (dial events.Dialer, onUnauthenticated func(), err error) {
	if address := os.Getenv(events.EmulatorVariable); address != "" {
		return events.Emulator(address), nil, nil
	}
	if auth.Anonymous {
		return nil, nil, errors.New("a subscription needs credentials; remove --anonymous-access, or set " + events.EmulatorVariable)
	}
	client, err := gcsclient.NewSibling(ctx, gcsclient.Options{KeyFile: auth.KeyFile, TokenURL: auth.TokenURL, ReuseToken: auth.ReuseToken}, "pubsub", events.Scope)
	if err != nil {
		return nil, nil, err
	}
	return events.Service(client.Address, client.Authorization), client.Refused, nil
}

func (*gcsClient) checkWrites(context.Context, string, string, *request.Runner) error { return nil }
