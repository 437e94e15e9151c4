package volume

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// slowSet takes a second for each attempt, of which the first few fail.
func slowSet(t *testing.T, failures int32) (*Set, *atomic.Int32) {
	attempts := new(atomic.Int32)
	return NewSet(t.Context(), func(ctx context.Context, _ string, _ *Record) (*Volume, error) {
		attempt := attempts.Add(1)
		time.Sleep(time.Second)
		if attempt <= failures {
			return nil, bucket.ErrUnavailable
		}
		return &Volume{}, ctx.Err()
	}), attempts
}

func TestCallersThatRaceShareOneAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, attempts := slowSet(t, 0)
		got := make(chan *Volume)
		for range 8 {
			go func() {
				v, _ := s.Get(t.Context(), "data")
				got <- v
			}()
		}
		for range 8 {
			v := <-got
			if v == nil || v != s.Attached()["data"] {
				t.Errorf("a caller got the volume %p", v)
			}
		}
		if attempts.Load() != 1 {
			t.Errorf("there were %d attempts", attempts.Load())
		}
	})
}

func TestAttemptOutlivesTheCallerThatBeganIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, attempts := slowSet(t, 0)
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		_, first := s.Get(ctx, "data")
		_, second := s.Get(t.Context(), "data")
		if !errors.Is(first, context.DeadlineExceeded) || second != nil || attempts.Load() != 1 {
			t.Errorf("got %v and %v, in %d attempts", first, second, attempts.Load())
		}
	})
}

func TestFailureIsNotRemembered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, _ := slowSet(t, 1)
		_, err := s.Get(t.Context(), "data")
		if !errors.Is(err, bucket.ErrUnavailable) || len(s.Attached()) != 0 {
			t.Fatalf("got %v, and attached %v", err, s.Attached())
		}
		_, err = s.Get(t.Context(), "data")
		if err != nil {
			t.Fatal(err)
		}
	})
}
