// Package bucket is what the rest of Cistern wants of an object store. How it is done is left to each store.
//
// Every change carries a precondition, so any call can be repeated safely. A store repeats its own requests, through package request.
package bucket

import (
	"cmp"
	"context"
	"io"
	"maps"
	"time"
)

// Limits that hold for every store.
const (
	MaxNameBytes       = 1024
	MaxFolderBytes     = 512 // the folder part of a name, in a bucket with folders
	MaxObjectBytes     = 5 << 40
	MaxMetadataBytes   = 8 << 10
	SmallMetadataBytes = 1 << 10 // half of S3's limit, since headers need an encoding
	MaxPage            = 5000    // objects and prefixes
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

// Object describes one version of an object. Of Attrs, a listing fills only Metadata.
type Object struct {
	Name string
	Version
	AttrsID AttrsID
	Updated time.Time
	// Presumed marks the result of a change whose reply was lost. It was recognised by its size and
	// checksum, which another client can forge, so no local copy may be cached as its content.
	Presumed bool
	// Retained means that a retention policy or a hold keeps it from being removed. A listing does not say.
	Retained bool
	// Lineage names the write that made the content, in a store that has no checksum to recognise it by. A Patch keeps it. A listing does not say.
	Lineage string
	Attrs
}

// Ref returns the name and version of o.
func (o *Object) Ref() Ref { return Ref{Name: o.Name, VersionID: o.VersionID} }

// Stored is a version under its name.
type Stored struct {
	Name string
	Version
}

// Ref names one version of an object.
type Ref struct {
	Name       string
	VersionID  VersionID
	Disposable bool // when it is deleted, a bucket with versioning is to keep no copy
}

// Query asks for one page of a listing.
type Query struct {
	Prefix string
	// Shallow folds deeper names, placeholder objects and empty folders into Page.Prefixes.
	// A subdirectory's placeholder object also appears in Page.Objects.
	Shallow bool
	Limit   int // 0 is the store's own maximum, at most MaxPage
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
	// FoldersCreated has the times of the prefixes of a bucket with folders, if the credentials may list those.
	FoldersCreated map[string]time.Time
}

// Range names bytes of one version, as they are stored. Length is positive.
type Range struct {
	Name           string
	VersionID      VersionID
	Offset, Length int64
	ToEnd          bool // the last byte is known to be the object's
}

// NotInReply returns the error for a reply that holds other bytes than r.
func (r Range) NotInReply() error {
	return Errorf(ErrInvalid, "the reply does not hold the %d stored bytes at offset %d", r.Length, r.Offset)
}

// Target is an object to be written. IfVersion is the version to replace; 0 creates.
type Target struct {
	Name      string
	IfVersion VersionID
	// IfAttrs, unless 0, keeps the write from undoing an edit of that version's Attrs.
	IfAttrs AttrsID
	Attrs
}

// Patch changes custom metadata and leaves other keys alone. The result may have another VersionID.
type Patch struct {
	Ref
	Set    map[string]string
	Remove []string
	// Headers, if set, replaces the five content headers, and the custom time unless that is empty.
	Headers *Attrs
	ACL     []Grant // replaces the object's, unless it is nil
}

// Applied returns what the patch makes of a.
func (p Patch) Applied(a Attrs) Attrs {
	metadata := map[string]string{}
	maps.Copy(metadata, a.Metadata)
	maps.Copy(metadata, p.Set)
	for _, key := range p.Remove {
		delete(metadata, key)
	}
	a.Metadata = metadata
	if h := p.Headers; h != nil {
		a.ContentType, a.ContentEncoding, a.ContentLanguage = h.ContentType, h.ContentEncoding, h.ContentLanguage
		a.ContentDisposition, a.CacheControl, a.CustomTime = h.ContentDisposition, h.CacheControl, cmp.Or(h.CustomTime, a.CustomTime)
	}
	if p.ACL != nil {
		a.ACL = p.ACL
	}
	return a
}

// Move renames a version of Name to To, replacing the version IfVersion there; 0 creates.
type Move struct {
	Name string
	Version
	To        string
	IfVersion VersionID
}

// Capabilities says what a bucket can do beyond reading and writing whole objects.
type Capabilities struct {
	// Folders means that directories exist by themselves, and are renamed in one step.
	Folders bool
	// AtomicMove means that Move is one step. Otherwise it is a copy and a delete, and a failure can leave both names.
	AtomicMove bool
	// Copy means that stored bytes can become part of another object without a download.
	Copy bool
	// Append means that an Appendable object can grow in place.
	Append bool
	// SparseListings means that a listing may leave out Metadata, and the placeholders of subdirectories.
	SparseListings bool
	// PatchCopies means that Patch makes the object anew, at the cost of a copy.
	PatchCopies bool
	// SmallMetadata means that an object has room for SmallMetadataBytes, in place of MaxMetadataBytes.
	SmallMetadata bool
}

// Reader is the part of a bucket that changes nothing. It is safe for concurrent use.
type Reader interface {
	// Stat measures an appendable object, whose size in the result of any other call may lag.
	Stat(ctx context.Context, name string) (*Object, error)
	List(ctx context.Context, q Query) (*Page, error)
	// Read yields exactly r.Length bytes or an error. A version that is gone is ErrNotFound.
	Read(ctx context.Context, r Range) (io.ReadCloser, error)
	// StatFolder needs Capabilities.Folders. Folder names end in a slash.
	StatFolder(ctx context.Context, name string) (created time.Time, err error)
}

// Bucket is safe for concurrent use.
type Bucket interface {
	Reader
	Name() string
	Capabilities() Capabilities
	Temps() *Temps

	// NewUpload sends no request itself.
	NewUpload(spec UploadSpec) Upload
	// Append takes over an appendable version. It needs Capabilities.Append, and sends no request itself.
	Append(t Target, from Version) Appender
	// Copy creates an object that has the content of another, and is no easier to read. A store without Capabilities.Copy uploads content.
	Copy(ctx context.Context, from Stored, content io.ReaderAt, to string) (*Object, error)
	// CheckCreate gives ErrPermission if an object of that name could not be written. It changes nothing.
	CheckCreate(ctx context.Context, name string) error

	Patch(ctx context.Context, p Patch) (*Object, error)
	Move(ctx context.Context, m Move) (*Object, error)
	// Delete removes that version only, and gives ErrPrecondition if another one is live.
	Delete(ctx context.Context, r Ref) error

	// These need Capabilities.Folders. RenameFolder returns once the rename is complete.
	CreateFolder(ctx context.Context, name string) error
	DeleteFolder(ctx context.Context, name string) error
	RenameFolder(ctx context.Context, from, to string) error
}

// EachObject visits all that a query lists, until visit fails.
func EachObject(ctx context.Context, b Reader, q Query, visit func(*Object) error) error {
	for {
		page, err := b.List(ctx, q)
		for i := 0; err == nil && i < len(page.Objects); i++ {
			err = visit(&page.Objects[i])
		}
		if err != nil || page.NextToken == "" {
			return err
		}
		q.PageToken = page.NextToken
	}
}
