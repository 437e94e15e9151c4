package content

import (
	"context"
	"slices"
	"sort"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// turnBlocks is how many blocks a file's readers may wait for before the file goes to the back of the queue.
	turnBlocks = (8 << 20) / blockSize
	// lingerTime is how long a file keeps its room between two reads.
	lingerTime = 100 * time.Millisecond
)

// waitingRoom bounds the blocks that readers wait for. When it is full, files take turns of several reads.
// If each read queued anew, every reader would be in mid-file at once. There would be no memory for the
// blocks that they have read in part or fetched ahead, and those would be downloaded twice.
type waitingRoom struct {
	size   int64        // blocks
	queued atomic.Int64 // blocks

	mu       sync.Mutex
	free     int64 // blocks
	lastTurn uint64
	queue    []*waiter // in order of turns
}

// turn is one file's place in the queue. The room's lock guards it.
type turn struct {
	number uint64
	left   int64 // blocks
}

type waiter struct {
	turn     uint64
	blocks   int64
	admitted chan struct{}
}

// crowded reports whether the queue would fill the room again. Memory is then better spent on what readers have asked for than on read-ahead.
func (r *waitingRoom) crowded() bool { return r.queued.Load() > r.size }

// tryEnter takes room for some blocks, unless it would have to wait.
func (r *waitingRoom) tryEnter(t *turn, blocks int64) (entered bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.queue) > 0 || r.free < blocks {
		return false
	}
	r.use(t, blocks)
	r.free -= blocks
	return true
}

// enter takes room for some blocks, once the earlier turns have had theirs.
func (r *waitingRoom) enter(ctx context.Context, t *turn, blocks int64) error {
	r.mu.Lock()
	r.use(t, blocks)
	w := &waiter{turn: t.number, blocks: blocks, admitted: make(chan struct{})}
	place := sort.Search(len(r.queue), func(i int) bool { return r.queue[i].turn > w.turn })
	r.queue = slices.Insert(r.queue, place, w)
	r.queued.Add(blocks)
	r.admit()
	r.mu.Unlock()
	select {
	case <-w.admitted:
		return nil
	case <-ctx.Done():
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if place = slices.Index(r.queue, w); place >= 0 {
		r.queue = slices.Delete(r.queue, place, place+1)
		r.queued.Add(-blocks)
	} else {
		r.free += blocks
	}
	r.admit()
	return ctx.Err()
}

func (r *waitingRoom) leave(blocks int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.free += blocks
	r.admit()
}

// use and admit require mu.

func (r *waitingRoom) use(t *turn, blocks int64) {
	if t.left <= 0 {
		r.lastTurn++
		*t = turn{number: r.lastTurn, left: turnBlocks}
	}
	t.left -= blocks
}

func (r *waitingRoom) admit() {
	for len(r.queue) > 0 && r.queue[0].blocks <= r.free {
		r.free -= r.queue[0].blocks
		r.queued.Add(-r.queue[0].blocks)
		close(r.queue[0].admitted)
		r.queue = r.queue[1:]
	}
}

// lingering is room that a file keeps after a read, for blocks that have been read in part. In a crowd, the
// downloads that followed would push those out of memory, which may hold the only copy. It requires the file's lock.
type lingering struct {
	blocks int64 // 0 if it keeps none
	timer  *time.Timer
}

// leaveRoom ends a read's wait for some blocks.
func (r *read) leaveRoom(blocks int64) {
	f, room := r.file, &r.store.waiting
	if !room.crowded() {
		room.leave(blocks)
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	kept := r.blocksLeftToRead()
	room.leave(blocks - kept)
	if kept == 0 {
		return
	}
	f.stopLingering()
	f.linger = lingering{kept, time.AfterFunc(lingerTime, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.stopLingering()
	})}
}

// The methods below require the file's lock.

// blocksLeftToRead returns how many of the blocks that a read has waited for will be wanted again, and are in memory only.
func (r *read) blocksLeftToRead() int64 {
	blocks := r.result.blocks
	switch {
	case len(blocks) == 0 || blocks[len(blocks)-1].stored:
		return 0
	case r.Small() && r.onlyInMemory:
		return r.blockCount()
	case r.inOrder:
		return 1
	}
	return 0
}

// noteRead ends or renews the file's lingering.
func (f *file) noteRead() {
	switch {
	case f.linger.blocks == 0:
	case f.blocks.partlyRead == 0:
		f.stopLingering()
	default:
		f.linger.timer.Reset(lingerTime)
	}
}

func (f *file) stopLingering() {
	if f.linger.blocks > 0 {
		f.linger.timer.Stop()
		f.store.waiting.leave(f.linger.blocks)
		f.linger = lingering{}
	}
}

// makeWay gives up what the file no longer needs, before a read waits for the block first.
func (r *read) makeWay(first int64) {
	r.stopLingering()
	if r.inOrder && r.store.waiting.crowded() {
		start := r.stream.start / blockSize
		r.blocks.dropKept(func(b *block) bool { return b.index >= start && b.index < first-1 })
	}
}
