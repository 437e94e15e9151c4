package gcsclient

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"google.golang.org/api/googleapi"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// get asks for a range of the stored bytes, and returns the offset at which the reply starts.
// HTTP allows the whole object as the reply, and some proxies send that.
func (h *httpProtocol) get(ctx context.Context, name string, generation bucket.VersionID, span string) (res *http.Response, start int64, err error) {
	res, err = h.send(ctx, httpRequest{
		method: http.MethodGet, url: h.downloadURL + "/" + url.PathEscape(name) + "?generation=" + decimal(generation),
		header: http.Header{"Range": {"bytes=" + span}, "Accept-Encoding": {"gzip"}}, // Otherwise the service inflates a gzip object.
	})
	if err != nil {
		return nil, 0, err
	}
	err = googleapi.CheckResponse(res)
	if err == nil && res.StatusCode == http.StatusPartialContent {
		_, err = fmt.Sscanf(res.Header.Get("Content-Range"), "bytes %d-", &start)
	}
	if err != nil {
		_ = res.Body.Close()
	}
	return res, start, err
}

// read verifies nothing, since a range has no checksum. The caller checks what it assembles.
func (h *httpProtocol) read(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	res, start, err := h.get(ctx, r.Name, r.VersionID, decimal(r.Offset)+"-"+decimal(r.Offset+r.Length-1))
	if err != nil {
		return nil, err
	}
	unwanted := r.Offset - start
	inflated := res.Header.Get("X-Goog-Stored-Content-Encoding") == "gzip" && res.Header.Get("Content-Encoding") != "gzip"
	switch {
	case inflated, unwanted < 0, res.ContentLength >= 0 && res.ContentLength < unwanted+r.Length:
		err = r.NotInReply()
	case unwanted > 0:
		_, err = io.CopyN(skipper{ctx}, res.Body, unwanted)
	}
	if err != nil {
		_ = res.Body.Close()
		return nil, err
	}
	return res.Body, nil
}

// skipper drops bytes and reports them as progress, so that a long skip is not taken for a stall.
type skipper struct{ ctx context.Context }

func (s skipper) Write(p []byte) (int, error) {
	bucket.ReportProgress(s.ctx)
	return len(p), nil
}

func (h *httpProtocol) measure(ctx context.Context, name string, generation bucket.VersionID) (int64, error) {
	res, start, err := h.get(ctx, name, generation, "-1")
	if hasStatus(err, http.StatusRequestedRangeNotSatisfiable) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	defer res.Body.Close()
	n, err := io.Copy(skipper{ctx}, res.Body)
	return start + n, err
}
