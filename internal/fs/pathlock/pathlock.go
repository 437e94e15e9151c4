// Package pathlock orders the changes to a bucket that overlap.
//
// A path lock is the sole right to change some paths, and everything under those that end in a slash. Locks that overlap are
// granted in the order in which they were asked for. A path lock may be held across requests.
//
// Locks: Table.mu, which is held across no call.
package pathlock

import (
	"context"
	"slices"
	"strings"
	"sync"
)

// Table is safe for concurrent use. Its zero value is empty.
type Table struct {
	mu    sync.Mutex
	locks []*lock // It holds the granted and the waiting locks, oldest first.
}

type lock struct {
	paths    []string
	released chan struct{}
	after    []func() // Table.mu guards it.
}

// Covers reports whether inner is outer, or lies in the directory outer.
func Covers(outer, inner string) bool {
	return outer == inner || strings.HasSuffix(outer, "/") && strings.HasPrefix(inner, outer)
}

func (c *lock) overlaps(other *lock) bool {
	for _, a := range c.paths {
		for _, b := range other.paths {
			if Covers(a, b) || Covers(b, a) {
				return true
			}
		}
	}
	return false
}

// Acquire locks the paths that locate returns. It calls locate again after the wait, since a rename may have come first.
func (t *Table) Acquire(ctx context.Context, locate func() []string) (release func(), err error) {
	for {
		c := &lock{paths: locate(), released: make(chan struct{})}
		t.mu.Lock()
		t.locks = append(t.locks, c)
		t.mu.Unlock()
		err := t.awaitTurn(ctx, c)
		if err == nil && slices.Equal(c.paths, locate()) {
			return func() { t.release(c) }, nil
		}
		t.release(c)
		if err != nil {
			return nil, err
		}
	}
}

func (t *Table) awaitTurn(ctx context.Context, c *lock) error {
	for {
		t.mu.Lock()
		first := t.locks[slices.IndexFunc(t.locks, c.overlaps)]
		t.mu.Unlock()
		if first == c {
			return nil
		}
		select {
		case <-first.released:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (t *Table) release(c *lock) {
	t.mu.Lock()
	t.locks = slices.DeleteFunc(t.locks, func(other *lock) bool { return other == c })
	after := c.after
	t.mu.Unlock()
	for _, do := range after {
		do()
	}
	close(c.released)
}

// AfterRelease arranges for do to be called at the release of each lock that overlaps path now.
func (t *Table) AfterRelease(path string, do func()) {
	wanted := &lock{paths: []string{path}}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.locks {
		if c.overlaps(wanted) {
			c.after = append(c.after, do)
		}
	}
}

// AwaitCurrent returns once the locks that are granted or waiting now have been released.
func (t *Table) AwaitCurrent(ctx context.Context) error {
	t.mu.Lock()
	current := slices.Clone(t.locks)
	t.mu.Unlock()
	for _, c := range current {
		select {
		case <-c.released:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// Count returns how many changes are under way or waiting.
func (t *Table) Count() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.locks)
}
