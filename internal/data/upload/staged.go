package upload

import (
	"context"
	"fmt"
	"io"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// staged writes to a zonal bucket, where an object shows from the start of its upload. So it writes a
// temporary one, and moves that into place.
type staged struct {
	remote   *Remote
	data     summed
	target   bucket.Target // its attributes are fixed when the upload starts
	ending   bucket.Ending
	temp     string        // "" before the start and after the move
	marker   bucket.Source // that the move has left
	appender bucket.Appender
	held     bucket.Version
}

// summed takes the checksum of what is read from it in order, since an unfinalized object has none to compare.
type summed struct {
	io.ReaderAt
	run
}

func (s *summed) ReadAt(p []byte, off int64) (int, error) {
	n, err := s.ReaderAt.ReadAt(p, off)
	if off <= s.end && s.end < off+int64(n) {
		s.add(p[s.end-off : n])
	}
	return n, err
}

func (r *Remote) newStaged(t bucket.Target, data io.ReaderAt, ending bucket.Ending) *staged {
	t.IfMetageneration = 0
	return &staged{remote: r, data: summed{ReaderAt: data}, target: t, ending: ending}
}

func (s *staged) flush(ctx context.Context, end int64, then bucket.Ending) (err error) {
	if s.appender == nil {
		s.temp = format.NewTempName(s.target.Name)
		if end >= streamFrom {
			s.remote.mark(ctx, s.temp)
		}
		s.appender = s.remote.Append(bucket.Target{Name: s.temp, Attrs: s.target.Attrs}, bucket.Version{})
	}
	s.held, err = s.appender.Flush(ctx, &s.data, end, then)
	if err != nil {
		s.held.Generation = 0 // it may have been finalized under another
	}
	s.remote.keepTemp(bucket.Source{Name: s.temp, Generation: s.held.Generation})
	return err
}

func (s *staged) send(ctx context.Context, end int64) error {
	return s.flush(ctx, end, bucket.KeepOpen)
}

func (*staged) guardsAttrs(int64) bool { return false }

func (s *staged) finish(ctx context.Context, t bucket.Target, c bucket.Content) (*bucket.Object, error) {
	if s.appender == nil {
		s.target.Attrs = t.Attrs
	}
	err := s.flush(ctx, c.Size, s.ending)
	if err != nil {
		return nil, err
	}
	if s.data.sum != c.CRC32C || s.held.HasCRC32C && !s.held.Holds(c) {
		return nil, fmt.Errorf("the upload of %q: %w", t.Name, bucket.ErrChecksum)
	}
	o, err := s.remote.Move(ctx, bucket.Move{Name: s.temp, Version: s.held, To: t.Name, IfGeneration: t.IfGeneration})
	if err == nil {
		s.marker = s.remote.forgetUnlessMoved(s.temp)
		s.temp = ""
	}
	return o, err
}

func (s *staged) sentAs(bucket.Target) bucket.Target { return s.target }

func (s *staged) discard(ctx context.Context) {
	if s.temp != "" {
		s.appender.Abort()
		s.remote.RemoveTemps(ctx, s.temp)
	}
	if s.marker.Name != "" {
		s.remote.removeMarkers(ctx, s.marker)
	}
}
