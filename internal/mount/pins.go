package mount

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/content"
	"github.com/cistern-fs/cistern/internal/control"
	"github.com/cistern-fs/cistern/internal/diskcache"
	"github.com/cistern-fs/cistern/internal/index"
)

var errNoCache = errors.New("this mount has no file cache; mount with --cache-dir")

// usableCache returns an error unless the pins can be changed.
func (m *Mount) usableCache() error {
	if m.disk == nil {
		return errNoCache
	}
	return m.disk.Trouble()
}

// pin comes before the load, so that nothing which it loads can be evicted.
func (w *warming) pin(ctx context.Context) error {
	var mu sync.Mutex
	pins := diskcache.Pins{}
	err := forEach(ctx, w.inOrder(), pathsAtOnce, func(ctx context.Context, listed *content.Object) error {
		o, err := listed.WithChecksum(ctx) // which decides how it is stored
		mu.Lock()
		defer mu.Unlock()
		if err == nil {
			o.AddTo(pins, w.asked.PinOwner)
		}
		return bucket.Unless(err, bucket.ErrNotFound)
	})
	if err == nil {
		err = w.usableCache()
	}
	if err != nil {
		return err
	}
	return w.disk.AddPins(pins)
}

// KeepPins implements control.Service.
func (m *Mount) KeepPins(_ context.Context, r control.OwnersRequest, _ func(control.Progress)) error {
	if m.disk == nil || m.disk.Stats().Pinned.Files == 0 {
		return nil
	}
	_, err := m.disk.RemovePins(func(pin string) bool {
		owner, _ := content.SplitPin(pin)
		return owner != "" && !slices.Contains(r.Owners, owner)
	})
	return err
}

// Unpin implements control.Service. It asks nothing about the paths, which may be gone from the bucket.
func (m *Mount) Unpin(ctx context.Context, r control.PathsRequest, report func(control.Progress)) error {
	err := m.usableCache()
	if err != nil {
		return err
	}
	var tests []func(string) bool
	for _, path := range r.Paths {
		volumes, inside, err := m.ns.Resolve(ctx, path)
		if err != nil {
			return err
		}
		for _, v := range volumes {
			tests = append(tests, v.Source.PinsUnder(v.Root+inside))
		}
	}
	removed, err := m.disk.RemovePins(func(pin string) bool {
		return slices.ContainsFunc(tests, func(matches func(string) bool) bool { return matches(pin) })
	})
	report(control.Progress{Files: removed.Files, Bytes: removed.Bytes})
	return err
}

// Evict implements control.Service.
func (m *Mount) Evict(ctx context.Context, r control.PathsRequest, report func(control.Progress)) error {
	err := m.usableCache()
	if err != nil {
		return err
	}
	var mu sync.Mutex
	var evicted control.Progress
	evict := func(o *content.Object) error {
		cached, pinned := o.Cached(), o.IsPinned()
		if cached > 0 && !pinned {
			o.Evict()
		}
		mu.Lock()
		defer mu.Unlock()
		switch {
		case pinned:
			evicted.PinnedFiles++
		case cached > 0:
			evicted.Files, evicted.Bytes = evicted.Files+1, evicted.Bytes+cached
		}
		return nil
	}
	err = forEach(ctx, r.Paths, pathsAtOnce, func(ctx context.Context, path string) error {
		scopes, err := m.ns.Locate(ctx, path, false)
		if errors.Is(err, bucket.ErrNotFound) {
			return fmt.Errorf("%q does not exist in the mount", path)
		}
		for i := 0; i < len(scopes) && err == nil; i++ {
			err = scopes[i].Each(ctx, index.Speculative, evict)
		}
		return err
	})
	report(evicted)
	return err
}
