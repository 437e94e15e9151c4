package diskcache

import (
	"encoding/binary"
	"errors"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

// resolveCached is RESOLVE_CACHED: open fails instead of waiting for the disk.
const resolveCached = 0x20

// ReadSmall fills parts, whose lengths add up to k's size, and reports whether they hold k's content.
func (c *Cache) ReadSmall(k Key, parts ...[]byte) bool {
	if k.size == 0 {
		return true
	}
	n := k.name(whole)
	fd, err := c.openFd(n, unix.O_RDONLY)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	if !c.readsRight(fd, n, parts) {
		return false
	}
	c.touch(n)
	c.epoch.record(n, n.size, true)
	return true
}

// Outcome is the result of a read that must not wait.
type Outcome uint8

// The outcomes.
const (
	Miss Outcome = iota
	Hit
	WouldWait // for the disk, or this kernel or file system cannot tell
)

// ReadSmallNow is ReadSmall for what the kernel has in memory.
func (c *Cache) ReadSmallNow(k Key, p []byte) Outcome {
	n, fd := k.name(whole), -1
	err := withFd(c.home.Load().dir, func(root int) (err error) {
		how := unix.OpenHow{Flags: unix.O_RDONLY | unix.O_NONBLOCK | unix.O_NOATIME | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS | resolveCached}
		fd, err = unix.Openat2(root, n.shard()+"/"+n.String(), &how)
		return err
	})
	if errors.Is(err, unix.ENOENT) {
		return Miss
	}
	if err != nil {
		return WouldWait
	}
	defer unix.Close(fd)
	right, _ := readWhole(fd, n, unix.RWF_NOWAIT, p)
	if !right {
		return WouldWait
	}
	c.touch(n)
	c.epoch.record(n, n.size, true)
	return Hit
}

func (c *Cache) readsRight(fd int, n name, parts [][]byte) bool {
	right, err := readWhole(fd, n, 0, parts...)
	c.noteReadError(err)
	return right
}

// readWhole fills parts from a small entry, and reports whether they have its checksum.
func readWhole(fd int, n name, flags int, parts ...[]byte) (right bool, err error) {
	into, ownSum := parts, []byte(nil)
	if n.ownSum {
		ownSum = make([]byte, ownSumSize)
		into = append(slices.Clip(parts), ownSum)
	}
	got, err := unix.Preadv2(fd, into, 0, flags)
	if err != nil || int64(got) != n.wholeLength() {
		return false, err
	}
	if n.ownSum {
		return sumOf(parts) == binary.LittleEndian.Uint32(ownSum), nil
	}
	return sumOf(parts) == n.crc, nil
}

func sumOf(parts [][]byte) (sum uint32) {
	for _, part := range parts {
		sum = checksum.Extend(sum, part)
	}
	return sum
}

// SmallClaim is the right to store one small entry. It ends with Write or Release.
type SmallClaim struct {
	cache *Cache
	name  name
	file  *os.File
}

// ClaimSmall returns ErrBusy while another process fetches k. If that process has just finished,
// it fills parts as ReadSmall does and returns no claim and no error.
func (c *Cache) ClaimSmall(k Key, parts ...[]byte) (*SmallClaim, error) {
	if k.size == 0 {
		return nil, nil
	}
	n := k.name(whole)
	if c.epoch != nil && !c.exists(n) && !c.admits(n, n.size) {
		return nil, c.report(ErrNoRoom)
	}
	if c.smallClaims.Load() >= int64(c.opts.MaxFiles/2) { // each holds a descriptor for as long as its download takes
		return nil, ErrBusy
	}
	for range 2 {
		file, err := c.create(n)
		if err != nil {
			return nil, c.report(err)
		}
		if err := setLock(file, unix.F_WRLCK, 0, 0); err != nil {
			_ = file.Close()
			return nil, c.report(err)
		}
		st, same := c.names(n, file)
		if same && st.Size == 0 {
			c.smallClaims.Add(1)
			return &SmallClaim{c, n, file}, nil
		}
		right := c.readsRight(int(file.Fd()), n, parts)
		if !right {
			c.discardDamaged(n, file)
		}
		_ = file.Close()
		if right {
			return nil, nil
		}
	}
	return nil, errGone
}

// Write stores the content, which the caller has checked.
func (s *SmallClaim) Write(parts ...[]byte) error {
	c := s.cache
	if s.name.ownSum {
		parts = append(slices.Clip(parts), encodeOwnSum(sumOf(parts)))
	}
	bytes := c.allocation(s.name.wholeLength()) + entryOverhead
	err := c.grow(growth{entry: s.name, bytes: bytes, lock: unix.F_RDLCK, apply: func() (effect, error) {
		if _, same := c.names(s.name, s.file); !same {
			return unchanged, errGone
		}
		err := c.call("write", func() error { return writeAll(s.file, 0, parts...) })
		if err != nil {
			cutErr := s.file.Truncate(0)
			return effect{known: cutErr == nil}, err
		}
		return grewBy(bytes), nil
	}})
	if err != nil {
		s.Release()
		return c.report(err)
	}
	c.smallClaims.Add(-1)
	return c.report(s.file.Close())
}

// Release gives the claim up with nothing stored.
func (s *SmallClaim) Release() {
	if _, same := s.cache.names(s.name, s.file); same {
		s.cache.remove(s.name)
	}
	s.cache.smallClaims.Add(-1)
	_ = s.file.Close()
}
