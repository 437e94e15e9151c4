package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

const unreadDir = "shards"

// load is a read of every file in a directory, in order.
type load struct {
	title, dir string
	bucket     *gcssim.Bucket
}

func fill(b *gcssim.Bucket) []load {
	for i := range 1000 {
		b.PutSynthetic(fmt.Sprintf("images/%04d.jpg", i), 32<<10)
	}
	b.PutSynthetic("model/weights.bin", 256<<20)
	for i := range 16 {
		b.PutSynthetic(fmt.Sprintf("%s/%02d.tar", unreadDir, i), 16<<20)
	}
	return []load{{"1,000 files of 32 KiB", "images", b}, {"1 file of 256 MiB", "model", b}}
}

// open keeps the file from Go's poller, which would wait for an answer from this same process.
func open(path string) (*os.File, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

func (l load) run(ctx context.Context, root string) error {
	dir, err := open(filepath.Join(root, l.dir))
	if err != nil {
		return err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	slices.Sort(names)
	buf := make([]byte, 1<<20)
	for i := 0; i < len(names) && err == nil; i++ {
		if err = ctx.Err(); err == nil {
			name := l.dir + "/" + names[i]
			err = verify(filepath.Join(root, name), l.bucket.Get(name), buf)
		}
	}
	return err
}

func verify(path string, want *gcssim.Object, buf []byte) error {
	file, err := open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	for sum := uint32(0); ; {
		n, err := file.Read(buf)
		sum = checksum.Extend(sum, buf[:n])
		switch {
		case errors.Is(err, io.EOF) && sum == want.CRC32C:
			return nil
		case errors.Is(err, io.EOF):
			return fmt.Errorf("%s does not match its object", path)
		case err != nil:
			return err
		}
	}
}
