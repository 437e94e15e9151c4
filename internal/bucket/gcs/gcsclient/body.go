package gcsclient

import (
	"context"
	"errors"
	"io"
	"sync"

	"github.com/cistern-fs/cistern/internal/bucket"
)

var errReleased = errors.New("the request is over")

// dataError is a failure to read the caller's data. It says nothing about the service, so it is not classified.
type dataError struct{ cause error }

func (e *dataError) Error() string { return "read the data to send: " + e.cause.Error() }
func (e *dataError) Unwrap() error { return e.cause }

// uploadData gives one request access to the caller's data. The transport may go on reading a body after
// an early reply, so the call must release the data before it returns.
type uploadData struct {
	mu   sync.Mutex // guards the rest, and is held while data is read
	data io.ReaderAt
	err  error // of reading data
}

func (u *uploadData) ReadAt(p []byte, off int64) (int, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.data == nil {
		return 0, errReleased
	}
	n, err := u.data.ReadAt(p, off)
	if n == len(p) {
		return n, nil
	}
	if err == nil || errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	u.err = err
	return n, err
}

// release makes later reads fail. It returns the error of the request, unless a read of the data has failed.
func (u *uploadData) release(requestErr error) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.data = nil
	if u.err != nil {
		return &dataError{u.err}
	}
	return requestErr
}

func errRangeMissing(r bucket.Range) error {
	return bucket.Errorf(bucket.ErrInvalid, "the reply does not hold the %d stored bytes at offset %d", r.Length, r.Offset)
}

// download yields exactly the bytes that were asked for, or an error.
type download struct {
	io.ReadCloser
	ctx    context.Context
	handle *handle
	name   string
	left   int64
}

func (d *download) Read(p []byte) (int, error) {
	if d.left == 0 {
		return 0, io.EOF
	}
	n, err := d.ReadCloser.Read(p[:min(int64(len(p)), d.left)])
	d.left -= int64(n)
	if err == nil || d.left == 0 {
		return n, nil
	}
	if errors.Is(err, io.EOF) {
		err = bucket.Errorf(bucket.ErrUnavailable, "the download ended early")
	}
	return n, d.handle.failed(d.ctx, "read", d.name, err)
}
