package events

import (
	"context"
	"crypto/tls"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

const (
	// Scope is the one that a token needs.
	Scope = "https://www.googleapis.com/auth/pubsub"
	// EmulatorVariable names the HOST:PORT of a Pub/Sub emulator, as it does for Google's clients.
	EmulatorVariable = "PUBSUB_EMULATOR_HOST"
	// maxReplyBytes holds the largest message that Pub/Sub takes, so that none can block the rest.
	maxReplyBytes = 32 << 20
)

// Dialer makes a new connection, which closeConn ends.
type Dialer func() (client pubsubpb.SubscriberClient, closeConn func(), err error)

// Emulator connects without TLS, and so without credentials.
func Emulator(address string) Dialer {
	return dialer(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
}

// Service connects with TLS, and asks authorization for the header of each call.
func Service(address string, authorization func(context.Context) (string, error)) Dialer {
	return dialer(address, grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{})), grpc.WithPerRPCCredentials(bearer(authorization)))
}

func dialer(address string, options ...grpc.DialOption) Dialer {
	options = append(options, grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxReplyBytes)), grpc.WithDisableServiceConfig())
	return func() (pubsubpb.SubscriberClient, func(), error) {
		conn, err := grpc.NewClient(address, options...)
		if err != nil {
			return nil, nil, err
		}
		return pubsubpb.NewSubscriberClient(conn), func() { _ = conn.Close() }, nil
	}
}

type bearer func(context.Context) (string, error)

func (b bearer) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	header, err := b(ctx)
	return map[string]string{"authorization": header}, err
}

func (bearer) RequireTransportSecurity() bool { return true }
