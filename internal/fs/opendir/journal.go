package opendir

import (
	"context"
	"maps"
	"slices"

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

// recordStart records the cursor of a reader that starts from the beginning.
func (d *Dir) recordStart(c Cursor) {
	t := d.table
	if t.onUnrecorded == nil {
		return
	}
	c.Handle = d.handle
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, recorded := t.cursors[d.handle]; recorded || len(c.Own)+len(c.Whole) > 0 {
		t.recordCursor(c)
	}
}

// cursorAt starts the cursor of a reply.
func (d *Dir) cursorAt(position int) Cursor {
	t := d.table
	t.mu.Lock()
	defer t.mu.Unlock()
	before, _ := t.cursors[d.handle].nameBefore(position)
	return Cursor{Handle: d.handle, First: position, Names: []string{before}}
}

// advance adds a reply's entries to its cursor, and records that.
func (d *Dir) advance(c *Cursor, entries []index.Entry) {
	t := d.table
	if t.onUnrecorded == nil {
		return
	}
	for i := range entries {
		c.Names = append(c.Names, entries[i].Name)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.recordCursor(*c)
}

func (c Cursor) nameBefore(position int) (name string, known bool) {
	if position < c.First || position >= c.First+len(c.Names) {
		return "", false
	}
	return c.Names[position-c.First], c.Names[position-c.First] != ""
}

// recordCursor requires Table.mu.
func (t *Table) recordCursor(c Cursor) {
	kept := t.cursors[c.Handle]
	switch {
	case len(c.Own)+len(c.Whole) > 0:
		t.cursors[c.Handle] = c
	case c.Names != nil:
		kept.Handle, kept.First, kept.Names = c.Handle, c.First, c.Names
		t.cursors[c.Handle] = kept
	default:
		delete(t.cursors, c.Handle)
	}
	t.unrecorded = append(t.unrecorded, c)
	t.onUnrecorded()
}

// TakeUnrecorded returns the cursors that have changed since the last call.
func (t *Table) TakeUnrecorded() []Cursor {
	t.mu.Lock()
	defer t.mu.Unlock()
	taken := t.unrecorded
	t.unrecorded = nil
	return taken
}

// RecordAll returns every cursor.
func (t *Table) RecordAll() []Cursor {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.cursors))
}

// Restore applies an earlier server's cursors, oldest first.
func (t *Table) Restore(cursors []Cursor) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range cursors {
		t.recordCursor(c)
	}
	t.unrecorded = nil
}

// align shifts a new pass so that position means the same name as it did for the earlier server. It requires Dir.mu.
func (d *Dir) align(ctx context.Context, position int) error {
	t, p := d.table, d.pass
	t.mu.Lock()
	cursor, recorded := t.cursors[d.handle]
	t.mu.Unlock()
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
