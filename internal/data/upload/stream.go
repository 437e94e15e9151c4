package upload

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// parallelFrom is the size from which several streams repay the requests that join them.
const parallelFrom = 32 << 20

// stream sends a run from the spool while it grows.
type stream struct {
	to     bucket.Stored
	upload bucket.Upload
	width  int64 // connections
	cancel context.CancelFunc

	ready, held atomic.Int64 // the ends of what may be sent, and of what the service holds
	urgent      atomic.Bool  // the spool is short of room, so even a little is worth sending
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

func (s *stream) stopped() bool {
	select {
	case <-s.stop:
		return true
	default:
		return false
	}
}

func (s *stream) run(ctx context.Context) {
	defer close(s.done)
	for s.err == nil {
		select {
		case <-s.stop:
		case <-s.wake:
		}
		if s.stopped() {
			return
		}
		held := s.held.Load()
		end := min(s.ready.Load(), held+bucket.MaxSend*s.width) / bucket.SendAlignment * bucket.SendAlignment
		if end <= held || end-held < bucket.StreamFrom && !s.urgent.Load() {
			continue
		}
		err := s.upload.Send(ctx, end)
		switch {
		case err == nil:
			s.held.Store(end)
			signal(s.wake)
		// The service may hold the only copy of the start, so the stream goes on. But a commit that
		// has waited for this send is not made to wait out the outage a second time.
		case errors.Is(err, bucket.ErrUnavailable) && !s.stopped():
			s.outages.Add(1)
		default:
			s.err = err
		}
		signal(s.sent)
	}
}

// halt waits for the request under way, and returns the error that ended the stream, if any did.
func (s *stream) halt(ctx context.Context) error {
	defer s.cancel()
	stopWatching := context.AfterFunc(ctx, s.cancel)
	defer stopWatching()
	close(s.stop)
	<-s.done
	return s.err
}

// The methods below require the writer's lock.

// streams returns over how many connections a large file is sent.
func (w *Writer) streams() int {
	if w.plainOnly {
		return 1
	}
	return w.bucket.Streams(w.spooler.ctx, w.attrs.stored)
}

// newUpload is for a file of at least size bytes.
func (w *Writer) newUpload(to bucket.Stored, size int64) bucket.Upload {
	if w.appendAt > 0 && w.bucket.Capabilities().Append {
		return extension{w, to}
	}
	spec := bucket.UploadSpec{Target: w.target(to), Data: w.spool, Streams: 1, Appendable: true}
	if size >= parallelFrom {
		spec.Streams = w.streams()
	}
	if w.appendAt > 0 {
		spec.Base = w.base().Stored()
	}
	return w.bucket.NewUpload(spec)
}

// advanceStream follows the growth of the run.
func (w *Writer) advanceStream(ctx context.Context) {
	if w.renamed.Swap(false) {
		w.abortStreamIfRenamed()
	}
	if written := w.run.end - w.appendAt; w.stream == nil && written >= bucket.StreamFrom && written >= w.streamThreshold() {
		w.startStream()
	}
	if w.stream == nil {
		return
	}
	w.stream.ready.Store(w.run.end)
	signal(w.stream.wake)
	if w.spool.room != roomy && w.run.end-w.freedTo >= bucket.StreamFrom {
		w.freeSpool(ctx)
	}
}

func (w *Writer) streamThreshold() int64 {
	if w.streams() > 1 {
		return parallelFrom
	}
	return bucket.StreamFrom
}

func (w *Writer) startStream() {
	if !w.spooler.opts.Streaming || w.run.rewritten || w.bucket.Capabilities().Append && w.appendAt > 0 {
		return
	}
	to := w.file.Stored()
	if to.Name == "" {
		return
	}
	s := &stream{
		to: to, upload: w.newUpload(to, w.streamThreshold()), width: int64(w.streams()),
		wake: make(chan struct{}, 1), sent: make(chan struct{}, 1), stop: make(chan struct{}), done: make(chan struct{}),
	}
	s.held.Store(w.appendAt)
	s.ready.Store(w.run.end)
	var ctx context.Context
	ctx, s.cancel = context.WithCancel(w.spooler.ctx)
	w.stream = s
	go s.run(ctx)
}

func (w *Writer) abortStream() {
	s := w.stream
	if s == nil {
		return
	}
	w.stream = nil
	s.cancel()
	_ = s.halt(context.Background())
	w.spooler.CleanUp(s.upload.Close)
}

// abortStreamIfRenamed keeps a stream from making more temporary objects under the old name.
func (w *Writer) abortStreamIfRenamed() {
	if w.stream != nil && w.Movable() && w.stream.to != w.file.Stored() {
		w.abortStream()
	}
}

// freeSpool frees the spooled bytes that the service holds, waiting for some if need be.
func (w *Writer) freeSpool(ctx context.Context) (freed bool) {
	w.abortStreamIfRenamed()
	if w.stream == nil {
		w.startStream()
	}
	s := w.stream
	if s == nil || !w.mayLeaveSpool() {
		return false
	}
	advanced := w.awaitStream(ctx, s)
	if !advanced {
		return false
	}
	w.moving.Lock()
	if s.to != w.file.Stored() && w.Movable() { // it was renamed meanwhile
		w.moving.Unlock()
		return w.freeSpool(ctx)
	}
	defer w.moving.Unlock()
	held := s.held.Load()
	// First, so that no record of a rescued file ever claims bytes that are gone.
	w.setOnDisk(onDisk{spool: w.spool, from: held, startLost: true})
	err := w.spool.punch(w.freedTo, held)
	if err != nil {
		return false
	}
	w.freedTo = held
	w.apply(spoolFreed)
	return true
}

// awaitStream reports whether the service has come to hold bytes that the spool still has.
func (w *Writer) awaitStream(ctx context.Context, s *stream) bool {
	s.urgent.Store(true)
	defer s.urgent.Store(false)
	signal(s.wake)
	for outages := s.outages.Load(); s.held.Load() <= w.freedTo; {
		nothingToSend := w.run.end/bucket.SendAlignment*bucket.SendAlignment <= w.freedTo
		if nothingToSend || s.outages.Load() > outages {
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
	return true
}
