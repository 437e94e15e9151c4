package index

import (
	"iter"
	"slices"
	"sort"
	"strings"
	"sync/atomic"
)

const (
	chunkEntries = 64
	recordBytes  = 24
	attrsBytes   = 40
	// chunkOverhead covers the chunk and, since most directories have just one, its directory.
	chunkOverhead = 320
)

// These are the parts of record.packed.
const (
	kindMask   = 0b00011
	hasAttrs   = 0b00100
	hasMtime   = 0b01000 // The attributes include a time, even if they have been evicted.
	unmeasured = 0b10000
	stampShift = 5
)

// record is the type cache's part of an entry.
type record struct {
	name   string
	packed int64
}

func (r record) kind() Kind     { return Kind(r.packed & kindMask) }
func (r record) fetched() Stamp { return Stamp(r.packed >> stampShift) }

type chunk struct {
	dir     *dir
	records []record
	attrs   []Attrs // It is nil, or has one element for each record.
	heap    int64   // The records and attrs point to this many bytes.

	tier         *tier
	charged      int64
	newer, older *chunk
	// read is set when an entry is read, which needs only a read lock. The chunk moves in its tier later, in place of an eviction.
	read atomic.Bool
}

func (ch *chunk) bytes() int64 {
	return chunkOverhead + int64(len(ch.dir.path)+cap(ch.records)*recordBytes+cap(ch.attrs)*attrsBytes) + ch.heap
}

func nameBytes(name string) int64 { return int64(len(name)+7) &^ 7 }

// heapOf returns the bytes that record i and its attributes point to.
func (ch *chunk) heapOf(i int) int64 {
	bytes := nameBytes(ch.records[i].name)
	if ch.attrs != nil {
		bytes += ch.attrs[i].Extra.bytes()
	}
	return bytes
}

// dir is what is known of one directory. Everything here requires Cache.mu, and a change is
// followed by Cache.trim.
type dir struct {
	tree   *Tree
	path   string
	chunks []*chunk // There is at least one. A chunk is empty only if it is the only one.
	// listed is the start of the last whole listing that a user asked for. It is zero once any name
	// has been evicted or found to differ.
	listed Stamp
	// seenWhole means that some listing has shown all its names, and none has been evicted. It serves only for guesses.
	seenWhole bool
	// whole is when all its names were last known. It is zero once any has been evicted or forgotten.
	whole     Stamp
	hasHidden bool // That listing left objects out.
	ownNames  int  // This mount has put so many names in it.
	// prefetched is when lookups last caused a listing.
	prefetched Stamp
	// short means that a user has listed it, and that it had at most shortListing names.
	short bool
}

func (t *Tree) dir(path string) *dir {
	d := t.dirs[path]
	if d == nil {
		d = &dir{tree: t, path: strings.Clone(path)}
		d.chunks = []*chunk{{dir: d}}
		t.dirs[d.path] = d
		t.use(d.chunks[0])
	}
	return d
}

// locate returns where name is or would go.
func (d *dir) locate(name string) (c, i int, found bool) {
	c = sort.Search(len(d.chunks)-1, func(n int) bool { return d.chunks[n+1].records[0].name > name })
	i, found = slices.BinarySearchFunc(d.chunks[c].records, name, func(r record, name string) int { return strings.Compare(r.name, name) })
	return c, i, found
}

// entry returns record i, and reports whether it is complete. A file's entry is incomplete without its attributes.
func (ch *chunk) entry(i int) (e Entry, complete bool) {
	r := ch.records[i]
	e = Entry{Name: r.name, Fetched: r.fetched(), Stat: Stat{Kind: r.kind(), Unmeasured: r.packed&unmeasured != 0}}
	if r.packed&hasAttrs != 0 {
		e.Attrs = ch.attrs[i]
		return e, true
	}
	opts := &ch.dir.tree.opts
	return e, e.Kind == Absent || e.Kind == Dir && r.packed&hasMtime == 0 && !opts.Owners && !opts.Xattrs
}

// get returns the entry of name. For an unknown name, complete is false. A read lock is enough for it.
func (d *dir) get(name string) (e Entry, complete bool) {
	c, i, found := d.locate(name)
	if !found {
		return Entry{Name: name}, false
	}
	ch := d.chunks[c]
	if !ch.read.Load() { // A store at each read would make the cores fight over the cache line.
		ch.read.Store(true)
	}
	return ch.entry(i)
}

