package opendir

import (
	"context"
	"maps"
	"slices"

	"github.com/cistern-fs/cistern/internal/index"
)

// Cursor is the names around the position from which an open directory will be read next. With it the
// mount's next server can go on in a listing of its own, in which the positions may differ.
// Without names it says that the directory has been closed.
type Cursor struct {
	Handle Handle
	// Names[0] comes just before the position First, and is empty if unknown. The kernel may go on after any of them.
	First int
	Names []string
}

// setCursor is told the entries that a reply from position on can have held. It requires Dir.mu.
func (d *Dir) setCursor(position int, entries []index.Entry) {
	t := d.table
	if t.onUnsaved == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	before, _ := t.cursors[d.handle].nameBefore(position)
	c := Cursor{Handle: d.handle, First: position, Names: append(make([]string, 0, 1+len(entries)), before)}
	for i := range entries {
		c.Names = append(c.Names, entries[i].Name)
	}
	t.saveCursor(c)
}

func (c Cursor) nameBefore(position int) (name string, known bool) {
	if position < c.First || position >= c.First+len(c.Names) {
		return "", false
	}
	return c.Names[position-c.First], c.Names[position-c.First] != ""
}

// saveCursor requires Table.mu.
func (t *Table) saveCursor(c Cursor) {
	if c.Names == nil {
		delete(t.cursors, c.Handle)
	} else {
		t.cursors[c.Handle] = c
	}
	t.unsaved = append(t.unsaved, c)
	t.onUnsaved()
}

// TakeUnsaved returns the cursors that have changed since the last call.
func (t *Table) TakeUnsaved() []Cursor {
	t.mu.Lock()
	defer t.mu.Unlock()
	taken := t.unsaved
	t.unsaved = nil
	return taken
}

// SaveAll returns every cursor.
func (t *Table) SaveAll() []Cursor {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.cursors))
}

// Restore takes what an earlier server saved next.
func (t *Table) Restore(cursors []Cursor) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range cursors {
		t.saveCursor(c)
	}
	t.unsaved = nil
}

// align makes position stand, in a new pass, for what it stood for in the earlier server's. It requires Dir.mu.
func (d *Dir) align(ctx context.Context, position int) error {
	t, p := d.table, d.pass
	t.mu.Lock()
	last, known := t.cursors[d.handle].nameBefore(position)
	t.mu.Unlock()
	if !known || p.listing == nil {
		return nil
	}
	// A listing is not quite in the order of its names, so the name itself is looked for to the end.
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
			p.own, p.firstListed = nil, position-next
			return nil
		}
		seen += len(entries)
	}
}
