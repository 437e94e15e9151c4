package upload

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/data/rescue"
)

// Why a rescued file cannot be uploaded, besides the bucket's errors.
var (
	ErrNoRecord = errors.New("there is no record of where it belongs; name the object with --to gs://BUCKET/NAME or s3://BUCKET/NAME")
	ErrOnlyEnd  = errors.New("only its end was kept")
)

// Resend asks for the upload of a rescued file.
type Resend struct {
	Name           string // among the rescued files
	Bucket, Object string // where it goes; "" for where it belongs
	// Overwrite replaces whatever object is there, and not only the one that the file was to replace.
	Overwrite bool
	Attach    func(ctx context.Context, bucket string) (bucket.Bucket, error)
	// CheckEndpoint fails unless Attach would reach a bucket at that endpoint. Only S3 needs it, where any server may have a bucket of any name.
	CheckEndpoint func(ctx context.Context, bucket, endpoint string) error
}

// Resent is where a rescued file has gone.
type Resent struct {
	Bucket, Object string
	AlreadyThere   bool // so nothing was written
}

// resend is one call of Resend.
type resend struct {
	Resend
	spooler *Spooler
	ctx     context.Context
	kept    rescue.File
	spool   *spool
	mtime   int64
}

// Resend uploads a rescued file, and removes it once the bucket has its content.
func (s *Spooler) Resend(ctx context.Context, request Resend) (Resent, error) {
	dir := rescue.Dir(s.opts.TempDir)
	kept, content, err := dir.Open(request.Name)
	if err != nil {
		return Resent{}, err
	}
	defer content.Close()
	info, err := content.Stat()
	if err != nil {
		return Resent{}, err
	}
	r := resend{Resend: request, spooler: s, ctx: ctx, kept: kept, spool: &spool{File: content, spooler: s}, mtime: format.Nanos(info.ModTime())}
	defer func() {
		r.spool.charge(0)
		_ = os.Chtimes(kept.Path, time.Time{}, info.ModTime()) // a download into its hole is no change to the file
	}()
	if r.Object == "" {
		r.Bucket, r.Object = kept.Bucket, kept.Object
	}
	if r.Object == "" {
		return Resent{}, ErrNoRecord
	}
	if request.Object == "" && bucket.IsS3(r.Bucket) {
		err = r.CheckEndpoint(ctx, r.Bucket, kept.Endpoint)
	}
	if err != nil {
		return Resent{}, err
	}
	written, err := r.run()
	if err != nil {
		return Resent{}, err
	}
	err = dir.Remove(request.Name)
	if err != nil {
		return Resent{}, fmt.Errorf("it is stored, but the copy on disk is left: %w", err)
	}
	return Resent{Bucket: r.Bucket, Object: r.Object, AlreadyThere: !written}, nil
}

func (r *resend) redirected() bool { return r.Bucket != r.kept.Bucket || r.Object != r.kept.Object }

func (r *resend) run() (written bool, err error) {
	toReplace := r.kept.Replaces
	if r.redirected() {
		toReplace = 0
	}
	b, live, err := r.find(r.Bucket, r.Object)
	mayOnlyCreate := b != nil && errors.Is(err, bucket.ErrPermission) && toReplace == 0
	if err != nil && !mayOnlyCreate {
		return false, err
	}
	size := r.kept.AppendableSize
	changed := live.VersionID != toReplace || !r.redirected() && size != nil && live.Size != *size
	if changed && !r.redirected() && r.kept.Offset > 0 || live.Appendable && r.kept.Offset == 0 {
		// The mount's commit may have landed after all.
		landed, err := r.endsIn(b, live)
		if landed || err != nil {
			return false, err
		}
	}
	w := r.writerOver(b, live)
	if r.kept.Offset > 0 {
		err = r.restoreStart(w, live)
		if err != nil {
			return false, err
		}
	}
	c := &commit{Writer: w, ctx: r.ctx, publish: func(*bucket.Object, bool) {}}
	content, err := c.content()
	if err != nil {
		return false, err
	}
	if live.VersionID != 0 {
		same, err := bucket.ProveHolds(r.ctx, b, live, content)
		if same || bucket.Unless(err, bucket.ErrPermission) != nil { // A role that may not read can still overwrite.
			return false, err
		}
	}
	if changed && !r.Overwrite {
		return false, r.conflict(live, toReplace)
	}
	_, err = c.store()
	c.cleanUp(err)
	return true, err
}

