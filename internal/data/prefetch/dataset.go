package prefetch

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"time"

	"github.com/googleapis/gax-go/v2"
	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	// datasetReads files or subdirectories of a directory must have been read before all of its tree is loaded.
	datasetReads = 16
	// retryAfter is how long after a load has failed a read may start it again.
	retryAfter = 10 * time.Second
)

var errCacheFull = errors.New("the data set does not fit in the cache")

// count records the first read of a file in dir, and loads the highest tree that seems to be a data set.
// A subdirectory counts once, so that one busy directory does not bring its neighbours in.
func (w *Watcher) count(dir string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	dataset, found, isNew := "", false, true
	for ; ; dir, _ = format.SplitDir(dir) {
		if w.loads[dir] != nil {
			return
		}
		entries := w.entriesRead.at(dir, 0)
		if isNew {
			*entries++
			isNew = *entries == 1
		}
		if *entries >= datasetReads {
			dataset, found = dir, true
		}
		if len(dir) <= len(w.root.Dir) {
			break
		}
	}
	if found {
		w.load(dataset)
	}
}

// load requires w.mu.
func (w *Watcher) load(dir string) {
	for inner, cancel := range w.loads {
		if strings.HasPrefix(inner, dir) || len(w.loads) > maxDirs {
			cancel()
			delete(w.loads, inner)
		}
	}
	ctx, cancel := context.WithCancel(w.ctx)
	w.loads[dir] = cancel
	scope := w.root
	scope.Dir = dir
	go func() {
		defer cancel()
		// Demand reads meet the cause of a failure, and report it.
		err := w.loadTree(ctx, scope)
		if err == nil || errors.Is(err, errCacheFull) {
			return
		}
		_ = gax.Sleep(ctx, retryAfter)
		w.mu.Lock()
		defer w.mu.Unlock()
		if ctx.Err() == nil { // no larger tree has taken its place
			delete(w.loads, dir)
			w.awaitsBegin.Store(true)
		}
	}()
}

func (w *Watcher) loadTree(ctx context.Context, scope Scope) error {
	loads, running := errgroup.WithContext(ctx)
	loads.SetLimit(w.opts.Loads)
	var total atomic.Int64
	each := w.opts.Wanted
	if each == nil {
		each = func(ctx context.Context, visit func(*content.Object) error) error {
			return scope.Each(ctx, index.Speculative, visit)
		}
	}
	err := each(running, func(o *content.Object) error {
		if !o.Cacheable() {
			return nil
		}
		needed := total.Add(o.Footprint())
		if !w.opts.Fits(needed) {
			return errCacheFull
		}
		loads.Go(func() error {
			err := o.Load(running, func(int64) {})
			switch {
			case errors.Is(err, bucket.ErrNotFound), errors.Is(err, content.ErrBusy):
				return nil
			case errors.Is(err, content.ErrNoRoom):
				return errCacheFull
			default:
				return err
			}
		})
		return running.Err()
	})
	return cmp.Or(loads.Wait(), err)
}
