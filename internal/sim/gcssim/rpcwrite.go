package gcssim

import (
	"cmp"
	"errors"
	"hash/crc32"
	"io"
	"net/http"
	"net/url"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/protoadapt"

	pb "github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto"
)

// writeStream serves a stream of writes. The messages up to one that wants a reply count as one request.
type writeStream struct {
	rpc
	kind         string // of its messages
	bucket, name string
	query        url.Values
	attrs        attrs

	// One of these two says where the bytes go.
	session *session
	writer  *writer

	redirect error // ends the stream, once it is set
}

// batch is what one such request has carried.
type batch struct {
	offset int64
	pieces [][]byte
	last   pb.Message
	closed bool // the client has no more to send
}

func (r rpc) writeObject() error { return r.write("WriteObjectRequest", "WriteObjectResponse") }
func (r rpc) bidiWriteObject() error {
	return r.write("BidiWriteObjectRequest", "BidiWriteObjectResponse")
}

func (r rpc) write(requestKind, replyKind string) error {
	s := &writeStream{rpc: r, kind: requestKind}
	for first := true; ; first = false {
		m, err := r.receive(requestKind)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if first {
			s.aim(m)
		}
		c, reply := s.newCall(), pb.New(replyKind)
		var b batch
		err = c.run(Write, s.bucket, c.needing(MayCreate, func() { b = s.serve(c, m, reply) }))
		err = cmp.Or(err, s.redirect)
		if err == nil {
			err = r.stream.SendMsg(reply.Proto())
		}
		if err != nil || b.closed || b.last.Bool("finish_write") {
			return err
		}
	}
}

func (s *writeStream) bidirectional() bool { return s.kind == "BidiWriteObjectRequest" }

// aim reads where the stream leads from its first message.
func (s *writeStream) aim(m pb.Message) {
	switch {
	case m.Has("upload_id"):
		s.aimAtSession(m.Text("upload_id"))
	case s.bidirectional() && m.Has("append_object_spec"):
		spec := m.Child("append_object_spec")
		s.bucket, _ = bucketIn(spec.Text("bucket"))
		s.name, s.query, s.writer = spec.Text("object"), parameters(spec, "generation", "if_metageneration_match"), &writer{generation: spec.Int("generation")}
	case m.Child("write_object_spec").Bool("appendable"):
		s.aimAtSpec(m.Child("write_object_spec"))
		s.writer = new(writer)
	default:
		s.aimAtSpec(m.Child("write_object_spec"))
		s.session = s.newSession()
	}
}

func (s *writeStream) aimAtSpec(spec pb.Message) {
	object := spec.Child("resource")
	s.bucket, _ = bucketIn(object.Text("bucket"))
	s.name, s.attrs, s.query = object.Text("name"), attrsIn(object), parameters(spec, preconditions...)
	s.query.Set("kmsKeyName", object.Text("kms_key"))
}

// aimAtSession leaves the stream without a bucket if the session is unknown, so that it is not found.
func (s *writeStream) aimAtSession(id string) {
	s.session = s.server.session(id)
	if s.session != nil {
		s.bucket, s.name = s.session.bucket, s.session.attrs.Name
	}
}

func (s *writeStream) newSession() *session {
	return &session{bucket: s.bucket, attrs: s.attrs, query: s.query}
}

func (s *writeStream) newCall() *call {
	c := s.rpc.newCall(http.MethodPost, "/upload"+apiPath(s.bucket, "o"), s.query)
	c.object = s.name
	return c
}

func (s *writeStream) serve(c *call, m, reply pb.Message) (b batch) {
	if c.bucket.Zonal != (s.writer != nil) {
		c.fail(http.StatusBadRequest, "Zonal buckets take appendable writes, and no others do.")
		return b
	}
	takeover := s.bidirectional() && m.Has("append_object_spec")
	b, intact := s.receiveBatch(c, m, takeover)
	switch {
	case !intact:
		c.fail(http.StatusBadRequest, "The CRC32C of a message does not match its content.")
	case s.writer != nil:
		s.append(c, b, takeover, reply)
	default:
		s.upload(c, b, reply)
	}
	return b
}

// receiveBatch keeps the first half of the content if the fault breaks the body.
func (s *writeStream) receiveBatch(c *call, m pb.Message, takeover bool) (b batch, intact bool) {
	b.offset, intact = m.Int("write_offset"), true
	paced := c.pace(io.Discard, &c.server.stats.Uploaded)
	for {
		data := m.Child("checksummed_data")
		piece := data.Bytes("content")
		if c.fault == FlipByte && paced.sent == 0 && len(piece) > 0 {
			piece[len(piece)/2] ^= 0xff
		}
		_, _ = paced.Write(piece)
		if sum, known := data.CRC32C(); known && sum != crc32.Checksum(piece, castagnoli) {
			intact = false
		}
		b.pieces, b.last = append(b.pieces, piece), m
		if takeover || m.Bool("finish_write") || s.bidirectional() && m.Bool("state_lookup") {
			break
		}
		var err error
		m, err = s.receive(s.kind)
		b.closed = errors.Is(err, io.EOF)
		if b.closed {
			break
		}
		if err != nil {
			panic(http.ErrAbortHandler)
		}
	}
	if c.breaksBody() {
		b.pieces = firstBytes(b.pieces, paced.sent/2)
	}
	return b, intact
}

