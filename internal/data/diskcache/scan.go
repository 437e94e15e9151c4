package diskcache

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"

	"golang.org/x/sys/unix"
)

const (
	shards     = 256
	everything = math.MaxInt
)

var errSampled = errors.New("the scan saw only a sample")

// scan visits every entry, repairs the ledger and returns the space in use. Once it has seen more
// than budget entries it ends with errSampled: names are hashes, so any shards are a fair sample.
// A shard that cannot be read keeps its last figure, and the scan goes on.
func (c *Cache) scan(budget int, visit func(n name, st *unix.Stat_t)) (used int64, unreadable error) {
	h := c.home.Load()
	overhead := 2*h.unit + c.allocation(ledgerSize) + c.currentPins().file.Blocks*512 // two directories lie above the shards
	used = overhead
	var unrepaired error
	first := rand.IntN(shards)
	for i := range shards {
		if err := c.ctx.Err(); err != nil {
			return 0, err
		}
		if budget < 0 {
			return 0, errSampled
		}
		shard := (first + i) % shards
		bytes, err := c.scanShard(shard, asCached, func(n name, st *unix.Stat_t) {
			budget--
			visit(n, st)
		})
		used += bytes
		unreadable = cmp.Or(unreadable, err)
		unrepaired = cmp.Or(unrepaired, c.reconcile(h, shard, bytes, err == nil))
	}
	if unrepaired == nil {
		unrepaired = c.closeScan(h, overhead)
	}
	c.repair.overdue.Store(unrepaired != nil)
	c.reportRepair(errors.Join(unreadable, unrepaired))
	return used, unreadable
}

// scanShard returns the space that a shard takes. After an error, that is only what it could see.
func (c *Cache) scanShard(index, statFlags int, visit func(n name, st *unix.Stat_t)) (used int64, err error) {
	shard := shardName(index)
	err = c.inShard(shard, func(path int) error {
		var fd int
		err := c.call("list "+shard, func() (err error) {
			fd, err = unix.Openat(path, ".", unix.O_RDONLY|unix.O_CLOEXEC, 0)
			return err
		})
		if err != nil {
			return err
		}
		dir := os.NewFile(uintptr(fd), shard)
		defer dir.Close()
		files, failure := dir.Readdirnames(0)
		var st unix.Stat_t
		for _, file := range files {
			n, ok := parseName(file)
			if !ok || n.shardIndex() != index {
				continue
			}
			switch err := unix.Fstatat(fd, file, &st, statFlags); {
			case err == nil:
				used += cost(&st)
				visit(n, &st)
			case !absent(err):
				failure = err
			}
		}
		if err := unix.Fstat(fd, &st); err != nil {
			return err
		}
		used += max(st.Blocks*512-int64(len(files))*entryOverhead, c.home.Load().unit)
		return failure
	})
	if err != nil && !absent(err) {
		return used, fmt.Errorf("cannot read the cache's shard %s: %w", shard, err)
	}
	return used, nil
}

// absent reports whether err means that a name leads nowhere. NFS gives ESTALE once another machine has removed it.
func absent(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ESTALE)
}

func (c *Cache) requestScan() {
	select {
	case c.rescan <- struct{}{}:
	default:
	}
}

func (c *Cache) sweep() {
	c.findVictims(everything)
	if used, _ := c.space(); used > c.opts.Limit { // the limit is lower than last time
		c.evict(used-c.opts.Limit, name{})
	}
}
