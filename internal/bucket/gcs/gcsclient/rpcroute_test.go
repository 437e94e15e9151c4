package gcsclient_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/longrunning/autogen/longrunningpb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func withDirectPath(t *testing.T, o gcsclient.Options, ordinary, direct *gcssim.Server) *gcsclient.Client {
	t.Helper()
	o.Endpoint, o.Anonymous, o.GRPC = ordinary.Endpoint, true, true
	client := newClient(t, o)
	check(t, client.UseAsDirectPath(t.Context(), o, direct.Host))
	return client
}

func TestBlockedDirectPathCostsNoCall(t *testing.T) {
	for name, block := range map[string]func(*gcssim.Server){
		"refused": (*gcssim.Server).Close,
		"silent":  func(s *gcssim.Server) { s.SetFaults(func(gcssim.Request) gcssim.Fault { return gcssim.Stall }) },
	} {
		t.Run(name, func(t *testing.T) {
			ordinary, direct := startServer(t), startServer(t)
			o := ordinary.Bucket("data").PutSynthetic("f", chunk)
			block(direct)
			b := withDirectPath(t, gcsclient.Options{}, ordinary, direct).Bucket("data")
			stored, err := b.Stat(t.Context(), "f")
			check(t, err)
			wantContent(t, b, stored, o.Bytes())
		})
	}
}

func TestDirectPathIsUsedForAsLongAsItWorks(t *testing.T) {
	t.Parallel()
	ordinary, direct := startServer(t), startServer(t)
	ordinary.Bucket("data").PutSynthetic("f", 1)
	direct.Bucket("data").PutSynthetic("f", 2)
	failures := make(chan error, 1)
	client := withDirectPath(t, gcsclient.Options{OnDirectPath: func(err error) { failures <- err }}, ordinary, direct)
	b := buckettest.Retrying(client.Bucket("data"), request.Policy{Deadline: time.Minute, MaxSleep: 20 * time.Millisecond})
	size := func() int64 {
		o, err := b.Stat(t.Context(), "f")
		check(t, err)
		return o.Size
	}
	for routed := size(); routed != 2; {
		routed = size()
	}
	direct.Close()
	if size() != 1 || <-failures == nil {
		t.Error("the ordinary route did not take over")
	}
}

func TestDirectPathOnlyIsCheckedBeyondTheControlConnection(t *testing.T) {
	ordinary, direct := startServer(t), startServer(t)
	ordinary.Bucket("data").PutSynthetic("f", 1)
	client := withDirectPath(t, gcsclient.Options{DirectPathOnly: true}, ordinary, direct)
	check(t, client.CheckDirectPath(t.Context(), "data"))
	direct.Close()
	err := client.CheckDirectPath(t.Context(), "data")
	if err == nil || !strings.Contains(err.Error(), "cannot be reached by DirectPath") {
		t.Errorf("got %v", err)
	}
	_, err = client.Bucket("data").Stat(t.Context(), "f")
	wantErr(t, err, bucket.ErrUnavailable)
}

func TestGRPCCarriesMoreCallsThanItsFirstConnectionsCan(t *testing.T) {
	const calls = 250
	s := startServer(t)
	o := s.Bucket("data").PutSynthetic("f", 10)
	b := overGRPC(t, s)
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	// No call is answered, and all are given up once the last has arrived.
	var arrived atomic.Int32
	s.SetFaults(func(gcssim.Request) gcssim.Fault {
		if arrived.Add(1) == calls {
			cancel()
		}
		return gcssim.Stall
	})
	var callers errgroup.Group
	for i := range calls {
		callers.Go(func() error {
			if i%2 == 0 {
				_, err := b.Stat(ctx, "f")
				return err
			}
			body, err := b.Read(ctx, bucket.Range{Name: "f", VersionID: bucket.VersionID(o.Generation), Length: 10})
			if err != nil {
				return err
			}
			return body.Close()
		})
	}
	err := callers.Wait()
	if !errors.Is(ctx.Err(), context.Canceled) {
		t.Errorf("%d calls arrived, and one gave %v", arrived.Load(), err)
	}
}

func TestRenameOfAFolderNamesNoBillingProject(t *testing.T) {
	server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		if len(metadata.ValueFromIncomingContext(stream.Context(), "x-goog-user-project")) > 0 {
			return status.Error(codes.PermissionDenied, "this call takes no billing project")
		}
		method, _ := grpc.MethodFromServerStream(stream)
		return stream.SendMsg(&longrunningpb.Operation{Name: "operations/1", Done: strings.HasSuffix(method, "GetOperation")})
	}))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	b := newClient(t, gcsclient.Options{Endpoint: listener.Addr().String(), Anonymous: true, GRPC: true, BillingProject: "payer"}).Bucket("data")
	check(t, b.RenameFolder(t.Context(), "a/", "b/"))
}
