package request

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/googleapis/gax-go/v2"
	"golang.org/x/time/rate"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// recheckInterval is how soon a background call notices that somebody has begun to wait for it.
const recheckInterval = 50 * time.Millisecond

// budget is one rate. An awaited call reserves its tokens at once, ahead of their arrival if need
// be. Background calls queue until there are tokens to spare, so they never hold a reservation
// that an awaited call would have to wait behind.
type budget struct {
	tokens *rate.Limiter

	mu    sync.Mutex      // guards queue; nothing else is locked or called while it is held
	queue []chan struct{} // the background calls in order; the first one's channel is closed
}

// newBudget returns nil for no limit.
func newBudget(perSec float64) *budget {
	if perSec <= 0 || math.IsNaN(perSec) {
		return nil
	}
	return &budget{tokens: rate.NewLimiter(rate.Limit(perSec), int(min(max(perSec, 1), math.MaxInt32)))}
}

// take waits for n tokens, at most a burst. It fails only with the cause of the context's end.
func (b *budget) take(ctx context.Context, n int) error {
	if b == nil {
		return nil
	}
	reservation, err := b.reserve(ctx, n)
	if err != nil {
		return err
	}
	delay := reservation.Delay()
	if delay == 0 {
		return nil
	}
	err = gax.Sleep(ctx, delay)
	if err != nil {
		reservation.Cancel()
		return context.Cause(ctx)
	}
	return nil
}

func (b *budget) reserve(ctx context.Context, n int) (*rate.Reservation, error) {
	if bucket.IsBackground(ctx) {
		turn := b.join()
		defer b.leave(turn) // after the reservation, so that the next call does not count the same tokens
		err := b.awaitSpare(ctx, turn, n)
		if err != nil {
			return nil, err
		}
	}
	return b.tokens.ReserveN(time.Now(), n), nil
}

// awaitSpare returns once the call is first in the queue and n tokens are spare, or once it is awaited.
func (b *budget) awaitSpare(ctx context.Context, turn <-chan struct{}, n int) error {
	for bucket.IsBackground(ctx) {
		pause := recheckInterval
		if turn == nil {
			pause = b.pauseUntilSpare(n)
		}
		if pause == 0 {
			return nil
		}
		select {
		case <-turn:
			turn = nil
		case <-time.After(pause):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// pauseUntilSpare returns 0 if n tokens are spare, and otherwise how long to wait before asking again.
// Half of the burst is not spare, so that a reader keeps what accrues between two of its requests.
func (b *budget) pauseUntilSpare(n int) time.Duration {
	burst := float64(b.tokens.Burst())
	missing := min(float64(n)+burst/2, burst) - b.tokens.Tokens()
	if missing <= 0 {
		return 0
	}
	seconds := min(missing/float64(b.tokens.Limit()), recheckInterval.Seconds())
	return max(time.Duration(seconds*float64(time.Second)), time.Millisecond)
}

// join adds a call to the queue, and returns a channel that is closed once the call is first.
func (b *budget) join() chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	turn := make(chan struct{})
	b.queue = append(b.queue, turn)
	if len(b.queue) == 1 {
		close(turn)
	}
	return turn
}

func (b *budget) leave(turn chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	place := slices.Index(b.queue, turn)
	b.queue = slices.Delete(b.queue, place, place+1)
	if place == 0 && len(b.queue) > 0 {
		close(b.queue[0])
	}
}
