package gcsclient

import (
	"context"
	"errors"
	"io"

	"github.com/cistern-fs/cistern/internal/bucket"
)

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
