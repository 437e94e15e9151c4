package request

import (
	"context"
	"net"
	"sync"
)

const (
	connBuffer = 256 << 10
	// A read of longRead bytes is worth a system call of its own, which saves a copy.
	longRead = 64 << 10
)

var connBuffers = sync.Pool{New: func() any { return new([connBuffer]byte) }}

// Dial is the type of net.Dialer.DialContext.
type Dial func(ctx context.Context, network, address string) (net.Conn, error)

// Buffered gives each connection a read buffer. Without one, TLS makes a system call for each record of 16 KiB.
func Buffered(dial Dial) Dial {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return &bufferedConn{Conn: conn}, nil
	}
}

// bufferedConn borrows a buffer only while data is waiting, so that hundreds of connections share a few.
// It allows one Read at a time.
type bufferedConn struct {
	net.Conn
	buffer  *[connBuffer]byte // nil unless unread has bytes
	unread  []byte
	hasMore bool // the last read from the socket got all that it asked for
}

func (c *bufferedConn) Read(p []byte) (n int, err error) {
	if c.buffer == nil {
		if !c.hasMore || len(p) >= longRead {
			n, err = c.Conn.Read(p)
			c.hasMore = n == len(p) && n < longRead
			return n, err
		}
		c.buffer = connBuffers.Get().(*[connBuffer]byte)
		n, err = c.Conn.Read(c.buffer[:]) // a socket gives either bytes or an error
		c.unread, c.hasMore = c.buffer[:n], n == connBuffer
	}
	n = copy(p, c.unread)
	c.unread = c.unread[n:]
	if len(c.unread) == 0 {
		connBuffers.Put(c.buffer)
		c.buffer, c.unread = nil, nil
	}
	return n, err
}
