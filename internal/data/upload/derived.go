package upload

import (
	"bytes"
	"context"
	"net/http"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// fitsEncoding reports whether content that starts with head is known to be in that encoding.
func fitsEncoding(head []byte, encoding string) bool {
	magic := map[string]string{"gzip": "\x1f\x8b", "zstd": "\x28\xb5\x2f\xfd"}[encoding]
	return magic != "" && bytes.HasPrefix(head, []byte(magic))
}

// The methods below require the writer's lock.

// head returns the file's first bytes, or false if no change has touched them.
func (w *Writer) head() (head []byte, known bool) {
	switch {
	case w.spooledFrom > 0 && w.Size() > 0:
		return nil, false
	case w.freed.overlaps(span{0, 1}):
		return w.streamedHead, true
	}
	w.streamedHead = make([]byte, min(format.SniffBytes, w.Size()))
	if w.Size() > 0 {
		_, _ = w.spool.ReadAt(w.streamedHead, 0)
	}
	return w.streamedHead, true
}

// describeContent makes the type and encoding in attrs fit the file as it is now.
func (w *Writer) describeContent(attrs *bucket.Attrs, name string) {
	head, known := w.head()
	if (known || w.origin != nil) && !fitsEncoding(head, attrs.ContentEncoding) {
		attrs.ContentEncoding = ""
	}
	sniffed := format.TypeByName(name) == "" && attrs.ContentEncoding == "" && (format.IsDefaultType(attrs.ContentType) || attrs.ContentType == w.attrs.sniffedType)
	switch {
	case attrs.ContentType != "" && !sniffed:
	case format.TypeByName(name) != "":
		attrs.ContentType = format.TypeByName(name)
	case known:
		attrs.ContentType = http.DetectContentType(head)
	case w.origin != nil:
		attrs.ContentType = w.origin.contentType
	}
}

// noteSniffedType finds out whether the stored object's content type came from the bytes that a commit is to replace.
func (w *Writer) noteSniffedType(ctx context.Context, to bucket.Stored) {
	stored := w.attrs.stored.ContentType
	if w.NeverStored() || format.TypeByName(to.Name) != "" || format.IsDefaultType(stored) {
		return
	}
	if head, known := w.head(); known && http.DetectContentType(head) != stored {
		w.attrs.sniffedType = format.Sniff(ctx, w.bucket, to)
	}
}
