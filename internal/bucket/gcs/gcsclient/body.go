package gcsclient

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
)

var errBodyClosed = errors.New("the request is over")

// source lends the caller's data to one request. The transport may go on reading a body after
// an early reply, so the loan has to be ended before the caller gets its data back.
type source struct {
	mu    sync.Mutex // guards the rest, and is held while data is read
	data  io.ReaderAt
	fault error // the first failure of data
}

func (s *source) ReadAt(p []byte, off int64) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.data == nil {
		return 0, errBodyClosed
	}
	n, err := s.data.ReadAt(p, off)
	if n == len(p) {
		return n, nil
	}
	if err == nil || errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	s.fault = err
	return n, err
}

// end returns the outcome of the request, classified. A failure to read the data is the
// caller's own, and comes first.
func (s *source) end(ctx context.Context, err error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.data = nil
	if s.fault != nil {
		return fmt.Errorf("read the data to send: %w", s.fault)
	}
	return classify(ctx, err)
}

// newRequest is http.NewRequestWithContext for a streamed body of known length.
func newRequest(ctx context.Context, method, url string, body io.Reader, length int64) (*http.Request, error) {
	if length == 0 {
		body = http.NoBody
	}
	req, err := http.NewRequestWithContext(ctx, method, url, body)
	if err != nil {
		return nil, err
	}
	req.ContentLength = length
	return req, nil
}
