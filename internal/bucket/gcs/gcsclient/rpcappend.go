package gcsclient

import (
	"bytes"
	"context"
	"errors"
	"io"

	"cloud.google.com/go/storage"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	// maxWriterBuffer is what the library holds for one stream, and sends before it waits for a receipt.
	maxWriterBuffer = 8 << 20
	// A stream is replaced when a flush would fill its buffer this often.
	outgrownFactor = 8
)

var errOtherWriter = failf(bucket.ErrPrecondition, "%v: another writer has taken the object over", bucket.ErrPrecondition)

// appender writes through a stream that it opens when needed. Before it takes its object over, it makes
// sure that whatever is there beyond its last receipt is its own, since a takeover ends the other writer.
type appender struct {
	handle  *rpcHandle
	target  bucket.Target
	held    bucket.Version // by the last receipt
	sent    int64          // the service may hold this much
	doubt   doubt
	stream  *appendStream // or nil
	failure error         // final
}

// doubt is what a failed call may have done, besides storing bytes.
type doubt int

const (
	none doubt = iota
	mayHaveCreated
	mayHaveFinalized
)

type appendStream struct {
	*storage.Writer
	cancel context.CancelFunc
	idles  bool // it has one of channel.idleWriters
}

func (h *rpcHandle) Append(t bucket.Target, from bucket.Version) bucket.Appender {
	return &appender{handle: h, target: t, held: from, sent: from.Size, failure: checkName(t.Name)}
}

func (a *appender) Flush(ctx context.Context, data io.ReaderAt, end int64, then bucket.Ending) (bucket.Version, error) {
	if a.failure != nil {
		return a.held, a.failure
	}
	loan := &source{data: data}
	err := a.flush(ctx, loan, end, then)
	err = loan.end(ctx, err)
	if err == nil {
		return a.held, nil
	}
	a.Abort()
	err = a.handle.describe("append to", a.target.Name, err)
	if errors.Is(err, bucket.ErrPrecondition) {
		a.failure = err
	}
	return a.held, err
}

func (a *appender) flush(ctx context.Context, data io.ReaderAt, end int64, then bucket.Ending) error {
	if s := a.stream; s != nil && (then == bucket.Finalize || min(end-a.held.Size, maxWriterBuffer) > outgrownFactor*int64(s.ChunkSize)) {
		a.Abort() // the library fixes both when a stream opens
	}
	if a.stream == nil {
		err := a.catchUp(ctx, data, end)
		if err != nil || a.holds(end, then) {
			return err
		}
		err = a.open(ctx, end, then == bucket.Finalize)
		if err != nil {
			return err
		}
	}
	s := a.stream
	stopWatching := context.AfterFunc(ctx, s.cancel)
	defer stopWatching()
	if then == bucket.KeepOpen && !s.idles {
		s.idles = a.handle.idleWriters.TryAcquire(1)
	}
	a.sent = max(a.sent, end)
	err := eachPiece(data, a.held.Size, end, func(piece []byte, _ int64) error {
		_, err := s.Write(piece)
		return err
	})
	if err != nil {
		return err
	}
	if then == bucket.KeepOpen && s.idles {
		_, err = s.Flush()
	} else {
		defer a.Abort()
		err = s.Close()
	}
	if err != nil {
		return err
	}
	return a.acknowledge(s.Attrs(), end, then)
}

// holds reports whether there is nothing left to do.
func (a *appender) holds(end int64, then bucket.Ending) bool {
	return a.held.VersionID != 0 && a.held.Size == end && (then != bucket.Finalize || !a.held.Appendable)
}

func (a *appender) acknowledge(stored *storage.ObjectAttrs, end int64, then bucket.Ending) error {
	if stored == nil && (a.held.VersionID == 0 || then == bucket.Finalize) {
		return errEmptyReply
	}
	if stored != nil && stored.Size != end {
		return failf(bucket.ErrUnavailable, "the service holds %d bytes, not %d", stored.Size, end)
	}
	a.held.Size, a.held.Appendable, a.doubt = end, then != bucket.Finalize, none
	if stored != nil {
		a.held.VersionID = bucket.VersionID(stored.Generation)
	}
	if then == bucket.Finalize {
		a.held.Checksum, a.held.ChecksumKind = stored.CRC32C, bucket.CRC32C
	}
	return nil
}

// catchUp moves held to the object's end, if the bytes up to there are this appender's.
func (a *appender) catchUp(ctx context.Context, data io.ReaderAt, end int64) error {
	live, err := a.look(ctx)
	if err != nil || live.VersionID == 0 {
		return err
	}
	if live.Size < a.held.Size || live.Size > min(a.sent, end) {
		return errOtherWriter
	}
	if live.Size > a.held.Size {
		err = a.compare(ctx, data, bucket.Range{Name: a.target.Name, VersionID: live.VersionID, Offset: a.held.Size, Length: live.Size - a.held.Size})
	}
	if err == nil {
		a.held = live
	}
	return err
}

