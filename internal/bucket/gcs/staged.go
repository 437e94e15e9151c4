package gcs

import (
	"context"
	"fmt"
	"io"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

// staged writes to a zonal bucket, where an object shows from the start of its upload. So it writes a
// temporary one, and moves that into place.
type staged struct {
	store    *store
	data     summed
	target   bucket.Target // its attributes are fixed when the upload starts
	ending   bucket.Ending
	temp     string // "" before the start
	complete bool
	moved    bool
	appender bucket.Appender
	held     bucket.Version
}

// summed takes the checksum of what is read from it in order, since an unfinalized object has none to compare.
type summed struct {
	io.ReaderAt
	end int64
	sum uint32
}

func (s *summed) ReadAt(p []byte, off int64) (int, error) {
	n, err := s.ReaderAt.ReadAt(p, off)
	if off <= s.end && s.end < off+int64(n) {
		s.sum = checksum.Extend(s.sum, p[s.end-off:n])
		s.end = off + int64(n)
	}
	return n, err
}

func (s *store) newStaged(spec bucket.UploadSpec) *staged {
	spec.Target.IfAttrs = 0
	ending := bucket.Finalize
	if spec.Appendable {
		ending = bucket.Leave
	}
	return &staged{store: s, data: summed{ReaderAt: spec.Data}, target: spec.Target, ending: ending}
}

func (s *staged) flush(ctx context.Context, end int64, then bucket.Ending) (err error) {
	if s.appender == nil {
		s.temp = bucket.NewTempName(s.target.Name)
		if end >= bucket.PartSize {
			s.store.temps.Mark(ctx, s.temp)
		}
		s.store.temps.Add(bucket.Ref{Name: s.temp})
		s.appender = s.store.Append(bucket.Target{Name: s.temp, Attrs: s.target.Attrs}, bucket.Version{})
	}
	s.followRename(ctx)
	s.held, err = s.appender.Flush(ctx, &s.data, end, then)
	if err != nil && s.followRename(ctx) {
		s.held, err = s.appender.Flush(ctx, &s.data, end, then)
	}
	return err
}

// followRename takes the temporary object over under its new name, if the rename of a directory has moved it.
func (s *staged) followRename(ctx context.Context) (moved bool) {
	live := s.store.follow(ctx, s.temp)
	if live != nil {
		s.appender.Abort()
		s.temp, s.appender = live.Name, s.store.Append(bucket.Target{Name: live.Name, Attrs: s.target.Attrs}, live.Version)
	}
	return live != nil
}

func (*staged) Begin(context.Context) (bucket.Manner, error) {
	return bucket.Manner{AnyName: true}, nil
}

func (s *staged) Send(ctx context.Context, p bucket.Part) error {
	return s.flush(ctx, p.Offset+p.Length, bucket.KeepOpen)
}

func (*staged) GuardsAttrs(int64) bool { return false }

func (s *staged) Commit(ctx context.Context, t bucket.Target, c bucket.Content) (*bucket.Object, error) {
	if s.appender == nil {
		s.target.Attrs = t.Attrs
	}
	if !s.complete {
		err := s.flush(ctx, c.Size, s.ending)
		if err != nil {
			return nil, err
		}
		s.complete = true
	}
	if s.data.sum != c.CRC32C || s.held.HasCRC32C() && !s.held.Holds(c) {
		return nil, fmt.Errorf("the upload of %q: %w", t.Name, bucket.ErrChecksum)
	}
	o, err := s.store.Move(ctx, bucket.Move{Name: s.temp, Version: s.held, To: t.Name, IfVersion: t.IfVersion})
	s.moved = err == nil
	return o, err
}

func (s *staged) SentAs(bucket.Target) bucket.Target { return s.target }

func (s *staged) Close(ctx context.Context) {
	switch {
	case s.moved:
		s.store.temps.Moved(ctx, s.temp)
	case s.temp != "":
		s.appender.Abort()
		s.store.temps.Remove(ctx, s.temp)
	}
}
