package rights

import (
	"context"
	"errors"
	"hash/maphash"
	"io"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// neighbours is how many names are listed to find an object in place of one that is gone.
const neighbours = 8

// isRefusal also takes the answer about an object whose key is disabled, which is no 403.
func isRefusal(err error) bool {
	return errors.Is(err, bucket.ErrPermission) || errors.Is(err, bucket.ErrInvalid)
}

// showsContent reports whether a Stat has needed all that a download would. The checksum is encrypted under
// the object's key, so the service leaves it out while that key is disabled.
func showsContent(o *bucket.Object) bool { return o.Size > 0 && (o.KMSKey == "" || o.HasCRC32C()) }

// noteAnswer is told the outcome of a request that needs the right to read name.
func (p *Proofs) noteAnswer(name string, asked int64, err error) {
	if inOutage := errors.Is(err, bucket.ErrUnavailable); p.outage.Load() != inOutage && !errors.Is(err, context.Canceled) {
		p.outage.Store(inOutage)
	}
	if err != nil || asked < p.lostAt.Load() {
		return
	}
	d := p.findOrAdd(dirOf(name))
	d.provenAt.Store(max(d.provenAt.Load(), asked))
	if p.wasRefused(name) {
		p.refused.Remove(maphash.String(p.seed, name))
	}
}

// prove asks about the live version of an object, or failing that about the given one.
func (p *Proofs) prove(ctx context.Context, o Object) error {
	asked := p.now()
	live, err := p.Bucket.Stat(ctx, o.Name)
	switch {
	case errors.Is(err, bucket.ErrNotFound): // a bucket with versioning may still keep it
		return p.readByte(ctx, o)
	case err == nil && live.Size > 0 && !showsContent(live):
		return p.readByte(ctx, Object{live.Name, live.VersionID})
	}
	p.noteAnswer(o.Name, asked, err)
	return err
}

// proveDir is prove, with a neighbour in place of an object that is gone. "Not found" shows only the right to list.
func (p *Proofs) proveDir(ctx context.Context, o Object) error {
	gone := p.prove(ctx, o)
	if !errors.Is(gone, bucket.ErrNotFound) {
		return gone
	}
	dir := dirOf(o.Name)
	page, err := p.Bucket.List(ctx, bucket.Query{Prefix: dir, Shallow: true, Limit: neighbours})
	if err != nil {
		return err
	}
	for _, other := range page.Objects {
		if dirOf(other.Name) == dir && other.Size > 0 {
			return p.prove(ctx, Object{other.Name, other.VersionID})
		}
	}
	return gone
}

func (p *Proofs) readByte(ctx context.Context, o Object) error {
	asked := p.now()
	body, err := p.Bucket.Read(ctx, bucket.Range{Name: o.Name, VersionID: o.VersionID, Length: 1})
	if err == nil {
		_, err = io.Copy(io.Discard, body)
		_ = body.Close()
	}
	p.noteAnswer(o.Name, asked, err)
	return err
}

// Observe returns b, whose answers then make and end proofs. So a mount that downloads sends no check.
func (p *Proofs) Observe(b bucket.Reader) bucket.Reader { return observed{b, p} }

type observed struct {
	bucket.Reader
	proofs *Proofs
}

func (b observed) Stat(ctx context.Context, name string) (*bucket.Object, error) {
	asked := b.proofs.now()
	o, err := b.Reader.Stat(ctx, name)
	if err != nil || showsContent(o) {
		b.note(name, asked, err)
	}
	return o, err
}

func (b observed) Read(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	asked := b.proofs.now()
	body, err := b.Reader.Read(ctx, r)
	b.note(r.Name, asked, err)
	return body, err
}

func (b observed) List(ctx context.Context, q bucket.Query) (*bucket.Page, error) {
	page, err := b.Reader.List(ctx, q)
	if errors.Is(err, bucket.ErrPermission) {
		b.proofs.Refused(q.Prefix)
	}
	return page, err
}

func (b observed) note(name string, asked int64, err error) {
	b.proofs.noteAnswer(name, asked, err)
	if errors.Is(err, bucket.ErrPermission) {
		b.proofs.objectRefused(name)
	}
}
