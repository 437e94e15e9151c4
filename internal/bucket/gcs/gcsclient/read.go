package gcsclient

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"sync/atomic"

	"cloud.google.com/go/storage"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const skipBuffer = 128 << 10

var errCutBody = failf(bucket.ErrUnavailable, "the download broke off")

func errRangeMissing(r bucket.Range) error {
	return failf(bucket.ErrInvalid, "the reply does not hold the %d stored bytes at offset %d", r.Length, r.Offset)
}

// downloadKey marks the context of a download. Its value says whether the request was sent.
type downloadKey struct{}

// reopensDownload reports whether req is a download's second request. The library sends one
// whenever a body fails, whatever its retry policy, with no limit and no pause.
func reopensDownload(req *http.Request) bool {
	sent, ok := req.Context().Value(downloadKey{}).(*atomic.Bool)
	return ok && sent.Swap(true)
}

// adaptDownload makes two replies that HTTP allows, and that proxies send, acceptable to the library.
func adaptDownload(res *http.Response) {
	// The library takes an unknown length for 0. A body that is too short still fails when it ends.
	if res.ContentLength < 0 {
		res.ContentLength = math.MaxInt64
	}
	// It refuses the whole object as the answer to a range, so that becomes a range from offset 0.
	if res.StatusCode == http.StatusOK {
		res.StatusCode = http.StatusPartialContent
		res.Header.Set("Content-Range", fmt.Sprintf("bytes 0-%d/%d", res.ContentLength-1, res.ContentLength))
	}
}

func (h *handle) Read(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	if err := checkName(r.Name); err != nil {
		return nil, h.describe("read", r.Name, err)
	}
	// A range has no checksum, so the caller checks what it assembles.
	body, err := h.downloads.Object(r.Name).Generation(int64(r.VersionID)).ReadCompressed(true).NewRangeReader(
		context.WithValue(ctx, downloadKey{}, new(atomic.Bool)), r.Offset, r.Length, storage.WithDisableReaderChecksum())
	if err != nil {
		return nil, h.failed(ctx, "read", r.Name, err)
	}
	unwanted := r.Offset - body.Attrs.StartOffset
	if body.Attrs.Decompressed || unwanted < 0 || body.Remain() < unwanted+r.Length {
		_ = body.Close()
		return nil, h.describe("read", r.Name, errRangeMissing(r))
	}
	d := &download{ctx: ctx, place: h.place, name: r.Name, body: body, left: unwanted + r.Length}
	if err := d.skip(unwanted); err != nil {
		_ = d.Close()
		return nil, err
	}
	return d, nil
}

func (h *handle) measure(ctx context.Context, name string, generation bucket.VersionID) (int64, error) {
	body, err := h.downloads.Object(name).Generation(int64(generation)).ReadCompressed(true).NewRangeReader(
		context.WithValue(ctx, downloadKey{}, new(atomic.Bool)), -1, -1, storage.WithDisableReaderChecksum())
	if hasStatus(err, http.StatusRequestedRangeNotSatisfiable) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	defer body.Close()
	n, err := io.Copy(io.Discard, body)
	return body.Attrs.StartOffset + n, err
}

// download yields exactly the bytes that were asked for, or an error.
type download struct {
	ctx   context.Context
	place *place
	name  string
	body  io.ReadCloser
	left  int64
}

// skip drops the next n bytes. That can take long, so it reports them as they arrive.
func (d *download) skip(n int64) error {
	buffer := make([]byte, min(n, skipBuffer))
	for n > 0 {
		got, err := d.Read(buffer[:min(n, skipBuffer)])
		if err != nil {
			return err
		}
		n -= int64(got)
		bucket.ReportProgress(d.ctx)
	}
	return nil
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
	return n, d.place.failed(d.ctx, "read", d.name, err)
}

// Close drops the library's result, which repeats the last error of Read.
func (d *download) Close() error {
	_ = d.body.Close()
	return nil
}
