package index

import (
	"context"
	"errors"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/format"
)

// probeObjects is how many objects a probe for a directory asks for. Their names show the
// directories below it too, so a deep path does not cost a probe for each level.
const probeObjects = 32

// Found is the answer to a lookup.
type Found struct {
	Entry
	// Contradicts is true if an earlier listing of the directory has turned out to be out of date.
	Contradicts bool
}

// flight is a lookup that others may share.
type flight struct {
	started Stamp
	watch   *watch
	done    chan struct{}
	found   Found
	err     error
}

// Peek returns what is known of a name, fresh or not, without a request.
func (t *Tree) Peek(dir, name string) (e Entry, known bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e, whole := t.peek(dir, name)
	return e, whole
}

// peek requires Cache.mu. An entry that is not whole still has the right kind.
func (t *Tree) peek(dir, name string) (e Entry, whole bool) {
	d := t.dirs[dir]
	if d == nil {
		return Entry{Name: name}, false
	}
	e, whole, found := d.get(name)
	if !found || e.Kind == Absent && e.Fetched < d.listed {
		return Entry{Name: name, Fetched: d.listed}, d.listed != 0
	}
	return e, whole
}

// Lookup returns what a name stands for, asking the bucket unless the answer is fresh.
func (t *Tree) Lookup(ctx context.Context, dir, name string) (Found, error) {
	if format.CheckName(format.ObjectName(dir, name), false) != nil || !format.Mappable(strings.TrimSuffix(name, format.ShadowSuffix)) {
		return Found{Entry: Entry{Name: name, Fetched: t.Stamp()}}, nil
	}
	for mayList := true; ; mayList = false {
		t.mu.Lock()
		known, whole := t.peek(dir, name)
		if whole && t.Fresh(&known) > 0 {
			t.mu.Unlock()
			t.hits.Add(1)
			return Found{Entry: known}, nil
		}
		if mayList && known.Kind == Absent && t.isFilling(dir) {
			t.mu.Unlock()
			t.listInPlaceOfLookups(ctx, dir)
			continue
		}
		f, leader := t.join(dir, name)
		t.mu.Unlock()
		if leader {
			t.misses.Add(1)
			t.fly(ctx, f, dir, name, known.Kind)
		}
		select {
		case <-f.done:
		case <-ctx.Done():
			return Found{}, ctx.Err()
		}
		if again := f.err == nil && f.watch.void() || !leader && errors.Is(f.err, context.Canceled); !again {
			return f.found, f.err
		}
	}
}

// join requires Cache.mu.
func (t *Tree) join(dir, name string) (f *flight, leader bool) {
	if f := t.flights[dir+name]; f != nil && t.Left(f.started, min(t.opts.TTL, t.opts.NegativeTTL)) > 0 {
		return f, false
	}
	f = &flight{started: t.Stamp(), watch: t.watch(dir), done: make(chan struct{})}
	t.flights[dir+name] = f
	return f, true
}

func (t *Tree) fly(ctx context.Context, f *flight, dir, name string, hint Kind) {
	defer close(f.done)
	t.mu.Lock()
	changes := t.changes
	t.mu.Unlock()

	s, below, err := t.fetch(ctx, dir, name, hint)

	t.mu.Lock()
	defer t.mu.Unlock()
	defer t.trim()
	t.unwatch(dir, f.watch)
	if t.flights[dir+name] == f {
		delete(t.flights, dir+name)
	}
	if f.err = err; err != nil || f.watch.void() {
		return
	}
	if own, changed := f.watch.changed[name]; changed {
		f.found.Entry = own
		return
	}
	f.found.Entry = Entry{Name: name, Fetched: f.started, Stat: s}
	d := t.dir(dir)
	if s.Kind == Absent {
		d.shedAbsent(name)
	}
	if was := d.put(f.found.Entry); was != s.Kind {
		f.found.Contradicts, d.listed = d.listed != 0, 0
		t.walk.discard(dir)
	}
	if s.Kind == File {
		t.noteFound(d, f.started)
	}
	if t.changes == changes {
		t.learnDirs(dir+name+"/", below, f.started)
	}
}