// put stores e unless something newer is there, and returns the kind that was there.
func (d *dir) put(e Entry) (was Kind) {
	c, i, found := d.locate(e.Name)
	ch := d.chunks[c]
	switch {
	case found && ch.records[i].fetched() > e.Fetched:
		return e.Kind
	case found:
		was = ch.records[i].kind()
	case e.Kind == Absent && d.tree.opts.NegativeTTL == 0:
		return Absent
	default:
		ch, i = d.insert(c, i, e.Name)
	}
	ch.records[i].packed = int64(e.Fetched)<<stampShift | int64(e.Kind)
	if e.Mtime != 0 {
		ch.records[i].packed |= hasMtime
	}
	if e.Unmeasured {
		ch.records[i].packed |= unmeasured
	}
	if ch.attrs == nil && d.tree.opts.StatBytes > 0 {
		ch.attrs = make([]Attrs, len(ch.records), cap(ch.records))
	}
	if ch.attrs != nil {
		e.Version = e.Merge(ch.attrs[i].Version)
		ch.heap += e.Extra.bytes() - ch.attrs[i].Extra.bytes()
		ch.attrs[i] = e.Attrs
		ch.records[i].packed |= hasAttrs
	}
	d.tree.use(ch)
	return was
}

// insert makes room for name at position i of chunk c, and returns where that ends up.
func (d *dir) insert(c, i int, name string) (*chunk, int) {
	ch := d.chunks[c]
	if len(ch.records) == chunkEntries {
		// A listing appends, and so leaves every chunk full.
		cut := chunkEntries / 2
		if i == chunkEntries {
			cut = i
		}
		next := ch.split(cut)
		d.chunks = slices.Insert(d.chunks, c+1, next)
		d.tree.use(ch)
		if i >= cut {
			ch, i = next, i-cut
		} else {
			d.tree.use(next)
		}
	}
	ch.records = slices.Insert(growByOne(ch.records), i, record{name: name})
	if ch.attrs != nil {
		ch.attrs = slices.Insert(growByOne(ch.attrs), i, Attrs{})
	}
	ch.heap += nameBytes(name)
	return ch, i
}

// growByOne returns s with room for one more element. It wastes less capacity than append would.
func growByOne[T record | Attrs](s []T) []T {
	if len(s) < cap(s) {
		return s
	}
	return append(make([]T, 0, min(max(2*len(s), 2), len(s)+16, chunkEntries)), s...)
}

func (ch *chunk) split(cut int) *chunk {
	next := &chunk{dir: ch.dir}
	if cut == len(ch.records) {
		return next
	}
	next.records, ch.records = slices.Clone(ch.records[cut:]), slices.Clone(ch.records[:cut])
	if ch.attrs != nil {
		next.attrs, ch.attrs = slices.Clone(ch.attrs[cut:]), slices.Clone(ch.attrs[:cut])
	}
	for i := range next.records {
		next.heap += next.heapOf(i)
	}
	ch.heap -= next.heap
	return next
}

// removeIf removes records from ch, which may then be dropped.
func (d *dir) removeIf(ch *chunk, unwanted func(record) bool) {
	kept := 0
	for i, r := range ch.records {
		if unwanted(r) {
			ch.heap -= ch.heapOf(i)
			continue
		}
		ch.records[kept] = r
		if ch.attrs != nil {
			ch.attrs[kept] = ch.attrs[i]
		}
		kept++
	}
	if kept == len(ch.records) {
		return
	}
	ch.records = slices.Delete(ch.records, kept, len(ch.records))
	if ch.attrs != nil {
		ch.attrs = slices.Delete(ch.attrs, kept, len(ch.attrs))
	}
	if kept == 0 && len(d.chunks) > 1 {
		d.detach(ch)
	} else {
		d.tree.use(ch)
	}
}

// dropExpiredAbsences clears the negative entries near name that have expired. They would otherwise
// pile up in a cache without a limit.
func (d *dir) dropExpiredAbsences(name string) {
	c, _, _ := d.locate(name)
	if ch := d.chunks[c]; len(ch.records) == chunkEntries {
		d.removeIf(ch, func(r record) bool {
			return r.kind() == Absent && d.tree.Left(r.fetched(), d.tree.opts.NegativeTTL) == 0
		})
	}
}

func (d *dir) detach(ch *chunk) {
	ch.unlink()
	i := slices.Index(d.chunks, ch)
	d.chunks = slices.Delete(d.chunks, i, i+1)
}

func (d *dir) evict(ch *chunk) {
	d.listed, d.whole, d.seenWhole = 0, 0, false
	d.tree.noteEviction(d.path)
	d.detach(ch)
	if len(d.chunks) == 0 {
		delete(d.tree.dirs, d.path)
	}
}

func (d *dir) evictAll() {
	for _, ch := range d.chunks {
		ch.unlink()
	}
	d.tree.noteEviction(d.path)
	delete(d.tree.dirs, d.path)
}

// from yields the entries from name on, with whether each is complete. It skips absent names.
func (d *dir) from(name string) iter.Seq2[Entry, bool] {
	return func(yield func(Entry, bool) bool) {
		c, i, _ := d.locate(name)
		for ; c < len(d.chunks); c, i = c+1, 0 {
			for ch := d.chunks[c]; i < len(ch.records); i++ {
				e, complete := ch.entry(i)
				if e.Kind == Absent {
					continue
				}
				more := yield(e, complete)
				if !more {
					return
				}
			}
		}
	}
}
