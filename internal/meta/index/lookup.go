package index

import (
	"context"
	"errors"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// Found is the answer to a lookup.
type Found struct {
	Entry
	// Asked is true if the answer is to a request that this very call sent.
	Asked bool
	// Contradicts is true if an earlier listing of the directory has turned out to be out of date.
	Contradicts bool
	// Newest is the latest mtime among the few objects that have shown a directory to exist, or 0.
	Newest int64
}

// lookup is a question to the bucket, whose answer others may share.
type lookup struct {
	dir, name string
	hint      Kind // The name had this kind when it was last seen.
	started   Stamp
	changes   int64 // This was Tree.changes at the start.
	watch     *watch
	done      chan struct{}
	found     Found
	err       error
}

// Peek returns what is known of a name, fresh or not, without a request.
func (t *Tree) Peek(dir, name string) (e Entry, known bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.peek(dir, name)
}

// peek requires Cache.mu, at least for reading. An entry that is not complete still has the right kind, if one is known.
func (t *Tree) peek(dir, name string) (e Entry, complete bool) {
	d := t.dirs[dir]
	if d == nil {
		return Entry{Name: name}, false
	}
	return d.get(name)
}

// Lookup returns what a name stands for, asking the bucket unless the answer is fresh.
func (t *Tree) Lookup(ctx context.Context, dir, name string) (Found, error) {
	return t.lookUp(ctx, dir, name, 0)
}

// Refresh is Lookup with an answer that the bucket gives after the call began.
func (t *Tree) Refresh(ctx context.Context, dir, name string) (Found, error) {
	return t.lookUp(ctx, dir, name, t.Stamp())
}

func (t *Tree) lookUp(ctx context.Context, dir, name string, after Stamp) (Found, error) {
	if format.CheckName(format.ObjectName(dir, name), false) != nil || !format.Mappable(strings.TrimSuffix(name, format.ShadowSuffix)) {
		return Found{Entry: Entry{Name: name, Fetched: t.Stamp()}}, nil
	}
	isHit := func(e *Entry, complete bool) bool { return complete && e.Fetched > after && t.Fresh(e) > 0 }
	if known, complete := t.Peek(dir, name); isHit(&known, complete) {
		t.hits.Add(1)
		return Found{Entry: known}, nil
	}
	if asked := t.Stamp(); after == 0 && t.knownAbsent(dir, name) {
		t.hits.Add(1)
		return Found{Entry: Entry{Name: name, Fetched: asked}}, nil
	}
	var began Stamp // It is stamped before the first wait.
	for {
		t.mu.Lock()
		known, complete := t.peek(dir, name)
		if isHit(&known, complete) {
			t.mu.Unlock()
			t.hits.Add(1)
			return Found{Entry: known}, nil
		}
		if began == 0 {
			began = t.Stamp()
		}
		l, own := t.joinOrStartLookup(dir, known, after)
		t.mu.Unlock()
		if own {
			t.misses.Add(1)
			t.ask(ctx, l)
		}
		select {
		case <-l.done:
		case <-ctx.Done():
			return Found{}, ctx.Err()
		}
		outdated := l.err == nil && l.watch.invalidated()
		abandoned := !own && errors.Is(l.err, context.Canceled)
		if l.started < began && l.err == nil && t.Fresh(&l.found.Entry) == 0 {
			// An absence may expire sooner than a file, so only the answer shows whether it can be shared.
			outdated, after = true, began
		}
		if !outdated && !abandoned {
			found := l.found
			found.Asked = own
			return found, l.err
		}
	}
}

// joinOrStartLookup returns the lookup of a name that is under way, or else a new one for the caller to
// make. It requires Cache.mu.
func (t *Tree) joinOrStartLookup(dir string, known Entry, after Stamp) (l *lookup, own bool) {
	l = t.lookups[dir+known.Name]
	if l != nil && l.started > after && t.Left(l.started, t.opts.TTL) > 0 {
		return l, false
	}
	l = &lookup{dir: dir, name: known.Name, hint: known.Kind, started: t.Stamp(), changes: t.changes, watch: t.watch(dir), done: make(chan struct{})}
	t.lookups[dir+known.Name] = l
	return l, true
}

func (t *Tree) ask(ctx context.Context, l *lookup) {
	defer close(l.done)
	a := t.fetch(ctx, l.dir, l.name, l.hint)

	t.mu.Lock()
	defer t.mu.Unlock()
	defer t.trim()
	t.unwatch(l.dir, l.watch)
	if t.lookups[l.dir+l.name] == l {
		delete(t.lookups, l.dir+l.name)
	}
	l.err = a.err
	if l.err != nil || l.watch.invalidated() {
		return
	}
	if own, changed := l.watch.changed[l.name]; changed {
		l.found.Entry = own
		return
	}
	l.found.Entry = Entry{Name: l.name, Fetched: l.started, Stat: a.Stat}
	d := t.dir(l.dir)
	if a.Kind == Absent {
		d.dropExpiredAbsences(l.name)
	}
	was := d.put(l.found.Entry)
	if was != a.Kind {
		l.found.Contradicts = d.listed != 0
		d.listed = 0
		t.walk.discard(l.dir)
		delete(t.latest, l.dir)
	}
	if a.Kind == File || a.Kind == Absent && t.opts.SoleWriter {
		t.noteFileLookup(d, l.started)
	}
	if a.below == nil {
		return
	}
	for i := range a.below.Objects {
		l.found.Newest = max(l.found.Newest, format.Mtime(&a.below.Objects[i]))
	}
	if t.changes == l.changes {
		t.recordProbe(l.dir+l.name+"/", a.below, l.started)
	}
}
