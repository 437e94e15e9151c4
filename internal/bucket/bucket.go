// Package bucket is the small view of Cloud Storage that the rest of Cistern is written against.
//
// Every change carries a precondition, so any call can be repeated safely. Package gcs implements
// the interface with one attempt a call; packages retry, limit and meter wrap it.
package bucket

import (
	"context"
	"errors"
	"io"
	"time"
)

// Limits of the service.
const (
	MaxNameBytes      = 1024
	MaxFolderBytes    = 512 // the folder part of a name in a hierarchical bucket
	MaxObjectBytes    = 5 << 40
	MaxMetadataBytes  = 8 << 10
	MaxComposeSources = 32
	MaxPage           = 5000 // objects and prefixes
	// ChunkAlignment divides the length of every piece of an Upload but the last.
	ChunkAlignment = 256 << 10
)

// Failures are classified once, at the edge, by wrapping one of these.
var (
	ErrNotFound     = errors.New("not found")
	ErrPermission   = errors.New("permission denied")
	ErrPrecondition = errors.New("changed by another client")
	ErrChecksum     = errors.New("checksum mismatch")
	ErrInvalid      = errors.New("refused by the service")
	ErrExists       = errors.New("already exists")
	ErrNotEmpty     = errors.New("folder not empty")
	// ErrUnavailable is a failure that a later attempt may not meet.
	ErrUnavailable = errors.New("service unavailable")
)

// Attrs are the properties of an object that a writer chooses.
type Attrs struct {
	ContentType        string
	ContentEncoding    string
	ContentLanguage    string
	ContentDisposition string
	CacheControl       string
	CustomTime         string // RFC 3339
	StorageClass       string // "" is the bucket's default
	KMSKey             string // without a key version; "" is the bucket's default
	Metadata           map[string]string
	// ACL is nil for the bucket's default. Only Stat fills it, and only for a caller who may see it.
	ACL []Grant
}

// Grant is one entry of an access control list.
type Grant struct{ Entity, Role string }

// Object describes one generation of an object. Of Attrs, a listing fills only Metadata.
type Object struct {
	Name string
	Version
	Metageneration int64 // counts the edits of Attrs, from 1 in each generation
	Updated        time.Time
	// Presumed marks the result of a change whose reply was lost. It was recognised by its size and
	// checksum, which another client can forge, so no local copy may be cached as its content.
	Presumed bool
	Attrs
}

// Layout is how a bucket is organised.
type Layout struct {
	Hierarchical bool
	// Zonal means that objects are written by Append alone: Put, StartUpload and Compose are refused.
	Zonal bool
}

// Terms is what decides the cost of an object that is removed at once.
type Terms struct {
	StorageClass string
	Autoclass    bool
	SoftDelete   bool // it is billed for days after its removal
	Retention    bool // it cannot be removed, for a period or until a hold is released
}

// Query asks for one page of a listing.
type Query struct {
	Prefix string
	// Shallow folds deeper names, placeholder objects and empty folders into Page.Prefixes.
	// A subdirectory's placeholder object also appears in Page.Objects.
	Shallow bool
	Limit   int // 0 is the service's own maximum, MaxPage
	// From and Before narrow the listing to the names from one and before the other. "" is no bound.
	From, Before string
	PageToken    string
}

// Page is part of a listing. Both slices are sorted and hold full names. A page may be empty:
// only an empty NextToken ends the listing.
type Page struct {
	Objects   []Object
	Prefixes  []string
	NextToken string
	// FoldersCreated has the times of the prefixes of a hierarchical bucket, if the credentials may list folders.
	FoldersCreated map[string]time.Time
}

// Range names bytes of one generation, as they are stored. Length is positive.
type Range struct {
	Name           string
	Generation     int64
	Offset, Length int64
}

// Target is an object to be written. IfGeneration is the generation to replace; 0 creates.
type Target struct {
	Name         string
	IfGeneration int64
	// IfMetageneration, unless 0, keeps the write from undoing an edit of that generation's Attrs.
	IfMetageneration int64
	Attrs
}

