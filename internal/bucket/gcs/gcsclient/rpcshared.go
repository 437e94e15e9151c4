package gcsclient

import (
	"bytes"
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"cloud.google.com/go/storage"
	"github.com/hashicorp/golang-lru/v2/simplelru"
	"google.golang.org/api/option"
	"google.golang.org/api/option/internaloption"
	gtransport "google.golang.org/api/transport/grpc"
	"google.golang.org/grpc/codes"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	// maxSharedRange is the most that goes over a shared stream. A longer range would hold up the others.
	maxSharedRange = 1 << 20
	sharedIdleTime = 30 * time.Second
)

// errStreamEnded sends a range to a call of its own, since the fault may lie with the stream or another range.
var errStreamEnded = errors.New("the shared stream has ended")

// sharedReaders gives each generation that is being read at random one bidirectional stream, which
// spares its ranges the service's lookup and access check.
type sharedReaders struct {
	ctx     context.Context
	client  *storage.Client
	refused atomic.Bool // the endpoint has no such streams

	mu      sync.Mutex
	readers *simplelru.LRU[readerKey, *sharedReader]
}

type readerKey struct {
	bucket, name string
	generation   bucket.VersionID
}

type sharedReader struct {
	ctx    context.Context
	cancel context.CancelFunc
	stream atomic.Pointer[storage.MultiRangeDownloader] // once it is open

	// Guarded by sharedReaders.mu.
	idle    *time.Timer // nil until the stream is asked for
	lastEnd int64
}

// newSharedReaders turns off whatever in Google's client would look for credentials, ask the metadata server or repeat a call.
func newSharedReaders(ctx context.Context, pool gtransport.ConnPool, most int) (*sharedReaders, error) {
	client, err := storage.NewGRPCClient(ctx, storage.WithGRPCBidiReads(), gtransport.WithConnPool(pool),
		option.WithoutAuthentication(), storage.WithDisabledClientMetrics(), internaloption.EnableDirectPath(false))
	if err != nil {
		return nil, err
	}
	client.SetRetry(storage.WithPolicy(storage.RetryNever), storage.WithErrorFunc(func(error) bool { return false }))
	readers, err := simplelru.NewLRU(most, func(_ readerKey, r *sharedReader) { r.cancel() })
	return &sharedReaders{ctx: ctx, client: client, readers: readers}, err
}

// find returns an open stream for r, or nil. The second random read of a generation opens one, and does not wait for it.
func (s *sharedReaders) find(bucketName string, r bucket.Range) *sharedReader {
	if r.Offset == 0 || r.Length > maxSharedRange || s.refused.Load() {
		return nil
	}
	key := readerKey{bucketName, r.Name, r.VersionID}
	s.mu.Lock()
	defer s.mu.Unlock()
	reader, seen := s.readers.Get(key)
	if !seen || reader.ctx.Err() != nil {
		reader = &sharedReader{lastEnd: r.Offset}
		reader.ctx, reader.cancel = context.WithCancel(s.ctx)
		s.readers.Add(key, reader)
	}
	random := r.Offset != reader.lastEnd
	reader.lastEnd = r.Offset + r.Length
	if reader.idle != nil {
		reader.idle.Reset(sharedIdleTime)
	} else if random {
		reader.idle = time.AfterFunc(sharedIdleTime, reader.cancel)
		go s.keepOpen(reader, s.client.Bucket(bucketName).Object(r.Name).Generation(int64(r.VersionID)))
	}
	// A range past the size that the stream knows would end it.
	if stream := reader.stream.Load(); stream == nil || reader.lastEnd > stream.Attrs.Size {
		return nil
	}
	return reader
}

func (s *sharedReaders) keepOpen(reader *sharedReader, object *storage.ObjectHandle) {
	defer reader.cancel()
	stream, err := object.NewMultiRangeDownloader(reader.ctx)
	if hasCode(err, codes.Unimplemented) || hasCode(err, codes.InvalidArgument) || hasCode(err, codes.FailedPrecondition) {
		s.refused.Store(true)
	}
	if err != nil {
		return
	}
	reader.stream.Store(stream)
	<-reader.ctx.Done()
	_ = stream.Close()
}

// read waits for the whole range, since the library reports damage only after it has written the bytes.
func (r *sharedReader) read(ctx context.Context, span bucket.Range) (io.ReadCloser, error) {
	data, done := bytes.NewBuffer(make([]byte, 0, span.Length)), make(chan error, 1)
	r.stream.Load().Add(data, span.Offset, span.Length, func(_, _ int64, err error) { done <- err })
	select {
	case err := <-done:
		if err == nil && int64(data.Len()) == span.Length {
			return io.NopCloser(data), nil
		}
	case <-r.ctx.Done():
	case <-ctx.Done():
		if errors.Is(context.Cause(ctx), bucket.ErrUnavailable) { // it has stalled
			r.cancel()
		}
		return nil, ctx.Err()
	}
	r.cancel()
	return nil, errStreamEnded
}
