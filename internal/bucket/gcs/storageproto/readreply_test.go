package storageproto

import (
	"bytes"
	"slices"
	"testing"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
)

func decodeInPieces(wire []byte, size int) (*ReadReply, error) {
	var buffers mem.BufferSlice
	for piece := range slices.Chunk(wire, size) {
		buffers = append(buffers, mem.SliceBuffer(piece))
	}
	reply := new(ReadReply)
	return reply, readCodec{}.Unmarshal(buffers, reply)
}

func TestReadReplyMatchesTheUsualDecodingAndCopiesNoContent(t *testing.T) {
	content := bytes.Repeat([]byte("content"), 100)
	data, rest := New("ReadObjectResponse"), New("ReadObjectResponse")
	data.Edit("checksummed_data").SetBytes("content", content).SetCRC32C(7)
	rest.Edit("metadata").SetText("name", "f").SetInt("size", 700)
	first, _ := proto.Marshal(data.Proto())
	second, _ := proto.Marshal(rest.Proto())
	rest.Edit("checksummed_data").SetCRC32C(7)
	for _, wire := range [][]byte{slices.Concat(first, second), slices.Concat(second, first)} {
		for _, size := range []int{1, 5, len(wire)} {
			reply, err := decodeInPieces(wire, size)
			if err != nil || !bytes.Equal(bytes.Join(reply.Content, nil), content) || !proto.Equal(reply.Proto(), rest.Proto()) {
				t.Fatalf("in pieces of %d: got %v, %v", size, reply.Proto(), err)
			}
			if &reply.Content[0][0] != &wire[bytes.Index(wire, content)] {
				t.Errorf("in pieces of %d: the content was copied", size)
			}
		}
	}
	for end := 1; end < len(first); end++ {
		if _, err := decodeInPieces(first[:end], 5); err == nil {
			t.Errorf("accepted a message that ends after %d bytes", end)
		}
	}
}
