package request

import (
	"errors"
	"io"
	"sync"
)

var errReleased = errors.New("the request is over")

// DataError is a failure to read the caller's data. It says nothing about the service, so it is not classified.
type DataError struct{ cause error }

func (e *DataError) Error() string { return "read the data to send: " + e.cause.Error() }
func (e *DataError) Unwrap() error { return e.cause }

// LentData gives one request access to the caller's data. The transport may go on reading a body after
// an early reply, so the call must release the data before it returns.
type LentData struct {
	mu   sync.Mutex // guards the rest, and is held while data is read
	data io.ReaderAt
	err  error // of reading data
}

// ReadAt fails once the data has been released.
func (u *LentData) ReadAt(p []byte, off int64) (int, error) {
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

// Release makes later reads fail. It returns the error of the request, unless a read of the data has failed.
func (u *LentData) Release(requestErr error) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.data = nil
	if u.err != nil {
		return &DataError{u.err}
	}
	return requestErr
}

// Lend returns data for one request.
func Lend(data io.ReaderAt) *LentData { return &LentData{data: data} }