func firstBytes(pieces [][]byte, n int64) (kept [][]byte) {
	for _, piece := range pieces {
		piece = piece[:min(int64(len(piece)), n)]
		kept, n = append(kept, piece), n-int64(len(piece))
	}
	return kept
}

func (s *writeStream) upload(c *call, b batch, reply pb.Message) {
	end := b.offset
	for _, piece := range b.pieces {
		if !s.session.store(end, piece) {
			c.fail(http.StatusRequestedRangeNotSatisfiable, "The write would leave a gap.")
			return
		}
		end += int64(len(piece))
	}
	if c.breaksBody() {
		c.breakOff()
	}
	if sum, known := b.last.Child("object_checksums").CRC32C(); known {
		c.r.Header.Set("X-Goog-Hash", "crc32c="+encodeCRC(sum))
	}
	c.report(s.session, end, b.last.Bool("finish_write"), reply)
}

// report settles a session, and puts its state in reply.
func (c *call) report(s *session, size int64, final bool, reply pb.Message) {
	stored, done, _ := c.settle(s, size, final)
	if done == nil {
		reply.SetInt("persisted_size", stored)
		return
	}
	c.bucket.describe(reply.Edit("resource"), done, true)
}

func (s *writeStream) append(c *call, b batch, takeover bool, reply pb.Message) {
	opening := takeover || s.writer.generation == 0
	if s.writer.generation == 0 {
		created := c.create(s.attrs, Object{Unfinalized: true, writer: s.writer})
		if created == nil {
			return
		}
		s.writer.generation = created.Generation
	}
	route := strings.Join(metadata.ValueFromIncomingContext(s.stream.Context(), "x-goog-request-params"), "&")
	if c.bucket.RedirectsAppends && !strings.Contains(route, "routing_token="+routingToken) {
		s.redirect = redirectTo(s.writer.generation)
		return
	}
	o := s.extend(c, b, takeover)
	if o != nil && c.breaksBody() {
		c.breakOff()
	}
	switch {
	case o == nil:
	case opening || !o.Unfinalized:
		c.bucket.describe(reply.Edit("resource"), o, true).SetInt("size", o.Size)
	default:
		reply.SetInt("persisted_size", o.Size)
	}
}

const routingToken = "zone-a"

// redirectTo tells the client to open its stream again, as one that appends to an object which now exists.
func redirectTo(generation int64) error {
	detail := pb.New("BidiWriteObjectRedirectedError").SetText("routing_token", routingToken).SetInt("generation", generation)
	detail.Edit("write_handle").SetBytes("handle", []byte(routingToken))
	redirect, _ := status.New(codes.Aborted, "The stream is redirected.").WithDetails(protoadapt.MessageV1Of(detail.Proto()))
	return redirect.Err()
}

// extend returns the object with the batch added, or replies with an error.
func (s *writeStream) extend(c *call, b batch, takeover bool) *Object {
	c.bucket.mu.Lock()
	defer c.bucket.mu.Unlock()
	o := c.bucket.objects.values[s.name]
	switch {
	case o == nil || o.Generation != s.writer.generation:
		c.failMissing(s.name)
	case !o.Unfinalized || !takeover && o.writer != s.writer:
		c.fail(http.StatusPreconditionFailed, "The object is finalized, or has another writer.")
	case b.last.Has("checksummed_data") && b.offset != o.Size:
		c.fail(http.StatusRequestedRangeNotSatisfiable, "The write does not start at the end of the object.")
	case b.last.Bool("finish_write") && !c.breaksBody():
		return c.bucket.finalize(c.bucket.extend(o, s.writer, b.pieces...))
	default:
		return c.bucket.extend(o, s.writer, b.pieces...)
	}
	return nil
}

// onSession answers a unary request that names or starts a resumable upload.
func (r rpc) onSession(name string, handle func(s *writeStream, c *call, m, reply pb.Message)) error {
	m, err := r.receive(name + "Request")
	if err != nil {
		return err
	}
	s, reply := &writeStream{rpc: r}, pb.New(name+"Response")
	if name == "StartResumableWrite" {
		s.aimAtSpec(m.Child("write_object_spec"))
	} else {
		s.aimAtSession(m.Text("upload_id"))
	}
	c := s.newCall()
	err = c.run(Write, s.bucket, c.needing(MayCreate, c.unlessZonal(func() { handle(s, c, m, reply) })))
	if err != nil {
		return err
	}
	return r.stream.SendMsg(reply.Proto())
}

func (r rpc) startResumableWrite() error {
	return r.onSession("StartResumableWrite", func(s *writeStream, _ *call, _, reply pb.Message) {
		reply.SetText("upload_id", r.server.addSession(s.newSession()))
	})
}

func (r rpc) queryWriteStatus() error {
	return r.onSession("QueryWriteStatus", func(s *writeStream, c *call, _, reply pb.Message) { c.report(s.session, 0, false, reply) })
}

func (r rpc) cancelResumableWrite() error {
	return r.onSession("CancelResumableWrite", func(_ *writeStream, _ *call, m, _ pb.Message) { r.server.dropSession(m.Text("upload_id")) })
}
