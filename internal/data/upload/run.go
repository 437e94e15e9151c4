package upload

import (
	"io"
	"sync"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

const copyBytes = 1 << 20

var copyBuffers = sync.Pool{New: func() any { return new([copyBytes]byte) }}

// run is the bytes that were written in order from where a writer appends. Their checksum is taken before
// they reach the spool, so it covers that disk too.
type run struct {
	end       int64
	sum       uint32
	rewritten bool // the program goes back, so streaming would be wasted
}

func (r *run) add(p []byte) {
	r.end, r.sum = r.end+int64(len(p)), checksum.Extend(r.sum, p)
}

// catchUp extends the run to end with bytes from data.
func (r *run) catchUp(data io.ReaderAt, end int64) error {
	if r.end >= end {
		return nil
	}
	buf := copyBuffers.Get().(*[copyBytes]byte)
	defer copyBuffers.Put(buf)
	for r.end < end {
		p := buf[:min(end-r.end, copyBytes)]
		_, err := data.ReadAt(p, r.end)
		if err != nil {
			return err
		}
		r.add(p)
	}
	return nil
}
