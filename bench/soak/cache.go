package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/cistern-fs/cistern/internal/data/privatedir"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

const (
	mib = 1 << 20
	// The ledger adds 128 bytes for each entry, and cannot see the index blocks that ext4 adds to a file later.
	bookkeeping = 256 << 10
	// A cache that is offered several times its size must typically be this full. One eviction can take two fifths of it.
	floorShare = 0.7
	// pendingWrites allows for the writes that are charged but not yet made in a typical sample.
	pendingWrites = 8 * mib
	// settleTime is how long idle mounts may take to finish their loads and settle the ledger.
	settleTime = 15 * time.Second
	pollTime   = 100 * time.Millisecond
)

// cacheUse is what the cache takes, in bytes.
type cacheUse struct{ disk, ledger int64 }

func (u cacheUse) String() string {
	return fmt.Sprintf("%.1f MiB of cache, %.1f in its ledger", float64(u.disk)/mib, float64(u.ledger)/mib)
}

// measureCache stops the servers while it measures, because a walk of a changing directory can count both an entry and its replacement.
func (w *world) measureCache() (use cacheUse, err error) {
	for !w.measuring.TryLock() { // Waiting in Lock would delay the kills until a disruption of the disk ends.
		time.Sleep(pollTime)
	}
	defer w.measuring.Unlock()
	var servers []int
	for _, m := range w.mounts {
		pid, err := serverOf(m)
		if err != nil {
			return use, err
		}
		servers = append(servers, pid)
	}
	signal := func(s syscall.Signal) (err error) {
		for _, pid := range servers {
			err = errors.Join(err, syscall.Kill(pid, s))
		}
		return err
	}
	err = signal(syscall.SIGSTOP)
	for last := (cacheUse{disk: -1}); err == nil && use != last; { // A system call that has already started can still change the cache.
		last = use
		use, err = w.readCacheUse()
	}
	return use, errors.Join(err, signal(syscall.SIGCONT))
}

// readCacheUse reads the ledger as docs/cache-format.md describes it. The cache's own commands would repair it first.
func (w *world) readCacheUse() (cacheUse, error) {
	home := privatedir.Path(w.cache, "v1")
	raw, err := os.ReadFile(filepath.Join(home, "ledger"))
	if err != nil || len(raw) < 24 {
		return cacheUse{}, errors.Join(errors.New("cannot read the cache's ledger"), err)
	}
	charged, freed := binary.LittleEndian.Uint64(raw[8:]), binary.LittleEndian.Uint64(raw[16:])
	return cacheUse{disk: mounttest.DiskUse(home), ledger: int64(charged - freed)}, nil
}

// check tests what must hold at every moment.
func (u cacheUse) check() error {
	switch {
	case u.disk > cacheMiB*mib+bookkeeping:
		return fmt.Errorf("the cache exceeds its limit of %d MiB: %v", cacheMiB, u)
	case u.ledger < u.disk-bookkeeping:
		return fmt.Errorf("the ledger counts less than the disk holds: %v", u)
	}
	return nil
}

// staysFull checks that the cache was nearly full, and its ledger accurate, in the middle and the last third of a run.
func staysFull(history []cacheUse) error {
	third := len(history) / 3
	for _, span := range [][]cacheUse{history[third : 2*third], history[2*third:]} {
		disk := median(span, func(u cacheUse) float64 { return float64(u.disk) })
		excess := median(span, func(u cacheUse) float64 { return float64(u.ledger - u.disk) })
		fmt.Printf("cache: %.1f MiB in a third of the run, and %.1f more in its ledger\n", disk/mib, excess/mib)
		if disk < floorShare*cacheMiB*mib {
			return fmt.Errorf("a cache of %d MiB has shrunk to %.1f", cacheMiB, disk/mib)
		}
		if excess > pendingWrites {
			return fmt.Errorf("the ledger counts %.1f MiB more than the disk holds", excess/mib)
		}
	}
	return nil
}

// awaitExactLedger waits until the ledger matches the disk. The mounts must be idle.
func (w *world) awaitExactLedger() error {
	for start := time.Now(); ; time.Sleep(pollTime) {
		use, err := w.measureCache()
		if err != nil {
			return err
		}
		if use.ledger <= use.disk+bookkeeping {
			fmt.Println("at rest:", use)
			return use.check()
		}
		if time.Since(start) > settleTime {
			return fmt.Errorf("the ledger of an idle cache counts more than the disk holds: %v", use)
		}
	}
}
