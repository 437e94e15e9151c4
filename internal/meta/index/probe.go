package index

import (
	"context"
	"errors"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

const (
	// probeObjects is how many objects a probe for a directory asks for. Their names show the
	// directories below it too, so a deep path does not cost a probe for each level.
	probeObjects = 32
	// shortListing is how many names a listing may have and take little longer than a probe.
	shortListing = 1000
)

// answer is what the bucket says of a name.
type answer struct {
	Stat
	below *bucket.Page // These are the first objects under a directory, if they had to be listed.
	err   error
}

// fetch asks the bucket whether name is a file or a directory. It tries the kind in hint first, or
// both at once if there is no hint.
func (t *Tree) fetch(ctx context.Context, dir, name string, hint Kind) answer {
	object := format.ObjectName(dir, name)
	switch {
	case strings.HasSuffix(name, format.ShadowSuffix):
		return t.fetchShadowed(ctx, object)
	case hint == File || hint == Symlink:
		file := t.stat(ctx, object, t.StatOf)
		if file.err != nil || file.Kind != Absent {
			return file
		}
		return t.probe(ctx, object+"/")
	case hint == Dir:
		directory := t.probeByListing(ctx, object+"/")
		if directory.err != nil || directory.Kind == Dir {
			return directory
		}
		return t.stat(ctx, object, t.StatOf)
	}
	asFile := make(chan answer, 1)
	go func() { asFile <- t.stat(ctx, object, t.StatOf) }()
	directory := t.probe(ctx, object+"/")
	file := <-asFile
	mayOnlyGet := file.Kind != Absent && errors.Is(directory.err, bucket.ErrPermission)
	if directory.Kind == Dir || directory.err != nil && !mayOnlyGet {
		return directory
	}
	return file
}

// fetchShadowed finds a file only while a directory has its name.
func (t *Tree) fetchShadowed(ctx context.Context, object string) answer {
	file := t.stat(ctx, object, t.StatOf)
	if file.err != nil {
		return file
	}
	directory := t.probe(ctx, object+"/")
	if directory.Kind == Absent {
		return answer{err: directory.err}
	}
	return file
}

// stat asks for one object, and converts it with statOf.
func (t *Tree) stat(ctx context.Context, object string, statOf func(*bucket.Object) Stat) answer {
	o, err := t.bucket.Stat(ctx, object)
	if err != nil {
		return answer{err: bucket.Unless(err, bucket.ErrNotFound)}
	}
	return answer{Stat: statOf(o)}
}

// probeByListing lists a short directory that a user has listed before, in place of a probe. That shows whether its names have
// changed, in which case its mtime must change too, for programs that cache their listings.
func (t *Tree) probeByListing(ctx context.Context, dir string) answer {
	t.mu.Lock()
	d := t.dirs[dir]
	if d == nil || !d.short || t.opts.TTL == 0 || t.listingIsCached(dir) {
		t.mu.Unlock()
		return t.probe(ctx, dir)
	}
	l := t.newListing(dir, Speculative)
	t.mu.Unlock()
	defer l.Close()
	entries, err := l.upTo(ctx, shortListing)
	if err != nil && !errors.Is(err, bucket.ErrPermission) {
		return answer{err: err}
	}
	t.mu.Lock()
	placeholder, size, unchanged := l.placeholder, len(l.entries), l.watch.unchanged()
	d.short = len(entries) == 0 && err == nil
	t.mu.Unlock()
	// A folder's own listing lacks its time.
	if unchanged && !t.Hierarchical && (placeholder != nil || size > 0 && t.opts.ImplicitDirs) {
		return answer{Stat: t.DirStat(placeholder)}
	}
	return t.probe(ctx, dir)
}

// probe finds out whether dir exists.
func (t *Tree) probe(ctx context.Context, dir string) answer {
	switch {
	case format.CheckName(dir, t.Hierarchical) != nil:
		return answer{}
	case t.Hierarchical:
		created, err := t.bucket.StatFolder(ctx, dir)
		if err != nil {
			return answer{err: bucket.Unless(err, bucket.ErrNotFound)}
		}
		return answer{Stat: folderStat(created)}
	case !t.opts.ImplicitDirs:
		return t.stat(ctx, dir, t.DirStat)
	}
	listed := t.listBelow(ctx, dir)
	if !errors.Is(listed.err, bucket.ErrPermission) {
		return listed
	}
	// A role that may only get objects still finds a placeholder. The lack of one proves nothing.
	placeholder := t.stat(ctx, dir, t.DirStat)
	if placeholder.Kind == Dir {
		return placeholder
	}
	return listed
}

func (t *Tree) listBelow(ctx context.Context, dir string) answer {
	q := bucket.Query{Prefix: dir, Limit: probeObjects}
	t.mu.Lock()
	if t.inBurst() {
		q.Limit = max(min(shortListing, t.opts.BurstEntries), probeObjects)
	}
	t.mu.Unlock()
	for {
		page, err := t.bucket.List(ctx, q)
		switch {
		case err != nil:
			return answer{err: err}
		case len(page.Objects) > 0 && page.Objects[0].Name == dir:
			return answer{Stat: t.DirStat(&page.Objects[0]), below: page}
		case len(page.Objects) > 0:
			return answer{Stat: t.DirStat(nil), below: page}
		case page.NextToken == "":
			return answer{}
		}
		q.PageToken = page.NextToken
	}
}

// The methods below require Cache.mu.

// recordProbe records the directories that a probe of top has shown and, during a burst, the files too.
func (t *Tree) recordProbe(top string, page *bucket.Page, at Stamp) {
	withFiles := t.inBurst()
	previous, last := "", page.Objects[len(page.Objects)-1].Name
	for i := range page.Objects {
		o := &page.Objects[i]
		dir, visible := t.recordDirs(top, o, previous, at)
		previous = o.Name
		// A directory of the file's name would take that name, and may be on the next page.
		certain := page.NextToken == "" || last > o.Name+"/"
		if name := o.Name[len(dir):]; withFiles && visible && certain && format.Mappable(name) {
			t.recordName(dir, name, t.listedStat(o), at)
		}
	}
	if d := t.dirs[top]; d != nil && withFiles && page.NextToken == "" {
		d.seenWhole, d.prefetched = true, at
	}
}

// recordDirs records the directories between top and o, except those above previous too, and returns the deepest.
func (t *Tree) recordDirs(top string, o *bucket.Object, previous string, at Stamp) (deepest string, visible bool) {
	for deepest = top; ; {
		name, _, nested := strings.Cut(o.Name[len(deepest):], "/")
		if !nested || !format.Mappable(name) {
			return deepest, !nested
		}
		parent := deepest
		deepest = o.Name[:len(parent)+len(name)+1]
		switch {
		case strings.HasPrefix(previous, deepest):
		case deepest == o.Name:
			t.recordName(parent, name, t.DirStat(o), at)
		default:
			t.recordName(parent, name, t.DirStat(nil), at)
		}
	}
}

// recordName adds a name to the index. It leaves a listed directory alone, since its listing may be replayed.
func (t *Tree) recordName(dir, name string, s Stat, at Stamp) {
	d := t.dir(dir)
	if d.listed == 0 {
		d.put(Entry{Name: strings.Clone(name), Fetched: at, Stat: s})
	}
}
