package content

import (
	"errors"
	"fmt"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/checksum"
)

// The kernel swallows the error of a read that it made ahead, and repeats a read that failed. So a
// failure stands for a moment: otherwise damage would go unreported, and an outage be waited out twice.
const (
	outageStands     = 250 * time.Millisecond
	damageStands     = time.Second
	damageAwaitsRead = 10 * time.Second
)

type failure struct {
	err    error
	until  time.Time
	damage bool
}

func (x *failure) current() bool { return x.err != nil && time.Now().Before(x.until) }

func (x *failure) noteOutage(err error) {
	if errors.Is(err, bucket.ErrUnavailable) && !x.current() {
		*x = failure{err: err, until: time.Now().Add(outageStands)}
	}
}

// mayUseDisk reports whether a read is to try the disk cache, if some or all of its blocks are in memory.
func (x *failure) mayUseDisk(some, all bool) bool {
	if x.current() {
		return !x.damage && !all
	}
	return !some
}

// report returns the error for a read. Only damage fails one whose blocks are in memory.
func (x *failure) report(inMemory bool) error {
	if !x.current() || inMemory && !x.damage {
		return nil
	}
	if soon := time.Now().Add(damageStands); soon.Before(x.until) {
		x.until = soon
	}
	return x.err
}

// runningSum builds an object's checksum from its blocks in any order. Ranges carry no checksum
// of their own, so this is the first moment at which damage in transit can be seen.
type runningSum struct {
	seen  bitmap
	count int64
	crc   uint32
}

// addToSum fails if the block completes a sum that is wrong.
func (f *file) addToSum(index int64, crc uint32) error {
	if !f.HasCRC32C {
		return nil
	}
	share := checksum.Shift(crc, f.Size-index*blockSize-f.blockLength(index))
	f.mu.Lock()
	wrong := false
	if sum := &f.sum; !sum.seen.has(index) {
		sum.seen.set(index)
		sum.crc ^= share
		if sum.count++; sum.count == f.blockCount() {
			wrong, *sum = sum.crc != f.CRC32C, runningSum{}
		}
	}
	f.mu.Unlock()
	if wrong {
		return f.damaged()
	}
	return nil
}

// serve ends a read, and fails it if damage has been found since it began.
func (f *file) serve(damagesBefore int64) error {
	if !f.served.Load() {
		f.served.Store(true)
	}
	if f.damages.Load() != damagesBefore {
		return f.checksumError()
	}
	return nil
}

func (f *file) checksumError() error {
	return fmt.Errorf("downloading %q: %w", f.Name, bucket.ErrChecksum)
}

// damaged drops every copy of the object, and fails its readers: they may have seen a wrong byte.
func (f *file) damaged() error {
	err := f.checksumError()
	f.mu.Lock()
	if f.damages.Add(1); f.served.Swap(false) {
		f.failure = failure{err: err, until: time.Now().Add(damageAwaitsRead), damage: true}
	}
	for _, b := range f.blocks {
		f.forget(b)
		f.freeIfUnwanted(b)
	}
	f.sum, f.loadErr, f.loadedAt = runningSum{}, err, time.Time{}
	f.mu.Unlock()
	if f.cacheable {
		f.disk().Remove(f.key)
	}
	f.store.opts.Log.Error("a download did not match its checksum and was dropped; read the file again", "bucket", f.Source.name, "object", f.Name)
	f.store.opts.OnDamage(f.Object)
	return err
}
