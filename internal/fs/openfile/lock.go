package openfile

import (
	"github.com/cistern-fs/cistern/internal/fs/journal"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/shards"
)

// shard is the lock of some nodes' files, and of their handles.
type shard = shards.Shard[shardState]

type shardState struct {
	files       map[*nodes.Node]*file
	unrecorded  unrecorded
	lastBacking int32   // This is the latest ID of a cache file.
	closing     []int32 // No file has these IDs any more, but the kernel has yet to be told.
}

func (t *Table) shardOf(n *nodes.Node) *shard { return t.mu.Of(uint64(n.ID())) }

// fileOf returns nil if n is not open. It requires the shard of n.
func (t *Table) fileOf(n *nodes.Node) *file { return t.shardOf(n).State.files[n] }

// allFiles yields every open file. It requires every shard.
func (t *Table) allFiles(yield func(*file) bool) {
	for s := range t.mu.All() {
		for _, f := range s.State.files {
			if !yield(f) {
				return
			}
		}
	}
}

// readLock locks the shard of n for reading.
func (t *Table) readLock(n *nodes.Node) *shard {
	s := t.shardOf(n)
	s.RLock()
	return s
}

// lock locks the shard of n. The caller passes that to unlock.
func (t *Table) lock(n *nodes.Node) *shard {
	s := t.shardOf(n)
	s.Lock()
	return s
}

// lockHandle locks the shard of a handle's file. If the handle is unknown, it locks nothing and the shard is nil.
func (t *Table) lockHandle(h Handle) (handle, *shard) {
	for {
		before, known := t.handles.Get(h)
		if !known {
			return handle{}, nil
		}
		s := t.lock(before.file.node)
		if open, _ := t.handles.Get(h); open.file == before.file {
			return open, s
		}
		s.Unlock()
	}
}

// unlock writes what has changed under a shard's lock as one brief record, and unlocks the shard.
func (t *Table) unlock(s *shard) {
	defer s.Unlock()
	changed := &s.State.unrecorded
	if len(changed.files) == 0 {
		return
	}
	if t.Journal.Deferred() == 0 && t.addBriefRecord(&s.State) {
		changed.clear()
	} else {
		t.Journal.Defer()
	}
}

// Pause keeps everybody else from changing the table until Resume, so that a full record can be written.
func (t *Table) Pause() { t.mu.Lock() }

// Resume ends Pause.
func (t *Table) Resume() { t.mu.Unlock() }

// addBriefRecord reports false if the changes need a full record, as a draft does.
func (t *Table) addBriefRecord(s *shardState) (added bool) {
	brief := &s.unrecorded.brief
	brief.Handles, brief.Files, brief.Closing = brief.Handles[:0], brief.Files[:0], s.closing
	t.appendUnrecorded(brief, s)
	for _, f := range brief.Files {
		if f.Draft != nil {
			return false
		}
	}
	return t.Journal.Add(journal.ChangedHandles, brief)
}
