package upload

import (
	"context"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// Backlog is the write-back queues of a mount. They share the spool's space.
type Backlog interface {
	Bytes() int64
	// AwaitRoom returns true once some space has been freed, and false if none will be soon.
	AwaitRoom(ctx context.Context) bool
}

func (s *Spooler) writesBack() bool { return s.opts.Backlog != nil }

func (s *Spooler) backlogBytes() int64 {
	if !s.writesBack() {
		return 0
	}
	return s.opts.Backlog.Bytes()
}

// Link lets a write-back queue keep the file's bytes before end without a copy.
func (s *spool) Link(path string, end int64) error {
	s.linkedEnd.Store(max(s.linkedEnd.Load(), end))
	return os.Link(s.Name(), path)
}

// change runs a call that alters the file from off on, after which its first keep bytes still matter.
func (s *spool) change(label string, off, keep int64, call func() error) error {
	if off < s.linkedEnd.Load() {
		err := s.spooler.call("spool-copy", func() error { return s.unlink(keep) })
		if err != nil {
			return err
		}
	}
	return s.spooler.call(label, call)
}

// unlink leaves the file to the queue, and goes on with a copy under the same name and descriptor.
func (s *spool) unlink(keep int64) error {
	own := &spool{spooler: s.spooler}
	err := own.create()
	if err != nil {
		return err
	}
	defer own.Close()
	err = copySparse(own.File, s.File, keep)
	if err == nil {
		err = os.Rename(own.Name(), s.Name())
	}
	if err != nil {
		return errors.Join(err, os.Remove(own.Name()))
	}
	s.dropRescued() // it would no longer follow the file
	s.linkedEnd.Store(0)
	return unix.Dup3(int(own.Fd()), int(s.Fd()), unix.O_CLOEXEC)
}

// copySparse copies at most limit bytes, and leaves holes as they are.
func copySparse(to, from *os.File, limit int64) error {
	size, err := from.Seek(0, io.SeekEnd)
	size = min(size, limit)
	for end := int64(0); err == nil && end < size; {
		var start int64
		start, err = from.Seek(end, unix.SEEK_DATA)
		if err != nil {
			break
		}
		end, err = from.Seek(start, unix.SEEK_HOLE)
		if err == nil {
			_, err = io.Copy(io.NewOffsetWriter(to, start), io.NewSectionReader(from, start, max(min(end, size)-start, 0)))
		}
	}
	return errors.Join(bucket.Unless(err, unix.ENXIO), to.Truncate(size)) // ENXIO says that only a hole follows
}
