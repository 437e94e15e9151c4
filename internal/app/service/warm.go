package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/data/fleet"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	progressInterval = 100 * time.Millisecond
	pathsAtOnce      = 32
	// bytesPerFile is what a warm keeps in memory for each file, besides its name.
	bytesPerFile = 256
)

type objectName struct {
	bucket *content.Bucket
	name   string
}

// warming is one run of the warm command.
type warming struct {
	*Service
	asked control.WarmRequest

	mu              sync.Mutex // guards the rest
	progress        control.Progress
	wanted          map[objectName]*content.Object
	fleetOnly       map[objectName]*content.Object // for the fleet cache, since this machine has no room
	routes          map[objectName][]string        // each WalkedFile.Via of the files to pin
	found, excluded int64                          // files of all shards, and those of them that may not be cached
	footprint       int64
	memory          int64
	tooMuch         int64          // bytes that were left out because they do not fit
	others          int64          // the footprint of the other shards
	failure         error          // of the first file or link that was left out, since the rest are still worth loading
	pins            diskcache.Pins // that this run has added
	missing         []string
	badLinks        []string // that are dangling, loop, or lead out of the mount
}

// Warm implements control.Service. It lists first, so that it can tell whether the data will fit.
func (s *Service) Warm(ctx context.Context, r control.WarmRequest, report func(control.Progress)) error {
	if r.Shards > 0 && r.Shard >= r.Shards {
		return fmt.Errorf("there is no shard %d of %d; they count from 0", r.Shard, r.Shards)
	}
	if s.Disk == nil && !r.MetadataOnly && (s.Fleet == nil || r.Pin) {
		return fmt.Errorf("%w, or warm with --metadata-only", errNoCache)
	}
	w := &warming{
		Service: s, asked: r, wanted: map[objectName]*content.Object{}, fleetOnly: map[objectName]*content.Object{}, routes: map[objectName][]string{},
	}
	if err := w.reporting(report, func() error { return w.list(ctx) }); err != nil {
		return err
	}
	if len(w.badLinks) > 0 {
		report(control.Progress{Warning: w.linkWarning()})
	}
	if w.found == w.excluded {
		return cmp.Or(w.outcome(), w.nothingFound())
	}
	if r.Pin {
		if err := w.pin(ctx); err != nil {
			return err
		}
	}
	w.progress.Listed, w.progress.Warning = true, w.warning()
	report(w.progress)
	w.progress.Warning = ""
	err := w.reporting(report, func() error { return w.load(ctx) })
	if errors.Is(err, bucket.ErrPermission) && r.Pin {
		return errors.Join(err, w.removeAddedPins())
	}
	if err != nil {
		return err
	}
	report(w.progress)
	return w.outcome()
}

func (w *warming) nothingFound() error {
	where := strconv.Itoa(len(w.asked.Paths)) + " paths"
	if len(w.asked.Paths) == 1 {
		where = strconv.Quote("/" + w.asked.Paths[0])
	}
	if w.excluded > 0 {
		return fmt.Errorf("no file under %s in the mount may be cached; see --file-cache-include-regex and --file-cache-exclude-regex", where)
	}
	return fmt.Errorf("found no file under %s in the mount", where)
}

func (w *warming) linkWarning() string {
	first := slices.Min(w.badLinks)
	if len(w.badLinks) == 1 {
		return fmt.Sprintf("skipped the symlink %q, which leads to nothing in the mount", first)
	}
	return fmt.Sprintf("skipped the symlink %q and %d more, which lead to nothing in the mount", first, len(w.badLinks)-1)
}

func (w *warming) outcome() error {
	switch len(w.missing) {
	case 0:
		return w.failure
	case 1:
		return fmt.Errorf("%q does not exist in the mount", w.missing[0])
	}
	return fmt.Errorf("%q and %d more do not exist in the mount", slices.Min(w.missing), len(w.missing)-1)
}

func (w *warming) locked(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
}

func (w *warming) reporting(report func(control.Progress), work func() error) error {
	done := make(chan error)
	go func() { done <- work() }()
	for {
		select {
		case err := <-done:
			return err
		case <-time.After(progressInterval):
			var p control.Progress
			w.locked(func() { p = w.progress })
			report(p)
		}
	}
}

func (w *warming) list(ctx context.Context) error {
	walk := w.newWalk(namespace.WalkOptions{Freshness: namespace.Present, Purpose: index.ForUser, Visit: w.add, OnBadLink: w.skipLink})
	return forEach(ctx, w.asked.Paths, pathsAtOnce, func(ctx context.Context, path string) error {
		err := walkListed(ctx, walk, path)
		switch {
		case errors.Is(err, bucket.ErrNotFound):
			w.locked(func() { w.missing = append(w.missing, path) })
		case errors.Is(err, namespace.ErrBadLink):
			w.leaveOut(err)
		default:
			return err
		}
		return nil
	})
}

func (w *warming) leaveOut(cause error) { w.locked(func() { w.failure = cmp.Or(w.failure, cause) }) }

