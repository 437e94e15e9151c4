package gcsclient

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"io"
	"net/http"
	"strconv"
	"strings"

	raw "google.golang.org/api/storage/v1"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	jsonType   = "application/json; charset=UTF-8"
	binaryType = "application/octet-stream"
)

func (h *handle) uploadTo(t bucket.Target, uploadType string) string {
	params := h.query(objectFields)
	params.Set("uploadType", uploadType)
	params.Set("name", t.Name)
	params.Set("ifGenerationMatch", strconv.FormatInt(int64(t.IfVersion), 10))
	if t.IfAttrs != 0 {
		params.Set("ifMetagenerationMatch", strconv.FormatInt(int64(t.IfAttrs), 10))
	}
	if t.KMSKey != "" {
		params.Set("kmsKeyName", t.KMSKey)
	}
	return h.uploadURL + "?" + params.Encode()
}

// mediaType labels the bytes of an upload. The type in the resource, if any, is the one stored.
func mediaType(t bucket.Target) string {
	if t.ContentType == "" || strings.ContainsFunc(t.ContentType, func(r rune) bool { return r < ' ' || r > '~' }) {
		return binaryType
	}
	return t.ContentType
}

func (h *handle) Put(ctx context.Context, t bucket.Target, data io.ReaderAt, c bucket.Content) (*bucket.Object, error) {
	loan := &source{data: data}
	o, err := h.putMultipart(ctx, t, loan, c)
	if err = loan.end(ctx, err); err != nil {
		return nil, h.describe("write", t.Name, err)
	}
	return o, nil
}

// putMultipart frames the body by hand, so that it has a length and needs no pipe or buffer.
func (h *handle) putMultipart(ctx context.Context, t bucket.Target, data io.ReaderAt, c bucket.Content) (*bucket.Object, error) {
	if err := checkName(t.Name); err != nil {
		return nil, err
	}
	resource := toResource(t)
	resource.Crc32c = encodeCRC(c.CRC32C)
	attrs, err := json.Marshal(resource)
	if err != nil {
		return nil, err
	}
	boundary := rand.Text()
	head := "--" + boundary + "\r\nContent-Type: " + jsonType + "\r\n\r\n" + string(attrs) +
		"\r\n--" + boundary + "\r\nContent-Type: " + mediaType(t) + "\r\n\r\n"
	tail := "\r\n--" + boundary + "--\r\n"
	body := io.MultiReader(strings.NewReader(head), io.NewSectionReader(data, 0, c.Size), strings.NewReader(tail))
	req, err := newRequest(ctx, http.MethodPost, h.uploadTo(t, "multipart"), body, int64(len(head)+len(tail))+c.Size)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", "multipart/related; boundary="+boundary)
	res, err := h.http.Do(req)
	if err != nil {
		return nil, err
	}
	defer discard(res)
	var stored raw.Object
	if err := decodeReply(res, &stored); err != nil {
		return nil, err
	}
	return h.written(&stored, c)
}
