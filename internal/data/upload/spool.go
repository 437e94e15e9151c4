package upload

import (
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/data/privatedir"
	"github.com/cistern-fs/cistern/internal/data/rescue"
)

const (
	spoolDir = rescue.SpoolDir
	// measureEvery is how much may be written to a spool file before the disk is looked at again.
	measureEvery = 256 << 10
	// Of the space that the disk could give the spool, streamed files make do with the first share, and
	// no write may pass the second. The rest is for other programs.
	crowdedPercent = 66
	fullPercent    = 90
)

var errSpoolLimit = fmt.Errorf("%w: the spool has reached its limit; see --write-spool-max-size-mb and --min-free-percent", ErrNoSpace)

// room says how near the spool is to its limits.
type room int

const (
	roomy   room = iota
	crowded      // a file that is being streamed should free what the service holds
	full
)

// spool is a sparse file that holds a file's bytes at their own offsets. Its lock shows that its mount lives.
type spool struct {
	*os.File
	spooler *Spooler
	// beside is nil for a rescued file that is being uploaded, which the others must not hold up.
	beside *rescuedSpace

	// linkedEnd is where the bytes end that a write-back queue reads through a link of its own.
	linkedEnd atomic.Int64

	// Guarded by the writer's lock.
	charged    int64 // to Spooler.bytes
	unmeasured int64
	room       room

	mu         sync.Mutex
	rescued    string        // the name of a second link, which outlasts the mount
	record     rescue.Record // of the label, and of that link
	labelState labelState
}

func (s *Spooler) newSpool() (*spool, error) {
	allowed := s.files.TryAcquire(1)
	if !allowed {
		return nil, ErrTooMany
	}
	sp := &spool{spooler: s, beside: s.rescued, unmeasured: measureEvery, labelState: unlabelled}
	err := s.call("spool-create", sp.create)
	if err != nil {
		s.files.Release(1)
		return nil, err
	}
	return sp, nil
}

func (s *spool) create() error {
	dir, err := privatedir.Open(s.spooler.opts.TempDir, spoolDir)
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
	s.File = os.NewFile(uintptr(fd), filepath.Join(dir.Name(), name))
	return nil
}

func (s *spool) write(p []byte, off int64) error {
	s.unmeasured += int64(len(p))
	if s.unmeasured >= measureEvery || s.room == full {
		s.measure(int64(len(p)))
	}
	if s.room == full && !s.spooler.handingOver.Load() { // no room can be freed then, and only the writes under way are left
		return s.limitError()
	}
	return s.change("spool-write", off, math.MaxInt64, func() error {
		_, err := s.WriteAt(p, off)
		return err
	})
}

func (s *spool) limitError() error {
	rescued := s.beside.estimate()
	if rescued == 0 {
		return errSpoolLimit
	}
	return fmt.Errorf("%w; rescued files take %s of it, until cistern rescue uploads or drops them", errSpoolLimit, humanize.IBytes(uint64(rescued)))
}

// measure charges the file's space and that of a coming write, and compares the total with the limits.
func (s *spool) measure(coming int64) {
	var file unix.Stat_t
	var disk unix.Statfs_t
	err := errors.Join(unix.Fstat(int(s.Fd()), &file), unix.Fstatfs(int(s.Fd()), &disk))
	if err != nil {
		return // the write will fail too
	}
	spooled := s.charge(file.Blocks*512+coming) + s.spooler.backlogBytes()
	rescued := s.beside.estimate()
	s.room = s.spooler.roomFor(spooled+rescued, coming, &disk)
	if s.room == full && rescued > 0 { // some may have been removed
		s.room = s.spooler.roomFor(spooled+s.beside.count(), coming, &disk)
	}
	s.unmeasured = 0
}

// roomFor compares a total with the limits. Of that total, the coming bytes are not on the disk yet.
func (s *Spooler) roomFor(total, coming int64, disk *unix.Statfs_t) room {
	limit := s.opts.MaxBytes
	available := total - coming + (int64(disk.Bavail)-int64(disk.Blocks)*s.opts.MinFreePercent/100)*disk.Bsize
	if disk.Blocks == 0 { // a file system that states no size
		available = limit
	}
	switch {
	case total > min(limit, available/100*fullPercent):
		return full
	case total > min(limit, available)/100*crowdedPercent:
		return crowded
	}
	return roomy
}

// charge sets the file's share of the spool's space, and returns the total.
func (s *spool) charge(bytes int64) int64 {
	total := s.spooler.bytes.Add(bytes - s.charged)
	s.charged = bytes
	return total
}

func (s *spool) resize(size int64) error {
	defer s.measure(0)
	return s.change("spool-size", size, size, func() error { return s.Truncate(size) })
}

func (s *spool) punch(from, to int64) error {
	defer s.measure(0)
	return s.change("spool-punch", from, math.MaxInt64, func() error {
		return unix.Fallocate(int(s.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, from, to-from)
	})
}

// Spooled is a spool file that its writer has finished with. It keeps its name, so that it can be linked elsewhere.
type Spooled struct{ *os.File }

// Close removes the file. It does nothing on nil.
func (s *Spooled) Close() error {
	if s == nil {
		return nil
	}
	return errors.Join(os.Remove(s.Name()), s.File.Close())
}

// detach returns the file for the caller to close.
func (s *spool) detach() *Spooled {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.removeLabel(notSpooling)
	if s.rescued != "" {
		_ = os.Remove(s.Name()) // a rescued file is counted once it has no other link
		s.spooler.rescued.add(s.rescued)
	}
	s.charge(0)
	s.spooler.files.Release(1)
	return &Spooled{s.File}
}

func isFull(err error) bool {
	return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) || errors.Is(err, errSpoolLimit)
}
