package opendir

import (
	"context"
	"maps"
	"slices"

	"github.com/cistern-fs/cistern/internal/fs/journal"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// Cursor says where the reader of an open directory is. It lets the mount's next server go on in a new listing, whose positions
// may differ. A Cursor with only a Handle deletes the earlier one.
type Cursor struct {
	Handle Handle
	// Own are the names that the pass began with. Whole is every position of a listing that the kernel may serve by itself.
	// A Cursor with either replaces the earlier one.
	Own, Whole []string
	// Names are those around the position that will be read next, and are added to the earlier Cursor. Names[0] comes
	// just before the position First, and is empty if unknown. The kernel may go on after any of them.
	First int
	Names []string
}

// Code makes a Cursor a brief record of the kind journal.MovedCursor.
func (c *Cursor) Code(codec *journal.Codec) {
	journal.Int(codec, &c.Handle)
	journal.Slice(codec, &c.Own, journal.String)
	journal.Slice(codec, &c.Whole, journal.String)
	journal.Int(codec, &c.First)
	journal.Slice(codec, &c.Names, journal.String)
}

// recordStart records the cursor of a reader that starts from the beginning.
func (d *Dir) recordStart(c Cursor) {
	t := d.table
	if t.journal == nil {
		return
	}
	c.Handle = d.handle
	s := t.lockHandle(d.handle)
	defer s.Unlock()
	if _, recorded := s.State.cursors[d.handle]; recorded || len(c.Own)+len(c.Whole) > 0 {
		t.recordCursor(&s.State, c)
	}
}

// recordedCursor returns the reader's cursor, as the journal has it.
func (d *Dir) recordedCursor() (c Cursor, recorded bool) {
	s := d.table.lockHandle(d.handle)
	defer s.Unlock()
	c, recorded = s.State.cursors[d.handle]
	return c, recorded
}

// cursorAt starts the cursor of a reply.
func (d *Dir) cursorAt(position int) Cursor {
	earlier, _ := d.recordedCursor()
	before, _ := earlier.nameBefore(position)
	return Cursor{Handle: d.handle, First: position, Names: []string{before}}
}

// advance adds a reply's entries to its cursor, and records that.
func (d *Dir) advance(c *Cursor, entries []index.Entry) {
	t := d.table
	if t.journal == nil {
		return
	}
	c.Names = slices.Grow(c.Names, len(entries))
	for i := range entries {
		c.Names = append(c.Names, entries[i].Name)
	}
	s := t.lockHandle(d.handle)
	defer s.Unlock()
	t.recordCursor(&s.State, *c)
}

func (c *Cursor) nameBefore(position int) (name string, known bool) {
	if position < c.First || position >= c.First+len(c.Names) {
		return "", false
	}
	return c.Names[position-c.First], c.Names[position-c.First] != ""
}

// recordCursor requires the lock of s.
func (t *Table) recordCursor(s *handleShard, c Cursor) {
	s.apply(c)
	added := t.journal.Add(journal.MovedCursor, &c)
	if !added {
		s.unrecorded = append(s.unrecorded, c)
		t.journal.Defer()
	}
}

func (s *handleShard) apply(c Cursor) {
	kept := s.cursors[c.Handle]
	switch {
	case len(c.Own)+len(c.Whole) > 0:
		s.cursors[c.Handle] = c
	case c.Names != nil:
		kept.Handle, kept.First, kept.Names = c.Handle, c.First, c.Names
		s.cursors[c.Handle] = kept
	default:
		delete(s.cursors, c.Handle)
	}
}

// Pause keeps every cursor from changing until Resume, so that a full record can be written.
func (t *Table) Pause() { t.handles.Lock() }

// Resume ends Pause.
func (t *Table) Resume() { t.handles.Unlock() }

// TakeUnrecorded returns the cursors whose changes have been deferred. It requires Pause.
func (t *Table) TakeUnrecorded() (taken []Cursor) {
	for s := range t.handles.All() {
		taken, s.State.unrecorded = append(taken, s.State.unrecorded...), nil
	}
	return taken
}

// RecordAll returns every cursor. It requires Pause.
func (t *Table) RecordAll() (all []Cursor) {
	for s := range t.handles.All() {
		all = slices.AppendSeq(all, maps.Values(s.State.cursors))
	}
	return all
}

// Restore applies an earlier server's cursors, oldest first.
func (t *Table) Restore(cursors []Cursor) {
	for _, c := range cursors {
		s := t.lockHandle(c.Handle)
		s.State.apply(c)
		s.Unlock()
	}
}

// align shifts a new pass so that position means the same name as it did for the earlier server. It requires Dir.mu.
func (d *Dir) align(ctx context.Context, position int) error {
	p := d.pass
	cursor, recorded := d.recordedCursor()
	if recorded {
		p.own, p.firstListed = cursor.Own, len(cursor.Own)
	}
	last, known := cursor.nameBefore(position)
	if !known || p.listing == nil {
		return nil
	}
	// A listing is not strictly sorted, so the search for the name itself goes on to the end.
	next, seen := -1, 0
	for {
		entries, err := p.listing.From(ctx, seen)
		if err != nil {
			return err
		}
		same := slices.IndexFunc(entries, func(e index.Entry) bool { return e.Name == last })
		later := slices.IndexFunc(entries, func(e index.Entry) bool { return e.Name > last })
		switch {
		case same >= 0:
			next = seen + same + 1
		case next < 0 && later >= 0:
			next = seen + later
		case next < 0 && len(entries) == 0:
			next = seen
		}
		if same >= 0 || len(entries) == 0 {
			p.firstListed = position - next
			return nil
		}
		seen += len(entries)
	}
}
