package gcsclient

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	pb "github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto"
)

// errDamaged is worth another attempt, since none of the damaged bytes has been passed on.
var errDamaged = bucket.Errorf(bucket.ErrUnavailable, "a message of the download did not match its checksum")

func (h *rpcProtocol) read(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	if shared := h.readers.find(h.name, r); shared != nil {
		body, err := shared.read(ctx, r)
		if !errors.Is(err, errStreamEnded) {
			return body, err
		}
	}
	return h.readObject(ctx, r)
}

// rpcBody is the content of one ReadObject call.
type rpcBody struct {
	stream grpc.ClientStream
	cancel context.CancelFunc
	reply  pb.ReadReply // the latest
	left   int64        // bytes that have yet to arrive
	// verify is set for a zonal bucket, whose unfinalized objects have no checksum but those of the messages.
	// Elsewhere the caller checks what it assembles, as it does over HTTP.
	verify bool
}

// readObject returns once the first message has arrived.
func (h *rpcProtocol) readObject(ctx context.Context, r bucket.Range) (*rpcBody, error) {
	request := pb.New("ReadObjectRequest").SetText("bucket", h.path).SetText("object", r.Name).SetInt("generation", int64(r.VersionID))
	request.SetInt("read_offset", r.Offset).SetInt("read_limit", r.Length)
	ctx, cancel := context.WithCancel(h.routed(ctx))
	stream, err := h.data.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, pb.Service+"ReadObject", pb.ReadReplies())
	body := &rpcBody{stream: stream, cancel: cancel, left: r.Length, verify: h.zonal.Load()}
	if err == nil {
		_ = stream.SendMsg(request.Proto()) // A failure shows in the reply.
		err = body.receive()
	}
	if err == nil && body.reply.Has("content_range") {
		if span := body.reply.Child("content_range"); span.Int("end")-span.Int("start") < r.Length {
			err = r.NotInReply()
		}
	}
	if err != nil {
		_ = body.Close()
		return nil, err
	}
	return body, nil
}

func (b *rpcBody) receive() error {
	err := b.stream.RecvMsg(&b.reply)
	if err != nil {
		b.reply.Free()
		return err
	}
	var sum uint32
	for _, piece := range b.reply.Content {
		b.left -= int64(len(piece))
		if b.verify {
			sum = checksum.Extend(sum, piece)
		}
	}
	if want, known := b.reply.Child("checksummed_data").CRC32C(); b.verify && known && sum != want {
		b.reply.Free()
		return errDamaged
	}
	if b.left == 0 && len(b.reply.Content) > 0 { // Reading the status keeps the call from being counted as cancelled.
		_ = b.stream.RecvMsg(new(pb.ReadReply))
	}
	return nil
}

func (b *rpcBody) Read(p []byte) (int, error) {
	for len(b.reply.Content) == 0 {
		err := b.receive()
		if err != nil {
			return 0, err
		}
	}
	n, _ := b.reply.Content.Read(p) // Its only error is the end of this message.
	return n, nil
}

func (b *rpcBody) Close() error {
	b.cancel()
	b.reply.Free()
	return nil
}

func (h *rpcProtocol) measure(ctx context.Context, name string, generation bucket.VersionID) (int64, error) {
	body, err := h.readObject(ctx, bucket.Range{Name: name, VersionID: generation, Offset: -1})
	if hasCode(err, codes.OutOfRange) || errors.Is(err, io.EOF) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	defer body.Close()
	start, stated := body.reply.Child("content_range").Int("start"), body.reply.Child("metadata").Int("size")
	n, err := io.Copy(io.Discard, body)
	return max(start+n, stated), err // storage-testbench states no range for such a read.
}
