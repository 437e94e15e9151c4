package diskcache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/data/privatedir"
)

// Report describes the calling user's part of a cache directory, as it was found.
type Report struct {
	Entries     int64 `json:"entries"`
	Partial     int64 `json:"partial_entries"`
	Bytes       int64 `json:"bytes"`
	Damaged     int64 `json:"damaged_entries"`
	Removed     int64 `json:"removed_entries"`
	PinnedFiles int64 `json:"pinned_files"`
	PinnedBytes int64 `json:"pinned_bytes"`
}

// Usage counts what is cached in dir. Like Verify and Clear, it is safe beside running mounts.
func Usage(ctx context.Context, dir string) (Report, error) {
	return maintain(ctx, dir, func(*Cache, name, *Report) {})
}

// Verify reads every entry and removes those that are damaged.
func Verify(ctx context.Context, dir string) (Report, error) {
	return maintain(ctx, dir, func(c *Cache, n name, r *Report) {
		if !c.intact(n) {
			r.Damaged++
			c.removeCounted(n, r)
		}
	})
}

// Clear removes every entry and pin, and nothing else.
func Clear(ctx context.Context, dir string) (Report, error) {
	r, err := maintain(ctx, dir, (*Cache).removeCounted)
	if err == nil && r.PinnedFiles > 0 {
		err = os.Remove(filepath.Join(privatedir.Path(dir, formatDir), pinsName))
	}
	return r, err
}

func (c *Cache) removeCounted(n name, r *Report) {
	c.remove(n)
	if !c.exists(n) {
		r.Removed++
	}
}

func maintain(ctx context.Context, dir string, act func(*Cache, name, *Report)) (r Report, err error) {
	if _, err := os.ReadDir(dir); err != nil {
		return r, fmt.Errorf("cannot use the cache directory: %w", err)
	}
	if _, err := os.Lstat(privatedir.Path(dir, formatDir)); errors.Is(err, fs.ErrNotExist) {
		return r, nil
	}
	c, err := attach(Options{Dir: dir, Limit: math.MaxInt64})
	if err != nil {
		return r, err
	}
	defer c.Close()
	defer context.AfterFunc(ctx, c.stop)()
	pins := c.currentPins()
	r.PinnedFiles, r.PinnedBytes = pins.Files, pins.Bytes
	r.Bytes, err = c.scan(everything, func(n name, _ *unix.Stat_t) {
		if n.isReceipt() { // it is no file's content, so it is not counted
			act(c, n, new(Report))
			return
		}
		r.Entries++
		if n.form != whole {
			r.Partial++
		}
		if ctx.Err() == nil {
			act(c, n, &r)
		}
	})
	return r, cmp.Or(ctx.Err(), err)
}

// intact is true of an entry that is being written or has just been removed, too.
func (c *Cache) intact(n name) bool {
	file, err := c.open(n, unix.O_RDWR)
	if err != nil {
		return errors.Is(err, unix.ENOENT)
	}
	defer file.Close()
	if st, err := fstat(file); err == nil && st.Size == 0 || verifies(file, n) {
		return true
	}
	_, locked := findLock(file, 0, holdByte)
	_, same := c.names(n, file)
	return locked || !same || verifies(file, n)
}

func verifies(file *os.File, n name) bool {
	st, err := fstat(file)
	if err != nil || st.Size != n.lengthWithTrailer() && (n.form != whole || st.Size != n.wholeLength()) {
		return false
	}
	if n.form == whole {
		return matches(file, n)
	}
	h := newHandle(n, file, false)
	for block := range n.blocks() {
		if _, present, _ := h.slot(block); present {
			if ok, _ := h.has(block); !ok {
				return false
			}
		}
	}
	return true
}
