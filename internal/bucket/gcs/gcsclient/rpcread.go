package gcsclient

import (
	"context"
	"errors"
	"hash/crc32"
	"io"

	"cloud.google.com/go/storage"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/cistern-fs/cistern/internal/bucket"
	pb "github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto"
)

// errDamaged is worth another attempt, since none of the damaged bytes has been passed on.
var errDamaged = failf(bucket.ErrUnavailable, "a message of the download did not match its checksum")

func (h *rpcHandle) Read(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	err := checkName(r.Name)
	if err != nil {
		return nil, h.describe("read", r.Name, err)
	}
	body, err := h.open(ctx, r)
	if err != nil {
		return nil, h.failed(ctx, "read", r.Name, err)
	}
	return &download{ctx: ctx, place: h.place, name: r.Name, body: body, left: r.Length}, nil
}

func (h *rpcHandle) open(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	if shared := h.readers.find(h, r); shared != nil {
		body, err := shared.read(ctx, r)
		if !errors.Is(err, errStreamEnded) {
			return body, err
		}
	}
	if h.zonal.Load() {
		return h.openChecked(ctx, r)
	}
	// As over HTTP, the caller checks what it assembles. The library would pass damaged bytes on before its error.
	body, err := h.plain.Bucket(h.name).Object(r.Name).Generation(int64(r.VersionID)).NewRangeReader(ctx, r.Offset, r.Length, storage.WithDisableReaderChecksum())
	if err != nil {
		return nil, err
	}
	if body.Remain() < r.Length { // by a size that may lag, if nobody has asked for the layout
		_ = body.Close()
		return h.openChecked(ctx, r)
	}
	return body, nil
}

// checkedBody verifies each message before it yields any of it, since an unfinalized object has no
// other checksum. Unlike the library's reader, it does not stop at a size that may lag.
type checkedBody struct {
	stream  grpc.ClientStream
	cancel  context.CancelFunc
	reply   pb.Message // the latest
	pending []byte
}

func (h *rpcHandle) openChecked(ctx context.Context, r bucket.Range) (*checkedBody, error) {
	request := pb.New("ReadObjectRequest").SetText("bucket", h.path).SetText("object", r.Name).SetInt("generation", int64(r.VersionID))
	request.SetInt("read_offset", r.Offset).SetInt("read_limit", r.Length)
	ctx, cancel := context.WithCancel(h.routed(ctx))
	stream, err := h.data.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, pb.Service+"ReadObject")
	if err != nil {
		cancel()
		return nil, err
	}
	_ = stream.SendMsg(request.Proto()) // its failure shows in the reply
	_ = stream.CloseSend()
	body := &checkedBody{stream: stream, cancel: cancel}
	err = body.receive()
	if span := body.reply.Child("content_range"); err == nil && body.reply.Has("content_range") && span.Int("end")-span.Int("start") < r.Length {
		err = errRangeMissing(r)
	}
	if err != nil {
		cancel()
		return nil, err
	}
	return body, nil
}

func (b *checkedBody) receive() error {
	b.reply = pb.New("ReadObjectResponse")
	err := b.stream.RecvMsg(b.reply.Proto())
	if err != nil {
		return err
	}
	data := b.reply.Child("checksummed_data")
	if sum, known := data.CRC32C(); known && sum != crc32.Checksum(data.Bytes("content"), castagnoli) {
		return errDamaged
	}
	b.pending = data.Bytes("content")
	return nil
}

func (b *checkedBody) Read(p []byte) (int, error) {
	for len(b.pending) == 0 {
		err := b.receive()
		if err != nil {
			return 0, err
		}
	}
	n := copy(p, b.pending)
	b.pending = b.pending[n:]
	return n, nil
}

func (b *checkedBody) Close() error {
	b.cancel()
	return nil
}

func (h *rpcHandle) measure(ctx context.Context, name string, generation bucket.VersionID) (int64, error) {
	body, err := h.openChecked(ctx, bucket.Range{Name: name, VersionID: generation, Offset: -1})
	if hasCode(err, codes.OutOfRange) || errors.Is(err, io.EOF) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	defer body.Close()
	start, stated := body.reply.Child("content_range").Int("start"), body.reply.Child("metadata").Int("size")
	n, err := io.Copy(io.Discard, body)
	return max(start+n, stated), err // storage-testbench states no range for such a read
}
