// Package shards splits the lock of a table, so that operations on different keys run at once.
//
// A goroutine locks either one shard of a Set or all of them. While it holds one, it must not lock another of the same Set.
package shards

import (
	"iter"
	"sync"
)

// A Set has 1<<bits shards. More would collide less, and make it slower to lock them all.
const bits = 5

// Shard is a lock, and the state that it guards.
type Shard[T any] struct {
	sync.RWMutex
	State T
	_     [64]byte // This keeps the next shard's lock out of this shard's cache lines.
}

// Set is the shards of one table. State that is changed only with all of them locked can be read with any one locked.
// Its zero value is ready for use.
type Set[T any] struct {
	shards [1 << bits]Shard[T]
	whole  bool
}

// Of returns the shard of a key.
func (s *Set[T]) Of(key uint64) *Shard[T] {
	const goldenRatio = 0x9e3779b97f4a7c15 // Multiplying by it spreads keys that count up in any step.
	return &s.shards[key*goldenRatio>>(64-bits)]
}

// All yields every shard, and locks none.
func (s *Set[T]) All() iter.Seq[*Shard[T]] {
	return func(yield func(*Shard[T]) bool) {
		for i := range s.shards {
			if !yield(&s.shards[i]) {
				return
			}
		}
	}
}

// Lock locks every shard.
func (s *Set[T]) Lock() {
	for shard := range s.All() {
		shard.Lock()
	}
	s.whole = true
}

// Unlock ends Lock.
func (s *Set[T]) Unlock() {
	s.whole = false
	for shard := range s.All() {
		shard.Unlock()
	}
}

// LockedWhole tells a caller that holds a shard whether it has used Lock.
func (s *Set[T]) LockedWhole() bool { return s.whole }

// RLock locks every shard for reading.
func (s *Set[T]) RLock() {
	for shard := range s.All() {
		shard.RLock()
	}
}

// RUnlock ends RLock.
func (s *Set[T]) RUnlock() {
	for shard := range s.All() {
		shard.RUnlock()
	}
}
