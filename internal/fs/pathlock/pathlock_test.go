package pathlock

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
)

// request is a call of Acquire that may still be waiting.
type request struct {
	release func()
	err     error
}

func ask(ctx context.Context, table *Table, locate func() []string) *request {
	r := &request{}
	go func() { r.release, r.err = table.Acquire(ctx, locate) }()
	synctest.Wait()
	return r
}

func at(paths ...string) func() []string { return func() []string { return paths } }

func (r *request) granted() bool {
	synctest.Wait()
	return r.release != nil
}

func TestOnlyLocksThatOverlapWait(t *testing.T) {
	for _, c := range []struct {
		held, wanted string
		waits        bool
	}{
		{"a", "a", true}, {"d/", "d/sub/f", true}, {"d/sub/f", "d/", true},
		{"a", "ab", false}, {"d", "d/f", false}, {"d/", "dd/", false}, {"d/a", "d/b", false},
	} {
		synctest.Test(t, func(t *testing.T) {
			var table Table
			first, second := ask(t.Context(), &table, at("x", c.held)), ask(t.Context(), &table, at("y", c.wanted))
			if second.granted() == c.waits {
				t.Errorf("%+v: granted is %v", c, second.granted())
			}
			first.release()
			if !second.granted() || table.Count() != 1 {
				t.Errorf("%+v: the release did not pass the lock on", c)
			}
		})
	}
}

func TestLockOfADirectoryIsNotOvertaken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		file, dir, later := ask(t.Context(), &table, at("d/a")), ask(t.Context(), &table, at("d/")), ask(t.Context(), &table, at("d/b"))
		file.release()
		if !dir.granted() || later.granted() {
			t.Fatal("a later lock went first")
		}
		dir.release()
		if !later.granted() {
			t.Fatal("the later lock still waits")
		}
	})
}

func TestLockFollowsARenameThatCameFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		paths := []string{"old", "new", "new", "new"}
		rename, other := ask(t.Context(), &table, at("old")), ask(t.Context(), &table, at("new"))
		waiter := ask(t.Context(), &table, func() []string {
			located := slices.Clone(paths[:1])
			paths = paths[1:]
			return located
		})
		rename.release()
		if waiter.granted() {
			t.Fatal("it was granted the old path")
		}
		other.release()
		if !waiter.granted() {
			t.Fatal("it was not granted the new path")
		}
	})
}

func TestCallerThatLeavesHoldsNobodyUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		ctx, leave := context.WithCancel(t.Context())
		ask(t.Context(), &table, at("d/a"))
		leaver, next := ask(ctx, &table, at("d/")), ask(t.Context(), &table, at("d/b"))
		leave()
		if !next.granted() || !errors.Is(leaver.err, context.Canceled) {
			t.Fatalf("the leaver got %v, and the next is granted: %v", leaver.err, next.granted())
		}
	})
}

func TestAwaitCurrentIgnoresLaterLocks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		current, done := ask(t.Context(), &table, at("a")), make(chan error, 1)
		go func() { done <- table.AwaitCurrent(t.Context()) }()
		synctest.Wait()
		ask(t.Context(), &table, at("b"))
		if len(done) > 0 {
			t.Fatal("it did not wait")
		}
		current.release()
		err := <-done
		if err != nil {
			t.Fatal(err)
		}
	})
}
