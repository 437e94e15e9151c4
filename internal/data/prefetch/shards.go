package prefetch

import (
	"path"
	"regexp"
	"strconv"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/filetype"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	minShardBytes = 8 << 20
	// shardsLookedAt is how many files after a shard are searched for the next ones.
	shardsLookedAt = 64
)

var (
	digits = regexp.MustCompile(`[0-9]+`)
	// firstOfSeveral matches names such as model-00001-of-00004.
	firstOfSeveral = regexp.MustCompile(`(^|[^0-9])0*[01]-of-[0-9]`)
)

// shardSet is the large files of one directory whose names differ only in their numbers.
type shardSet struct {
	last    string // the shard that was last used
	streak  int    // shards used in order, up to last
	loading bool   // a goroutine is loading those after last
}

func shardPattern(name string) string { return digits.ReplaceAllString(name, "0") }

// shardID keeps a file's mark as a shard apart from its mark as a sibling, of which only the start is fetched.
func (w *Watcher) shardID(dir string, file *index.Entry) uint64 { return ^w.inode(dir, file) }

// WantsWhole reports whether a program that opens a file is likely to read all of it.
func (w *Watcher) WantsWhole(file *index.Entry) bool {
	if w.opts.WholeFiles == Never || file.Size < minShardBytes {
		return false
	}
	kind := filetype.Of(file.Name, nil)
	return kind == filetype.Weights || kind == filetype.Other && w.opts.WholeFiles == Always
}

// Opened is told of the open of a large file, or of a read of its start, and whether that needed no download.
// The open of a prefetched shard counts as its use, since the kernel may read it unseen.
func (w *Watcher) Opened(dir string, file *index.Entry, cached bool) {
	if file.Size < minShardBytes {
		return
	}
	wasPrefetched := w.marks.change(w.shardID(dir, file), prefetched, used)
	if wasPrefetched || !cached && w.WantsWhole(file) {
		w.useShard(dir, file.Name)
	}
}

// MostlyRead is told of a file of which more than half has been read.
func (w *Watcher) MostlyRead(o *content.Object) {
	dir, name := path.Split(o.Name)
	if o.Size >= minShardBytes && filetype.Of(name, nil) != filetype.Indexed {
		w.useShard(dir, name)
	}
}

func (w *Watcher) useShard(dir, name string) {
	if !w.opts.Siblings || w.opts.Fits == nil || !digits.MatchString(name) {
		return
	}
	key := dir + shardPattern(name)
	w.mu.Lock()
	defer w.mu.Unlock()
	set := w.shardSets.at(key, shardSet{})
	switch {
	case set.last == "":
	case name == set.last, followsByOne(name, set.last): // another reader, or one that is a step behind
		return
	case !followsByOne(set.last, name):
		set.streak = 0
	}
	set.last = name
	set.streak++
	if !set.loading && w.shardCredit(set) > 0 {
		set.loading = true
		go w.loadShards(set, dir)
	}
}

// shardCredit returns how many shards after the last may be loaded. It requires w.mu.
func (w *Watcher) shardCredit(set *shardSet) int {
	switch {
	case set.streak == 1 && !firstOfSeveral.MatchString(set.last): // its neighbour may be another checkpoint
		return 0
	case w.opts.WholeFiles == Always:
		return shardsLookedAt
	}
	return set.streak
}

// followsByOne reports whether two names of one pattern differ in one number, and that by one.
func followsByOne(before, after string) bool {
	earlier, later := digits.FindAllString(before, -1), digits.FindAllString(after, -1)
	steps := 0
	for i := range later {
		from, _ := strconv.Atoi(earlier[i]) // one that is too long makes no step
		to, _ := strconv.Atoi(later[i])
		if to != from && to != from+1 {
			return false
		}
		steps += to - from
	}
	return steps == 1
}

// loadShards keeps ahead of a set's reader. A shard's requests follow the last request of the one before it, so the
// network stays busy, and the shard that is wanted next is not slowed.
func (w *Watcher) loadShards(set *shardSet, dir string) {
	w.root.Tree.ListStart(w.ctx, dir, bucket.MaxPage)
	tried := map[string]bool{}
	for {
		shard, ahead, found := w.nextShard(set, dir, tried)
		if !found {
			return
		}
		o := Object(w.root.Content, dir, &shard)
		// With less room, it would evict the shard that is being read.
		if !w.opts.Fits(o.Footprint() * int64(2*(1+ahead))) {
			continue
		}
		if ahead > 0 {
			w.marks.set(w.shardID(dir, &shard), prefetched)
		}
		o.LoadAhead(w.ctx)
	}
}

// nextShard returns the first of the set's last and next shards that has not been tried, and how far ahead it lies.
func (w *Watcher) nextShard(set *shardSet, dir string, tried map[string]bool) (shard index.Entry, ahead int, found bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	last, _ := w.root.Tree.Peek(dir, set.last)
	shards, before := []index.Entry{last}, set.last
	pattern, credit := shardPattern(before), w.shardCredit(set)
	for _, e := range w.root.Tree.Following(dir, before, shardsLookedAt) {
		if len(shards) <= credit && shardPattern(e.Name) == pattern && followsByOne(before, e.Name) {
			shards, before = append(shards, e), e.Name
		}
	}
	for i, e := range shards {
		if !tried[e.Name] && e.VersionID != 0 && w.ctx.Err() == nil {
			tried[e.Name] = true
			return e, i, true
		}
	}
	set.loading = false
	return index.Entry{}, 0, false
}
