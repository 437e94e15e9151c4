package gcssim

import (
	"bytes"
	"context"
	"errors"
	"hash/crc32"
	"io"
	"net/http"
	"net/url"
	"sync"

	pb "github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto"
)

// messageBytes of content fit, with the rest of a message, in the largest buffer that gRPC keeps a pool of.
const messageBytes = 1<<20 - 64<<10

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// readable returns the object that c names, or replies with an error.
func (c *call) readable(generation int64) *Object {
	o := c.bucket.version(c.object, generation)
	if !c.exists(o, "generation") || !c.admits("if", o) {
		return nil
	}
	return o
}

// span returns the bytes that an offset, from the end if it is negative, and a limit, if it is not 0, ask for.
func (c *call) span(o *Object, offset, limit int64) (off, n int64, ok bool) {
	if offset > o.Size {
		c.fail(http.StatusRequestedRangeNotSatisfiable, "The requested range cannot be satisfied.")
		return 0, 0, false
	}
	if offset < 0 {
		offset = max(o.Size+offset, 0)
	}
	if limit == 0 {
		limit = o.Size
	}
	return offset, min(limit, o.Size-offset), true
}

// sendPieces passes each message's content on with its checksum, at least once, as the fault allows.
func (c *call) sendPieces(o *Object, off, n int64, send func(piece []byte, sum uint32, off int64) error) {
	if c.fault == LoseReply {
		return
	}
	if n == 0 {
		_ = send(nil, 0, off)
		return
	}
	paced, middle, end := c.pace(io.Discard, &c.server.stats.Downloaded), off+n/2, off+n
	if c.breaksBody() {
		end = middle
	}
	for off < end {
		piece := o.piece(off, min(end-off, messageBytes))
		sum := crc32.Checksum(piece, castagnoli)
		if c.fault == FlipByte && off <= middle && middle < off+int64(len(piece)) {
			piece = bytes.Clone(piece)
			piece[middle-off] ^= 0xff
		}
		_, _ = paced.Write(piece)
		err := send(piece, sum, off)
		if err != nil { // the client has left
			return
		}
		off += int64(len(piece))
	}
	if c.breaksBody() {
		c.breakOff()
	}
}

// readCall returns a call on the object that a request or its spec names.
func (r rpc) readCall(m pb.Message, query url.Values) (c *call, bucket string) {
	c = r.newCall(http.MethodGet, apiPath(m.Text("bucket"), "o", m.Text("object")), query)
	c.object = m.Text("object")
	bucket, _ = bucketIn(m.Text("bucket"))
	return c, bucket
}

func (r rpc) readObject() error {
	m, err := r.receive("ReadObjectRequest")
	if err != nil {
		return err
	}
	c, bucket := r.readCall(m, parameters(m, append(preconditions, "generation")...))
	return c.run(Read, bucket, c.needing(MayGet, func() {
		o := c.readable(m.Int("generation"))
		if o == nil {
			return
		}
		start, n, ok := c.span(o, m.Int("read_offset"), m.Int("read_limit"))
		if !ok {
			return
		}
		c.sendPieces(o, start, n, func(piece []byte, sum uint32, off int64) error {
			reply := pb.New("ReadObjectResponse")
			reply.Edit("checksummed_data").SetBytes("content", piece).SetCRC32C(sum)
			if off == start {
				c.bucket.describe(reply.Edit("metadata"), o, true)
				reply.Edit("content_range").SetInt("start", start).SetInt("end", start+n).SetInt("complete_length", o.Size)
			}
			return r.stream.SendMsg(reply.Proto())
		})
	}))
}

// readStream serves the ranges of one object at once, each as a request of its own. The first failure ends it.
type readStream struct {
	rpc
	spec   pb.Message
	ranges sync.WaitGroup
	ctx    context.Context
	end    context.CancelCauseFunc

	mu     sync.Mutex // held while a message is sent
	opened *Object
}

func (r rpc) bidiReadObject() error {
	m, err := r.receive("BidiReadObjectRequest")
	if err != nil {
		return err
	}
	s := &readStream{rpc: r, spec: m.Child("read_object_spec")}
	s.ctx, s.end = context.WithCancelCause(r.stream.Context())
	r.server.locked(func() { r.server.stats.ReadStreams++ })
	go s.serve(m)
	<-s.ctx.Done()
	s.mu.Lock() // so that no message is on its way
	defer s.mu.Unlock()
	if errors.Is(context.Cause(s.ctx), io.EOF) {
		return nil
	}
	return context.Cause(s.ctx)
}

func (s *readStream) serve(m pb.Message) {
	if !m.Has("read_ranges") {
		s.answer(Other, func(c *call, o *Object) { _ = s.send(c, o, pb.New("BidiReadObjectResponse")) })
	}
	var err error
	for err == nil {
		for span := range m.Children("read_ranges") {
			s.ranges.Go(func() { s.answer(Read, func(c *call, o *Object) { s.sendRange(c, o, span) }) })
		}
		m, err = s.receive("BidiReadObjectRequest")
	}
	s.ranges.Wait()
	s.end(err)
}

func (s *readStream) answer(kind Kind, handle func(*call, *Object)) {
	c, bucket := s.readCall(s.spec, parameters(s.spec, append(preconditions, "generation")...))
	c.r = c.r.WithContext(s.ctx)
	err := c.run(kind, bucket, c.needing(MayGet, func() {
		if o := s.object(c); o != nil {
			handle(c, o)
		}
	}))
	if err != nil {
		s.end(err)
	}
}

// object goes on returning the generation that the stream was opened on, even once that is replaced.
func (s *readStream) object(c *call) *Object {
	s.mu.Lock()
	opened := s.opened
	s.mu.Unlock()
	if opened == nil {
		return c.readable(s.spec.Int("generation"))
	}
	if live := c.bucket.Get(c.object); live != nil && live.Generation == opened.Generation {
		return live
	}
	return opened
}

func (s *readStream) sendRange(c *call, o *Object, span pb.Message) {
	start, n, ok := c.span(o, span.Int("read_offset"), span.Int("read_length"))
	if !ok {
		return
	}
	c.sendPieces(o, start, n, func(piece []byte, sum uint32, off int64) error {
		reply := pb.New("BidiReadObjectResponse")
		data := reply.Add("object_data_ranges").SetBool("range_end", off+int64(len(piece)) == start+n)
		data.Edit("checksummed_data").SetBytes("content", piece).SetCRC32C(sum)
		data.Edit("read_range").SetInt("read_id", span.Int("read_id")).SetInt("read_offset", off).SetInt("read_length", int64(len(piece)))
		return s.send(c, o, reply)
	})
}

func (s *readStream) send(c *call, o *Object, reply pb.Message) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return s.ctx.Err()
	}
	if s.opened == nil {
		s.opened = o
		c.bucket.describe(reply.Edit("metadata"), o, true)
		reply.Edit("read_handle").SetBytes("handle", []byte(o.Name))
	}
	return s.stream.SendMsg(reply.Proto())
}
