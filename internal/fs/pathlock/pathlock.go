// Package claims orders the changes to a bucket that overlap.
//
// A claim is the sole right to change some paths, and all under those that end in a slash. Claims that
// overlap are granted in the order in which they were asked for. One is held across requests.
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
	mu     sync.Mutex
	claims []*claim // granted and waiting, oldest first
}

type claim struct {
	paths    []string
	released chan struct{}
	after    []func() // guarded by Table.mu
}

// Covers reports whether inner is outer, or lies in the directory outer.
func Covers(outer, inner string) bool {
	return outer == inner || strings.HasSuffix(outer, "/") && strings.HasPrefix(inner, outer)
}

func (c *claim) overlaps(other *claim) bool {
	for _, a := range c.paths {
		for _, b := range other.paths {
			if Covers(a, b) || Covers(b, a) {
				return true
			}
		}
	}
	return false
}

// Acquire waits for the paths that locate returns. It calls locate again after the wait, since a
// rename may have come first.
func (t *Table) Acquire(ctx context.Context, locate func() []string) (release func(), err error) {
	for {
		c := &claim{paths: locate(), released: make(chan struct{})}
		t.mu.Lock()
		t.claims = append(t.claims, c)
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

func (t *Table) awaitTurn(ctx context.Context, c *claim) error {
	for {
		t.mu.Lock()
		first := t.claims[slices.IndexFunc(t.claims, c.overlaps)]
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

func (t *Table) release(c *claim) {
	t.mu.Lock()
	t.claims = slices.DeleteFunc(t.claims, func(other *claim) bool { return other == c })
	after := c.after
	t.mu.Unlock()
	for _, do := range after {
		do()
	}
	close(c.released)
}

// AfterRelease has do called at the release of each claim that overlaps path now.
func (t *Table) AfterRelease(path string, do func()) {
	wanted := &claim{paths: []string{path}}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.claims {
		if c.overlaps(wanted) {
			c.after = append(c.after, do)
		}
	}
}

// AwaitCurrent returns once the claims that are granted or waiting now have been released.
func (t *Table) AwaitCurrent(ctx context.Context) error {
	t.mu.Lock()
	current := slices.Clone(t.claims)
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
	return len(t.claims)
}
