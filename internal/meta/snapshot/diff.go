package snapshot

import (
	"context"
	"maps"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// Difference is a path that two snapshots do not agree on. Old or New is nil if only the other has it.
type Difference struct {
	Path     string // It is relative to each snapshot's prefix.
	Old, New *bucket.Object
}

// SameContent reports whether only the version or the metadata differ.
func (d *Difference) SameContent() bool {
	return d.Old != nil && d.New != nil && (d.Old.VersionID == d.New.VersionID && d.Old.Size == d.New.Size || d.Old.HasCRC32C() && d.New.Holds(d.Old.Content()))
}

// Diff visits the differences in order.
func Diff(ctx context.Context, older, newer *Snapshot, visit func(Difference) error) error {
	olds, news := older.Scan(), newer.Scan()
	var old, fresh *bucket.Object
	for {
		var err error
		if old == nil {
			old, err = olds.Next(ctx)
		}
		if fresh == nil && err == nil {
			fresh, err = news.Next(ctx)
		}
		if err != nil || old == nil && fresh == nil {
			return err
		}
		var d Difference
		if old != nil {
			d.Path, d.Old = strings.TrimPrefix(old.Name, older.Prefix), old
		}
		if fresh != nil {
			d.include(strings.TrimPrefix(fresh.Name, newer.Prefix), fresh)
		}
		if d.Old == nil || d.New == nil || old.VersionID != fresh.VersionID || old.Size != fresh.Size || !maps.Equal(old.Metadata, fresh.Metadata) {
			err = visit(d)
		}
		if err != nil {
			return err
		}
		if d.Old != nil {
			old = nil
		}
		if d.New != nil {
			fresh = nil
		}
	}
}

// include adds a new object to d if their paths are equal. Otherwise d keeps only the object whose path comes first.
func (d *Difference) include(path string, fresh *bucket.Object) {
	switch {
	case d.Old == nil || path < d.Path:
		*d = Difference{Path: path, New: fresh}
	case path == d.Path:
		d.New = fresh
	}
}
