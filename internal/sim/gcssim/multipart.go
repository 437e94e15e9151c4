package gcssim

import (
	"crypto/rand"
	"encoding/xml"
	"net/http"
	"strconv"
)

const (
	minPart  = 5 << 20
	maxParts = 10_000
)

// partUpload is a multipart upload of the XML API. Server.mu guards its parts.
type partUpload struct {
	object Object // without content
	parts  map[int]uploadedPart
}

type uploadedPart struct {
	etag    string
	content Object
}

// Unfinished returns how many multipart uploads hold parts, which the service bills until they are completed or cancelled.
func (s *Server) Unfinished() (count int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, u := range s.partUploads {
		count += min(len(u.parts), 1)
	}
	return count
}

func (c *call) partUpload() {
	id, s := c.query.Get("uploadId"), c.server
	s.mu.Lock()
	u := s.partUploads[id]
	s.mu.Unlock()
	switch {
	case c.r.Header.Get("X-Goog-If-Generation-Match") != "":
		c.fail(http.StatusBadRequest, "Multipart uploads take no preconditions.")
	case c.query.Has("uploads"):
		c.startParts()
	case u == nil || u.object.Name != c.object:
		c.fail(http.StatusNotFound, "The requested upload was not found.")
	case c.r.Method == http.MethodPut:
		c.putPart(u)
	case c.r.Method == http.MethodPost:
		c.completeParts(id, u)
	default:
		s.dropParts(id)
		c.w.WriteHeader(http.StatusNoContent)
	}
}

func (s *Server) dropParts(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.partUploads, id)
}

func (c *call) startParts() {
	h, id := c.r.Header, rand.Text()
	o := Object{Name: c.object, StorageClass: h.Get("X-Goog-Storage-Class"), KMSKey: h.Get("X-Goog-Encryption-Kms-Key-Name")}
	c.server.mu.Lock()
	c.server.partUploads[id] = &partUpload{object: o, parts: map[int]uploadedPart{}}
	c.server.mu.Unlock()
	_ = xml.NewEncoder(c.w).Encode(struct {
		XMLName xml.Name `xml:"InitiateMultipartUploadResult"`
		ID      string   `xml:"UploadId"`
	}{ID: id})
}

func (c *call) putPart(u *partUpload) {
	part := uploadedPart{etag: strconv.Quote(rand.Text())}
	part.content.grow(c.receive(c.r.Body))
	if c.breaksBody() {
		c.breakOff()
	}
	number, _ := strconv.Atoi(c.query.Get("partNumber"))
	claimed := c.r.Header.Get("X-Goog-Hash")
	if number < 1 || number > maxParts || claimed != "" && claimed != "crc32c="+encodeCRC(part.content.CRC32C) {
		c.fail(http.StatusBadRequest, "The part's number or its checksum is wrong.")
		return
	}
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	u.parts[number] = part
	c.w.Header().Set("ETag", part.etag)
}

func (c *call) completeParts(id string, u *partUpload) {
	var list struct {
		Part []struct {
			PartNumber int
			ETag       string
		}
	}
	valid := xml.NewDecoder(c.r.Body).Decode(&list) == nil && len(list.Part) > 0
	o := u.object
	c.server.mu.Lock()
	for i, named := range list.Part {
		part, sent := u.parts[named.PartNumber]
		last := i == len(list.Part)-1
		valid = valid && sent && part.etag == named.ETag && (last || part.content.Size >= minPart && named.PartNumber < list.Part[i+1].PartNumber)
		o.join(&part.content)
	}
	c.server.mu.Unlock()
	if !valid {
		c.fail(http.StatusBadRequest, "A part is missing, too small or out of order.")
		return
	}
	c.server.dropParts(id)
	c.bucket.mu.Lock()
	defer c.bucket.mu.Unlock()
	c.w.Header().Set("X-Goog-Generation", strconv.FormatInt(c.bucket.commit(&o).Generation, 10))
}
