package bucket

import (
	"context"
	"io"
	"time"
)

const (
	// SendAlignment divides each end that is given to Upload.Send.
	SendAlignment = 256 << 10
	// StreamFrom is the most that goes in a single request, and the least that is worth a Send.
	StreamFrom = 8 << 20
	// MaxSend is the most that one connection is given at once. Each request costs a round trip in which nothing is
	// sent, so it should be large. But its bytes must stay at hand until it has been answered.
	MaxSend = 64 << 20
	// CleanUpTimeout is how long anyone waits for the removal of leftovers, on which no data depends.
	CleanUpTimeout = 2 * time.Second
)

// UploadSpec describes content that is to become an object.
type UploadSpec struct {
	// Target is where it goes, as far as is known yet.
	Target Target
	// Data is read at the object's own offsets.
	Data io.ReaderAt
	// Base, unless it is empty, holds the first bytes. It needs Capabilities.Copy, and a CRC32C.
	Base Stored
	// Streams is at most the result of Bucket.Streams.
	Streams int
	// Appendable asks for an object that Append can take over, if the bucket has such.
	Appendable bool
}

// Upload carries content to a store, where nothing shows before Commit. It is used by one goroutine.
type Upload interface {
	// Send returns once the store holds every byte before end.
	Send(ctx context.Context, end int64) error
	// GuardsAttrs reports whether Commit would honour the target's IfAttrs for content of that size.
	GuardsAttrs(size int64) bool
	// Commit sends the rest, and publishes it. After ErrChecksum or ErrNotFound the upload is spent.
	Commit(ctx context.Context, t Target, c Content) (*Object, error)
	// SentAs returns the target that Commit used in place of t. A store may fix the attributes at the first Send.
	SentAs(t Target) Target
	// Close removes what is left in the store, after a success too.
	Close(ctx context.Context)
}

// Put writes a whole object that nobody will add to.
func Put(ctx context.Context, b Bucket, t Target, data io.ReaderAt, c Content) (*Object, error) {
	upload := b.NewUpload(UploadSpec{Target: t, Data: data})
	o, err := upload.Commit(ctx, t, c)
	cleaning, cancel := context.WithTimeout(context.WithoutCancel(ctx), CleanUpTimeout)
	defer cancel()
	upload.Close(cleaning)
	return o, err
}

// Ending is what an Appender does once its bytes are stored.
type Ending int

// The endings.
const (
	KeepOpen Ending = iota // so that the next Flush is a single round trip
	Leave                  // the object stays appendable
	Finalize               // it gets a checksum, and perhaps a new VersionID
)

// Appender adds to one object, and is used by one goroutine.
type Appender interface {
	// Flush returns once the store holds every byte of data before end. It reads data at the object's
	// own offsets, and can be repeated after a failure. ErrPrecondition means another writer, and is final.
	Flush(ctx context.Context, data io.ReaderAt, end int64, then Ending) (Version, error)
	// Abort drops the connection. What has been stored stays.
	Abort()
}
