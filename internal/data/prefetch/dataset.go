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
	// datasetReads files must have been read in a tree before all of it is loaded.
	datasetReads = 16
	// subdirReads is how many of those count for each subdirectory, so that a busy one does not bring its neighbours in.
	subdirReads = 2
	// retryAfter is how long after a load has failed a read may start it again.
	retryAfter = 10 * time.Second
)

var errCacheFull = errors.New("the data set does not fit in the cache")

// count records the first read of a file in dir, and loads the highest tree that seems to be a data set.
func (w *Watcher) count(dir string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	dataset, found, counts := "", false, true
	for ; ; dir, _ = format.SplitDir(dir) {
		if w.loads[dir] != nil {
			return
		}
		reads := w.treeReads.at(dir, 0)
		if counts {
			*reads++
			counts = *reads <= subdirReads
		}
		if *reads >= datasetReads {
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
