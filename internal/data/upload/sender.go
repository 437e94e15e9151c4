package upload

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// parallelFrom is the size from which several streams repay the requests that join them.
const parallelFrom = 32 << 20

var errComposing = errors.New("making the object from parts")

// sender carries spooled bytes to an object, which changes only in finish. Those for zonal buckets have files of their own.
type sender interface {
	// send returns once the service holds every byte before end.
	send(ctx context.Context, end int64) error
	// guardsAttrs reports whether finish would honour the target's IfMetageneration for such a file.
	guardsAttrs(size int64) bool
	finish(ctx context.Context, t bucket.Target, c bucket.Content) (*bucket.Object, error)
	// sentAs returns the target that finish used in place of t.
	sentAs(t bucket.Target) bucket.Target
	// discard removes what is left in the service, after a success too.
	discard(ctx context.Context)
}

// newSender chooses how to send a file of at least size bytes. It requires the writer's lock.
func (w *Writer) newSender(to Stored, size int64) sender {
	switch {
	case w.remote.Zonal && w.appendAt > 0:
		return extension{w, to}
	case w.remote.Zonal:
		return w.remote.newStaged(w.target(to), w.spool, bucket.Leave)
	}
	streams := 1
	if size >= parallelFrom {
		streams = w.streams()
	}
	if w.appendAt == 0 && streams == 1 {
		return &direct{remote: w.remote, data: w.spool, target: w.target(to)}
	}
	c := &composite{remote: w.remote, data: w.spool, file: to.Name, attrs: tempAttrs(w.attrs.stored), streams: streams, end: w.appendAt}
	if base := w.base().Stored(); w.appendAt > 0 {
		c.pieces = []piece{{bucket.Source{Name: base.Name, Generation: base.Generation}, base.Content()}}
	}
	return c
}

// direct writes the object itself, in one request or as a resumable upload.
type direct struct {
	remote   *Remote
	data     io.ReaderAt
	target   bucket.Target // a resumable upload fixes it at its start
	upload   bucket.Upload
	sent     int64
	finished bool
}

func (d *direct) send(ctx context.Context, end int64) (err error) {
	if d.upload == nil {
		// The precondition could not be changed later, and an edit of metadata must not cost the upload.
		d.target.IfMetageneration = 0
		d.upload, err = d.remote.StartUpload(ctx, d.target)
	}
	for err == nil && d.sent < end {
		next := min(d.sent+maxSend, end)
		err = d.upload.Send(ctx, d.data, next)
		if err == nil {
			d.sent = next
		}
	}
	return err
}

func (d *direct) guardsAttrs(size int64) bool { return d.upload == nil && size <= streamFrom }

func (d *direct) finish(ctx context.Context, t bucket.Target, c bucket.Content) (*bucket.Object, error) {
	if d.upload == nil {
		d.target = t
	}
	if d.guardsAttrs(c.Size) {
		return d.remote.Put(ctx, t, d.data, c)
	}
	err := d.send(ctx, (c.Size-1)/maxSend*maxSend)
	if err != nil {
		return nil, err
	}
	o, err := d.upload.Finish(ctx, d.data, c)
	d.finished = err == nil
	return o, err
}

func (d *direct) sentAs(bucket.Target) bucket.Target { return d.target }

func (d *direct) discard(ctx context.Context) {
	if d.upload != nil && !d.finished {
		d.upload.Abort(ctx)
	}
}

// composite writes temporary objects and joins them, after the stored object if this is an append.
type composite struct {
	remote  *Remote
	data    io.ReaderAt
	file    string
	attrs   bucket.Attrs // of the parts
	streams int
	pieces  []piece
	end     int64
	sending int64 // bytes, in the last call of send
	marked  bool
	temps   []string // every name that was tried, since a failed request may have taken effect
}

