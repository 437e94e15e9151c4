package gcsclient

import (
	"bytes"
	"context"
	"encoding/xml"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strconv"

	"google.golang.org/api/googleapi"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/request"
)

// Multipart uploads always use the XML API, since neither of the others has them.

var errDirectPathOnly = bucket.Errorf(bucket.ErrInvalid, "gRPC has no multipart uploads, and no other route is allowed")

// sendXML returns the header of a reply that is no error, and passes its body to read, if that is set.
func (h *handle) sendXML(ctx context.Context, name, query string, r httpRequest, read func(io.Reader) error) (http.Header, error) {
	if h.xml == nil {
		return nil, errDirectPathOnly
	}
	r.url = h.xml.downloadURL + "/" + url.PathEscape(name) + "?" + query
	res, err := h.xml.send(ctx, r)
	if err != nil {
		return nil, err
	}
	defer discard(res)
	err = googleapi.CheckResponse(res)
	if err == nil && read != nil {
		err = read(res.Body)
	}
	return res.Header, err
}

func uploadQuery(u bucket.Multipart) string { return "uploadId=" + url.QueryEscape(u.ID) }

func (h *handle) StartMultipart(ctx context.Context, t bucket.Target) (string, error) {
	header := http.Header{}
	if t.StorageClass != "" {
		header.Set("X-Goog-Storage-Class", t.StorageClass)
	}
	if t.KMSKey != "" {
		header.Set("X-Goog-Encryption-Kms-Key-Name", t.KMSKey)
	}
	if t.ACL != nil { // A header can name only a predefined list.
		header.Set("X-Goog-Acl", "private")
	}
	return attempt(ctx, h, "start upload of", t.Name, func() (string, error) {
		var reply struct {
			ID string `xml:"UploadId"`
		}
		_, err := h.sendXML(ctx, t.Name, "uploads", httpRequest{method: http.MethodPost, header: header}, func(body io.Reader) error {
			text, err := io.ReadAll(body)
			if err == nil && (xml.Unmarshal(text, &reply) != nil || reply.ID == "") {
				err = bucket.Errorf(bucket.ErrInvalid, "the reply names no multipart upload")
			}
			return err
		})
		return reply.ID, err
	})
}

func (h *handle) SendPart(ctx context.Context, u bucket.Multipart, data io.ReaderAt, p bucket.Part) (string, error) {
	return attempt(ctx, h, "upload", u.Name, func() (string, error) {
		body := request.Lend(data)
		reply, err := h.sendXML(ctx, u.Name, "partNumber="+decimal(p.Index+1)+"&"+uploadQuery(u), httpRequest{
			method: http.MethodPut, header: http.Header{"X-Goog-Hash": {"crc32c=" + encodeCRC(p.CRC32C)}},
			body: io.NewSectionReader(body, p.Offset, p.Length), length: p.Length,
		}, nil)
		if refused, ok := errors.AsType[*googleapi.Error](err); ok && refused.Code == http.StatusBadRequest { // All else about a part is fixed.
			err = bucket.Errorf(bucket.ErrChecksum, "%v (HTTP %d: %s)", bucket.ErrChecksum, refused.Code, message(refused))
		}
		return reply.Get("ETag"), body.Release(err)
	})
}

type completion struct {
	XMLName xml.Name `xml:"CompleteMultipartUpload"`
	Part    []completedPart
}

type completedPart struct {
	PartNumber int
	ETag       string
}

func (h *handle) CompleteMultipart(ctx context.Context, u bucket.Multipart, etags []string) (bucket.VersionID, error) {
	var parts completion
	for i, etag := range etags {
		parts.Part = append(parts.Part, completedPart{i + 1, etag})
	}
	return attempt(ctx, h, "complete upload of", u.Name, func() (bucket.VersionID, error) {
		text, err := xml.Marshal(parts)
		if err != nil {
			return 0, err
		}
		request := httpRequest{method: http.MethodPost, header: http.Header{"Content-Type": {"application/xml"}}, body: bytes.NewReader(text), length: int64(len(text))}
		reply, err := h.sendXML(ctx, u.Name, uploadQuery(u), request, nil)
		generation, _ := strconv.ParseInt(reply.Get("X-Goog-Generation"), 10, 64)
		return bucket.VersionID(generation), err
	})
}

func (h *handle) AbortMultipart(ctx context.Context, u bucket.Multipart) error {
	return h.run(ctx, "cancel upload of", u.Name, func() error {
		_, err := h.sendXML(ctx, u.Name, uploadQuery(u), httpRequest{method: http.MethodDelete}, nil)
		return err
	})
}
