package diskcache

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/data/privatedir"
)

// home is the open directory of this user's entries. It is replaced when someone deletes it.
type home struct {
	dir    *os.File
	ledger *ledger
	unit   int64 // the file system's unit of allocation
	fsType int64
}

func openHome(shared string) (*home, error) {
	dir, err := privatedir.Open(shared, formatDir)
	if err != nil {
		return nil, err
	}
	h := &home{dir: dir}
	fs, err := h.statfs()
	if err == nil {
		// NFS reports its transfer size as the block size.
		h.unit, h.fsType = min(max(fs.Bsize, 512), 64<<10), fs.Type
		h.ledger, err = openLedger(dir)
	}
	if err != nil {
		_ = dir.Close()
		return nil, err
	}
	return h, nil
}

func (h *home) close() {
	_ = h.dir.Close()
	h.ledger.close()
}

func (h *home) statfs() (fs unix.Statfs_t, err error) {
	err = withFd(h.dir, func(fd int) error { return unix.Fstatfs(fd, &fs) })
	return fs, err
}

// liveHome returns the home, made anew if it was deleted or emptied.
func (c *Cache) liveHome() (*home, error) {
	if h := c.home.Load(); linked(h.ledger.file) {
		return h, nil
	}
	c.homeMu.Lock()
	defer c.homeMu.Unlock()
	old := c.home.Load()
	if linked(old.ledger.file) {
		return old, nil
	}
	if err := c.ctx.Err(); err != nil {
		return nil, errGone
	}
	h, err := openHome(c.opts.Dir)
	if err != nil {
		return nil, err
	}
	c.home.Store(h)
	old.close()
	c.writeIdentity()
	c.opts.Log.Warn("the cache directory was emptied; caching starts again", "dir", c.opts.Dir)
	c.requestScan()
	return h, nil
}

// inShard runs f with a descriptor of the named subdirectory. No symlink is followed.
func (c *Cache) inShard(shard string, f func(dir int) error) error {
	return withFd(c.home.Load().dir, func(root int) error {
		dir, err := unix.Openat(root, shard, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(dir)
		return f(dir)
	})
}

func (c *Cache) openFd(n name, flags int) (fd int, err error) {
	if flags == unix.O_RDONLY {
		flags |= unix.O_NONBLOCK // a FIFO would wait for a writer
	}
	err = c.inShard(n.shard(), func(dir int) (err error) {
		fd, err = unix.Openat(dir, n.String(), flags|unix.O_NOFOLLOW|unix.O_NOATIME|unix.O_CLOEXEC, 0o600)
		return err
	})
	return fd, err
}

func (c *Cache) open(n name, flags int) (*os.File, error) {
	fd, err := c.openFd(n, flags)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "cache entry"), nil
}

// create opens n for writing, making it and its shard if need be.
func (c *Cache) create(n name) (file *os.File, err error) {
	err = c.makeRoomForFile(n)
	if err != nil {
		return nil, err
	}
	err = c.call("create", func() error {
		file, err = c.open(n, unix.O_RDWR|unix.O_CREAT)
		switch {
		case errors.Is(err, unix.ELOOP): // a symlink where the entry belongs
			c.remove(n)
		case errors.Is(err, unix.ENOTDIR): // or where its shard does
			_ = withFd(c.home.Load().dir, func(root int) error { return unix.Unlinkat(root, n.shard(), 0) })
		case !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ESTALE):
			return err
		}
		if err = c.makeShard(n); err == nil {
			file, err = c.open(n, unix.O_RDWR|unix.O_CREAT)
		}
		return err
	})
	return file, err
}

func (c *Cache) makeShard(n name) error {
	h, err := c.liveHome()
	if err != nil {
		return err
	}
	if c.inShard(n.shard(), func(int) error { return nil }) == nil {
		return nil
	}
	err = c.grow(growth{entry: n, bytes: h.unit, lock: unix.F_RDLCK, apply: func() (effect, error) {
		err := c.call("mkdir", func() error {
			return withFd(h.dir, func(root int) error { return unix.Mkdirat(root, n.shard(), 0o700) })
		})
		if err != nil {
			return unchanged, err
		}
		return grewBy(h.unit), nil
	}})
	if errors.Is(err, unix.EEXIST) {
		return nil
	}
	return err
}

// asCached is the flags of a stat that may be answered from an NFS client's cache.
const asCached = unix.AT_SYMLINK_NOFOLLOW

// upToDate returns the flags of a stat whose answer goes into the ledger.
func (c *Cache) upToDate() int {
	if c.Local() {
		return asCached
	}
	return asCached | unix.AT_STATX_FORCE_SYNC
}

func (c *Cache) stat(n name) (unix.Stat_t, error) { return c.statWith(n, asCached) }

func (c *Cache) statWith(n name, flags int) (st unix.Stat_t, err error) {
	err = c.inShard(n.shard(), func(dir int) error { return unix.Fstatat(dir, n.String(), &st, flags) })
	return st, err
}

func (c *Cache) exists(n name) bool {
	_, err := c.stat(n)
	return err == nil
}

// names returns file's state, and reports whether n still leads to it.
func (c *Cache) names(n name, file *os.File) (unix.Stat_t, bool) {
	own, ownErr := fstat(file)
	var named unix.Stat_t
	// This may follow a symlink in the shard's place, but only to compare.
	err := withFd(c.home.Load().dir, func(root int) error {
		return unix.Fstatat(root, n.shard()+"/"+n.String(), &named, unix.AT_SYMLINK_NOFOLLOW)
	})
	return own, ownErr == nil && err == nil && own.Ino == named.Ino && own.Dev == named.Dev
}

// withFd keeps file open while f uses its descriptor.
func withFd(file *os.File, f func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	if raw.Control(func(fd uintptr) { err = f(int(fd)) }) != nil {
		return errGone
	}
	return err
}

func fstat(file *os.File) (st unix.Stat_t, err error) {
	err = withFd(file, func(fd int) error { return unix.Fstat(fd, &st) })
	return st, err
}

func linked(file *os.File) bool {
	st, err := fstat(file)
	return err == nil && st.Nlink > 0
}

// setLock takes or drops a lock without waiting. A length of 0 reaches past the end of the file.
func setLock(file *os.File, kind int16, start, length int64) error {
	err := withFd(file, func(fd int) error {
		return unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, &unix.Flock_t{Type: kind, Whence: io.SeekStart, Start: start, Len: length})
	})
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EACCES) {
		return ErrBusy
	}
	return err
}

// findLock returns where some lock of another descriptor within the range starts.
func findLock(file *os.File, start, length int64) (at int64, found bool) {
	lock := unix.Flock_t{Type: unix.F_WRLCK, Whence: io.SeekStart, Start: start, Len: length}
	err := withFd(file, func(fd int) error { return unix.FcntlFlock(uintptr(fd), unix.F_OFD_GETLK, &lock) })
	return lock.Start, err == nil && lock.Type != unix.F_UNLCK
}
