// Package gcs is the store for Cloud Storage. It chooses the requests that do what package bucket asks, and
// finds out what became of one whose reply was lost. Package gcsclient sends them.
//
// A bucket.VersionID is a generation, and a bucket.AttrsID a metageneration.
package gcs

import (
	"context"
	"io"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// The service's limits.
const (
	MaxComposeSources = 32
	SendAlignment     = 256 << 10
)

// Layout is how a bucket is organised.
type Layout struct {
	Hierarchical bool
	// Zonal means that objects are written by Append alone: Put, StartUpload and Compose are refused.
	Zonal bool
}

// Capabilities returns what a bucket of that layout can do.
func (l Layout) Capabilities() bucket.Capabilities {
	return bucket.Capabilities{Folders: l.Hierarchical, AtomicMove: true, Copy: !l.Zonal, Append: l.Zonal}
}

// API is the requests to one bucket. Those that it shares with bucket.Bucket mean the same.
type API interface {
	bucket.Reader
	// Layout needs only the right to list or to get objects under prefix; without the first, any
	// bucket is reported as flat. It comes first: once it has reported a hierarchical bucket,
	// shallow listings include empty folders.
	Layout(ctx context.Context, prefix string) (Layout, error)
	// Retains reports whether new objects are under a retention policy or a hold. It needs the right to get the bucket.
	Retains(ctx context.Context) (bool, error)

	// Put writes the first c.Size bytes of data in one request.
	Put(ctx context.Context, t bucket.Target, data io.ReaderAt, c bucket.Content) (*bucket.Object, error)
	StartUpload(ctx context.Context, t bucket.Target) (Resumable, error)
	// StartMultipart returns an upload's ID. It uses only the storage class and the key of t, and makes an object with an ACL private.
	StartMultipart(ctx context.Context, t bucket.Target) (id string, err error)
	SendPart(ctx context.Context, u bucket.Multipart, data io.ReaderAt, p bucket.Part) (etag string, err error)
	// CompleteMultipart takes the results of SendPart in order, and returns 0 if the reply does not name the generation.
	CompleteMultipart(ctx context.Context, u bucket.Multipart, etags []string) (bucket.VersionID, error)
	AbortMultipart(ctx context.Context, u bucket.Multipart) error
	// Compose joins sources, which must share a storage class; the result has that class and is compared with c.
	Compose(ctx context.Context, t bucket.Target, sources []bucket.Ref, c bucket.Content) (*bucket.Object, error)
	// Append also creates t, if from is zero. Others see it from the first Flush on.
	Append(t bucket.Target, from bucket.Version) bucket.Appender

	Patch(ctx context.Context, p bucket.Patch) (*bucket.Object, error)
	Move(ctx context.Context, m bucket.Move) (*bucket.Object, error)
	Delete(ctx context.Context, r bucket.Ref) error
	CreateFolder(ctx context.Context, name string) error
	DeleteFolder(ctx context.Context, name string) error
	RenameFolder(ctx context.Context, from, to string) error
}

// Resumable is a resumable upload, used by one goroutine. Nothing is visible before Finish.
// Both calls read data at the object's own offsets, from where the last Send ended.
type Resumable interface {
	// Send returns once the service holds every byte before end, a multiple of SendAlignment.
	Send(ctx context.Context, data io.ReaderAt, end int64) error
	// Finish sends the rest and commits. After bucket.ErrChecksum the upload is spent.
	Finish(ctx context.Context, data io.ReaderAt, c bucket.Content) (*bucket.Object, error)
	// Abort releases the upload, if the service can be reached.
	Abort(ctx context.Context)
}