// tempAttrs are those of a temporary object with bytes of a file: it is as secret as the file, and of the same class, so that they can be composed.
func tempAttrs(file bucket.Attrs) bucket.Attrs {
	return bucket.Attrs{StorageClass: file.StorageClass, KMSKey: file.KMSKey, ACL: file.ACL}
}

type piece struct {
	bucket.Source
	bucket.Content
}

// makeTemps makes n temporary objects in parallel.
func (c *composite) makeTemps(ctx context.Context, n, streams int, write func(i int, t bucket.Target) (*bucket.Object, error)) ([]piece, error) {
	made := make([]piece, n)
	group, failed := errgroup.WithContext(ctx)
	group.SetLimit(streams)
	for i := 0; i < n && failed.Err() == nil; i++ {
		name := format.NewTempName(c.file)
		if !c.marked && c.sending >= streamFrom {
			c.remote.mark(ctx, name)
			c.marked = true
		}
		c.temps = append(c.temps, name)
		group.Go(func() error {
			o, err := write(i, bucket.Target{Name: name, Attrs: c.attrs})
			if err == nil {
				made[i] = piece{bucket.Source{Name: name, Generation: o.Generation}, o.Content()}
				c.remote.keepTemp(made[i].Source)
			}
			return err
		})
	}
	err := group.Wait()
	if err != nil {
		return nil, err
	}
	return made, ctx.Err()
}

func (c *composite) send(ctx context.Context, end int64) error {
	start, streams := c.end, int64(c.streams)
	c.sending = end - start
	size := min(max((end-start+streams-1)/streams, streamFrom), maxSend)
	parts, err := c.makeTemps(ctx, int((end-start+size-1)/size), c.streams, func(i int, t bucket.Target) (*bucket.Object, error) {
		off := start + int64(i)*size
		part := io.NewSectionReader(c.data, off, min(size, end-off))
		var r run
		err := r.catchUp(part, part.Size())
		if err != nil {
			return nil, fmt.Errorf("%w: %w", ErrSpool, err)
		}
		return c.remote.Put(ctx, t, part, bucket.Content{Size: r.end, CRC32C: r.sum})
	})
	if err == nil {
		c.pieces, c.end = append(c.pieces, parts...), end
	}
	return err
}

func (*composite) guardsAttrs(int64) bool { return true }

func (*composite) sentAs(t bucket.Target) bucket.Target { return t }

func (c *composite) finish(ctx context.Context, t bucket.Target, want bucket.Content) (*bucket.Object, error) {
	o, err := c.compose(ctx, t, want)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errComposing, err)
	}
	return o, nil
}

func (c *composite) compose(ctx context.Context, t bucket.Target, want bucket.Content) (*bucket.Object, error) {
	err := c.send(ctx, want.Size)
	if err != nil {
		return nil, err
	}
	// The service checks no checksum before it publishes a composite.
	if _, got := join(c.pieces); got != want {
		return nil, fmt.Errorf("the parts of %q: %w", t.Name, bucket.ErrChecksum)
	}
	for len(c.pieces) > bucket.MaxComposeSources {
		groups := slices.Collect(slices.Chunk(c.pieces, bucket.MaxComposeSources))
		joined, err := c.makeTemps(ctx, len(groups), tempRequests, func(i int, t bucket.Target) (*bucket.Object, error) {
			sources, content := join(groups[i])
			return c.remote.Compose(ctx, t, sources, content)
		})
		if err != nil {
			return nil, err
		}
		c.pieces = joined
	}
	sources, _ := join(c.pieces)
	return c.remote.Compose(ctx, t, sources, want)
}

func join(pieces []piece) (sources []bucket.Source, whole bucket.Content) {
	for _, p := range pieces {
		sources = append(sources, p.Source)
		whole = bucket.Content{Size: whole.Size + p.Size, CRC32C: checksum.Join(whole.CRC32C, p.CRC32C, p.Size)}
	}
	return sources, whole
}

func (c *composite) discard(ctx context.Context) { c.remote.RemoveTemps(ctx, c.temps...) }
