package gcsclient

import (
	"context"
	"errors"
	"hash/crc32"
	"io"
	"strings"
	"sync"

	"google.golang.org/grpc"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	pb "github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto"
)

// pieceSize leaves room for the rest of a message in a buffer of 1 MiB, which gRPC keeps a pool of.
const pieceSize = 3 * bucket.SendAlignment

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	pieces     = sync.Pool{New: func() any { return new([pieceSize]byte) }}
)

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

// write sends bytes in one call, of which first is the first message. Given the whole content, it commits.
func (h *rpcHandle) write(ctx context.Context, first pb.Message, data io.ReaderAt, start, end int64, whole *bucket.Content) (receipt, error) {
	ctx, cancel := context.WithCancel(h.routed(ctx))
	defer cancel()
	stream, err := h.data.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true}, pb.Service+"WriteObject")
	if err != nil {
		return receipt{}, err
	}
	err = eachPiece(data, start, end, func(piece []byte, off int64) error {
		m := first
		if off > start {
			m = pb.New("WriteObjectRequest")
		}
		m.SetInt("write_offset", off).Edit("checksummed_data").SetBytes("content", piece).SetCRC32C(crc32.Checksum(piece, castagnoli))
		if whole != nil && off+int64(len(piece)) == end {
			m.SetBool("finish_write", true).Edit("object_checksums").SetCRC32C(whole.CRC32C)
		}
		return stream.SendMsg(m.Proto())
	})
	if err != nil && !errors.Is(err, io.EOF) { // which says that the reply has come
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

func (p *place) receiptOf(reply pb.Message) (receipt, error) {
	if !reply.Has("resource") {
		return receipt{stored: reply.Int("persisted_size")}, nil
	}
	result, err := p.fromMessage(reply.Child("resource"))
	return receipt{result: result}, err
}

func (h *rpcHandle) withSpec(request pb.Message, t bucket.Target) pb.Message {
	spec := request.Edit("write_object_spec")
	h.describeIn(spec.Edit("resource"), t.Name, t.Attrs)
	setPreconditions(spec, t)
	return request
}

func (h *rpcHandle) Put(ctx context.Context, t bucket.Target, data io.ReaderAt, c bucket.Content) (*bucket.Object, error) {
	loan := &source{data: data}
	o, err := h.put(ctx, t, loan, c)
	err = loan.end(ctx, err)
	if err != nil {
		return nil, h.describe("write", t.Name, err)
	}
	return o, nil
}

func (h *rpcHandle) put(ctx context.Context, t bucket.Target, data io.ReaderAt, c bucket.Content) (*bucket.Object, error) {
	err := checkName(t.Name)
	if err != nil {
		return nil, err
	}
	r, err := h.write(ctx, h.withSpec(pb.New("WriteObjectRequest"), t), data, 0, c.Size, &c)
	if err != nil {
		return nil, err
	}
	if r.result == nil {
		return nil, errEmptyReply
	}
	return verified(r.result, c)
}

func (h *rpcHandle) StartUpload(ctx context.Context, t bucket.Target) (gcs.Resumable, error) {
	err := checkName(t.Name)
	if err != nil {
		return nil, h.describe("start upload of", t.Name, err)
	}
	reply, err := h.call(ctx, "StartResumableWrite", h.withSpec(pb.New("StartResumableWriteRequest"), t), "StartResumableWriteResponse")
	if err == nil && reply.Text("upload_id") == "" {
		err = errEmptyReply
	}
	if err != nil {
		return nil, h.failed(ctx, "start upload of", t.Name, err)
	}
	return &upload{place: h.place, name: t.Name, session: &rpcSession{handle: h, id: reply.Text("upload_id")}}, nil
}

type rpcSession struct {
	handle *rpcHandle
	id     string
}

func (s *rpcSession) request(kind string) pb.Message { return pb.New(kind).SetText("upload_id", s.id) }

func (s *rpcSession) send(ctx context.Context, data io.ReaderAt, start, end int64, whole *bucket.Content) (receipt, error) {
	r, err := s.handle.write(ctx, s.request("WriteObjectRequest"), data, start, end, whole)
	return r, s.withoutID(ctx, err)
}

func (s *rpcSession) status(ctx context.Context) (receipt, error) {
	reply, err := s.handle.call(ctx, "QueryWriteStatus", s.request("QueryWriteStatusRequest"), "QueryWriteStatusResponse")
	if err != nil {
		return receipt{}, s.withoutID(ctx, err)
	}
	return s.handle.receiptOf(reply)
}

func (s *rpcSession) cancel(ctx context.Context) {
	_, _ = s.handle.call(ctx, "CancelResumableWrite", s.request("CancelResumableWriteRequest"), "CancelResumableWriteResponse")
}

// withoutID removes the session's ID from a reply that quotes it.
func (s *rpcSession) withoutID(ctx context.Context, err error) error {
	known, classified := errors.AsType[*failure](classify(ctx, err))
	if !classified {
		return err
	}
	return failf(known.class, "%s", strings.ReplaceAll(known.text, s.id, "…"))
}
