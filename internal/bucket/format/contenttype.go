package format

import (
	"context"
	"io"
	"mime"
	"net/http"
	"path"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// Some attributes follow from an object's name or bytes. They must change with those, while the ones that a user chose stay.

// SniffBytes is all that http.DetectContentType looks at.
const SniffBytes = 512

// TypeByName returns "" for an unknown extension.
func TypeByName(name string) string { return mime.TypeByExtension(path.Ext(name)) }

// sameType ignores parameters, which other tools leave out.
func sameType(a, b string) bool {
	a, _, _ = strings.Cut(a, ";")
	b, _, _ = strings.Cut(b, ";")
	return a == b
}

// IsDefaultType reports whether a content type is one that tools give when they know no specific type.
func IsDefaultType(contentType string) bool {
	return contentType == "" || contentType == "application/octet-stream" || contentType == "text/plain; charset=utf-8"
}

// Sniff returns the content type that an object's first bytes show, or "" if they cannot be read.
func Sniff(ctx context.Context, b bucket.Reader, o bucket.Stored) string {
	if o.Size == 0 {
		return http.DetectContentType(nil)
	}
	body, err := b.Read(ctx, bucket.Range{Name: o.Name, VersionID: o.VersionID, Length: min(o.Size, SniffBytes)})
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
func typeAfterRename(ctx context.Context, b bucket.Reader, moved *bucket.Object, oldName string) string {
	oldType, newType, stored := TypeByName(oldName), TypeByName(moved.Name), bucket.Stored{Name: moved.Name, Version: moved.Version}
	switch {
	case oldType == newType || sameType(moved.ContentType, newType):
		return ""
	case oldType == "" && (IsDefaultType(moved.ContentType) || moved.ContentType == Sniff(ctx, b, stored)):
		return newType
	case oldType == "" || !sameType(moved.ContentType, oldType):
		return ""
	case newType == "" && moved.ContentEncoding == "":
		return Sniff(ctx, b, stored)
	}
	return newType
}

// AfterRename gives a moved object the content type of its new name, and the mtime that it had: that of an object
// without one in its metadata is the time of its last update.
func AfterRename(ctx context.Context, b bucket.Bucket, moved *bucket.Object, oldName string, mtime int64) (*bucket.Object, error) {
	patch := bucket.Patch{Ref: moved.Ref()}
	if contentType := typeAfterRename(ctx, b, moved, oldName); contentType != "" && contentType != moved.ContentType {
		patch.Headers = new(moved.Attrs)
		patch.Headers.ContentType = contentType
	}
	if !HasMtime(moved) {
		patch.Set = map[string]string{KeyMtime: MtimeText(mtime)}
	}
	if patch.Headers == nil && patch.Set == nil {
		return moved, nil
	}
	patched, err := b.Patch(ctx, patch)
	if err != nil {
		return nil, err
	}
	patched.Version, patched.Presumed = moved.Becomes(patched.Version), moved.Presumed
	return patched, nil
}
