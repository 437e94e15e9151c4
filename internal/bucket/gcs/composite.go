package gcs

import (
	"context"
	"fmt"
	"io"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

const composesAtOnce = 32

// composite writes temporary objects and joins them, after the stored object if this is an append.
type composite struct {
	store   *store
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

func (s *store) newComposite(spec bucket.UploadSpec) *composite {
	c := &composite{store: s, data: spec.Data, file: spec.Target.Name, attrs: tempAttrs(spec.Target.Attrs), streams: max(spec.Streams, 1), end: spec.Base.Size}
	if base := spec.Base; base.Size > 0 {
		c.pieces = []piece{{bucket.Ref{Name: base.Name, VersionID: base.VersionID}, base.Content()}}
	}
	return c
}

type piece struct {
	bucket.Ref
	bucket.Content
}

// makeTemps makes n temporary objects in parallel.
func (c *composite) makeTemps(ctx context.Context, n, streams int, write func(i int, t bucket.Target) (*bucket.Object, error)) ([]piece, error) {
	made := make([]piece, n)
	group, failed := errgroup.WithContext(ctx)
	group.SetLimit(streams)
	for i := 0; i < n && failed.Err() == nil; i++ {
		name := bucket.NewTempName(c.file)
		if !c.marked && c.sending >= bucket.StreamFrom {
			c.store.temps.Mark(ctx, name)
			c.marked = true
		}
		c.temps = append(c.temps, name)
		group.Go(func() error {
			o, err := write(i, bucket.Target{Name: name, Attrs: c.attrs})
			if err == nil {
				made[i] = piece{bucket.Ref{Name: name, VersionID: o.VersionID}, o.Content()}
				c.store.temps.Add(made[i].Ref)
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

func (c *composite) Send(ctx context.Context, end int64) error {
	start, streams := c.end, int64(c.streams)
	c.sending = end - start
	size := min(max((end-start+streams-1)/streams, bucket.StreamFrom), bucket.MaxSend)
	parts, err := c.makeTemps(ctx, int((end-start+size-1)/size), c.streams, func(i int, t bucket.Target) (*bucket.Object, error) {
		off := start + int64(i)*size
		part := io.NewSectionReader(c.data, off, min(size, end-off))
		sum, err := checksum.OfReader(io.NewSectionReader(part, 0, part.Size()))
		if err != nil {
			return nil, err
		}
		return c.store.Put(ctx, t, part, bucket.Content{Size: part.Size(), CRC32C: sum})
	})
	if err == nil {
		c.pieces, c.end = append(c.pieces, parts...), end
	}
	return err
}

func (*composite) GuardsAttrs(int64) bool { return true }

func (*composite) SentAs(t bucket.Target) bucket.Target { return t }

func (c *composite) Commit(ctx context.Context, t bucket.Target, want bucket.Content) (*bucket.Object, error) {
	o, err := c.compose(ctx, t, want)
	// The parts may not be of the object's storage class, or this role may not make them.
	if bucket.IsAny(err, bucket.ErrInvalid, bucket.ErrPermission) {
		return nil, fmt.Errorf("%w: %w", bucket.ErrTryPlain, err)
	}
	return o, err
}

func (c *composite) compose(ctx context.Context, t bucket.Target, want bucket.Content) (*bucket.Object, error) {
	err := c.Send(ctx, want.Size)
	if err != nil {
		return nil, err
	}
	// The service checks no checksum before it publishes a composite.
	if _, got := join(c.pieces); got != want {
		return nil, fmt.Errorf("the parts of %q: %w", t.Name, bucket.ErrChecksum)
	}
	for len(c.pieces) > MaxComposeSources {
		groups := slices.Collect(slices.Chunk(c.pieces, MaxComposeSources))
		joined, err := c.makeTemps(ctx, len(groups), composesAtOnce, func(i int, t bucket.Target) (*bucket.Object, error) {
			sources, content := join(groups[i])
			return c.store.Compose(ctx, t, sources, content)
		})
		if err != nil {
			return nil, err
		}
		c.pieces = joined
	}
	sources, _ := join(c.pieces)
	return c.store.Compose(ctx, t, sources, want)
}

func join(pieces []piece) (sources []bucket.Ref, whole bucket.Content) {
	for _, p := range pieces {
		sources = append(sources, p.Ref)
		whole = bucket.Content{Size: whole.Size + p.Size, CRC32C: checksum.Join(whole.CRC32C, p.CRC32C, p.Size)}
	}
	return sources, whole
}

func (c *composite) Close(ctx context.Context) { c.store.temps.Remove(ctx, c.temps...) }
