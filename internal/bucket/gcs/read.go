package gcs

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync/atomic"

	"cloud.google.com/go/storage"

	"github.com/cistern-fs/cistern/internal/bucket"
)

var errCutBody = failf(bucket.ErrUnavailable, "the download broke off")

// downloadKey marks the context of a download. Its value says whether the request was sent.
type downloadKey struct{}

// reopensDownload reports whether req is a download's second request. The library sends one
// whenever a body fails, whatever its retry policy, with no limit and no pause.
func reopensDownload(req *http.Request) bool {
	sent, ok := req.Context().Value(downloadKey{}).(*atomic.Bool)
	return ok && sent.Swap(true)
}

// ignoresRange reports whether res answers a download from an offset with the whole object.
// The library's error for that has no type, and would pass for a failure of the network.
func ignoresRange(req *http.Request, res *http.Response) bool {
	span := req.Header.Get("Range")
	return res.StatusCode == http.StatusOK && span != "" && !strings.HasPrefix(span, "bytes=0-")
}

func (h *handle) Read(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	if err := checkName(r.Name); err != nil {
		return nil, h.describe("read", r.Name, err)
	}
	// A range has no checksum, so the caller checks what it assembles.
	body, err := h.downloads.Object(r.Name).Generation(r.Generation).ReadCompressed(true).NewRangeReader(
		context.WithValue(ctx, downloadKey{}, new(atomic.Bool)), r.Offset, r.Length, storage.WithDisableReaderChecksum())
	if err != nil {
		return nil, h.failed(ctx, "read", r.Name, err)
	}
	if sent := body.Remain(); body.Attrs.Decompressed || body.Attrs.StartOffset != r.Offset || sent >= 0 && sent < r.Length {
		_ = body.Close()
		return nil, h.describe("read", r.Name,
			failf(bucket.ErrInvalid, "the reply does not hold the %d stored bytes at offset %d", r.Length, r.Offset))
	}
	return &download{ctx: ctx, handle: h, name: r.Name, body: body, left: r.Length}, nil
}

// download yields exactly the bytes that were asked for, or an error.
type download struct {
	ctx    context.Context
	handle *handle
	name   string
	body   *storage.Reader
	left   int64
}

func (d *download) Read(p []byte) (int, error) {
	if d.left == 0 {
		return 0, io.EOF
	}
	n, err := d.body.Read(p[:min(int64(len(p)), d.left)])
	if d.left -= int64(n); err == nil || d.left == 0 {
		return n, nil
	}
	if errors.Is(err, io.EOF) {
		err = errCutBody
	}
	return n, d.handle.failed(d.ctx, "read", d.name, err)
}

// Close drops the library's result, which repeats the last error of Read.
func (d *download) Close() error {
	_ = d.body.Close()
	return nil
}
