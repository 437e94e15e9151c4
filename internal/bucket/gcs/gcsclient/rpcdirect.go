package gcsclient

import (
	"context"
	"errors"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/googleapis/gax-go/v2"
	gtransport "google.golang.org/api/transport/grpc"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/cistern-fs/cistern/internal/bucket"
	pb "github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto"
)

const (
	// directProbeTimeout leaves most of the default retry deadline for the ordinary route.
	directProbeTimeout = 10 * time.Second
	// directProbeAttempts keeps one transient error from being taken for a blocked route.
	directProbeAttempts = 3
	// The least time between probes, after one that has succeeded and after one that has failed.
	directWorksPause  = time.Second
	directFailedPause = time.Minute
)

// directRoute is a gtransport.ConnPool that uses DirectPath only while that is known to work. A firewall
// can block it and leave the ordinary route open, and only a call that names a bucket shows that.
type directRoute struct {
	direct, ordinary gtransport.ConnPool
	onChange         func(failure error) // or nil
	works            atomic.Bool
	suspected        chan struct{} // holds a request for a probe
	watching         sync.Once
}

func (r *directRoute) current() gtransport.ConnPool {
	if r.works.Load() {
		return r.direct
	}
	return r.ordinary
}

// noteEnd is told how each call over DirectPath ends, and asks for a probe if the route may be blocked.
func (r *directRoute) noteEnd(call context.Context, err error) {
	stalled := err != nil && errors.Is(context.Cause(call), bucket.ErrUnavailable)
	if stalled || hasCode(err, codes.Unavailable) || hasCode(err, codes.DeadlineExceeded) {
		select {
		case r.suspected <- struct{}{}:
		default:
		}
	}
}

// startWatching probes in the background until ctx ends, so no call waits for that.
func (r *directRoute) startWatching(ctx context.Context, bucketName string) {
	r.watching.Do(func() { go r.watch(ctx, bucketName) })
}

func (r *directRoute) watch(ctx context.Context, bucketName string) {
	for failing := false; ; {
		err := probe(ctx, r.direct, bucketName)
		if ctx.Err() != nil {
			return
		}
		r.works.Store(err == nil)
		if failing != (err != nil) && r.onChange != nil {
			r.onChange(err)
		}
		failing = err != nil
		if failing {
			_ = gax.Sleep(ctx, directFailedPause)
			continue
		}
		_ = gax.Sleep(ctx, directWorksPause)
		select {
		case <-r.suspected:
		case <-ctx.Done():
			return
		}
	}
}

// probe looks up an object. Any answer about that object shows that the route works, a refusal included.
func probe(ctx context.Context, route grpc.ClientConnInterface, bucketName string) (err error) {
	ctx, cancel := context.WithTimeout(ctx, directProbeTimeout)
	defer cancel()
	ctx = metadata.AppendToOutgoingContext(ctx, routingHeader, "bucket="+url.QueryEscape(pb.Buckets+bucketName))
	request := pb.New("GetObjectRequest").SetText("bucket", pb.Buckets+bucketName).SetText("object", probeName)
	for range directProbeAttempts {
		err = route.Invoke(ctx, pb.Service+"GetObject", request.Proto(), pb.New("Object").Proto())
		if err == nil || hasCode(err, codes.NotFound) || hasCode(err, codes.PermissionDenied) {
			return nil
		}
		_ = gax.Sleep(ctx, reconnect.BaseDelay)
	}
	return errors.New(sanitized(err.Error()))
}

// CheckDirectPath is for Options.DirectPathOnly, under which a bucket may answer Layout and no other call.
func (c *Client) CheckDirectPath(ctx context.Context, bucketName string) error {
	ch, err := c.dial()
	if err != nil {
		return err
	}
	err = probe(ctx, ch.data, bucketName)
	if err == nil || ctx.Err() != nil {
		return ctx.Err()
	}
	return bucket.Errorf(bucket.ErrUnavailable, "the bucket %q cannot be reached by DirectPath (%v); open that route, or drop --grpc-path-strategy=direct-path-only", bucketName, err)
}

func (r *directRoute) Conn() *grpc.ClientConn { return r.current().Conn() }

func (r *directRoute) Num() int { return r.current().Num() }

// Close leaves the ordinary route to its owner.
func (r *directRoute) Close() error { return r.direct.Close() }

func (r *directRoute) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	return r.current().Invoke(ctx, method, request, reply, opts...)
}

func (r *directRoute) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return r.current().NewStream(ctx, desc, method, opts...)
}
