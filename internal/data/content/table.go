package content

import (
	"hash/maphash"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

const (
	tableShards  = 64
	tidyInterval = 500 * time.Millisecond
	// How long blocks are kept for a reader that has paused, with memory to spare and without.
	keepIdle          = 30 * time.Second
	keepIdleWhenShort = time.Second
)

var tableSeed = maphash.MakeSeed()

// table holds the files that are being read. An idle one is dropped, and made again when needed.
type table [tableShards]tableShard

type tableShard struct {
	sync.Mutex
	files  map[diskcache.Key]*file
	unread unreadFiles
	_      [40]byte // a cache line each
}

func (t *table) shard(k diskcache.Key) *tableShard {
	return &t[maphash.Comparable(tableSeed, k)%tableShards]
}

// open returns o's file, which stays in the table until it is closed.
func (s *Store) open(o *Object) *file {
	shard := s.files.shard(o.key)
	shard.Lock()
	f := shard.files[o.key]
	if f != nil && f.check.spent() {
		s.forgetLocked(shard, f)
		f = nil
	}
	if f == nil {
		if shard.files == nil {
			shard.files, shard.unread = map[diskcache.Key]*file{}, newUnreadFiles()
		}
		f = newFile(s, o)
		f.use.unread.Store(shard.unread.take(o.key))
		shard.files[o.key] = f
	}
	f.users.Add(1)
	shard.Unlock()
	f.findEntry()
	return f
}

func (f *file) close() {
	f.usedAt.Store(time.Now().UnixNano())
	f.users.Add(-1)
}

// forget removes f from the table, unless it has left already.
func (s *Store) forget(f *file) {
	shard := s.files.shard(f.key)
	shard.Lock()
	defer shard.Unlock()
	if shard.files[f.key] == f {
		s.forgetLocked(shard, f)
	}
}

func (s *Store) forgetLocked(shard *tableShard, f *file) {
	delete(shard.files, f.key)
	shard.unread.put(f.key, f.use.unread.Load())
	s.idleSums.put(f.Object, f.check.sums)
}

// take removes o's file from the table, and returns it or nil.
func (t *table) take(o *Object) *file {
	shard := t.shard(o.key)
	shard.Lock()
	defer shard.Unlock()
	f := shard.files[o.key]
	delete(shard.files, o.key)
	return f
}

func (t *table) each(visit func(*file)) {
	for i := range t {
		t[i].Lock()
		files := slices.Collect(maps.Values(t[i].files))
		t[i].Unlock()
		for _, f := range files {
			visit(f)
		}
	}
}

func (s *Store) tidy() {
	ticker := time.NewTicker(tidyInterval)
	defer ticker.Stop()
	for {
		select {
		case <-s.ctx.Done():
			return
		case <-ticker.C:
		}
		idle := keepIdle
		short := s.kept.refused.Swap(false)
		if short {
			idle = keepIdleWhenShort
		}
		s.files.each(func(f *file) {
			f.expire(idle)
			s.retireIfIdle(f)
		})
		s.pool.trim(keepIdle)
		for _, o := range s.idleSums.trim(maxIdleSums) {
			s.opts.OnUnverified(o)
		}
	}
}

func (s *Store) retireIfIdle(f *file) {
	shard := s.files.shard(f.key)
	shard.Lock()
	defer shard.Unlock()
	if f.users.Load() > 0 || shard.files[f.key] != f || !f.Small() && f.idle() < keepIdle {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.blocks.byIndex) == 0 && len(f.ahead.streams) == 0 {
		s.forgetLocked(shard, f)
		f.cancel(nil)
	}
}

// reclaim drops blocks that nobody has asked for yet, for a request that has no buffer.
func (s *Store) reclaim() {
	wanted := s.kept.limit / 8
	s.files.each(func(f *file) {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.blocks.dropKept(func(b *block) bool {
			if b.data == nil || b.refs > 0 || wanted == 0 {
				return false
			}
			wanted--
			return true
		})
	})
}
