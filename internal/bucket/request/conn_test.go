package request

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"testing"
)

// socket has all of its data waiting, and counts its reads.
type socket struct {
	net.Conn
	data  *bytes.Reader
	reads int
}

func (s *socket) Read(p []byte) (int, error) {
	s.reads++
	return s.data.Read(p)
}

func TestBufferedConnJoinsShortReads(t *testing.T) {
	want := make([]byte, 8*connBuffer+100)
	_, _ = rand.NewChaCha8([32]byte{}).Read(want)
	for _, longest := range []int{16 << 10, 2 * connBuffer} {
		s, lengths := &socket{data: bytes.NewReader(want)}, rand.New(rand.NewPCG(1, 2))
		conn := &bufferedConn{Conn: s}
		var got []byte
		for {
			p := make([]byte, 1+lengths.IntN(longest))
			n, err := conn.Read(p)
			got = append(got, p[:n]...)
			if errors.Is(err, io.EOF) {
				break
			}
		}
		if !bytes.Equal(got, want) || s.reads > 16 || conn.buffer != nil {
			t.Errorf("with reads of up to %d bytes: right bytes %v, in %d calls; a buffer is kept: %v", longest, bytes.Equal(got, want), s.reads, conn.buffer != nil)
		}
	}
}
