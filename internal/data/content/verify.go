package content

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

// The kernel swallows the error of a read that it made ahead, and repeats a read that failed. So a
// failure is repeated to readers for a moment: otherwise damage would go unreported, and an outage be waited out twice.
const (
	outageErrorTime = 250 * time.Millisecond
	damageErrorTime = time.Second
	// unreportedDamageTime is how long a checksum failure is kept if no reader has been told of it yet.
	unreportedDamageTime = 10 * time.Second
)

// checker verifies what one file's readers are given, and remembers its last failure.
//
// Damage is final: every read and request of the file fails, and the file leaves the table, so that later reads start afresh.
type checker struct {
	file      *file
	sums      *blockSums // nil for a small file, and for one without a checksum
	verifying *semaphore.Weighted
	damage    atomic.Pointer[damage]

	// Guarded by the file's lock.
	outage    error
	failUntil time.Time
}

type damage struct {
	dropped chan struct{} // closed once the file's copies are gone
}

func (c *checker) init(f *file) {
	c.file = f
	if f.Small() || !f.HasCRC32C() {
		return
	}
	c.sums, c.verifying = f.store.idleSums.take(f.Object), semaphore.NewWeighted(1)
	if c.sums == nil {
		c.sums = newBlockSums(f.Object)
	}
}

func (c *checker) damaged() bool { return c.damage.Load() != nil }

func (c *checker) mismatch() error {
	return fmt.Errorf("downloading %q: %w", c.file.Name, bucket.ErrChecksum)
}

// inOutage, noteFailure and report require the file's lock.

func (c *checker) inOutage() bool { return c.outage != nil && time.Now().Before(c.failUntil) }

func (c *checker) noteFailure(err error) {
	if errors.Is(err, bucket.ErrUnavailable) && !c.inOutage() && !c.damaged() {
		c.outage, c.failUntil = err, time.Now().Add(outageErrorTime)
	}
}

// report returns the error for a read that needs the bucket.
func (c *checker) report() error {
	if c.inOutage() {
		return c.outage
	}
	return nil
}

// add is told of each block that is downloaded or found in the disk cache, before any reader gets it.
func (c *checker) add(index int64, crc uint32) error {
	if c.sums == nil {
		return nil
	}
	agrees := c.sums.add(index, crc)
	if !agrees {
		c.condemn()
		return c.mismatch()
	}
	return nil
}

// inherit takes over the sums of the same content under an earlier name. They may be nil.
func (o *Object) inherit(old *blockSums) {
	if old == nil || old.footprint() == 0 {
		return
	}
	f := o.Bucket.store.open(o)
	defer f.close()
	if f.check.sums == nil || f.check.sums == old {
		return
	}
	agrees := f.check.sums.absorb(old)
	if !agrees {
		f.check.condemn()
	}
}

// approve decides whether a reader may have the blocks that it has read.
func (c *checker) approve(ctx context.Context, first, last int64) error {
	if c.sums == nil {
		return nil
	}
	mustVerify := c.sums.serve(first, last)
	if mustVerify {
		err := c.verifyRest(ctx)
		if err != nil {
			return err
		}
	}
	if c.sums.is(wrong) {
		c.condemn()
	}
	if c.damaged() {
		return c.mismatch()
	}
	return nil
}

// verifyRest sums the blocks that were read from a sealed entry. A file needs that only if it has been
// sealed by another process, or evicted, while it was being read.
func (c *checker) verifyRest(ctx context.Context) error {
	err := c.verifying.Acquire(ctx, 1)
	if err != nil {
		return err
	}
	defer c.verifying.Release(1)
	f, buf := c.file, make([]byte, blockSize)
	var result Result
	for index := int64(0); index < f.blockCount() && err == nil; index++ {
		if c.sums.has(index) {
			continue
		}
		rd := read{file: f, buf: buf[:f.blockLength(index)], off: index * blockSize, result: &result}
		err = rd.run(ctx)
		if err == nil {
			err = c.add(index, checksum.Of(result.Slices[0]))
		}
		result.Release()
	}
	return err
}

// condemn ends the file's requests, and drops its copies in the background. It may be called again.
func (c *checker) condemn() {
	found := &damage{dropped: make(chan struct{})}
	first := c.damage.CompareAndSwap(nil, found)
	if !first {
		return
	}
	c.sums.verdict.CompareAndSwap(uint32(unverified), uint32(wrong)) // a seal may have found the damage
	c.file.distrustFleet()
	c.file.cancel(c.mismatch())
	c.file.users.Add(1)
	go func() {
		defer close(found.dropped)
		defer c.file.close()
		c.drop()
	}()
}

func (c *checker) drop() {
	f, s := c.file, c.file.store
	s.opts.Log.Error("a download did not match its checksum and was dropped; read the file again", "bucket", f.Bucket.name, "object", f.Name)
	var mustRepeat bool
	switch {
	case c.sums.suspect():
		mustRepeat = !s.opts.OnDamage(f.Object)
	case c.sums.is(wrong): // an earlier server of the mount may have served the damaged block
		s.opts.OnUnverified(f.Object)
	}
	f.settle()
	f.Evict()
	if !mustRepeat {
		s.forget(f)
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	c.failUntil = time.Now().Add(unreportedDamageTime)
}

// awaitDrop returns the error of a damaged file, once the next read would not meet the same bytes.
func (c *checker) awaitDrop(ctx context.Context) error {
	select {
	case <-c.damage.Load().dropped:
	case <-ctx.Done():
	}
	return c.mismatch()
}

// failRead is awaitDrop for a reader, who has thus been told.
func (c *checker) failRead(ctx context.Context) error {
	err := c.awaitDrop(ctx)
	c.file.mu.Lock()
	defer c.file.mu.Unlock()
	if soon := time.Now().Add(damageErrorTime); soon.Before(c.failUntil) {
		c.failUntil = soon
	}
	return err
}

// spent reports whether a damaged file has failed its readers for long enough.
func (c *checker) spent() bool {
	found := c.damage.Load()
	if found == nil {
		return false
	}
	select {
	case <-found.dropped:
	default:
		return false
	}
	c.file.mu.Lock()
	defer c.file.mu.Unlock()
	return !time.Now().Before(c.failUntil)
}
