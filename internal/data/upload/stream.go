package upload

import (
	"context"
	"errors"
	"io"
	"sync"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/streams"
)

// pace says which parts a stream sends.
type pace int

const (
	following pace = iota // those that the program has filled and moved on from
	paused                // none, after an outage, until the program writes more
	urgent                // all that it has filled, since the spool is short of room
	finishing             // all that the commit needs
	stopped
)

// stream sends the parts of a file from the spool while the program goes on writing.
type stream struct {
	to      bucket.Stored
	upload  bucket.Upload
	spool   io.ReaderAt
	sums    *sums
	limiter *streams.Limiter
	width   int // the most parts under way
	cancel  context.CancelFunc
	tasks   sync.WaitGroup

	mu       sync.Mutex
	changed  *sync.Cond
	pace     pace
	size     int64 // of the file
	manner   bucket.Manner
	plan     plan // nil until the upload has begun
	sending  int
	underWay map[int64]bool // the offsets of those parts
	held     []sentPart     // those that the service has, and the spool has not freed, oldest first
	outages  int            // requests that gave up, but may be repeated
	err      error          // final
}

// sentPart is a part as it was at some time.
type sentPart struct {
	span
	asOf clock
}

func (s *stream) start(ctx context.Context) {
	s.changed, s.underWay = sync.NewCond(&s.mu), map[int64]bool{}
	ctx, s.cancel = context.WithCancel(ctx)
	s.tasks.Go(func() { s.run(ctx) })
}

// stop ends the requests under way, and waits for them.
func (s *stream) stop() {
	s.cancel()
	s.tasks.Wait()
}

func (s *stream) run(ctx context.Context) {
	for ctx.Err() == nil {
		var next bucket.Part
		var begun bool
		s.mu.Lock()
		err := s.await(ctx, func() (due bool) {
			if s.pace == paused || s.pace == stopped || s.sending >= s.width {
				return false
			}
			if begun = s.plan != nil; begun {
				next, due = s.plan.take(s.pace)
			}
			if due {
				s.underWay[next.Offset] = true
			}
			return due || !begun
		})
		s.sending++
		s.mu.Unlock()
		switch {
		case err != nil:
			return
		case begun:
			s.dispatch(ctx, next)
		default:
			s.begin(ctx)
		}
	}
}

func (s *stream) begin(ctx context.Context) {
	manner, err := s.upload.Begin(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case err != nil:
	case manner.Parallel:
		s.manner, s.plan = manner, newAnyOrder(s.sums, s.size)
	default:
		s.manner, s.plan, s.width = manner, &inOrder{sums: s.sums, next: s.sums.start}, 1
	}
	s.requestEnded(err)
}

// dispatch returns once the part is under way. Only parallel parts tell the limiter anything.
func (s *stream) dispatch(ctx context.Context, p bucket.Part) {
	if !s.manner.Parallel {
		s.send(ctx, p)
		return
	}
	slot, err := s.limiter.Acquire(ctx, streams.Normal)
	if err != nil {
		return
	}
	s.tasks.Go(func() {
		moved := s.send(bucket.OnThrottled(ctx, slot.Throttled), p)
		slot.Moved(moved)
		slot.Release()
	})
}

func (s *stream) send(ctx context.Context, p bucket.Part) (moved int64) {
	sent := sentPart{span: spanOf(p)}
	sent.asOf = s.sums.changedAt(sent.span)
	var err error
	p.CRC32C, err = s.sums.of(sent.span, s.spool)
	if err == nil {
		err = s.upload.Send(ctx, p)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.underWay, p.Offset)
	switch {
	case err == nil:
		s.held, moved = append(s.held, sent), p.Length
	case s.manner.Parallel && (!s.current(sent) || sent.end > s.size): // it has been changed or cut off, and is left to the commit
		err = nil
	default:
		s.plan.putBack(p)
	}
	s.requestEnded(err)
	return moved
}

func spanOf(p bucket.Part) span { return span{p.Offset, p.Offset + p.Length} }

func (s *stream) current(p sentPart) bool { return s.sums.changedAt(p.span) == p.asOf }

// requestEnded requires s.mu. The service may hold the only copy of some parts, so an outage does not end
// the stream. But a commit that has waited for this request is not made to wait out the outage a second time.
func (s *stream) requestEnded(err error) {
	defer s.changed.Broadcast()
	s.sending--
	switch {
	case err == nil || s.err != nil:
	case errors.Is(err, bucket.ErrUnavailable) && s.pace < finishing:
		s.outages++
		s.pace = paused
	default:
		s.err, s.pace = err, stopped
	}
}

// await requires s.mu, and returns with it once ready is true or ctx has ended.
func (s *stream) await(ctx context.Context, ready func() bool) error {
	stop := context.AfterFunc(ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.changed.Broadcast()
	})
	defer stop()
	for !ready() {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		s.changed.Wait()
	}
	return nil
}

// setPace requires s.mu.
func (s *stream) setPace(p pace) {
	if s.pace != stopped {
		s.pace = p
	}
	s.changed.Broadcast()
}

// The methods below require the writer's lock, so the file does not change meanwhile.

// noteFilled follows a write that may have completed a part.
func (s *stream) noteFilled(written span, size int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.size = size
	if s.plan != nil {
		s.plan.noteFilled(written)
	}
	s.setPace(following)
}

// resize comes before a truncation, which may cut off a part that is waiting or under way.
func (s *stream) resize(size int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.size = size
}

// spoiledBy reports whether a change at off has come too late for an upload that takes each byte once.
func (s *stream) spoiledBy(off int64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	plan, once := s.plan.(*inOrder)
	return once && off < plan.furthest
}

// tiedToName reports whether the upload can only be committed under the name that it began with.
func (s *stream) tiedToName() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.plan != nil && !s.manner.AnyName
}

// takeHeld returns a part that the service holds as it is now, and waits for one if any is on its way.
// The spool must free it. keep is true of the spans that it may not.
func (s *stream) takeHeld(ctx context.Context, keep func(span) bool) (held span, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setPace(urgent)
	outages := s.outages
	_ = s.await(ctx, func() bool {
		for i := 0; i < len(s.held) && !found; i++ {
			held, found = s.held[i].span, !keep(s.held[i].span) && s.current(s.held[i])
			if found {
				s.held = append(s.held[:i], s.held[i+1:]...)
			}
		}
		nothingToSend := s.plan != nil && s.sending == 0 && !s.plan.hasFilled()
		return found || nothingToSend || s.outages > outages || s.err != nil
	})
	return held, found
}

// finish returns once the upload is ready for its Commit, and stops the stream.
func (s *stream) finish(ctx context.Context, size int64, freed spans) error {
	defer s.stop()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.size = size
	s.setPace(finishing)
	for {
		err := s.await(ctx, func() bool { return s.err != nil || s.plan != nil })
		if err != nil || s.err != nil {
			return errors.Join(err, s.err)
		}
		s.plan.addMissing(size, s.has(freed))
		s.changed.Broadcast()
		wasIdle := s.sending == 0 && !s.plan.hasDue()
		if wasIdle {
			return nil
		}
		err = s.await(ctx, func() bool { return s.err != nil || s.sending == 0 && !s.plan.hasDue() })
		if err != nil {
			return err
		}
	}
}

// has returns a test for the parts that need not be sent now. It requires s.mu.
func (s *stream) has(freed spans) func(span) bool {
	current := map[span]bool{}
	for _, p := range s.held {
		current[p.span] = s.current(p)
	}
	return func(sp span) bool { return current[sp] || s.underWay[sp.off] || freed.overlaps(sp) }
}
