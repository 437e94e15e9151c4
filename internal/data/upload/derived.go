package upload

import (
	"bytes"
	"context"
	"io"
	"mime"
	"net/http"
	"path"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// Some attributes follow from an object's name or bytes. They must change with those, while the ones that a user chose stay.

// sniffBytes is all that http.DetectContentType looks at.
const sniffBytes = 512

func typeByName(name string) string { return mime.TypeByExtension(path.Ext(name)) }

// sameType ignores parameters, which other tools leave out.
func sameType(a, b string) bool {
	a, _, _ = strings.Cut(a, ";")
	b, _, _ = strings.Cut(b, ";")
	return a == b
}

// isDefaultType reports whether a content type is one that is given for want of a better.
func isDefaultType(contentType string) bool {
	return contentType == "" || contentType == "application/octet-stream" || contentType == "text/plain; charset=utf-8"
}

// fitsEncoding reports whether content that starts with head is known to be in that encoding.
func fitsEncoding(head []byte, encoding string) bool {
	magic := map[string]string{"gzip": "\x1f\x8b", "zstd": "\x28\xb5\x2f\xfd"}[encoding]
	return magic != "" && bytes.HasPrefix(head, []byte(magic))
}

// sniff returns the content type that an object's first bytes show, or "" if they cannot be read.
func (r *Remote) sniff(ctx context.Context, o Stored) string {
	if o.Size == 0 {
		return http.DetectContentType(nil)
	}
	body, err := r.Read(ctx, bucket.Range{Name: o.Name, Generation: o.Generation, Length: min(o.Size, sniffBytes)})
	if err != nil {
		return ""
	}
	defer body.Close()
	head, err := io.ReadAll(body)
	if err != nil {
		return ""
	}
	return http.DetectContentType(head)
}

// typeAfterRename returns the content type that moved should have, or "" if it is to keep its own.
func (r *Remote) typeAfterRename(ctx context.Context, moved *bucket.Object, oldName string) string {
	oldType, newType, stored := typeByName(oldName), typeByName(moved.Name), Stored{moved.Name, moved.Version}
	switch {
	case oldType == newType || sameType(moved.ContentType, newType):
		return ""
	case oldType == "" && (isDefaultType(moved.ContentType) || moved.ContentType == r.sniff(ctx, stored)):
		return newType
	case oldType == "" || !sameType(moved.ContentType, oldType):
		return ""
	case newType == "" && moved.ContentEncoding == "":
		return r.sniff(ctx, stored)
	}
	return newType
}

// AfterRename gives a moved object the content type of its new name, and the mtime that it had: that of an object
// without one in its metadata is the time of its last update. The file is safe by now, so a failure is only logged.
func (r *Remote) AfterRename(ctx context.Context, moved *bucket.Object, oldName string, mtime int64) *bucket.Object {
	patch := bucket.Patch{Source: bucket.Source{Name: moved.Name, Generation: moved.Generation}}
	if contentType := r.typeAfterRename(ctx, moved, oldName); contentType != "" && contentType != moved.ContentType {
		patch.Headers = new(moved.Attrs)
		patch.Headers.ContentType = contentType
	}
	if !format.HasMtime(moved) {
		patch.Set = map[string]string{format.KeyMtime: format.MtimeText(mtime)}
	}
	if patch.Headers == nil && patch.Set == nil {
		return moved
	}
	patched, err := r.Patch(ctx, patch)
	if err != nil {
		r.Log.Warn("the file is renamed, but its time or content type could not be set", "bucket", r.Name, "object", moved.Name, "error", err)
		return moved
	}
	patched.Version, patched.Presumed = moved.Becomes(patched.Version), moved.Presumed
	return patched
}

// The methods below require the writer's lock.

// head returns the file's first bytes, or false if no change has touched them.
func (w *Writer) head() (head []byte, known bool) {
	switch {
	case w.spooledFrom > 0 && w.Size() > 0:
		return nil, false
	case w.freedTo > w.appendAt && w.appendAt == 0: // they have been streamed away
		return w.streamedHead, true
	}
	w.streamedHead = make([]byte, min(sniffBytes, w.Size()))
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
	sniffed := typeByName(name) == "" && attrs.ContentEncoding == "" && (isDefaultType(attrs.ContentType) || attrs.ContentType == w.attrs.sniffedType)
	switch {
	case attrs.ContentType != "" && !sniffed:
	case typeByName(name) != "":
		attrs.ContentType = typeByName(name)
	case known:
		attrs.ContentType = http.DetectContentType(head)
	case w.origin != nil:
		attrs.ContentType = w.origin.contentType
	}
}

// noteSniffedType finds out whether the stored object's content type came from the bytes that a commit is to replace.
func (w *Writer) noteSniffedType(ctx context.Context, to Stored) {
	stored := w.attrs.stored.ContentType
	if w.NeverStored() || typeByName(to.Name) != "" || isDefaultType(stored) {
		return
	}
	if head, known := w.head(); known && http.DetectContentType(head) != stored {
		w.attrs.sniffedType = w.remote.sniff(ctx, to)
	}
}
