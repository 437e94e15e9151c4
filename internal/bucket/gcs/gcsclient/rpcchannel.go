package gcsclient

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/url"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/api/option"
	"google.golang.org/api/option/internaloption"
	gtransport "google.golang.org/api/transport/grpc"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/stats/opentelemetry"

	pb "github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto"
	"github.com/cistern-fs/cistern/internal/bucket/request"
)

const (
	// A fixed window keeps a paused download from holding more memory than this.
	streamWindow = 4 << 20
	connWindow   = 1 << 30
	socketBuffer = 256 << 10
	maxMessage   = 256 << 20 // a page of a listing, with the most metadata
	pingInterval = 30 * time.Second
	pingTimeout  = 10 * time.Second
	// A connection carries 100 streams. Idle readers and idle writers each get this many, so that they alone add no connection.
	idleStreamsPerConn = 25
)

// reconnect is short, since package request pauses between attempts.
var reconnect = backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second}

// channel is the gRPC connections that the buckets of a mount share.
type channel struct {
	ctx           context.Context // of streams that outlast a call
	stop          context.CancelFunc
	data, control gtransport.ConnPool // one and the same, except with DirectPath
	fallback      *directRoute        // data, if that chooses between DirectPath and the ordinary route; or nil
	idleWriters   *semaphore.Weighted
	readers       *sharedReaders
}

// newChannel takes the options of each route. Those of DirectPath may be nil.
func newChannel(ctx context.Context, o Options, ordinary, direct []option.ClientOption) (*channel, error) {
	conns := max(o.GRPCConns, 1)
	ch := &channel{idleWriters: semaphore.NewWeighted(int64(conns * idleStreamsPerConn))}
	ch.ctx, ch.stop = context.WithCancel(ctx)
	err := ch.connect(o, ordinary, direct)
	if err == nil {
		ch.readers, err = newSharedReaders(ch.ctx, ch.data, conns*idleStreamsPerConn)
	}
	if err != nil {
		ch.close()
		return nil, fmt.Errorf("set up the gRPC client: %w", err)
	}
	return ch, nil
}

func (ch *channel) connect(o Options, ordinary, direct []option.ClientOption) error {
	control, err := dialPool(ch.ctx, o, ordinary, func(context.Context, error) {})
	if err != nil {
		return err
	}
	ch.control, ch.data = control, control
	if direct == nil {
		return nil
	}
	route := &directRoute{ordinary: control, onChange: o.OnDirectPath, suspected: make(chan struct{}, 1)}
	route.direct, err = dialPool(ch.ctx, o, direct, route.noteEnd)
	switch {
	case err != nil:
	case o.DirectPathOnly:
		ch.data = route.direct
	default:
		ch.data, ch.fallback = route, route
	}
	return err
}

// open returns the requests to a bucket. The first bucket is also the one by which DirectPath is probed.
func (ch *channel) open(info *bucketInfo) *rpcProtocol {
	if ch.fallback != nil {
		ch.fallback.startWatching(ch.ctx, info.name)
	}
	return &rpcProtocol{channel: ch, bucketInfo: info, path: pb.Buckets + info.name}
}

func routes(o Options, endpoint *url.URL, t *transport) (ordinary, direct []option.ClientOption) {
	port, security := "443", credentials.NewTLS(nil)
	if endpoint.Scheme == "http" {
		port, security = "80", insecure.NewCredentials()
	}
	address := option.WithEndpoint(net.JoinHostPort(endpoint.Hostname(), cmp.Or(endpoint.Port(), port)))
	h := &headers{transport: t, directPathOnly: o.DirectPathOnly}
	ordinary = append(dialOptions(o, h), address, option.WithoutAuthentication(), option.WithGRPCDialOption(grpc.WithTransportCredentials(security)))
	if t.tokens != nil {
		ordinary = append(ordinary, option.WithGRPCDialOption(grpc.WithPerRPCCredentials(h)))
	}
	// Looking for DirectPath asks the metadata server, which only Google's endpoint with credentials may do.
	if o.Endpoint != "" || t.tokens == nil || endpoint.Hostname() != "storage."+defaultUniverse {
		return ordinary, nil
	}
	return ordinary, append(dialOptions(o, h), address, option.WithAuthCredentials(h.credentials()), internaloption.EnableNewAuthLibrary(),
		internaloption.AllowNonDefaultServiceAccount(true), internaloption.EnableDirectPath(true), internaloption.EnableDirectPathXds())
}

func dialOptions(o Options, h *headers) []option.ClientOption {
	dial := []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(h.unary), grpc.WithChainStreamInterceptor(h.stream),
		grpc.WithStaticStreamWindowSize(streamWindow), grpc.WithStaticConnWindowSize(connWindow),
		grpc.WithReadBufferSize(socketBuffer), grpc.WithWriteBufferSize(socketBuffer),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessage)),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: pingInterval, Timeout: pingTimeout}),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: request.ConnectTimeout}),
		grpc.WithUserAgent(o.UserAgent),
	}
	if o.LocalAddress != "" { // a dialler of our own would bypass a proxy
		dial = append(dial, grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			return h.dialer.DialContext(ctx, "tcp", address)
		}))
	}
	if o.GRPCMetrics != nil {
		dial = append(dial, opentelemetry.DialOption(opentelemetry.Options{MetricsOptions: opentelemetry.MetricsOptions{MeterProvider: o.GRPCMetrics}}))
	}
	opts := []option.ClientOption{option.WithTelemetryDisabled()}
	for _, d := range dial {
		opts = append(opts, option.WithGRPCDialOption(d))
	}
	return opts
}

// awaitState connects, and returns the connection's state once that is one of wanted or ctx has ended.
func (ch *channel) awaitState(ctx context.Context, wanted ...connectivity.State) connectivity.State {
	conn := ch.control.Conn()
	conn.Connect()
	state := conn.GetState()
	for !slices.Contains(wanted, state) && conn.WaitForStateChange(ctx, state) {
		state = conn.GetState()
	}
	return state
}

func (ch *channel) close() {
	ch.stop()
	for _, pool := range []gtransport.ConnPool{ch.data, ch.control} {
		if pool != nil {
			_ = pool.Close()
		}
	}
}
