package diskcache

import (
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
func (c *Cache) scan(budget int, visit func(n name, st *unix.Stat_t)) (used int64, failure error) {
	h := c.home.Load()
	var before balance
	var changing bool
	// Under the lock: a torn read would look like a lost ledger.
	_, ledgerErr := h.ledger.update(func(b *balance) { before, changing = *b, h.ledger.changing() })
	used = 3*h.unit + c.currentPins().file.Blocks*512 // the two directories above the shards, the ledger and the pins
	first := rand.IntN(shards)
	for i := range shards {
		if err := c.ctx.Err(); err != nil {
			return 0, err
		}
		if budget < 0 {
			return 0, errSampled
		}
		bytes, err := c.scanShard(fmt.Sprintf("%02x", (first+i)%shards), func(n name, st *unix.Stat_t) {
			budget--
			visit(n, st)
		})
		if err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ENOTDIR) {
			failure = err // the other shards can still be evicted from
		}
		used += bytes
	}
	if ledgerErr == nil && failure == nil {
		_, _ = h.ledger.update(func(b *balance) { b.repair(before, used, changing || h.ledger.changing()) })
	}
	return used, failure
}

// repair brings the balance within what a scan allows. The scan counted scanned bytes, and may or
// may not have seen each change made since the balance was before. If one was half done
// at its start or end, the disk may hold less than the balance for a good reason.
func (b *balance) repair(before balance, scanned int64, changing bool) {
	least := scanned - max(b.freed-before.freed, 0)
	most := scanned + max(b.charged-before.charged, 0)
	switch used := b.used(); {
	case used < least:
		b.charged += least - used
	case used > most && !changing:
		b.freed += used - most
	}
}

func (c *Cache) scanShard(shard string, visit func(n name, st *unix.Stat_t)) (used int64, err error) {
	err = c.inShard(shard, func(path int) error {
		fd, err := unix.Openat(path, ".", unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		dir := os.NewFile(uintptr(fd), shard)
		defer dir.Close()
		files, err := dir.Readdirnames(0)
		if err != nil {
			return err
		}
		var st unix.Stat_t
		for _, file := range files {
			if n, ok := parseName(file); ok && n.shard() == shard && unix.Fstatat(fd, file, &st, unix.AT_SYMLINK_NOFOLLOW) == nil {
				used += cost(&st)
				visit(n, &st)
			}
		}
		if err := unix.Fstat(fd, &st); err != nil {
			return err
		}
		used += max(st.Blocks*512-int64(len(files))*entryOverhead, c.home.Load().unit)
		return nil
	})
	return used, err
}

func (c *Cache) requestScan() {
	select {
	case c.rescan <- struct{}{}:
	default:
	}
}

func (c *Cache) scanOnRequest() {
	for {
		select {
		case <-c.ctx.Done():
			return
		case <-c.rescan:
			c.sweep()
		}
	}
}

func (c *Cache) sweep() {
	c.findVictims(everything)
	if used, _ := c.space(); used > c.opts.Limit { // the limit is lower than last time
		c.evict(used-c.opts.Limit, name{})
	}
}
