package gcsclient

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"

	"google.golang.org/api/googleapi"
)

const jsonType = "application/json; charset=UTF-8"

// httpProtocol uses the XML API for downloads and multipart uploads, and the JSON API for all else.
type httpProtocol struct {
	*bucketInfo
	*transport
	bucketURL, uploadURL, downloadURL string
}

func newHTTPProtocol(info *bucketInfo, t *transport, root *url.URL) *httpProtocol {
	origin, resource := root.Scheme+"://"+root.Host, root.EscapedPath()+"b"+pathOf(info.name)
	return &httpProtocol{info, t, origin + resource, origin + "/upload" + resource + "/o", origin + pathOf(info.name)}
}

// pathOf escapes each segment, and puts a slash before it.
func pathOf(segments ...string) (path string) {
	for _, segment := range segments {
		path += "/" + strings.ReplaceAll(url.QueryEscape(segment), "+", "%20")
	}
	return path
}

// params are the parameters of a request to the JSON API. Empty ones are not sent.
type params map[string]string

func decimal[T ~int | ~int64](n T) string { return strconv.FormatInt(int64(n), 10) }

func (h *httpProtocol) withQuery(address string, p params) string {
	query := url.Values{"prettyPrint": {"false"}}
	if h.billingProject != "" {
		query.Set("userProject", h.billingProject)
	}
	for name, value := range p {
		if value != "" {
			query.Set(name, value)
		}
	}
	return address + "?" + query.Encode()
}

// httpRequest is what transport.send takes.
type httpRequest struct {
	method, url string
	header      http.Header // or nil
	body        io.Reader
	length      int64 // of body, which is not read if this is 0
}

// jsonRequest takes nil for no body.
func jsonRequest(method, address string, body json.Marshaler) (httpRequest, error) {
	if body == nil {
		return httpRequest{method: method, url: address}, nil
	}
	text, err := body.MarshalJSON()
	return httpRequest{method, address, http.Header{"Content-Type": {jsonType}}, bytes.NewReader(text), int64(len(text))}, err
}

// call sends a request about a path under the bucket, and decodes the reply.
func call[Reply any](ctx context.Context, h *httpProtocol, method, path string, p params, body json.Marshaler) (*Reply, error) {
	request, err := jsonRequest(method, h.withQuery(h.bucketURL+path, p), body)
	if err != nil {
		return nil, err
	}
	return decode[Reply](h.send(ctx, request)) //nolint:bodyclose // decode closes it
}

// remove sends a DELETE, whose reply has no body.
func (h *httpProtocol) remove(ctx context.Context, address string) error {
	res, err := h.send(ctx, httpRequest{method: http.MethodDelete, url: address})
	if err != nil {
		return err
	}
	defer discard(res)
	return googleapi.CheckResponse(res)
}

// replies keeps buffers, so that each page of a listing need not grow a new one.
var replies = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// decode takes the results of transport.send. It returns the JSON in the reply, or the error that the reply holds.
func decode[Reply any](res *http.Response, err error) (reply *Reply, _ error) {
	if err != nil {
		return nil, err
	}
	defer discard(res)
	buffer := replies.Get().(*bytes.Buffer)
	defer replies.Put(buffer)
	buffer.Reset()
	err = googleapi.CheckResponse(res)
	if err == nil {
		_, err = buffer.ReadFrom(res.Body)
	}
	if err == nil {
		err = json.Unmarshal(buffer.Bytes(), &reply)
	}
	if err == nil && reply == nil {
		err = errEmptyReply
	}
	return reply, err
}
