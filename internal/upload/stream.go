package upload

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	// streamFrom is the most that goes in a single request, and the least that a stream sends at once.
	streamFrom = 8 << 20
	// Each request costs a round trip in which nothing is sent, so one takes all that is ready. But
	// the spool frees nothing until a request is acknowledged, so each connection gets at most this.
	maxSend = 64 << 20
)

// stream sends a run from the spool while it grows.
type stream struct {
	to     Stored
	sender sender
	width  int64 // connections
	cancel context.CancelFunc

	ready, held atomic.Int64 // the ends of what may be sent, and of what the service holds
	urgent      atomic.Bool
	wake, sent  chan struct{}
	outages     atomic.Int64 // sends that gave up, but may be repeated
	stop, done  chan struct{}
	err         error // set before done is closed
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (s *stream) run(ctx context.Context) {
	defer close(s.done)
	for s.err == nil && ctx.Err() == nil {
		select {
		case <-s.stop:
			return
		case <-s.wake:
		}
		select {
		case <-s.stop:
			return
		default:
		}
		held := s.held.Load()
		end := min(s.ready.Load(), held+maxSend*s.width) / bucket.ChunkAlignment * bucket.ChunkAlignment
		if end <= held || end-held < streamFrom && !s.urgent.Load() {
			continue
		}
		switch err := s.sender.send(ctx, end); {
		case err == nil:
			s.held.Store(end)
			signal(s.wake)
		case errors.Is(err, bucket.ErrUnavailable): // the service may hold the only copy of the start
			s.outages.Add(1)
		default:
			s.err = err
		}
		signal(s.sent)
	}
}

// halt waits for the request under way, and returns the error that ended the stream, if any did.
func (s *stream) halt() error {
	close(s.stop)
	<-s.done
	s.cancel()
	return s.err
}

// The methods below require the writer's lock.

// advanceStream follows the growth of the run from before.
func (w *Writer) advanceStream(ctx context.Context, before int64) {
	if w.stream == nil && w.run.end-w.base >= w.streamThreshold() {
		w.startStream()
	}
	if w.stream == nil {
		return
	}
	w.stream.ready.Store(w.run.end)
	signal(w.stream.wake)
	if before/streamFrom != w.run.end/streamFrom && w.spool.crowds(w.run.end-w.dropped) {
		w.makeRoom(ctx)
	}
}

func (w *Writer) streamThreshold() int64 {
	if w.spooler.opts.Parallel > 1 {
		return parallelFrom
	}
	return streamFrom
}

func (w *Writer) startStream() {
	if !w.spooler.opts.Streaming || w.run.rewritten {
		return
	}
	to := w.file.Stored()
	if to.Name == "" {
		return
	}
	s := &stream{
		to: to, sender: w.newSender(to, w.streamThreshold()), width: int64(max(w.spooler.opts.Parallel, 1)),
		wake: make(chan struct{}, 1), sent: make(chan struct{}, 1), stop: make(chan struct{}), done: make(chan struct{}),
	}
	s.held.Store(w.base)
	s.ready.Store(w.run.end)
	var ctx context.Context
	ctx, s.cancel = context.WithCancel(context.Background())
	w.stream = s
	go s.run(ctx)
}

func (w *Writer) abortStream() {
	if s := w.stream; s != nil {
		w.stream = nil
		s.cancel()
		_ = s.halt()
		s.sender.discard(context.Background())
	}
}

// makeRoom frees the spooled bytes that the service holds, waiting for some if need be.
// From then on the file depends on this one stream.
func (w *Writer) makeRoom(ctx context.Context) bool {
	if w.stream != nil && w.Movable() && w.stream.to != w.file.Stored() {
		w.abortStream()
	}
	if w.stream == nil {
		w.startStream()
	}
	s := w.stream
	if s == nil {
		return false
	}
	s.urgent.Store(true)
	defer s.urgent.Store(false)
	signal(s.wake)
	for outages := s.outages.Load(); s.held.Load() <= w.dropped; {
		if w.run.end/bucket.ChunkAlignment*bucket.ChunkAlignment <= w.dropped || s.outages.Load() > outages {
			return false
		}
		select {
		case <-s.sent:
		case <-s.done:
			return false
		case <-ctx.Done():
			return false
		}
	}
	w.moving.Lock()
	if s.to != w.file.Stored() && w.Movable() { // it was renamed meanwhile
		w.moving.Unlock()
		return w.makeRoom(ctx)
	}
	defer w.moving.Unlock()
	held := s.held.Load()
	if w.spool.punch(w.dropped, held) != nil {
		return false
	}
	w.dropped = held
	w.leaning.Store(true)
	return true
}
