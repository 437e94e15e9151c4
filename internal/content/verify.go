package content

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/checksum"
)

// The kernel swallows the error of a read that it made ahead, and repeats a read that failed. So a
// failure is repeated to readers for a moment: otherwise damage would go unreported, and an outage be waited out twice.
const (
	outageErrorTime = 250 * time.Millisecond
	damageErrorTime = time.Second
	// unreportedDamageTime is how long a checksum failure is kept if no reader has been told of it yet.
	unreportedDamageTime = 10 * time.Second
)

// checker verifies one file's downloads, and remembers its last failure.
type checker struct {
	file      *file
	anyServed atomic.Bool
	damages   atomic.Int64

	// Guarded by the file's lock.
	sum       runningSum
	failure   error
	failUntil time.Time
}

// runningSum builds an object's checksum from its blocks in any order. Ranges carry no checksum
// of their own, so this is the first moment at which damage in transit can be seen.
type runningSum struct {
	seen  bitmap
	count int64
	crc   uint32
}

// failing, damaged, noteFailure and report require the file's lock.

func (c *checker) failing() bool { return c.failure != nil && time.Now().Before(c.failUntil) }

func (c *checker) damaged() bool { return c.failing() && errors.Is(c.failure, bucket.ErrChecksum) }

func (c *checker) noteFailure(err error) {
	if errors.Is(err, bucket.ErrUnavailable) && !c.failing() {
		c.failure, c.failUntil = err, time.Now().Add(outageErrorTime)
	}
}

// report returns the error for a read. Only damage fails one whose blocks are in memory.
func (c *checker) report(inMemory bool) error {
	if !c.failing() || inMemory && !c.damaged() {
		return nil
	}
	if soon := time.Now().Add(damageErrorTime); soon.Before(c.failUntil) {
		c.failUntil = soon
	}
	return c.failure
}

// add fails if the block completes a sum that is wrong.
func (c *checker) add(index int64, crc uint32) error {
	f := c.file
	if !f.HasCRC32C {
		return nil
	}
	share := checksum.Shift(crc, f.Size-index*blockSize-f.blockLength(index))
	f.mu.Lock()
	if !c.sum.seen.has(index) {
		c.sum.seen.set(index)
		c.sum.crc ^= share
		c.sum.count++
	}
	sum := c.sum
	complete := sum.count == f.blockCount()
	if complete {
		c.sum = runningSum{}
	}
	f.mu.Unlock()
	if complete && sum.crc != f.CRC32C {
		return c.dropDamaged()
	}
	return nil
}

// served ends a read, and fails it if damage has been found since it began.
func (c *checker) served(damagesBefore int64) error {
	if !c.anyServed.Load() {
		c.anyServed.Store(true)
	}
	if c.damages.Load() != damagesBefore {
		return c.mismatch()
	}
	return nil
}

func (c *checker) mismatch() error {
	return fmt.Errorf("downloading %q: %w", c.file.Name, bucket.ErrChecksum)
}

// dropDamaged drops every copy of the object, and fails its readers: they may have seen a wrong byte.
func (c *checker) dropDamaged() error {
	f, err := c.file, c.mismatch()
	f.distrustFleet()
	f.mu.Lock()
	c.damages.Add(1)
	hadReaders := c.anyServed.Swap(false)
	if hadReaders {
		c.failure, c.failUntil = err, time.Now().Add(unreportedDamageTime)
	}
	c.sum = runningSum{}
	f.blocks.hideAll()
	f.load.err, f.load.endedAt = err, time.Time{}
	f.mu.Unlock()
	if f.cacheable {
		f.disk().Write(func() { f.disk().Remove(f.key) })
	}
	f.store.opts.Log.Error("a download did not match its checksum and was dropped; read the file again", "bucket", f.Source.name, "object", f.Name)
	f.store.opts.OnDamage(f.Object)
	return err
}
