package gcsclient

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net/url"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/cistern-fs/cistern/internal/bucket"
	pb "github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto"
	"github.com/cistern-fs/cistern/internal/bucket/request"
)

const (
	appendType   = "BidiWriteObjectRequest"
	redirectType = "BidiWriteObjectRedirectedError"
	// maxRedirects bounds one attempt. The service sends a redirect to route a stream to the object's zone.
	maxRedirects = 5
)

var errOtherWriter = bucket.Errorf(bucket.ErrPrecondition, "%v: another writer has taken the object over", bucket.ErrPrecondition)

// appender writes through a stream that it opens when needed. Before it takes its object over, it makes
// sure that whatever is there beyond its last receipt is its own, since a takeover ends the other writer.
type appender struct {
	handle  *handle // over rpc
	rpc     *rpcProtocol
	target  bucket.Target
	held    bucket.Version // by the last receipt
	sent    int64          // the service may hold this much
	doubt   doubt
	stream  *appendStream // or nil
	failure error         // final
}

// doubt is what a failed call may have done, besides storing bytes.
type doubt int

const (
	none doubt = iota
	mayHaveCreated
	mayHaveFinalized
)

type appendStream struct {
	grpc.ClientStream
	cancel    context.CancelFunc
	staysOpen bool // it has one of channel.idleWriters
}

func (a *appender) Flush(ctx context.Context, data io.ReaderAt, end int64, then bucket.Ending) (bucket.Version, error) {
	if a.failure != nil {
		return a.held, a.failure
	}
	body := request.Lend(data)
	err := a.handle.run(ctx, "append to", a.target.Name, func() error { return body.Release(a.flush(ctx, body, end, then)) })
	if err != nil {
		a.Abort()
	}
	if errors.Is(err, bucket.ErrPrecondition) {
		a.failure = err
	}
	return a.held, err
}

func (a *appender) flush(ctx context.Context, data io.ReaderAt, end int64, then bucket.Ending) error {
	if a.stream == nil {
		err := a.catchUp(ctx, data, end)
		if err != nil {
			return err
		}
	}
	if a.holds(end, then) && (a.stream == nil || then == bucket.KeepOpen) {
		return nil
	}
	redirect := pb.New(redirectType)
	for range maxRedirects {
		err := a.send(ctx, data, end, then, redirect)
		if !isRedirect(err, redirect) {
			return err
		}
		a.Abort()
		if redirect.Has("generation") { // The object exists, even if this stream was to create it.
			a.held.VersionID, a.held.Appendable = bucket.VersionID(redirect.Int("generation")), true
		}
	}
	return bucket.Errorf(bucket.ErrUnavailable, "the service redirected the stream %d times", maxRedirects)
}

// isRedirect reports whether the service wants the stream opened elsewhere, and if so fills in redirect.
func isRedirect(err error, redirect pb.Message) bool {
	for _, detail := range status.Convert(err).Proto().GetDetails() {
		if detail.UnmarshalTo(redirect.Proto()) == nil {
			return redirect.Has("routing_token")
		}
	}
	return false
}

// holds reports whether there is nothing left to send.
func (a *appender) holds(end int64, then bucket.Ending) bool {
	return a.held.VersionID != 0 && a.held.Size == end && (then != bucket.Finalize || !a.held.Appendable)
}

// send writes the bytes before end to the stream, which it opens if needed, and waits until they are stored.
func (a *appender) send(ctx context.Context, data io.ReaderAt, end int64, then bucket.Ending, redirect pb.Message) (err error) {
	first := pb.New(appendType)
	if a.stream == nil {
		first, err = a.open(ctx, redirect)
		if err != nil {
			return err
		}
	}
	s := a.stream
	stopWatching := context.AfterFunc(ctx, s.cancel)
	defer stopWatching()
	if then == bucket.KeepOpen && !s.staysOpen {
		s.staysOpen = a.rpc.idleWriters.TryAcquire(1)
	}
	if then == bucket.Finalize {
		a.doubt = mayHaveFinalized
	}
	a.sent = max(a.sent, end)
	err = sendContent(s, first, data, a.held.Size, end, func(last pb.Message) {
		last.SetBool("flush", true).SetBool("state_lookup", true).SetBool("finish_write", then == bucket.Finalize)
	})
	if err != nil {
		return err
	}
	closing := then != bucket.KeepOpen || !s.staysOpen
	if closing {
		defer a.Abort()
		_ = s.CloseSend()
	}
	return a.acknowledge(end, then, closing)
}

// acknowledge reads replies until one covers end or, if the stream is closing, until there are no more.
// The service may also report its progress unasked.
func (a *appender) acknowledge(end int64, then bucket.Ending, closing bool) error {
	stored := bucket.Version{VersionID: a.held.VersionID, Size: -1, Appendable: true}
	for closing || stored.Size < end {
		size, object, err := a.stream.receive()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return err
		}
		stored.Size = size
		stored.VersionID = cmp.Or(bucket.VersionID(object.Int("generation")), stored.VersionID)
		if then == bucket.Finalize && object.Has("generation") {
			stored = a.rpc.version(object.Int("generation"), size, checksumIn(object), true)
		}
	}
	if stored.VersionID == 0 || stored.Size != end || then == bucket.Finalize && stored.Appendable {
		return bucket.Errorf(bucket.ErrUnavailable, "the service did not acknowledge exactly %d bytes", end)
	}
	a.held, a.doubt = stored, none
	return nil
}

