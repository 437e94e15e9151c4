package snapshot

import (
	"context"
	"io"
	"os"
	"strings"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	// A file in a bucket is read in pieces that hold dozens of blocks, since neighbouring blocks are often read together.
	pieceBytes = 1 << 20
	keptPieces = 16
)

// File is the bytes of a snapshot or a report, wherever they are.
type File struct {
	Name string // Messages use this name.
	Size int64
	// ReadAt fills p, which ends within the file.
	ReadAt func(ctx context.Context, p []byte, off int64) error
}

// Local describes an open file.
func Local(file *os.File) (File, error) {
	info, err := file.Stat()
	if err != nil {
		return File{}, err
	}
	return File{Name: file.Name(), Size: info.Size(), ReadAt: func(ctx context.Context, p []byte, off int64) error {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		_, err := file.ReadAt(p, off)
		return err
	}}, nil
}

// Remote describes one version of an object.
func Remote(url string, b bucket.Reader, o *bucket.Object) File {
	pieces, _ := lru.New[int64, []byte](keptPieces) // It fails only for a size below 1.
	return File{Name: url, Size: o.Size, ReadAt: func(ctx context.Context, p []byte, off int64) error {
		for len(p) > 0 {
			start := off / pieceBytes * pieceBytes
			piece, kept := pieces.Get(start)
			if !kept {
				piece = make([]byte, min(pieceBytes, o.Size-start))
				err := download(ctx, b, bucket.Range{Name: o.Name, VersionID: o.VersionID, Offset: start, Length: int64(len(piece))}, piece)
				if err != nil {
					return err
				}
				pieces.Add(start, piece)
			}
			copied := copy(p, piece[off-start:])
			p, off = p[copied:], off+int64(copied)
		}
		return nil
	}}
}

func download(ctx context.Context, b bucket.Reader, r bucket.Range, into []byte) error {
	body, err := b.Read(ctx, r)
	if err != nil {
		return err
	}
	defer body.Close()
	_, err = io.ReadFull(body, into)
	return err
}

// Reader reads the file from its start.
func (f File) Reader(ctx context.Context) io.Reader {
	return io.NewSectionReader(readerAt{ctx, f}, 0, f.Size)
}

type readerAt struct {
	ctx  context.Context
	file File
}

func (r readerAt) ReadAt(p []byte, off int64) (int, error) {
	err := r.file.ReadAt(r.ctx, p, off)
	if err != nil {
		return 0, err
	}
	return len(p), nil
}

// IsSnapshot reports whether the file starts as a snapshot does.
func (f File) IsSnapshot(ctx context.Context) bool {
	start, _ := io.ReadAll(io.LimitReader(f.Reader(ctx), int64(len(magic))))
	return strings.HasPrefix(string(start), magic)
}