// Content is the size and checksum that a written object must have.
type Content struct {
	Size   int64
	CRC32C uint32
}

// Source is one generation of an object.
type Source struct {
	Name       string
	Generation int64
	Disposable bool // when it is deleted, a versioned bucket is to keep no copy
}

// Patch changes custom metadata and leaves other keys alone.
type Patch struct {
	Source
	Set    map[string]string
	Remove []string
	// Headers, if set, replaces the five content headers, and the custom time unless that is empty.
	Headers *Attrs
	ACL     []Grant // replaces the object's, unless it is nil
}

// Move renames a version of Name to To, replacing generation IfGeneration there; 0 creates.
type Move struct {
	Name string
	Version
	To           string
	IfGeneration int64
}

// Bucket is safe for concurrent use. Folder names end in a slash.
type Bucket interface {
	// Layout needs only the right to list or to get objects under prefix; without the first, any
	// bucket is reported as flat. It comes first: once it has reported a hierarchical bucket,
	// shallow listings include empty folders.
	Layout(ctx context.Context, prefix string) (Layout, error)
	// Terms needs the right to get the bucket, which the roles for objects lack.
	Terms(ctx context.Context) (Terms, error)
	// Stat measures an unfinalized object, whose size in the result of any other call may lag.
	Stat(ctx context.Context, name string) (*Object, error)
	List(ctx context.Context, q Query) (*Page, error)
	// Read yields exactly r.Length bytes or an error. A replaced generation is ErrNotFound.
	Read(ctx context.Context, r Range) (io.ReadCloser, error)

	// Put writes the first c.Size bytes of data in one request.
	Put(ctx context.Context, t Target, data io.ReaderAt, c Content) (*Object, error)
	StartUpload(ctx context.Context, t Target) (Upload, error)
	// Compose joins sources, which must share a storage class; the result has that class.
	// The service does not check c; the result is compared with it.
	Compose(ctx context.Context, t Target, sources []Source, c Content) (*Object, error)
	// Append takes over the unfinalized version from of t.Name or, if from is zero, creates t, which
	// others see from the first Flush on. It is for zonal buckets, and sends no request itself.
	Append(t Target, from Version) Appender
	Patch(ctx context.Context, p Patch) (*Object, error)
	Move(ctx context.Context, m Move) (*Object, error)
	// Delete removes that generation only: ErrPrecondition if another one is live.
	Delete(ctx context.Context, s Source) error

	// The folder calls are for hierarchical buckets.
	StatFolder(ctx context.Context, name string) (created time.Time, err error)
	CreateFolder(ctx context.Context, name string) error
	DeleteFolder(ctx context.Context, name string) error
	// RenameFolder returns once the rename is complete.
	RenameFolder(ctx context.Context, from, to string) error
}

// Upload is a resumable upload, used by one goroutine. Nothing is visible before Finish.
// Both calls read data at the object's own offsets, from where the last Send ended.
type Upload interface {
	// Send returns once the service holds every byte before end, a multiple of ChunkAlignment.
	Send(ctx context.Context, data io.ReaderAt, end int64) error
	// Finish sends the rest and commits. After ErrChecksum the upload is spent.
	Finish(ctx context.Context, data io.ReaderAt, c Content) (*Object, error)
	// Abort releases the upload, if the service can be reached.
	Abort(ctx context.Context)
}

// Ending is what an Appender does once its bytes are stored.
type Ending int

// The endings.
const (
	KeepOpen Ending = iota // so that the next Flush is a single round trip
	Leave                  // the object stays unfinalized
	Finalize               // it gets a checksum, and perhaps a new generation
)

// Appender adds to one object, and is used by one goroutine.
type Appender interface {
	// Flush returns once the service holds every byte of data before end. It reads data at the object's
	// own offsets, and can be repeated after a failure. ErrPrecondition means another writer, and is final.
	Flush(ctx context.Context, data io.ReaderAt, end int64, then Ending) (Version, error)
	// Abort drops the connection. What has been stored stays.
	Abort()
}
