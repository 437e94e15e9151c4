package gcs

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
)

func (h *handle) StartUpload(ctx context.Context, t bucket.Target) (bucket.Upload, error) {
	session, err := h.openSession(ctx, t)
	if err != nil {
		return nil, h.failed(ctx, "start upload of", t.Name, err)
	}
	return &upload{handle: h, name: t.Name, session: session}, nil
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

// upload is a resumable upload. It remembers enough that a failed call can simply be repeated.
type upload struct {
	handle  *handle
	name    string
	session string      // its URL, which lets anyone who has it write the object
	stored  int64       // bytes that the service has acknowledged
	unsure  bool        // a request failed, so the service may have more
	result  *raw.Object // once committed
}

func (u *upload) Send(ctx context.Context, data io.ReaderAt, end int64) error {
	return u.advance(ctx, data, end, nil)
}

func (u *upload) Finish(ctx context.Context, data io.ReaderAt, c bucket.Content) (*bucket.Object, error) {
	if err := u.advance(ctx, data, c.Size, &c); err != nil {
		return nil, err
	}
	o, err := verified(u.result, c)
	return o, u.handle.failed(ctx, "upload", u.name, err)
}

// advance sends the bytes before end and, given the whole content, commits.
func (u *upload) advance(ctx context.Context, data io.ReaderAt, end int64, whole *bucket.Content) error {
	loan := &source{data: data}
	var err error
	if u.unsure {
		err = u.sendSpan(ctx, loan, u.stored, nil) // with no bytes and no total, a status query
	}
	for err == nil && u.result == nil && (whole != nil || u.stored < end) {
		before := u.stored
		if err = u.sendSpan(ctx, loan, end, whole); err == nil && u.result == nil && u.stored == before {
			err = failf(bucket.ErrUnavailable, "the service kept none of the bytes sent")
		}
	}
	if err == nil && whole == nil && u.result != nil {
		err = failf(bucket.ErrInvalid, "the service committed the upload before its end")
	}
	if err = loan.end(ctx, err); err != nil {
		u.unsure = true
		return u.handle.describe("upload", u.name, err)
	}
	u.unsure = false
	return nil
}

// sendSpan makes one request, for the bytes from the last one acknowledged up to end.
func (u *upload) sendSpan(ctx context.Context, data io.ReaderAt, end int64, whole *bucket.Content) error {
	length := max(end-u.stored, 0)
	req, err := newRequest(ctx, http.MethodPut, u.session, io.NewSectionReader(data, u.stored, length), length)
	if err != nil {
		return err
	}
	span, total := "*", "*"
	if length > 0 {
		span = fmt.Sprintf("%d-%d", u.stored, end-1)
	}
	if whole != nil {
		total = strconv.FormatInt(whole.Size, 10)
		req.Header.Set("X-Goog-Hash", "crc32c="+encodeCRC(whole.CRC32C))
	}
	req.Header.Set("Content-Range", "bytes "+span+"/"+total)
	// Asks for 308 as a header of a 200, since proxies take the status for a redirect.
	req.Header.Set("X-Guploader-No-308", "yes")
	res, err := u.handle.http.Do(req)
	if err != nil {
		return err
	}
	defer discard(res)
	if res.StatusCode == http.StatusPermanentRedirect || res.Header.Get("X-Http-Status-Code-Override") == "308" {
		return u.acknowledge(res.Header.Get("Range"))
	}
	result := new(raw.Object)
	if err := decodeReply(res, result); err != nil {
		return withoutSession(req, err)
	}
	if result.Name == "" {
		return errEmptyReply
	}
	u.result = result
	return nil
}

// acknowledge takes in a header such as "bytes=0-262143", which is absent while nothing is stored.
func (u *upload) acknowledge(header string) error {
	var stored int64
	if header != "" {
		last, err := strconv.ParseInt(strings.TrimPrefix(header, "bytes=0-"), 10, 64)
		if err != nil {
			return failf(bucket.ErrInvalid, "the service acknowledged the range %q", header)
		}
		stored = last + 1
	}
	if stored < u.stored { // the caller may have dropped those bytes
		return failf(bucket.ErrInvalid, "the service holds %d bytes, having acknowledged %d", stored, u.stored)
	}
	u.stored = stored
	return nil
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

// Abort ignores failure: the service drops an idle session after a week.
func (u *upload) Abort(ctx context.Context) {
	if u.result != nil {
		return
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodDelete, u.session, http.NoBody)
	if err != nil {
		return
	}
	if res, err := u.handle.http.Do(req); err == nil {
		discard(res)
	}
}
