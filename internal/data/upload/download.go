package upload

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

// maxDownloads allows for the two that must agree, and two that are damaged.
const maxDownloads = 4

type (
	readFunc  func(p []byte, off int64) error
	writeFunc func(p []byte, off int64) error
)

// spoolStored passes the stored object's first n bytes to write, more than once if need be, until
// they are verified: a commit would give a damaged byte a checksum that fits it. A part of an object
// has no checksum of its own, so there two downloads must agree.
func (w *Writer) spoolStored(ctx context.Context, n int64, write writeFunc) error {
	if n == 0 {
		return nil
	}
	stored := w.base().Stored()
	whole := n == stored.Size && stored.HasCRC32C()
	var trusted []uint32
	if whole {
		trusted = []uint32{stored.Checksum}
	}
	read := func(p []byte, off int64) error { return w.base().ReadStored(ctx, p, off) }
	first, err := copyRange(n, read, write)
	if bucket.Unless(err, bucket.ErrChecksum) != nil {
		return err
	}
	// An unlinked file is never committed.
	if err == nil && (slices.Contains(trusted, first) || stored.Name == "") {
		return nil
	}
	sum := first
	for range maxDownloads - 1 {
		if !whole {
			trusted = append(trusted, sum)
		}
		sum, err = w.downloadAgain(ctx, n, write)
		if err != nil {
			return err
		}
		if !slices.Contains(trusted, sum) {
			continue
		}
		if sum != first {
			w.base().StoredWasDamaged()
		}
		return nil
	}
	return fmt.Errorf("downloading %q to change it: %w", stored.Name, bucket.ErrChecksum)
}

// downloadAgain goes past every cache.
func (w *Writer) downloadAgain(ctx context.Context, n int64, write writeFunc) (uint32, error) {
	stored := w.base().Stored()
	body, err := w.bucket.Read(ctx, bucket.Range{Name: stored.Name, VersionID: stored.VersionID, Length: n})
	if errors.Is(err, bucket.ErrNotFound) {
		return 0, fmt.Errorf("%w: %w", bucket.ErrPrecondition, err)
	}
	if err != nil {
		return 0, err
	}
	defer body.Close()
	return copyRange(n, sequentially(body), write)
}

// sequentially is for a caller that reads each byte once, from first to last.
func sequentially(body io.Reader) readFunc {
	return func(p []byte, _ int64) error {
		_, err := io.ReadFull(body, p)
		return err
	}
}

// copyRange copies n bytes in order, and returns their checksum.
func copyRange(n int64, read readFunc, write writeFunc) (sum uint32, err error) {
	buf := blockBuffers.Get().(*[blockSize]byte)
	defer blockBuffers.Put(buf)
	for off := int64(0); off < n; off += blockSize {
		p := buf[:min(n-off, blockSize)]
		err = read(p, off)
		if err == nil {
			err = write(p, off)
		}
		if err != nil {
			return 0, err
		}
		sum = checksum.Extend(sum, p)
	}
	return sum, nil
}