// open starts a stream, and returns the message with which its content is to begin. The stream outlasts ctx.
func (a *appender) open(ctx context.Context, redirect pb.Message) (first pb.Message, err error) {
	route := "appendable=true&bucket=" + pb.Buckets + url.QueryEscape(a.rpc.name)
	if redirect.Has("routing_token") {
		route += "&routing_token=" + redirect.Text("routing_token")
	}
	streaming, cancel := context.WithCancel(metadata.AppendToOutgoingContext(a.rpc.ctx, routingHeader, route))
	stopWatching := context.AfterFunc(ctx, cancel)
	defer stopWatching()
	a.stream = &appendStream{cancel: cancel}
	a.stream.ClientStream, err = a.rpc.data.NewStream(streaming, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, pb.Service+"BidiWriteObject")
	first = pb.New(appendType)
	switch {
	case err != nil:
		return first, err
	case a.held.VersionID != 0:
		return first, a.takeOver(redirect)
	}
	a.doubt = mayHaveCreated
	a.rpc.withSpec(first, a.target).Edit("write_object_spec").SetBool("appendable", true)
	return first, nil
}

// takeOver makes the new stream the object's writer, and checks that the object ends where it is expected to.
func (a *appender) takeOver(redirect pb.Message) error {
	request := pb.New(appendType)
	spec := request.Edit("append_object_spec").SetText("bucket", a.rpc.path).SetText("object", a.target.Name).SetInt("generation", int64(a.held.VersionID))
	if redirect.Has("write_handle") {
		spec.Edit("write_handle").SetBytes("handle", redirect.Child("write_handle").Bytes("handle"))
	}
	_ = a.stream.SendMsg(request.Proto()) // A failure shows in the reply.
	size, _, err := a.stream.receive()
	switch {
	case err != nil, size == a.held.Size:
		return err
	case size > a.held.Size && size <= a.sent: // The bytes may be from an earlier stream.
		return bucket.Errorf(bucket.ErrUnavailable, "the object grew while it was taken over")
	}
	return errOtherWriter
}

// receive waits for a reply that states a size. It also returns the object's description, which may be empty.
func (s *appendStream) receive() (size int64, object pb.Message, err error) {
	reply := pb.New("BidiWriteObjectResponse")
	for err == nil && !reply.Has("persisted_size") && !reply.Has("resource") {
		err = s.RecvMsg(reply.Proto())
	}
	object = reply.Child("resource")
	return max(reply.Int("persisted_size"), object.Int("size")), object, err
}

// catchUp moves held to the object's end, if the bytes up to there are this appender's.
func (a *appender) catchUp(ctx context.Context, data io.ReaderAt, end int64) error {
	live, err := a.look(ctx)
	if err != nil || live.VersionID == 0 {
		return err
	}
	if live.Size < a.held.Size || live.Size > min(a.sent, end) {
		return errOtherWriter
	}
	if live.Size > a.held.Size {
		err = a.compare(ctx, data, bucket.Range{Name: a.target.Name, VersionID: live.VersionID, Offset: a.held.Size, Length: live.Size - a.held.Size})
	}
	if err == nil {
		a.held = live
	}
	return err
}

// look returns the object as it is now, or no generation if it has yet to be created.
func (a *appender) look(ctx context.Context) (live bucket.Version, err error) {
	live = a.held
	if a.doubt == none && live.VersionID != 0 {
		live.Size, err = a.rpc.measure(ctx, a.target.Name, live.VersionID)
	}
	if a.doubt == none {
		return live, err
	}
	o, err := a.handle.Stat(ctx, a.target.Name)
	switch {
	case live.VersionID == 0 && (errors.Is(err, bucket.ErrNotFound) || err == nil && o.VersionID == a.target.IfVersion):
		return live, nil
	case err != nil:
		return live, err
	case o.VersionID == live.VersionID:
		return o.Version, nil
	}
	// A new generation is known by the time in its metadata.
	own := bucket.Write{Target: a.target, Result: bucket.Version{Size: o.Size}}
	if len(own.Metadata) == 0 || !own.Landed(o) || live.VersionID != 0 && a.doubt != mayHaveFinalized {
		return live, errOtherWriter
	}
	return o.Version, nil
}

func (a *appender) compare(ctx context.Context, data io.ReaderAt, r bucket.Range) error {
	body, err := a.rpc.readObject(ctx, r)
	if err != nil {
		return err
	}
	defer body.Close()
	theirs := make([]byte, min(r.Length, pieceSize))
	return eachPiece(data, r.Offset, r.Offset+r.Length, func(ours []byte, _ int64) error {
		_, err := io.ReadFull(body, theirs[:len(ours)])
		if err == nil && !bytes.Equal(ours, theirs[:len(ours)]) {
			return errOtherWriter
		}
		return err
	})
}

func (a *appender) Abort() {
	s := a.stream
	if s == nil {
		return
	}
	a.stream = nil
	s.cancel()
	if s.staysOpen {
		a.rpc.idleWriters.Release(1)
	}
}
