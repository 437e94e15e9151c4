package streams

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// transfer sends count parts over a link that has room for so many at full speed, and returns the mean limit.
func transfer(t *testing.T, l *Limiter, count int, room int64) (meanLimit int) {
	var running atomic.Int64
	var transfers sync.WaitGroup
	for range count {
		slot, err := l.Acquire(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		meanLimit += l.Limit()
		running.Add(1)
		transfers.Go(func() {
			for range 10 {
				<-time.After(time.Duration(max(running.Load(), room)) * time.Second / time.Duration(room))
			}
			running.Add(-1)
			slot.Release(1 << 20)
		})
	}
	transfers.Wait()
	return meanLimit / count
}

func TestLimitFindsWhatTheLinkCanTake(t *testing.T) {
	for room, want := range map[int64][2]int{4: {8, 12}, 32: {32, 80}, 1000: {120, 128}} {
		synctest.Test(t, func(t *testing.T) {
			if got := transfer(t, NewLimiter(8, 128), 2000, room); got < want[0] || got > want[1] {
				t.Errorf("with room for %d, the mean limit is %d, want %v", room, got, want)
			}
		})
	}
}

func TestLimitThatIsNotInUseStays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(8, 128)
		for range 20 {
			transfer(t, l, 7, 1000)
		}
		if l.Limit() != 8 {
			t.Errorf("the limit is %d", l.Limit())
		}
	})
}

func TestThrottlingHalvesTheLimitOnceInARound(t *testing.T) {
	l := NewLimiter(8, 128)
	first, _ := l.Acquire(t.Context())
	second, _ := l.Acquire(t.Context())
	first.Throttled()
	second.Throttled()
	if l.Limit() != 4 {
		t.Errorf("the limit is %d", l.Limit())
	}
}

func TestWaitThatIsCancelledTakesNoSlot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(1, 1)
		held, _ := l.Acquire(t.Context())
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := l.Acquire(ctx); err == nil {
			t.Error("a second slot was given")
		}
		held.Release(0)
		transfer(t, l, 2, 1)
	})
}
