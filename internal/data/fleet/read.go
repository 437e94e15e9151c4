package fleet

import (
	"context"
	"errors"
	"io"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// Bucket is one bucket as the fleet has it.
type Bucket struct {
	fleet  *Fleet
	name   string
	origin bucket.Reader
}

// Bucket returns the named bucket. What the nodes do not deliver is read from origin.
func (f *Fleet) Bucket(name string, origin bucket.Reader) *Bucket {
	return &Bucket{fleet: f, name: name, origin: origin}
}

func (b *Bucket) object(name string, v bucket.Version) object {
	return object{bucketName: b.name, name: name, Version: v}
}

// takes leaves out what may still grow, what cannot be checked, and what has arrived damaged.
func (f *Fleet) takes(o *object) bool {
	return o.HasCRC32C() && !o.Appendable && !f.rejected.Contains(*o)
}

// Read yields exactly r.Length bytes of version v, or an error of the bucket's.
func (b *Bucket) Read(ctx context.Context, r bucket.Range, v bucket.Version) io.ReadCloser {
	return &reader{Bucket: b, ctx: ctx, object: b.object(r.Name, v), offset: r.Offset, end: r.Offset + r.Length}
}

// reader reads a range in parts, each from one node or from the bucket.
type reader struct {
	*Bucket
	ctx         context.Context
	object      object
	offset, end int64

	part    io.ReadCloser // nil between parts
	partEnd int64
	from    *node // nil for the bucket
}

func (r *reader) Read(p []byte) (int, error) {
	if r.offset == r.end {
		return 0, io.EOF
	}
	if r.part == nil {
		err := r.openPart()
		if err != nil {
			return 0, err
		}
	}
	n, err := r.part.Read(p[:min(int64(len(p)), r.partEnd-r.offset)])
	r.offset += int64(n)
	if r.from == nil {
		r.fleet.bypassed.Add(int64(n))
	}
	switch {
	case r.offset == r.partEnd:
		if r.from != nil {
			r.from.strikes.Store(0)
		}
		return n, r.Close()
	case err == nil || r.from == nil:
		return n, err
	}
	_ = r.Close()
	return n, r.fallBack(errors.New("its reply broke off"))
}

func (r *reader) openPart() error {
	r.from = nil
	if r.fleet.takes(&r.object) && r.fleet.serves(r.object.bucketName) {
		r.from = r.fleet.owner(&r.object, r.offset)
	}
	if r.from == nil {
		r.partEnd = r.end
		return r.openOrigin()
	}
	r.partEnd = min(r.object.sliceEnd(r.offset), r.end)
	part, err := r.from.download(r.ctx, span{object: &r.object, offset: r.offset, length: r.partEnd - r.offset}, false)
	switch {
	case err == nil:
		r.part = part
		return nil
	case isRefusal(err):
		return r.fallBack(err)
	}
	return r.openOrigin()
}

// fallBack reads the rest of the part from the bucket. The node is to blame only if that works.
func (r *reader) fallBack(cause error) error {
	failed := r.from
	err := r.openOrigin()
	if err == nil {
		failed.strike(cause)
	}
	return err
}

func (r *reader) openOrigin() error {
	r.from = nil
	if r.ctx.Err() != nil {
		return r.ctx.Err()
	}
	part, err := r.origin.Read(r.ctx, bucket.Range{Name: r.object.name, VersionID: r.object.VersionID, Offset: r.offset, Length: r.partEnd - r.offset})
	if err == nil {
		r.part = part
	}
	return err
}

func (r *reader) Close() error {
	if r.part != nil {
		_ = r.part.Close()
		r.part = nil
	}
	return nil
}
