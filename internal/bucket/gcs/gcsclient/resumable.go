package gcsclient

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"

	"google.golang.org/api/googleapi"
	raw "google.golang.org/api/storage/v1"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
)

func (h *handle) StartUpload(ctx context.Context, t bucket.Target) (gcs.Resumable, error) {
	session, err := h.openSession(ctx, t)
	if err != nil {
		return nil, h.failed(ctx, "start upload of", t.Name, err)
	}
	return &upload{place: h.place, name: t.Name, session: &httpSession{handle: h, url: session}}, nil
}

func (h *handle) openSession(ctx context.Context, t bucket.Target) (string, error) {
	if err := checkName(t.Name); err != nil {
		return "", err
	}
	attrs, err := json.Marshal(toResource(t))
	if err != nil {
		return "", err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, h.uploadTo(t, "resumable"), bytes.NewReader(attrs))
	if err != nil {
		return "", err
	}
	req.Header.Set("Content-Type", jsonType)
	req.Header.Set("X-Upload-Content-Type", mediaType(t))
	res, err := h.http.Do(req)
	if err != nil {
		return "", err
	}
	defer discard(res)
	if err := googleapi.CheckResponse(res); err != nil {
		return "", err
	}
	session, err := res.Location()
	if err != nil {
		return "", failf(bucket.ErrInvalid, "the reply names no upload session")
	}
	return session.String(), nil
}

type httpSession struct {
	handle *handle
	url    string // it lets anyone who has it write the object
}

// status is a request with no bytes and no total.
func (s *httpSession) status(ctx context.Context) (receipt, error) {
	return s.send(ctx, nil, 0, 0, nil)
}

func (s *httpSession) send(ctx context.Context, data io.ReaderAt, start, end int64, whole *bucket.Content) (receipt, error) {
	req, err := newRequest(ctx, http.MethodPut, s.url, io.NewSectionReader(data, start, end-start), end-start)
	if err != nil {
		return receipt{}, err
	}
	span, total := "*", "*"
	if end > start {
		span = fmt.Sprintf("%d-%d", start, end-1)
	}
	if whole != nil {
		total = strconv.FormatInt(whole.Size, 10)
		req.Header.Set("X-Goog-Hash", "crc32c="+encodeCRC(whole.CRC32C))
	}
	req.Header.Set("Content-Range", "bytes "+span+"/"+total)
	// Asks for 308 as a header of a 200, since proxies take the status for a redirect.
	req.Header.Set("X-Guploader-No-308", "yes")
	res, err := s.handle.http.Do(req)
	if err != nil {
		return receipt{}, err
	}
	defer discard(res)
	if res.StatusCode == http.StatusPermanentRedirect || res.Header.Get("X-Http-Status-Code-Override") == "308" {
		return parseReceipt(res.Header.Get("Range"))
	}
	var resource raw.Object
	err = decodeReply(res, &resource)
	if err != nil {
		return receipt{}, withoutSession(req, err)
	}
	result, err := s.handle.fromResource(&resource)
	return receipt{result: result}, err
}

// parseReceipt reads a header such as "bytes=0-262143", which is absent while nothing is stored.
func parseReceipt(header string) (receipt, error) {
	if header == "" {
		return receipt{}, nil
	}
	last, err := strconv.ParseInt(strings.TrimPrefix(header, "bytes=0-"), 10, 64)
	if err != nil {
		return receipt{}, failf(bucket.ErrInvalid, "the service acknowledged the range %q", header)
	}
	return receipt{stored: last + 1}, nil
}

// withoutSession removes the session's ID from a reply that quotes it.
func withoutSession(req *http.Request, err error) error {
	if reply, ok := errors.AsType[*googleapi.Error](err); ok {
		if id := req.URL.Query().Get("upload_id"); id != "" {
			reply.Message = strings.ReplaceAll(message(reply), id, "…")
		}
	}
	return err
}

func (s *httpSession) cancel(ctx context.Context) {
	req, err := http.NewRequestWithContext(ctx, http.MethodDelete, s.url, http.NoBody)
	if err != nil {
		return
	}
	res, err := s.handle.http.Do(req)
	if err == nil {
		discard(res)
	}
}