// look returns the object as it is now, or no generation if it has yet to be created.
func (a *appender) look(ctx context.Context) (live bucket.Version, err error) {
	live = a.held
	if a.doubt == none && live.VersionID != 0 {
		live.Size, err = a.handle.measure(ctx, a.target.Name, live.VersionID)
	}
	if a.doubt == none {
		return live, err
	}
	o, err := a.handle.Stat(ctx, a.target.Name)
	switch {
	case live.VersionID == 0 && (errors.Is(err, bucket.ErrNotFound) || err == nil && o.VersionID == a.target.IfVersion):
		return live, nil
	case err != nil:
		return live, err
	case o.VersionID == live.VersionID:
		return o.Version, nil
	}
	// A new generation is known by the time in its metadata.
	own := bucket.Write{Target: a.target, Result: bucket.Version{Size: o.Size}}
	if len(own.Metadata) == 0 || !own.Landed(o) || live.VersionID != 0 && a.doubt != mayHaveFinalized {
		return live, errOtherWriter
	}
	return o.Version, nil
}

func (a *appender) compare(ctx context.Context, data io.ReaderAt, r bucket.Range) error {
	body, err := a.handle.openChecked(ctx, r)
	if err != nil {
		return err
	}
	defer body.Close()
	theirs := make([]byte, min(r.Length, pieceSize))
	return eachPiece(data, r.Offset, r.Offset+r.Length, func(ours []byte, _ int64) error {
		_, err := io.ReadFull(body, theirs[:len(ours)])
		if err == nil && !bytes.Equal(ours, theirs[:len(ours)]) {
			return errOtherWriter
		}
		return err
	})
}

func (a *appender) open(ctx context.Context, end int64, finalize bool) error {
	// The library has a data race when its context ends during a takeover, so only its stream is broken then.
	streaming, breakStream := withBreaker(a.handle.ctx)
	streaming, cancel := context.WithCancel(streaming)
	stopWatching := context.AfterFunc(ctx, breakStream)
	defer stopWatching()
	a.stream = &appendStream{cancel: func() {
		cancel()
		breakStream()
	}}
	object := a.handle.plain.Bucket(a.handle.name).Object(a.target.Name)
	buffer := int(min(max(end-a.held.Size, bucket.SendAlignment), maxWriterBuffer))
	if a.held.VersionID == 0 {
		a.doubt = mayHaveCreated
	}
	if finalize {
		a.doubt = mayHaveFinalized
	}
	if a.held.VersionID == 0 {
		a.stream.Writer = create(streaming, object, a.target)
		a.stream.ChunkSize, a.stream.FinalizeOnClose = buffer, finalize
		return nil
	}
	w, size, err := object.Generation(int64(a.held.VersionID)).NewWriterFromAppendableObject(streaming, &storage.AppendableWriterOpts{ChunkSize: buffer, FinalizeOnClose: finalize})
	a.stream.Writer = w
	switch {
	case err != nil, size == a.held.Size:
		return err
	case size > a.held.Size && size <= a.sent: // from an earlier stream, perhaps
		return failf(bucket.ErrUnavailable, "the object grew while it was taken over")
	}
	return errOtherWriter
}

func create(ctx context.Context, object *storage.ObjectHandle, t bucket.Target) *storage.Writer {
	conditions := storage.Conditions{DoesNotExist: t.IfVersion == 0, GenerationMatch: int64(t.IfVersion), MetagenerationMatch: int64(t.IfAttrs)}
	w := object.If(conditions).NewWriter(ctx)
	w.Append, w.ForceEmptyContentType = true, true
	w.ObjectAttrs = storage.ObjectAttrs{
		Name: t.Name, ContentType: t.ContentType, ContentEncoding: t.ContentEncoding, ContentLanguage: t.ContentLanguage,
		ContentDisposition: t.ContentDisposition, CacheControl: t.CacheControl, CustomTime: customTime(t.Attrs),
		StorageClass: t.StorageClass, KMSKeyName: t.KMSKey, Metadata: t.Metadata,
	}
	for _, g := range t.ACL {
		w.ACL = append(w.ACL, storage.ACLRule{Entity: storage.ACLEntity(g.Entity), Role: storage.ACLRole(g.Role)})
	}
	return w
}

func (a *appender) Abort() {
	s := a.stream
	if s == nil {
		return
	}
	a.stream = nil
	s.cancel()
	if s.idles {
		a.handle.idleWriters.Release(1)
	}
}
