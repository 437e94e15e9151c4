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
		slot, err := l.Acquire(t.Context(), Normal)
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
			slot.Moved(1 << 20)
			slot.Release()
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
	first, _ := l.Acquire(t.Context(), Normal)
	second, _ := l.Acquire(t.Context(), Normal)
	first.Throttled()
	second.Throttled()
	if l.Limit() != 4 {
		t.Errorf("the limit is %d", l.Limit())
	}
}

func TestWaitThatIsCancelledTakesNoSlot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(1, 1)
		held, _ := l.Acquire(t.Context(), Normal)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := l.Acquire(ctx, Normal); err == nil {
			t.Error("a second slot was given")
		}
		held.Release()
		transfer(t, l, 2, 1)
	})
}

func TestUrgentTransferGetsTheNextSlot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, admitted := NewLimiter(1, 1), make(chan Priority, 3)
		running, _ := l.Acquire(t.Context(), Normal)
		for _, p := range []Priority{Normal, Urgent, Normal} {
			go func() {
				slot, _ := l.Acquire(t.Context(), p)
				admitted <- p
				slot.Release()
			}()
			synctest.Wait()
		}
		running.Release()
		if got := [...]Priority{<-admitted, <-admitted, <-admitted}; got != [...]Priority{Urgent, Normal, Normal} {
			t.Errorf("the order is %v", got)
		}
	})
}

func TestLimitRisesBeforeLongTransfersEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(8, 64)
		ctx, cancel := context.WithTimeout(t.Context(), 4*minSampleTime)
		defer cancel()
		for slot, err := l.Acquire(ctx, Normal); err == nil; slot, err = l.Acquire(ctx, Normal) {
			go func() {
				for ctx.Err() == nil {
					<-time.After(time.Millisecond)
					slot.Moved(1000)
				}
			}()
		}
		if l.Limit() != 64 || l.Rate() != 1e6 {
			t.Errorf("the limit is %d, and the rate %v", l.Limit(), l.Rate())
		}
		<-time.After(time.Second)
	})
}
