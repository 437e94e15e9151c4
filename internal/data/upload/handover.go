package upload

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/privatedir"
	"github.com/cistern-fs/cistern/internal/data/rescue"
)

var errHandedOver = errors.New("the file has been handed to the mount's next server")

// Handover is a Writer on its way to another process. An upload under way is not part of it, and starts again.
type Handover struct {
	Spool, Rescued        string // names; "" if there is none
	Dirty                 bool
	Size, Mtime           int64
	SpooledFrom, AppendAt int64
	LinkedEnd             int64

	Stored    bucket.Attrs
	VersionID bucket.VersionID
	AttrsID   bucket.AttrsID
	Edits     bucket.Patch

	NeverStored, Exclusive, PlainOnly, Rewritten bool
	Presumed                                     bool
	Unconfirmed                                  *bucket.Write
}

// ExpectHandover comes before CanHandOver is asked. Until cancel is called, no writer starts to depend on
// bytes outside its spool file, so an answer of true stays true.
func (s *Spooler) ExpectHandover() (cancel func()) {
	s.handingOver.Store(true)
	return func() { s.handingOver.Store(false) }
}

// mayLeaveSpool announces itself before it looks, so that either it or CanHandOver sees the other. It requires the writer's lock.
func (w *Writer) mayLeaveSpool() bool {
	w.leavingSpool.Store(true)
	return !w.spooler.handingOver.Load()
}

// CanHandOver reports, without waiting, whether the spool file holds every change.
func (w *Writer) CanHandOver() bool { return !w.leavingSpool.Load() && !w.onDisk.Load().startLost }

// describe returns a Handover without its spool file. It requires the writer's lock.
func (w *Writer) describe() Handover {
	return Handover{
		Dirty: w.Dirty(), Size: w.Size(), Mtime: w.Mtime(), SpooledFrom: w.spooledFrom, AppendAt: w.appendAt,
		Stored: w.attrs.stored, VersionID: w.attrs.version, AttrsID: w.attrs.attrsID,
		Edits:       bucket.Patch{Set: w.attrs.set, Remove: w.attrs.removed},
		NeverStored: w.NeverStored(), Exclusive: w.exclusive, PlainOnly: w.plainOnly, Rewritten: w.rewritten, Unconfirmed: w.unconfirmed,
		Presumed: w.presumed.Load(),
	}
}

// HandOver ends the writer and leaves its spool file on disk. It fails if some changes are not in that file.
func (w *Writer) HandOver() (Handover, error) {
	err := w.enter(context.Background())
	if err != nil {
		return Handover{}, err
	}
	defer w.leave()
	if !w.CanHandOver() {
		return Handover{}, errStreamedAway
	}
	h := w.describe()
	w.abortStream()
	if w.spool != nil {
		h.LinkedEnd = w.spool.linkedEnd.Load()
		h.Spool, h.Rescued = w.spool.handOver()
		w.spool = nil
	}
	w.end(ended, errHandedOver)
	return h, nil
}

func (s *spool) handOver() (name, rescued string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = os.Chtimes(s.Name(), time.Time{}, time.Now()) // or, without its lock, it could pass for an orphan
	if s.labelState == labelled {
		s.writeLabel(rescue.Label{Record: s.record, HandedOver: true})
	}
	s.labelState = notSpooling
	_ = s.Close()
	s.charge(0)
	s.spooler.files.Release(1)
	return filepath.Base(s.Name()), s.rescued
}

// TakeOver goes on where HandOver ended.
func (s *Spooler) TakeOver(b bucket.Bucket, file File, h *Handover) (*Writer, error) {
	w := &Writer{
		spooler: s, bucket: b, file: file, lock: semaphore.NewWeighted(1),
		attrs:       attributes{stored: h.Stored, version: h.VersionID, attrsID: h.AttrsID, set: h.Edits.Set, removed: h.Edits.Remove},
		spooledFrom: h.SpooledFrom, appendAt: h.AppendAt, sums: newSums(h.AppendAt, h.Size), rewritten: h.Rewritten,
		exclusive: h.Exclusive, plainOnly: h.PlainOnly, unconfirmed: h.Unconfirmed,
	}
	if h.Spool != "" {
		spool, err := s.reopenSpool(h.Spool)
		if err != nil {
			return nil, fmt.Errorf("%w: %w", ErrSpool, err)
		}
		w.spool, spool.rescued = spool, h.Rescued
		spool.linkedEnd.Store(h.LinkedEnd)
	}
	w.presumed.Store(h.Presumed)
	w.size.Store(h.Size)
	w.mtime.Store(h.Mtime)
	w.neverStored.Store(h.NeverStored)
	if h.Dirty {
		w.apply(changed)
	}
	w.publishOnDisk()
	w.publishBlank()
	return w, nil
}

func (s *Spooler) reopenSpool(name string) (*spool, error) {
	file, err := os.OpenFile(filepath.Join(privatedir.Path(s.opts.TempDir, spoolDir), name), os.O_RDWR|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	allowed := s.files.TryAcquire(1)
	if !allowed {
		return nil, errors.Join(ErrTooMany, file.Close())
	}
	_ = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	sp := &spool{File: file, spooler: s, beside: s.rescued, labelState: labelled} // it may be, and publishOnDisk settles that
	sp.measure(0)
	return sp, nil
}