// find returns an object of version 0 if there is none, or the request fails.
func (r *resend) find(bucketName, object string) (bucket.Bucket, *bucket.Object, error) {
	b, err := r.Attach(r.ctx, bucketName)
	if err != nil {
		return nil, nil, err
	}
	live, err := b.Stat(r.ctx, object)
	if err != nil {
		return b, &bucket.Object{Name: object}, bucket.Unless(err, bucket.ErrNotFound)
	}
	return b, live, nil
}

func (r *resend) conflict(live *bucket.Object, toReplace bucket.VersionID) error {
	what := "has been replaced since the file was opened"
	switch {
	case live.VersionID == 0:
		what = "has been removed since the file was opened"
	case live.VersionID == toReplace:
		what = "has been added to since the file was opened"
	case toReplace == 0:
		what = "exists, with other content"
	}
	return conflictError(fmt.Sprintf("%s %s; use --overwrite, or choose another name with --to", bucket.URL(r.Bucket, r.Object), what))
}

// conflictError is a bucket.ErrPrecondition in its own words.
type conflictError string

func (e conflictError) Error() string { return string(e) }

func (conflictError) Unwrap() error { return bucket.ErrPrecondition }

// endsIn reports whether live has the file's size, and every byte of it that was kept.
func (r *resend) endsIn(b bucket.Bucket, live *bucket.Object) (bool, error) {
	offset, length := r.kept.Offset, r.kept.Size-r.kept.Offset
	if live.Size != r.kept.Size || length <= 0 {
		return false, nil
	}
	ours, err := checksum.OfReader(io.NewSectionReader(r.spool, offset, length))
	if err != nil {
		return false, err
	}
	theirs, err := bucket.DownloadChecksum(r.ctx, b, bucket.Range{Name: live.Name, VersionID: live.VersionID, Offset: offset, Length: length})
	return err == nil && theirs == ours, err
}

// writerOver returns a Writer that would replace o with the whole rescued file.
func (r *resend) writerOver(b bucket.Bucket, o *bucket.Object) *Writer {
	if _, isLink := format.Symlink(o); isLink { // its metadata would make the file a link too
		o = &bucket.Object{Name: o.Name, Version: o.Version, AttrsID: o.AttrsID}
	}
	w := r.spooler.Edit(b, &uncached{bucket: b, stored: bucket.Stored{Name: o.Name, Version: o.Version}}, o, r.mtime)
	w.neverStored.Store(o.VersionID == 0)
	w.size.Store(r.kept.Size)
	w.spool, w.spooledFrom = r.spool, 0
	w.sendFrom(0)
	w.apply(changed)
	return w
}

// restoreStart makes w add to the object that has the file's start or, if it cannot, downloads
// that start into the hole before the kept bytes.
func (r *resend) restoreStart(w *Writer, live *bucket.Object) (err error) {
	offset := r.kept.Offset
	if r.kept.StartLost {
		return fmt.Errorf("%w: the bytes before offset %d were in an upload that did not finish", ErrOnlyEnd, offset)
	}
	b, base := w.bucket, live
	if r.redirected() {
		b, base, err = r.find(r.kept.Bucket, r.kept.Object)
	}
	if err != nil {
		return err
	}
	if base.VersionID != r.kept.Replaces || offset > min(base.Size, r.kept.Size) {
		return fmt.Errorf("%w: the bytes before offset %d were in version %d of %s, which has been replaced or removed",
			ErrOnlyEnd, offset, r.kept.Replaces, bucket.URL(r.kept.Bucket, r.kept.Object))
	}
	if !r.redirected() && w.appendOffset(base.Version) == offset {
		w.spooledFrom = offset
		w.sendFrom(offset)
		return nil
	}
	return r.writerOver(b, base).spoolStored(r.ctx, offset, r.spool.write)
}

// uncached is a File that keeps its name, and is read straight from the bucket.
type uncached struct {
	bucket bucket.Bucket
	stored bucket.Stored
}

func (u *uncached) Stored() bucket.Stored { return u.stored }

func (u *uncached) ReadStored(ctx context.Context, p []byte, off int64) error {
	body, err := u.bucket.Read(ctx, bucket.Range{Name: u.stored.Name, VersionID: u.stored.VersionID, Offset: off, Length: int64(len(p))})
	if err != nil {
		return err
	}
	defer body.Close()
	return sequentially(body)(p, off)
}

func (*uncached) StoredWasDamaged() {}
