package gcsclient

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"google.golang.org/api/googleapi"
	raw "google.golang.org/api/storage/v1"

	"github.com/cistern-fs/cistern/internal/bucket"
)

func (h *httpProtocol) uploadTo(t bucket.Target, uploadType string) string {
	p := writeParams(t)
	p["uploadType"], p["name"] = uploadType, t.Name
	return h.withQuery(h.uploadURL, p)
}

// mediaType labels the bytes of an upload. The type in the resource, if any, is the one stored.
func mediaType(t bucket.Target) string {
	if t.ContentType == "" || strings.ContainsFunc(t.ContentType, func(r rune) bool { return r < ' ' || r > '~' }) {
		return "application/octet-stream"
	}
	return t.ContentType
}

// put frames the multipart body by hand, so that it has a length and needs no pipe or buffer.
func (h *httpProtocol) put(ctx context.Context, t bucket.Target, data io.ReaderAt, c bucket.Content) (*bucket.Object, error) {
	resource := toResource(t)
	resource.Crc32c = encodeCRC(c.CRC32C)
	attrs, err := resource.MarshalJSON()
	if err != nil {
		return nil, err
	}
	boundary := rand.Text()
	head := "--" + boundary + "\r\nContent-Type: " + jsonType + "\r\n\r\n" + string(attrs) +
		"\r\n--" + boundary + "\r\nContent-Type: " + mediaType(t) + "\r\n\r\n"
	tail := "\r\n--" + boundary + "--\r\n"
	return h.fromResource(decode[raw.Object](h.send(ctx, httpRequest{ //nolint:bodyclose // decode closes it
		method: http.MethodPost, url: h.uploadTo(t, "multipart"),
		header: http.Header{"Content-Type": {"multipart/related; boundary=" + boundary}},
		body:   io.MultiReader(strings.NewReader(head), io.NewSectionReader(data, 0, c.Size), strings.NewReader(tail)),
		length: int64(len(head)+len(tail)) + c.Size,
	})))
}

func (h *httpProtocol) startUpload(ctx context.Context, t bucket.Target) (session, error) {
	request, err := jsonRequest(http.MethodPost, h.uploadTo(t, "resumable"), toResource(t))
	if err != nil {
		return nil, err
	}
	request.header.Set("X-Upload-Content-Type", mediaType(t))
	res, err := h.send(ctx, request)
	if err != nil {
		return nil, err
	}
	defer discard(res)
	if err := googleapi.CheckResponse(res); err != nil {
		return nil, err
	}
	location, err := res.Location()
	if err != nil {
		return nil, bucket.Errorf(bucket.ErrInvalid, "the reply names no upload session")
	}
	return &httpSession{h, location}, nil
}

type httpSession struct {
	via *httpProtocol
	url *url.URL
}

func (s *httpSession) id() string { return s.url.Query().Get("upload_id") }

// status is a request with no bytes and no total.
func (s *httpSession) status(ctx context.Context) (receipt, error) {
	return s.send(ctx, nil, 0, 0, nil)
}

func (s *httpSession) send(ctx context.Context, data io.ReaderAt, start, end int64, whole *bucket.Content) (receipt, error) {
	// This asks for the status 308 as a header of a 200, since proxies take that status for a redirect.
	header := http.Header{"X-Guploader-No-308": {"yes"}}
	span, total := "*", "*"
	if end > start {
		span = fmt.Sprintf("%d-%d", start, end-1)
	}
	if whole != nil {
		total = decimal(whole.Size)
		header.Set("X-Goog-Hash", "crc32c="+encodeCRC(whole.CRC32C))
	}
	header.Set("Content-Range", "bytes "+span+"/"+total)
	res, err := s.via.send(ctx, httpRequest{http.MethodPut, s.url.String(), header, io.NewSectionReader(data, start, end-start), end - start})
	if err == nil && (res.StatusCode == http.StatusPermanentRedirect || res.Header.Get("X-Http-Status-Code-Override") == "308") {
		discard(res)
		return parseReceipt(res.Header.Get("Range"))
	}
	result, err := s.via.fromResource(decode[raw.Object](res, err))
	return receipt{result: result}, err
}

// parseReceipt reads a header such as "bytes=0-262143", which is absent while nothing is stored.
func parseReceipt(header string) (receipt, error) {
	if header == "" {
		return receipt{}, nil
	}
	last, err := strconv.ParseInt(strings.TrimPrefix(header, "bytes=0-"), 10, 64)
	if err != nil {
		return receipt{}, bucket.Errorf(bucket.ErrInvalid, "the service acknowledged the range %q", header)
	}
	return receipt{stored: last + 1}, nil
}

func (s *httpSession) cancel(ctx context.Context) { _ = s.via.remove(ctx, s.url.String()) }
