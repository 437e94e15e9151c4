package index

import (
	"context"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
)

const scanWorkers = 32

// Visit is given the entries of a directory, a part at a time and from several goroutines.
type Visit func(dir string, entries []Entry) error

// Scan lists everything under dir, in parallel.
func (t *Tree) Scan(ctx context.Context, dir string, purpose Purpose, visit Visit) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(scanWorkers)
	var scan func(dir string) error
	scan = func(dir string) error {
		subdirs, err := t.scanOne(ctx, dir, purpose, visit)
		for i := 0; i < len(subdirs) && err == nil; i++ {
			started := group.TryGo(func() error { return scan(subdirs[i]) })
			if !started {
				err = scan(subdirs[i])
			}
		}
		return err
	}
	group.Go(func() error { return scan(dir) })
	return group.Wait()
}

func (t *Tree) scanOne(ctx context.Context, dir string, purpose Purpose, visit Visit) (subdirs []string, err error) {
	t.mu.Lock()
	l := t.replay(dir)
	if l == nil {
		l = t.newListing(dir, purpose)
	}
	t.mu.Unlock()
	defer l.Close()
	for position := 0; ctx.Err() == nil; {
		entries, err := l.From(ctx, position)
		if err != nil || len(entries) == 0 {
			return subdirs, err
		}
		for _, e := range entries {
			if e.Kind == Dir {
				subdirs = append(subdirs, dir+e.Name+"/")
			}
		}
		err = visit(dir, entries)
		if err != nil {
			return nil, err
		}
		position += len(entries)
	}
	return nil, ctx.Err()
}

// Measured returns entries with the bucket's present answer for each whose size may lag.
func (t *Tree) Measured(ctx context.Context, dir string, entries []Entry) ([]Entry, error) {
	if !slices.ContainsFunc(entries, func(e Entry) bool { return e.Unmeasured }) {
		return entries, nil
	}
	measured := slices.Clone(entries)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(scanWorkers)
	for i, e := range entries {
		if e.Unmeasured {
			group.Go(func() error {
				found, err := t.Lookup(ctx, dir, e.Name)
				measured[i] = found.Entry
				return err
			})
		}
	}
	err := group.Wait()
	return slices.DeleteFunc(measured, func(e Entry) bool { return e.Kind == Absent }), err
}

// ScanKnown visits what the index holds under dir, fresh or not, without a request.
func (t *Tree) ScanKnown(dir string, visit Visit) error {
	var paths []string
	t.mu.Lock()
	for path := range t.dirs {
		if strings.HasPrefix(path, dir) {
			paths = append(paths, path)
		}
	}
	t.mu.Unlock()
	for _, path := range paths {
		err := visit(path, t.known(path))
		if err != nil {
			return err
		}
	}
	return nil
}

func (t *Tree) known(dir string) (entries []Entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if d := t.dirs[dir]; d != nil {
		for e, complete := range d.from("") {
			if complete {
				entries = append(entries, e)
			}
		}
	}
	return entries
}

// Files returns the files of dir, if all of them are known and they are at most limit.
func (t *Tree) Files(dir string, limit int) (files []Entry, all bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	d := t.dirs[dir]
	if d == nil || !d.seenWhole {
		return nil, false
	}
	for e, complete := range d.from("") {
		if !complete || len(files) == limit {
			return nil, false
		}
		if e.Kind == File {
			files = append(files, e)
		}
	}
	return files, true
}

// Following returns up to limit known files after name in dir, in order.
func (t *Tree) Following(dir, name string, limit int) (files []Entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	d := t.dirs[dir]
	if d == nil {
		return nil
	}
	skipped := 0
	for e, complete := range d.from(name + "\x00") {
		if e.Kind == File && complete {
			files = append(files, e)
		} else {
			skipped++
		}
		if len(files) == limit || skipped == chunkEntries {
			break
		}
	}
	return files
}

// ListStart lists the first limit names of dir, unless the index has all of it. A failure only leaves them unknown.
func (t *Tree) ListStart(ctx context.Context, dir string, limit int) {
	t.mu.Lock()
	if d := t.dirs[dir]; d != nil && d.seenWhole {
		t.mu.Unlock()
		return
	}
	l := t.newListing(dir, Speculative)
	t.mu.Unlock()
	defer l.Close()
	_, _ = l.upTo(ctx, limit)
}
