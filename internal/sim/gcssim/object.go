package gcssim

import (
	"hash/crc32"
	"io"
	"math/rand/v2"
	"sort"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

// noiseLength is prime, so a block stored at the wrong offset never compares equal.
const noiseLength = 4_194_319

// noise backs synthetic objects.
var noise = sync.OnceValue(func() []byte {
	b := make([]byte, noiseLength)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(b)
	return b
})

// Object is one generation of an object. It is immutable once stored: an append stores a copy.
type Object struct {
	Name               string
	Size               int64
	Generation         int64
	Metageneration     int64
	CRC32C             uint32
	ContentType        string
	ContentEncoding    string
	ContentLanguage    string
	ContentDisposition string
	CacheControl       string
	CustomTime         string // RFC 3339
	StorageClass       string
	KMSKey             string // without a key version
	Metadata           map[string]string
	ACL                []Grant // nil for the bucket's default
	Updated            time.Time
	Unfinalized        bool

	earlier summary // before the last append
	writer  *writer // the last to take it over

	// Extents share memory with the noise, with upload chunks and with the sources of a
	// composite, so that no write copies the content.
	extents []extent
}

type extent struct {
	start int64
	data  []byte
}

// grow appends data, without copying it, to an object that is not stored yet.
func (o *Object) grow(data []byte) {
	if len(data) == 0 {
		return
	}
	o.extents = append(o.extents, extent{o.Size, data})
	o.Size += int64(len(data))
	o.CRC32C = crc32.Update(o.CRC32C, crc32.MakeTable(crc32.Castagnoli), data)
}

// piece returns up to n contiguous bytes at off without copying.
func (o *Object) piece(off, n int64) []byte {
	e := o.extents[sort.Search(len(o.extents), func(i int) bool { return o.extents[i].start > off })-1]
	if off >= o.Size {
		panic("gcssim: range beyond the end of " + o.Name)
	}
	data := e.data[off-e.start:]
	return data[:min(n, int64(len(data)))]
}

// WriteRange writes the n bytes at off to w.
func (o *Object) WriteRange(w io.Writer, off, n int64) error {
	for n > 0 {
		p := o.piece(off, min(n, 256<<10))
		if _, err := w.Write(p); err != nil {
			return err
		}
		off, n = off+int64(len(p)), n-int64(len(p))
	}
	return nil
}

// Range returns a copy of the n bytes at off.
func (o *Object) Range(off, n int64) []byte {
	b := make([]byte, 0, n)
	for int64(len(b)) < n {
		b = append(b, o.piece(off+int64(len(b)), n-int64(len(b)))...)
	}
	return b
}

// Bytes returns a copy of the whole content.
func (o *Object) Bytes() []byte { return o.Range(0, o.Size) }

// join appends the content of another object, without reading it.
func (o *Object) join(next *Object) {
	for _, e := range next.extents {
		o.extents = append(o.extents, extent{o.Size + e.start, e.data})
	}
	o.Size, o.CRC32C = o.Size+next.Size, checksum.Join(o.CRC32C, next.CRC32C, next.Size)
}
