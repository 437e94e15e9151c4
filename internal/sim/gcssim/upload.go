package gcssim

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"
)

const (
	chunkAlignment = 256 << 10
	// statusCancelled is the service's answer to the deletion of a session.
	statusCancelled = 499
	// maxReserve bounds the memory set aside on the word of a Content-Length.
	maxReserve = 256 << 20
)

// session is a resumable upload.
type session struct {
	bucket string // for gRPC, whose later requests do not name it
	attrs  attrs
	query  url.Values // of the first request, which holds the preconditions

	mu      sync.Mutex // guards the rest; taken before Bucket.mu
	content Object
	done    *Object
}

// receive returns the content in r, or its first half if the fault breaks the body.
func (c *call) receive(r io.Reader) []byte {
	b := bytes.NewBuffer(make([]byte, 0, min(max(c.r.ContentLength, 0), maxReserve)))
	if c.breaksBody() && c.r.ContentLength > 0 {
		r = io.LimitReader(r, c.r.ContentLength/2)
	}
	if _, err := io.Copy(c.pace(b, &c.server.stats.Uploaded), r); err != nil {
		panic(http.ErrAbortHandler)
	}
	if c.fault == FlipByte && b.Len() > 0 {
		b.Bytes()[b.Len()/2] ^= 0xff
	}
	return b.Bytes()
}

func (c *call) upload() {
	switch {
	case c.query.Has("upload_id"):
		c.continueSession()
	case c.query.Get("uploadType") == "resumable":
		c.startSession()
	case c.query.Get("uploadType") == "multipart":
		c.uploadMultipart()
	default:
		c.uploadWhole(attrs{ContentType: c.r.Header.Get("Content-Type")}, c.r.Body)
	}
}

func (c *call) uploadMultipart() {
	var a attrs
	_, params, _ := mime.ParseMediaType(c.r.Header.Get("Content-Type"))
	parts := multipart.NewReader(c.r.Body, params["boundary"])
	part, err := parts.NextPart()
	if err == nil {
		err = json.NewDecoder(part).Decode(&a)
	}
	if err == nil {
		part, err = parts.NextPart()
	}
	if err != nil {
		c.fail(http.StatusBadRequest, err.Error())
		return
	}
	c.uploadWhole(a, part)
}

func (c *call) uploadWhole(a attrs, body io.Reader) {
	var content Object
	content.grow(c.receive(body))
	if c.breaksBody() {
		c.breakOff()
	}
	if o := c.create(a, content); o != nil {
		c.respondObject(o)
	}
}

func (c *call) startSession() {
	s := &session{query: c.query}
	if !decode(c, &s.attrs) {
		return
	}
	query := url.Values{"upload_id": {c.server.addSession(s)}, "name": {cmp.Or(c.object, s.attrs.Name)}, "userProject": c.query["userProject"]}
	c.w.Header().Set("Location", "http://"+c.r.Host+c.r.URL.Path+"?"+query.Encode())
}

func (s *Server) addSession(added *session) (id string) {
	id = rand.Text()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sessions[id] = added
	return id
}

// session returns nil for an unknown one.
func (s *Server) session(id string) *session {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sessions[id]
}

func (s *Server) dropSession(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.sessions, id)
}

func (c *call) continueSession() {
	id := c.query.Get("upload_id")
	s := c.server.session(id)
	switch {
	case s == nil:
		c.fail(http.StatusNotFound, "No such upload.")
	case c.r.Method == http.MethodDelete:
		c.server.dropSession(id)
		c.fail(statusCancelled, "The upload was cancelled.")
	default:
		c.uploadChunk(s)
	}
}

// uploadChunk also answers a status query, which is a chunk with no span.
func (c *call) uploadChunk(s *session) {
	span, total, _ := strings.Cut(strings.TrimPrefix(c.r.Header.Get("Content-Range"), "bytes "), "/")
	first, _, hasData := strings.Cut(span, "-")
	off, _ := strconv.ParseInt(first, 10, 64)
	data := c.receive(c.r.Body)
	if hasData && c.breaksBody() {
		s.store(off, data[:len(data)-len(data)%chunkAlignment])
		c.breakOff()
	}
	if hasData && (total == "*" && len(data)%chunkAlignment != 0 || !s.store(off, data)) {
		c.fail(http.StatusBadRequest, "Invalid chunk: a gap, or not a multiple of 256 KiB.")
		return
	}
	size, err := strconv.ParseInt(total, 10, 64)
	stored, done, ok := c.settle(s, size, err == nil)
	if !ok {
		return
	}
	if done != nil {
		c.respondObject(done)
		return
	}
	if stored > 0 {
		c.w.Header().Set("Range", fmt.Sprintf("bytes=0-%d", stored-1))
	}
	if c.r.Header.Get("X-Guploader-No-308") == "yes" {
		c.w.Header().Set("X-Http-Status-Code-Override", "308")
	} else {
		c.w.WriteHeader(http.StatusPermanentRedirect)
	}
}

// settle commits a session that has reached its final size, and returns what it holds, unless it has replied with an error.
func (c *call) settle(s *session, size int64, final bool) (stored int64, done *Object, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.done == nil && final && size == s.content.Size {
		c.query = s.query
		made := c.create(s.attrs, s.content)
		if made == nil {
			return 0, nil, false
		}
		// A finished session lives on to answer a repeat, and must not keep the content in memory.
		s.done, s.content = new(*made), Object{Size: size}
		s.done.extents = nil
		return 0, made, true
	}
	return s.content.Size, s.done, true
}

// store ignores the bytes that the session already has, and refuses a gap.
func (s *session) store(off int64, data []byte) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.done != nil {
		return true
	}
	if off > s.content.Size {
		return false
	}
	s.content.grow(data[min(s.content.Size-off, int64(len(data))):])
	return true
}
