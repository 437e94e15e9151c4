package nodes

import (
	"github.com/cistern-fs/cistern/internal/fs/journal"
	"github.com/cistern-fs/cistern/internal/fs/shards"
)

// shard is the lock of some directories' children, with those of their changes that the journal lacks.
type shard = shards.Shard[unrecorded]

// shardBelow returns the shard that guards the children and the absent names of a directory.
func (t *Table) shardBelow(dir *Node) *shard { return t.mu.Of(uint64(dir.id)) }

// shardOf returns the shard that guards n. A rename changes that, unless the caller holds a shard.
func (t *Table) shardOf(n *Node) *shard {
	if parent := n.parent(); parent != nil {
		return t.shardBelow(parent)
	}
	return t.shardBelow(n)
}

// readLock locks the shard of n for reading.
func (t *Table) readLock(n *Node) *shard {
	for {
		s := t.shardOf(n)
		s.RLock()
		if s == t.shardOf(n) {
			return s
		}
		s.RUnlock()
	}
}

// lock locks the shard of n. The caller passes that to unlock.
func (t *Table) lock(n *Node) *shard {
	for {
		s := t.shardOf(n)
		s.Lock()
		if s == t.shardOf(n) {
			return s
		}
		s.Unlock()
	}
}

// unlock writes what has changed under a shard's lock as one brief record, and unlocks the shard.
func (t *Table) unlock(s *shard) {
	defer s.Unlock()
	changed, log := &s.State, t.opts.Journal
	if changed.empty() {
		return
	}
	// If changes have been deferred, the list may hold nodes that a rename has since moved to other shards.
	if log.Deferred() == 0 && log.Add(journal.ChangedNodes, t.briefRecord(changed)) {
		changed.clear()
	} else {
		log.Defer()
	}
}

// changeBelow calls change with the shard below dir locked. If needsWhole then reports true, it locks the whole table instead.
func (t *Table) changeBelow(dir *Node, needsWhole func() bool, change func()) {
	s := t.shardBelow(dir)
	s.Lock()
	if needsWhole() {
		s.Unlock()
		t.mu.Lock()
		defer t.mu.Unlock()
	} else {
		defer t.unlock(s)
	}
	change()
}

// Pause keeps everybody else from using the table until Resume, so that a full record can be written.
func (t *Table) Pause() { t.mu.Lock() }

// Resume ends Pause.
func (t *Table) Resume() { t.mu.Unlock() }
