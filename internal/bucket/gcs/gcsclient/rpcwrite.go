package gcsclient

import (
	"context"
	"io"
	"sync"

	"google.golang.org/grpc"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	pb "github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto"
)

// pieceSize leaves room for the rest of a message in a buffer of 1 MiB, which gRPC keeps a pool of.
const pieceSize = 3 * gcs.SendAlignment

var pieces = sync.Pool{New: func() any { return new([pieceSize]byte) }}

// eachPiece passes the bytes from start to end on in order, and at least one piece.
func eachPiece(data io.ReaderAt, start, end int64, use func(piece []byte, off int64) error) error {
	buffer := pieces.Get().(*[pieceSize]byte)
	defer pieces.Put(buffer)
	if start == end {
		return use(nil, start)
	}
	for off := start; off < end; off += pieceSize {
		piece := buffer[:min(end-off, pieceSize)]
		_, err := data.ReadAt(piece, off)
		if err == nil {
			err = use(piece, off)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// sendContent sends the bytes from start to end in messages of the same type as first, which carries the first of them.
// It calls finish on the last message before that is sent.
func sendContent(stream grpc.ClientStream, first pb.Message, data io.ReaderAt, start, end int64, finish func(last pb.Message)) error {
	err := eachPiece(data, start, end, func(piece []byte, off int64) error {
		m := first
		if off > start {
			m = first.Blank()
		}
		m.SetInt("write_offset", off)
		if len(piece) > 0 {
			m.Edit("checksummed_data").SetBytes("content", piece).SetCRC32C(checksum.Of(piece))
		}
		if off+int64(len(piece)) == end {
			finish(m)
		}
		return stream.SendMsg(m.Proto())
	})
	return bucket.Unless(err, io.EOF) // The service has ended the stream, and its reply says why.
}

// write sends bytes in one call, of which first is the first message. Given the whole content, it commits.
func (h *rpcProtocol) write(ctx context.Context, first pb.Message, data io.ReaderAt, start, end int64, whole *bucket.Content) (receipt, error) {
	ctx, cancel := context.WithCancel(h.routed(ctx))
	defer cancel()
	stream, err := h.data.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true}, pb.Service+"WriteObject")
	if err != nil {
		return receipt{}, err
	}
	err = sendContent(stream, first, data, start, end, func(last pb.Message) {
		if whole != nil {
			last.SetBool("finish_write", true).Edit("object_checksums").SetCRC32C(whole.CRC32C)
		}
	})
	if err != nil {
		return receipt{}, err
	}
	_ = stream.CloseSend()
	reply := pb.New("WriteObjectResponse")
	err = stream.RecvMsg(reply.Proto())
	if err != nil {
		return receipt{}, err
	}
	return h.receiptOf(reply)
}

func (h *rpcProtocol) receiptOf(reply pb.Message) (receipt, error) {
	if !reply.Has("resource") {
		return receipt{stored: reply.Int("persisted_size")}, nil
	}
	result, err := h.fromMessage(reply.Child("resource"))
	return receipt{result: result}, err
}

func (h *rpcProtocol) withSpec(request pb.Message, t bucket.Target) pb.Message {
	spec := request.Edit("write_object_spec")
	h.describeIn(spec.Edit("resource"), t.Name, t.Attrs)
	setPreconditions(spec, t)
	return request
}

func (h *rpcProtocol) put(ctx context.Context, t bucket.Target, data io.ReaderAt, c bucket.Content) (*bucket.Object, error) {
	r, err := h.write(ctx, h.withSpec(pb.New("WriteObjectRequest"), t), data, 0, c.Size, &c)
	if err == nil && r.result == nil {
		err = errEmptyReply
	}
	return r.result, err
}

func (h *rpcProtocol) startUpload(ctx context.Context, t bucket.Target) (session, error) {
	reply, err := h.call(ctx, "StartResumableWrite", h.withSpec(pb.New("StartResumableWriteRequest"), t), "StartResumableWriteResponse")
	if err == nil && reply.Text("upload_id") == "" {
		err = errEmptyReply
	}
	return &rpcSession{h, reply.Text("upload_id")}, err
}

type rpcSession struct {
	via      *rpcProtocol
	uploadID string
}

func (s *rpcSession) id() string { return s.uploadID }

func (s *rpcSession) request(kind string) pb.Message {
	return pb.New(kind).SetText("upload_id", s.uploadID)
}

func (s *rpcSession) send(ctx context.Context, data io.ReaderAt, start, end int64, whole *bucket.Content) (receipt, error) {
	return s.via.write(ctx, s.request("WriteObjectRequest"), data, start, end, whole)
}

func (s *rpcSession) status(ctx context.Context) (receipt, error) {
	reply, err := s.via.call(ctx, "QueryWriteStatus", s.request("QueryWriteStatusRequest"), "QueryWriteStatusResponse")
	if err != nil {
		return receipt{}, err
	}
	return s.via.receiptOf(reply)
}

func (s *rpcSession) cancel(ctx context.Context) {
	_, _ = s.via.call(ctx, "CancelResumableWrite", s.request("CancelResumableWriteRequest"), "CancelResumableWriteResponse")
}
