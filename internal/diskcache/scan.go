package diskcache

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// maxLedgerSlack is how much the ledger may exceed a scan's count. Space is charged just before it
// is written, so a scan misses a little of it.
const maxLedgerSlack = 8 << 20

// scan visits every entry, repairs the ledger and returns the space in use.
func (c *Cache) scan(visit func(n name, st *unix.Stat_t)) (used int64, err error) {
	h := c.home.Load()
	var before balance
	// Under the lock: a torn read would look like a lost ledger.
	_, ledgerErr := h.ledger.update(func(b *balance) { before = *b })
	used = 3 * h.unit // the two directories above the shards, and the ledger
	for shard := range 256 {
		if err := c.ctx.Err(); err != nil {
			return 0, err
		}
		bytes, err := c.scanShard(fmt.Sprintf("%02x", shard), visit)
		if err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ENOTDIR) {
			return 0, err
		}
		used += bytes
	}
	if ledgerErr == nil {
		_, _ = h.ledger.update(func(b *balance) { b.repair(before, used, min(c.opts.Limit/16, maxLedgerSlack)) })
	}
	return used, nil
}

// repair brings the balance within what a scan allows. The scan counted scanned bytes, and may or
// may not have seen each change made since the balance was before.
func (b *balance) repair(before balance, scanned, slack int64) {
	least := scanned - max(b.freed-before.freed, 0)
	most := scanned + max(b.charged-before.charged, 0)
	switch used := b.used(); {
	case used < least:
		b.charged += least - used
	case used > most+slack:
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
			c.findVictims()
			if used, _ := c.space(); used > c.opts.Limit { // the limit is lower than last time
				c.evict(used-c.opts.Limit, name{})
			}
		}
	}
}