// skipLink counts only a refusal as a failure. Ordinary trees hold links such as bin/python, which lead elsewhere.
func (w *warming) skipLink(link string, cause error) {
	if errors.Is(cause, bucket.ErrPermission) {
		w.leaveOut(fmt.Errorf("following %q: %w", link, cause))
		return
	}
	w.locked(func() { w.badLinks = append(w.badLinks, link) })
}

// add keeps only what fits: loading more would evict what was loaded first.
func (w *warming) add(f namespace.WalkedFile) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	o, name := f.Object, objectName{f.Bucket, f.Name}
	if w.asked.Pin {
		w.routes[name] = append(w.routes[name], f.Via)
	}
	if f.Again {
		return nil
	}
	w.found++
	switch {
	case w.asked.Shards > 0 && shardOf(o.Name, w.asked.Shards) != w.asked.Shard:
		if o.Cacheable() {
			w.others += o.Footprint()
		}
		return nil
	case w.asked.MetadataOnly:
	case w.Fleet != nil && !w.asked.Pin && (!o.Cacheable() || !w.Disk.Fits(w.footprint+o.Footprint())):
		w.fleetOnly[name] = o
	case !o.Cacheable() && o.Size > 0:
		w.excluded++
		return nil
	case !w.asked.Pin && !w.Disk.Fits(w.footprint+o.Footprint()): // pins that cannot fit are refused together
		w.tooMuch += o.Size
		return nil
	default:
		w.wanted[name], w.footprint = o, w.footprint+o.Footprint()
	}
	if !w.asked.MetadataOnly {
		w.memory += bytesPerFile + int64(len(o.Name))
	}
	if w.memory > w.ListMemory {
		return fmt.Errorf("more than %d files cannot be warmed at once in this mount's memory; warm them in parts, or with --shard", w.progress.Files)
	}
	w.progress.Files++
	w.progress.Bytes += o.Size
	return nil
}

// goldenRatio spreads the hashes of names that differ only in their last digits. Every machine of a
// fleet must assign names to shards alike, so neither this nor the hash may change.
const goldenRatio = 0x9e3779b1

func shardOf(name string, shards uint32) uint32 {
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(name))
	return uint32(uint64(hash.Sum32()*goldenRatio) * uint64(shards) >> 32)
}

func (w *warming) warning() string {
	switch {
	case w.tooMuch > 0:
		return fmt.Sprintf("%s cannot fit in the cache of %s, so only %s is loaded; raise --file-cache-max-size-mb or free space",
			size(w.progress.Bytes+w.tooMuch), size(w.diskStats().Capacity), size(w.progress.Bytes))
	case !w.asked.MetadataOnly && w.Fleet == nil && w.others > 0 && !w.Disk.Fits(w.footprint+w.others):
		return fmt.Sprintf("all shards together (%s) cannot fit in the cache of %s; if they share it, raise --file-cache-max-size-mb or free space",
			size(w.footprint+w.others), size(w.diskStats().Capacity))
	case w.asked.MetadataOnly && w.Index.Stats().Evictions > 0:
		return "the stat cache cannot hold everything that was listed; raise --stat-cache-max-size-mb"
	}
	return ""
}

func (w *warming) inOrder() []*content.Object {
	return slices.SortedFunc(maps.Values(w.wanted), func(a, b *content.Object) int { return cmp.Compare(a.Name, b.Name) })
}

func (w *warming) load(ctx context.Context) error {
	objects := slices.AppendSeq(w.inOrder(), maps.Values(w.fleetOnly))
	w.wanted = nil
	return forEach(ctx, objects, w.Loads, func(ctx context.Context, o *content.Object) error {
		err := w.loadOne(ctx, o)
		switch {
		case errors.Is(err, bucket.ErrNotFound):
			w.locked(func() { w.missing = append(w.missing, o.Name) })
		case errors.Is(err, content.ErrBusy), errors.Is(err, fleet.ErrNotTaken):
			w.leaveOut(fmt.Errorf("loading %q: %w", o.Name, err))
		case err != nil:
			return fmt.Errorf("loading %q: %w", o.Name, err)
		default:
			w.locked(func() { w.progress.LoadedFiles++ })
		}
		return nil
	})
}

// loadOne fills the fleet cache too. A download passes through it, but what is cached here is not downloaded.
func (w *warming) loadOne(ctx context.Context, o *content.Object) error {
	progress := func(bytes int64) { w.locked(func() { w.progress.LoadedBytes += bytes }) }
	if w.fleetOnly[objectName{o.Bucket, o.Name}] != nil {
		return o.FillFleet(ctx, progress)
	}
	if w.Config.Offline && o.Cached() < o.Size {
		return errors.New("it is not cached, and the mount is offline")
	}
	needsFill := w.Fleet != nil && o.Cached() > 0
	err := o.Load(ctx, progress)
	if err == nil && needsFill {
		err = o.FillFleet(ctx, func(int64) {})
	}
	return err
}

// forEach stops at the first error.
func forEach[T string | *content.Object](ctx context.Context, items []T, atOnce int, do func(context.Context, T) error) error {
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(atOnce)
	for i := 0; i < len(items) && running.Err() == nil; i++ {
		group.Go(func() error { return do(running, items[i]) })
	}
	return cmp.Or(group.Wait(), ctx.Err())
}

func size(bytes int64) string { return humanize.IBytes(uint64(bytes)) }
