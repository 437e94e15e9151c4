package service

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
func (s *Service) usableCache() error {
	if s.Disk == nil {
		return errNoCache
	}
	return s.Disk.Err()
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
	return w.Disk.AddPins(pins, diskcache.Share{Owns: owns, Bytes: w.Config.FileCache.MaxPinned})
}

// removeAddedPins undoes pin, after the bucket has refused the load.
func (w *warming) removeAddedPins() error {
	_, err := w.Disk.RemovePins(func(pin string) bool {
		_, added := w.pins[pin]
		return added
	})
	return err
}

// inBucket turns a path in the mount into BUCKET/NAME, and leaves "" as it is.
func (s *Service) inBucket(path string) string {
	if path == "" {
		return ""
	}
	name := s.Bucket
	if name == "" {
		name, path, _ = strings.Cut(path, "/")
	}
	return name + "/" + s.Root + path
}

// KeepPins implements control.Service.
func (s *Service) KeepPins(_ context.Context, r control.OwnersRequest) error {
	if s.Disk == nil || s.Disk.Stats().Pinned.Files == 0 {
		return nil
	}
	_, err := s.Disk.RemovePins(func(pin string) bool {
		owner := content.ParsePinName(pin).Owner
		return owner != "" && !slices.Contains(r.Owners, owner)
	})
	return err
}

// pinsUnder returns a test for the names of the pins under some paths. It asks nothing about those, which may be gone from the bucket.
func (s *Service) pinsUnder(ctx context.Context, paths []string) (func(pin string) bool, error) {
	var tests []func(content.PinName) bool
	for _, path := range paths {
		volumes, inside, err := s.Namespace.Resolve(ctx, path)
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
func (s *Service) Unpin(ctx context.Context, r control.PathsRequest, report func(control.Progress)) error {
	err := s.usableCache()
	if err != nil {
		return err
	}
	matches, err := s.pinsUnder(ctx, r.Paths)
	if err != nil {
		return err
	}
	removed, err := s.Disk.RemovePins(matches)
	report(control.Progress{Files: removed.Files, Bytes: removed.Bytes})
	return err
}

// Pins implements control.Service.
func (s *Service) Pins(ctx context.Context, r control.PathsRequest, report func(control.Pin)) error {
	if s.Disk == nil && len(r.Paths) == 0 {
		return nil
	}
	err := s.usableCache()
	matches := func(string) bool { return true }
	if err == nil && len(r.Paths) > 0 {
		matches, err = s.pinsUnder(ctx, r.Paths)
	}
	if err != nil {
		return err
	}
	pins, err := s.Disk.ListPins(matches)
	for _, pin := range pins {
		name := content.ParsePinName(pin.Name)
		listed := control.Pin{Object: bucket.PathURL(name.Object), Owner: name.Owner, Bytes: pin.Size, CacheDir: s.Config.FileCache.Dir}
		if name.Via != "" {
			listed.Via = bucket.PathURL(name.Via)
		}
		report(listed)
	}
	return err
}

// Evict implements control.Service.
func (s *Service) Evict(ctx context.Context, r control.PathsRequest, report func(control.Progress)) error {
	err := s.usableCache()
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
	known := s.newWalk(namespace.WalkOptions{Freshness: namespace.Known, Visit: eachOnce(evict)})
	for _, path := range r.Paths {
		_ = known.Path(ctx, path) // the next walk reports what is wrong with a path
	}
	evicted.PinnedFiles = 0
	anyKnown := evicted.Files > 0
	listed := s.newWalk(namespace.WalkOptions{Visit: eachOnce(evict)})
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
