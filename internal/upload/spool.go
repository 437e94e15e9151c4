package upload

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/privatedir"
)

const (
	spoolDir  = "spool"
	rescueDir = "rescued"
	// orphanAge outlasts the moment between the creation of a spool file and its lock.
	orphanAge = time.Minute
	// The share of the disk, and the most, that a streamed file leaves free for other programs.
	floorDivisor = 20
	maxFloor     = 256 << 20
)

// Prepare checks that files can be spooled, and removes those of mounts that have died.
func (s *Spooler) Prepare() error {
	dir, err := privatedir.Open(s.opts.TempDir, spoolDir)
	if err != nil {
		return err
	}
	defer dir.Close()
	files, err := os.ReadDir(dir.Name())
	for _, file := range files {
		fd, err := unix.Openat(int(dir.Fd()), file.Name(), unix.O_RDWR|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if err != nil {
			continue
		}
		if info, err := file.Info(); err == nil && time.Since(info.ModTime()) > orphanAge && unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB) == nil {
			_ = unix.Unlinkat(int(dir.Fd()), file.Name(), 0)
		}
		_ = unix.Close(fd)
	}
	return err
}

// call runs one change to the disk.
func (s *Spooler) call(label string, change func() error) error {
	if s.opts.Fail != nil {
		if err := s.opts.Fail(label); err != nil {
			return err
		}
	}
	return change()
}

// spool is a sparse file that holds a file's bytes at their own offsets. Its lock shows that its mount lives.
type spool struct {
	*os.File
	spooler *Spooler
	rescued string // a second link, which outlasts the mount
}

func (s *Spooler) newSpool() (*spool, error) {
	if !s.descriptors.TryAcquire(1) {
		return nil, ErrTooMany
	}
	sp := &spool{spooler: s}
	err := s.call("spool-create", func() error {
		dir, err := privatedir.Open(s.opts.TempDir, spoolDir)
		if err != nil {
			return err
		}
		defer dir.Close()
		name := rand.Text()
		fd, err := unix.Openat(int(dir.Fd()), name, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
		if err != nil {
			return &os.PathError{Op: "create in", Path: dir.Name(), Err: err}
		}
		_ = unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB) // without it the file may lose its name, but not its bytes
		sp.File = os.NewFile(uintptr(fd), filepath.Join(dir.Name(), name))
		return nil
	})
	if err != nil {
		s.descriptors.Release(1)
	}
	return sp, err
}

func (s *spool) write(p []byte, off int64) error {
	return s.spooler.call("spool-write", func() error {
		_, err := s.WriteAt(p, off)
		return err
	})
}

func (s *spool) resize(size int64) error {
	return s.spooler.call("spool-size", func() error { return s.Truncate(size) })
}

func (s *spool) punch(from, to int64) error {
	return s.spooler.call("spool-punch", func() error {
		return unix.Fallocate(int(s.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, from, to-from)
	})
}

// crowds reports whether the disk is nearly full, and the held bytes are much of the reason.
func (s *spool) crowds(held int64) bool {
	var fs unix.Statfs_t
	if unix.Fstatfs(int(s.Fd()), &fs) != nil || fs.Blocks == 0 {
		return false
	}
	free := int64(fs.Bavail) * fs.Bsize
	return free < min(int64(fs.Blocks)*fs.Bsize/floorDivisor, maxFloor, held)
}

// rescue keeps the content under a name that recalls the object's, and returns its path.
func (s *spool) rescue(object string) (string, error) {
	if s.rescued == "" {
		dir, err := privatedir.Open(s.spooler.opts.TempDir, rescueDir)
		if err != nil {
			return "", err
		}
		defer dir.Close()
		name := fmt.Sprintf("%s-%.6s-%.100s", time.Now().UTC().Format("20060102T150405Z"), rand.Text(), strings.Map(plain, path.Base(object)))
		if err := unix.Linkat(unix.AT_FDCWD, s.Name(), int(dir.Fd()), name, 0); err != nil {
			return "", &os.PathError{Op: "link into", Path: dir.Name(), Err: err}
		}
		s.rescued = filepath.Join(dir.Name(), name)
	}
	return s.rescued, s.Sync()
}

func plain(r rune) rune {
	if r >= 'a' && r <= 'z' || r >= 'A' && r <= 'Z' || r >= '0' && r <= '9' || r == '.' || r == '-' {
		return r
	}
	return '_'
}

// saved drops the rescued copy of content that has reached the bucket after all.
func (s *spool) saved() {
	if s.rescued != "" {
		_ = os.Remove(s.rescued)
		s.rescued = ""
	}
}

// surrender returns the file, which no longer has a name, for the caller to close.
func (s *spool) surrender() *os.File {
	_ = os.Remove(s.Name())
	s.spooler.descriptors.Release(1)
	return s.File
}

func isFull(err error) bool { return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) }
