package prefetch

import (
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	minShardBytes = 8 << 20
	// Each shard that is seen being read pays for so many more on trust, times the count of those before it.
	// The kernel reads those by itself, so there is no telling whether they were wanted.
	trustPerProof = 3
	trustLasts    = 10 * time.Minute
	shardsAhead   = 2
	// shardsLookedAt is how many files of other kinds may lie between two shards.
	shardsLookedAt = 64
)

var (
	digits = regexp.MustCompile(`[0-9]+`)
	// partOfWhole matches the names that say that they are one of several, as model-00001-of-00004 does.
	partOfWhole = regexp.MustCompile(`[0-9]-of-[0-9]`)
	// readInParts are the formats whose readers go to an index, and then take what they need.
	readInParts = []string{".arrow", ".db", ".feather", ".h5", ".hdf5", ".jar", ".lance", ".nc", ".npz", ".orc", ".parquet", ".sqlite", ".tif", ".tiff", ".whl", ".zip"}
)

// shardSet is the large files of one directory whose names differ only in their numbers.
type shardSet struct {
	proofs, trust int
	provenAt      time.Time
	last          string // the shard that was last opened or read
	inOrder       bool   // it followed the one before it
	loading       bool   // a goroutine is loading those after last
}

func shardPattern(name string) string { return digits.ReplaceAllString(name, "0") }

func mayBeReadWhole(name string, size int64) bool {
	return size >= minShardBytes && !slices.Contains(readInParts, strings.ToLower(path.Ext(name)))
}

// WantsWhole is told of the open of a file. It reports whether all of the file is likely to be read,
// and starts to load the shards that follow it. It calls peeks to ask whether the opener is known to read only a little.
func (w *Watcher) WantsWhole(dir string, file *index.Entry, peeks func() bool) bool {
	if w.opts.WholeFiles == Never || !mayBeReadWhole(file.Name, file.Size) || peeks() {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	set := w.shardSet(dir, file.Name)
	trusted := w.opts.WholeFiles == Always || set.trust > 0 && time.Since(set.provenAt) < trustLasts
	if !trusted || set.last == file.Name {
		return trusted
	}
	set.trust--
	w.advanceSet(set, dir, file.Name)
	return true
}

// MostlyRead is told of a file of which more than half has been read.
func (w *Watcher) MostlyRead(o *content.Object) {
	dir, name := path.Split(o.Name)
	if !w.opts.Siblings || !mayBeReadWhole(name, o.Size) {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	set := w.shardSet(dir, name)
	set.proofs++
	set.trust, set.provenAt = trustPerProof*set.proofs, time.Now()
	w.advanceSet(set, dir, name)
}

// shardSet, advanceSet and shardsAfter require w.mu.

func (w *Watcher) shardSet(dir, name string) *shardSet {
	return w.shardSets.at(dir+shardPattern(name), shardSet{})
}

func (w *Watcher) advanceSet(set *shardSet, dir, name string) {
	before := set.last
	if before == name {
		return
	}
	set.last = name
	// The first shard that is read shows no order, and its neighbour may be another checkpoint.
	set.inOrder = before == "" && (w.opts.WholeFiles == Always || partOfWhole.MatchString(name)) || before != "" && followsByOne(before, name)
	if set.inOrder && !set.loading && w.opts.Siblings && w.opts.Fits != nil {
		set.loading = true
		go w.loadShards(set, dir)
	}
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

func (w *Watcher) shardsAfter(set *shardSet, dir string) (shards []index.Entry) {
	limit, last := min(shardsAhead, set.trust), set.last
	if w.opts.WholeFiles == Always {
		limit = shardsAhead
	}
	pattern := shardPattern(last)
	for _, e := range w.root.Tree.Following(dir, last, shardsLookedAt) {
		if set.inOrder && len(shards) < limit && shardPattern(e.Name) == pattern && followsByOne(last, e.Name) {
			shards, last = append(shards, e), e.Name
		}
	}
	return shards
}

// loadShards keeps ahead of a set's reader. It loads one shard at a time, so the one that is wanted next is not slowed.
func (w *Watcher) loadShards(set *shardSet, dir string) {
	w.root.Tree.ListStart(w.ctx, dir, bucket.MaxPage)
	tried := map[string]bool{}
	for {
		next, ahead := w.nextShard(set, dir, tried)
		if next == nil {
			return
		}
		// With less room, it would evict the shard that is being read.
		if w.opts.Fits(next.Footprint() * int64(2*(1+ahead))) {
			next.LoadAhead(w.ctx)
		}
	}
}

// nextShard returns the first of the set's current and next shards that has not been tried, and how far ahead it lies.
func (w *Watcher) nextShard(set *shardSet, dir string, tried map[string]bool) (next *content.Object, ahead int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	current, _ := w.root.Tree.Peek(dir, set.last)
	for i, e := range append([]index.Entry{current}, w.shardsAfter(set, dir)...) {
		if !tried[e.Name] && e.VersionID != 0 && w.ctx.Err() == nil {
			tried[e.Name] = true
			return Object(w.root.Content, dir, &e), i
		}
	}
	set.loading = false
	return nil, 0
}
