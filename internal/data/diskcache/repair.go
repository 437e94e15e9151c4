package diskcache

import (
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// settleInterval is how long a change that was cut short may stay in the ledger.
	settleInterval = 250 * time.Millisecond
	// scanInterval is how long it takes to notice what the ledger was never told, such as a file that a user deleted.
	scanInterval = time.Minute
	// retryInterval is the least time between scans that fail to repair the ledger.
	retryInterval = 5 * time.Second
	// In a large cache these intervals grow, to such multiples of the time that the work takes.
	settleRest = 10
	scanRest   = 200
)

// repair is the state of the work that keeps the ledger equal to the disk.
type repair struct {
	overdue  atomic.Bool // the ledger has missed a change, and no shard is marked for it
	failures atomic.Int64
	failedAt atomic.Int64
}

// keepRepaired settles shards and runs scans until the cache is closed.
func (c *Cache) keepRepaired() {
	timer := time.NewTimer(settleInterval)
	defer timer.Stop()
	var scanEnded time.Time
	var scanTook time.Duration
	for {
		select {
		case <-c.ctx.Done():
			return
		case <-c.rescan:
			start := time.Now()
			c.sweep()
			scanEnded, scanTook = time.Now(), time.Since(start)
		case <-timer.C:
			start := time.Now()
			if c.Condition() == Working {
				c.settleShards()
				c.requestScanIfDue(time.Since(scanEnded), scanTook)
			}
			timer.Reset(max(settleInterval, settleRest*time.Since(start)))
		}
	}
}

// requestScanIfDue takes the time since this process's last scan, and how long that took.
func (c *Cache) requestScanIfDue(since, took time.Duration) {
	if c.repair.overdue.Load() && since > max(retryInterval, settleRest*took) {
		c.requestScan()
	}
	interval := max(scanInterval, scanRest*took)
	if since < interval {
		return
	}
	// One scan serves all who share the directory. Another machine's clock may be ahead.
	var b balanceBuffer
	_, _ = c.home.Load().ledger.read(&b) // an unreadable ledger has no time, so a scan runs and reports it
	if time.Since(time.Unix(b.scannedAt, 0)).Abs() >= interval {
		c.requestScan()
	}
}

// settleShards counts the shards that have unsettled changes, unless those are still under way.
func (c *Cache) settleShards() {
	h := c.home.Load()
	var b balanceBuffer
	if _, err := h.ledger.read(&b); err != nil {
		c.repair.overdue.Store(true)
		return
	}
	for shard := range b.accounts {
		if b.accounts[shard].unsettled == 0 || c.ctx.Err() != nil {
			continue
		}
		if err := c.recount(h, shard, onlyIfUnsettled); !errors.Is(err, ErrBusy) {
			c.reportRepair(err)
		}
	}
}

// reconcile compares a shard's figure with what a scan saw there. The scan took no lock, so a difference proves
// nothing, and the shard is counted again. Its entries are in the kernel's memory by now, which keeps that short.
func (c *Cache) reconcile(h *home, shard int, seen int64, sawAll bool) error {
	latest, err := h.ledger.account(shard)
	if err != nil || latest == (account{bytes: seen}) {
		return err
	}
	if sawAll {
		err = c.recount(h, shard, always)
		if !errors.Is(err, ErrBusy) {
			return err
		}
	}
	return c.account(h, func(b *balance) {
		if !b.itemised() { // the shard may never have been counted
			b.correct(shard, max(b.accounts[shard].bytes, seen))
		}
		if sawAll {
			b.accounts[shard].unsettled++
		}
	})
}

type recountWhen bool

const (
	always          recountWhen = true
	onlyIfUnsettled recountWhen = false
)

// recount replaces a shard's figure with what the shard holds. It returns ErrBusy while anyone is changing it.
func (c *Cache) recount(h *home, shard int, when recountWhen) error {
	lock, err := h.ledger.lockShard(shard)
	if err != nil {
		return err
	}
	defer h.ledger.unlock(lock)
	// alter does not wait for the lock, so a change that it records from here on may be missing from the count.
	var changes uint32
	err = c.account(h, func(b *balance) { changes = b.accounts[shard].unsettled })
	if err != nil || changes == 0 && when == onlyIfUnsettled {
		return err
	}
	bytes, unreadable := c.scanShard(shard, c.upToDate(), func(name, *unix.Stat_t) {})
	err = c.account(h, func(b *balance) {
		if unreadable == nil {
			b.correct(shard, bytes)
		}
		b.settle(shard, changes) // the scans try an unreadable shard again
	})
	return errors.Join(unreadable, err)
}

// closeScan makes the totals the sum of the accounts, all of which a scan has just reconciled.
func (c *Cache) closeScan(h *home, overhead int64) error {
	return c.account(h, func(b *balance) {
		b.scannedAt, b.overhead = time.Now().Unix(), overhead
		b.grow(b.sum() - b.used())
	})
}

// reportRepair counts a repair that has failed, with one warning for each spell of failures.
func (c *Cache) reportRepair(err error) {
	if err == nil || errors.Is(err, errGone) || !linked(c.home.Load().ledger.file) && absent(err) { // the directory was emptied
		return
	}
	c.repair.failures.Add(1)
	c.noteReadError(err)
	now := time.Now().UnixNano()
	if now-c.repair.failedAt.Swap(now) > int64(2*scanInterval) {
		c.opts.Log.Warn("the file cache's use of the disk cannot be counted in full; check the disk", "dir", c.opts.Dir, "error", err)
	}
}
