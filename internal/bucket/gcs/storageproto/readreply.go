package storageproto

import (
	"encoding/binary"
	"errors"
	"io"
	"math"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

// contentPath is the numbers of the fields checksummed_data and, within that, content.
var contentPath = []protowire.Number{1, 1}

var errMalformed = errors.New("storageproto: malformed message")

// ReadReply is a ReadObjectResponse whose content stays in gRPC's buffers. Decoding it in the usual way would copy the content twice.
type ReadReply struct {
	Message             // without the content
	Content net.Buffers // valid until Free
	buffers mem.BufferSlice
}

// ReadReplies is the option for a stream whose replies are received into a *ReadReply.
func ReadReplies() grpc.CallOption { return grpc.ForceCodecV2(readCodec{encoding.GetCodecV2("proto")}) }

// Free gives the buffers back to gRPC.
func (r *ReadReply) Free() {
	r.buffers.Free()
	r.Content, r.buffers = nil, nil
}

type readCodec struct{ encoding.CodecV2 }

// Name is empty, because gRPC would add it to the content type, which the service then refuses.
func (readCodec) Name() string { return "" }

func (readCodec) Unmarshal(data mem.BufferSlice, into any) error {
	r := into.(*ReadReply)
	r.Free()
	data.Ref()
	r.Message, r.buffers = New("ReadObjectResponse"), data
	wire := data.Reader()
	defer wire.Close()
	rest, err := r.extract(wire, 0, contentPath)
	if err != nil {
		return err
	}
	return proto.Unmarshal(rest, r.Proto())
}

// extract reads the fields of a message, which ends where wire has after bytes left. It puts the field
// at path in r.Content, and returns the encoding of all the others.
func (r *ReadReply) extract(wire *mem.Reader, after int, path []protowire.Number) (rest []byte, err error) {
	for err == nil && wire.Remaining() > after {
		var header []byte
		var size int
		header, size, err = readFieldHeader(wire)
		if err != nil || size > wire.Remaining()-after {
			return nil, errMalformed
		}
		number, kind, tagSize := protowire.ConsumeTag(header)
		switch {
		case number != path[0] || kind != protowire.BytesType:
			rest = append(append(rest, header...), make([]byte, size)...)
			_, err = io.ReadFull(wire, rest[len(rest)-size:])
		case len(path) > 1:
			var inner []byte
			inner, err = r.extract(wire, wire.Remaining()-size, path[1:])
			rest = protowire.AppendBytes(append(rest, header[:tagSize]...), inner)
		default:
			r.Content, _ = wire.Peek(size, nil) // The size has been checked.
			_, err = wire.Discard(size)
		}
	}
	return rest, err
}

// readFieldHeader reads a field's tag, and the varint that follows it, if any. It returns them, and how many bytes the field has left.
func readFieldHeader(wire io.ByteReader) (header []byte, size int, err error) {
	tag, err := binary.ReadUvarint(wire)
	header = protowire.AppendVarint(nil, tag)
	_, kind := protowire.DecodeTag(tag)
	switch {
	case err != nil:
		return nil, 0, err
	case kind == protowire.Fixed32Type:
		return header, protowire.SizeFixed32(), nil
	case kind == protowire.Fixed64Type:
		return header, protowire.SizeFixed64(), nil
	}
	value, err := binary.ReadUvarint(wire)
	if kind == protowire.BytesType {
		size = int(min(value, math.MaxInt32))
	}
	return protowire.AppendVarint(header, value), size, err
}
