package mount

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
)

var errNoCache = errors.New("this mount has no file cache; mount with --cache-dir")

// usableCache returns an error unless the pins can be changed.
func (m *Mount) usableCache() error {
	if m.disk == nil {
		return errNoCache
	}
	return m.disk.Err()
}

// pin comes before the load, so that nothing which it loads can be evicted. A listing shows no right to read, so it asks for that first.
func (w *warming) pin(ctx context.Context) error {
	var mu sync.Mutex
	pins := diskcache.Pins{}
	err := forEach(ctx, w.inOrder(), pathsAtOnce, func(ctx context.Context, listed *content.Object) error {
		o, err := listed.WithChecksum(ctx) // which decides how it is stored
		if err == nil {
			err = o.CheckDirectory(ctx)
		}
		mu.Lock()
		defer mu.Unlock()
		if err != nil {
			return bucket.Unless(err, bucket.ErrNotFound)
		}
		for _, via := range w.routes[objectName{o.Bucket, o.Name}] {
			o.AddTo(pins, w.asked.PinOwner, w.inBucket(via))
		}
		return nil
	})
	if err == nil {
		err = w.usableCache()
	}
	if err != nil {
		return err
	}
	w.pins = pins
	owns := func(pin string) bool { return content.ParsePinName(pin).Owner == w.asked.PinOwner }
	return w.disk.AddPins(pins, diskcache.Share{Owns: owns, Bytes: w.cfg.FileCache.MaxPinned})
}

// takePinsBack follows a load that the bucket has refused.
func (w *warming) takePinsBack() error {
	_, err := w.disk.RemovePins(func(pin string) bool {
		_, added := w.pins[pin]
		return added
	})
	return err
}

// inBucket turns a path in the mount into BUCKET/NAME, and leaves "" as it is.
func (m *Mount) inBucket(path string) string {
	if path == "" {
		return ""
	}
	name := m.bucket
	if name == "" {
		name, path, _ = strings.Cut(path, "/")
	}
	return name + "/" + m.root + path
}

// KeepPins implements control.Service.
func (m *Mount) KeepPins(_ context.Context, r control.OwnersRequest, _ func(control.Progress)) error {
	if m.disk == nil || m.disk.Stats().Pinned.Files == 0 {
		return nil
	}
	_, err := m.disk.RemovePins(func(pin string) bool {
		owner := content.ParsePinName(pin).Owner
		return owner != "" && !slices.Contains(r.Owners, owner)
	})
	return err
}

// pinsUnder returns a test for the names of the pins under some paths. It asks nothing about those, which may be gone from the bucket.
func (m *Mount) pinsUnder(ctx context.Context, paths []string) (func(pin string) bool, error) {
	var tests []func(content.PinName) bool
	for _, path := range paths {
		volumes, inside, err := m.ns.Resolve(ctx, path)
		if err != nil {
			return nil, err
		}
		for _, v := range volumes {
			tests = append(tests, v.Content.PinsUnder(v.Root+inside))
		}
	}
	return func(pin string) bool {
		name := content.ParsePinName(pin)
		return slices.ContainsFunc(tests, func(matches func(content.PinName) bool) bool { return matches(name) })
	}, nil
}

// Unpin implements control.Service.
func (m *Mount) Unpin(ctx context.Context, r control.PathsRequest, report func(control.Progress)) error {
	err := m.usableCache()
	if err != nil {
		return err
	}
	matches, err := m.pinsUnder(ctx, r.Paths)
	if err != nil {
		return err
	}
	removed, err := m.disk.RemovePins(matches)
	report(control.Progress{Files: removed.Files, Bytes: removed.Bytes})
	return err
}

// Pins implements control.Service.
func (m *Mount) Pins(ctx context.Context, r control.PathsRequest, report func(control.Pin)) error {
	if m.disk == nil && len(r.Paths) == 0 {
		return nil
	}
	err := m.usableCache()
	matches := func(string) bool { return true }
	if err == nil && len(r.Paths) > 0 {
		matches, err = m.pinsUnder(ctx, r.Paths)
	}
	if err != nil {
		return err
	}
	pins, err := m.disk.ListPins(matches)
	for _, pin := range pins {
		name := content.ParsePinName(pin.Name)
		listed := control.Pin{Object: "gs://" + name.Object, Owner: name.Owner, Bytes: pin.Size, CacheDir: m.cfg.FileCache.Dir}
		if name.Via != "" {
			listed.Via = "gs://" + name.Via
		}
		report(listed)
	}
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
	// What the mount still knows comes first, since the bucket may no longer have those versions.
	known := m.newWalk(namespace.WalkOptions{Freshness: namespace.Known, Visit: eachOnce(evict)})
	for _, path := range r.Paths {
		_ = known.Path(ctx, path) // the next walk reports what is wrong with a path
	}
	evicted.PinnedFiles = 0
	anyKnown := evicted.Files > 0
	listed := m.newWalk(namespace.WalkOptions{Visit: eachOnce(evict)})
	err = forEach(ctx, r.Paths, pathsAtOnce, func(ctx context.Context, path string) error {
		err := listed.Path(ctx, path)
		if errors.Is(err, bucket.ErrNotFound) && !anyKnown {
			return fmt.Errorf("%q does not exist in the mount; to remove what is cached of objects that it no longer knows, use cistern cache clear", path)
		}
		return bucket.Unless(err, bucket.ErrNotFound)
	})
	report(evicted)
	return err
}