// fetch asks first about the kind that the name had, and about both at once if it had none.
func (t *Tree) fetch(ctx context.Context, dir, name string, hint Kind) (s Stat, below []bucket.Object, err error) {
	object := format.ObjectName(dir, name)
	shadowed := len(object) < len(dir)+len(name)
	if hint == File || hint == Symlink || shadowed {
		if s, err = t.statFile(ctx, object); err != nil || !shadowed && s.Kind != Absent {
			return s, nil, err
		}
		asDir, below, err := t.probe(ctx, object+"/")
		if !shadowed {
			return asDir, below, err
		}
		if asDir.Kind == Absent {
			s = Stat{}
		}
		return s, nil, err
	}
	type answer struct {
		Stat
		err error
	}
	asFile := make(chan answer, 1)
	askFile := func() {
		s, err := t.statFile(ctx, object)
		asFile <- answer{s, err}
	}
	if hint != Dir {
		go askFile()
	}
	s, below, err = t.probe(ctx, object+"/")
	if hint == Dir && s.Kind == Dir || err != nil && hint == Dir {
		return s, below, err
	}
	if hint == Dir {
		askFile()
	}
	file := <-asFile
	if s.Kind == Dir || err != nil && (file.Kind == Absent || !errors.Is(err, bucket.ErrPermission)) {
		return s, below, err
	}
	return file.Stat, nil, file.err
}

func (t *Tree) statFile(ctx context.Context, object string) (Stat, error) {
	o, err := t.bucket.Stat(ctx, object)
	if err != nil {
		return Stat{}, unlessNotFound(err)
	}
	return t.StatOf(o), nil
}

// probe returns the Stat of a directory, and the first objects under it if it had to list them.
func (t *Tree) probe(ctx context.Context, dir string) (Stat, []bucket.Object, error) {
	switch {
	case format.CheckName(dir, t.hierarchical) != nil:
		return Stat{}, nil, nil
	case t.hierarchical:
		if err := t.bucket.StatFolder(ctx, dir); err != nil {
			return Stat{}, nil, unlessNotFound(err)
		}
		return t.DirStat(nil), nil, nil
	case !t.opts.ImplicitDirs:
		placeholder, err := t.bucket.Stat(ctx, dir)
		if err != nil {
			return Stat{}, nil, unlessNotFound(err)
		}
		return t.DirStat(placeholder), nil, nil
	}
	for q := (bucket.Query{Prefix: dir, Limit: probeObjects}); ; {
		page, err := t.bucket.List(ctx, q)
		switch {
		case err != nil:
			return Stat{}, nil, err
		case len(page.Objects) > 0 && page.Objects[0].Name == dir:
			return t.DirStat(&page.Objects[0]), page.Objects, nil
		case len(page.Objects) > 0:
			return t.DirStat(nil), page.Objects, nil
		case page.NextToken == "":
			return Stat{}, nil, nil
		}
		q.PageToken = page.NextToken
	}
}

// learnDirs records the directories that the names of objects under top pass through. It requires Cache.mu.
func (t *Tree) learnDirs(top string, objects []bucket.Object, at Stamp) {
	previous := ""
	for i := range objects {
		o := &objects[i]
		for end := len(top); ; {
			name, _, nested := strings.Cut(o.Name[end:], "/")
			if !nested || !format.Mappable(name) {
				break
			}
			parent := o.Name[:end]
			if end += len(name) + 1; strings.HasPrefix(previous, o.Name[:end]) {
				continue
			}
			s := t.DirStat(nil)
			if end == len(o.Name) {
				s = t.DirStat(o)
			}
			if d := t.dir(parent); d.listed == 0 {
				d.put(Entry{Name: strings.Clone(name), Fetched: at, Stat: s})
			}
		}
		previous = o.Name
	}
}

func unlessNotFound(err error) error {
	if errors.Is(err, bucket.ErrNotFound) {
		return nil
	}
	return err
}
