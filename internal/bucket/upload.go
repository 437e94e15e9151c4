package bucket

import (
	"context"
	"io"
	"iter"
	"time"
)

const (
	// PartSize is the length of an object's first parts, and the most that is worth sending in a single request.
	PartSize = 8 << 20
	// PartsFrom is the size from which content is sent in parts. Less goes at its commit, and so makes exactly one object.
	PartsFrom = 64 << 20
	// partsPerSize parts have one length, and the next as many twice that. So the largest object stays within
	// the 10,000 parts of at most 5 GiB that stores allow, although its size is not known when it begins.
	partsPerSize = 1000
	// MaxSend is the most that one connection is given at once. Each request costs a round trip in which nothing is
	// sent, so it should be large. But its bytes must stay at hand until it has been answered.
	MaxSend = 64 << 20
	// CleanUpTimeout is how long a commit or a cancelled call waits for the removal of leftovers, on which no data depends.
	CleanUpTimeout = 2 * time.Second
)

// UploadSpec describes content that is to become an object.
type UploadSpec struct {
	// Target is where it goes, as far as is known yet.
	Target Target
	// Data is read at the object's own offsets.
	Data io.ReaderAt
	// Base, unless it is nil, returns the object that holds the first bytes, which a rename may move.
	// It needs Capabilities.Copy, and a CRC32C.
	Base func() Stored
	// Parallel asks for an upload that takes its parts at once. A store gives one only where that leaves no bill and no litter.
	Parallel bool
	// Appendable asks for an object that Append can take over, if the bucket has such.
	Appendable bool
}

// Multipart names an upload whose parts the store keeps, and bills, until it is completed or aborted.
type Multipart struct{ Name, ID string }

// Manner says how an upload takes its content.
type Manner struct {
	// Parallel means that Send takes the results of Parts at once, in any order, and again after a change. It must
	// have had them all before Commit. Otherwise it takes whole MiB in order, and Commit sends the rest.
	Parallel bool
	// AnyName means that Commit takes any target, and another after a conflict. Otherwise it is that of the UploadSpec.
	AnyName bool
	// ViaFirstName means that the content reaches another target by way of the UploadSpec's name, which must then be free.
	ViaFirstName bool
}

// Part is some bytes of an upload's Data.
type Part struct {
	Index          int // from 0
	Offset, Length int64
	CRC32C         uint32
}

// Parts yields the parts that overlap the bytes from off and before end, of content that begins at start. The last is not cut short.
func Parts(start, off, end int64) iter.Seq[Part] {
	return func(yield func(Part) bool) {
		p := Part{Offset: start, Length: PartSize}
		for off >= p.Offset+partsPerSize*p.Length {
			p = Part{Index: p.Index + partsPerSize, Offset: p.Offset + partsPerSize*p.Length, Length: 2 * p.Length}
		}
		skipped := (off - p.Offset) / p.Length
		p.Index, p.Offset = p.Index+int(skipped), p.Offset+skipped*p.Length
		for p.Offset < end && yield(p) {
			p.Index, p.Offset = p.Index+1, p.Offset+p.Length
			p.Length = PartSize << (p.Index / partsPerSize)
		}
	}
}

// Upload carries content to a store, where nothing shows before Commit. Only a parallel one's Send is safe for concurrent use.
type Upload interface {
	// Begin comes before the first Send, and may be repeated after a failure. Commit does not need it.
	Begin(ctx context.Context) (Manner, error)
	// Send returns once the store holds the part.
	Send(ctx context.Context, p Part) error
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
