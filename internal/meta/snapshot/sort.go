package snapshot

import (
	"context"
	"os"
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	// runBytes bounds the objects that are sorted in memory. Each takes objectBytes besides its name.
	runBytes    = 96 << 20
	objectBytes = 224
	progressGap = 50_000
)

// sorter puts any number of objects in order, through sorted runs on disk. Each run is a snapshot.
type sorter struct {
	tempDir  string
	runBytes int
	objects  []*bucket.Object
	bytes    int
	runs     []*os.File
}

// AddInventory adds the objects of inventory reports, which are in no order, and calls progress as it reads them.
func (w *Writer) AddInventory(ctx context.Context, reports []Report, tempDir string, progress func(Info)) error {
	return w.addSorted(ctx, reports, &sorter{tempDir: tempDir, runBytes: runBytes}, progress)
}

func (w *Writer) addSorted(ctx context.Context, reports []Report, s *sorter, progress func(Info)) error {
	defer s.close()
	seen := w.info
	add := func(o *bucket.Object) error {
		seen.Objects, seen.Bytes = seen.Objects+1, seen.Bytes+o.Size
		if seen.Objects%progressGap == 0 {
			progress(seen)
		}
		return s.add(o)
	}
	for _, report := range reports {
		err := report.read(ctx, &w.info, add)
		if err != nil {
			return err
		}
	}
	err := s.endRun()
	if err != nil {
		return err
	}
	return s.merge(ctx, w.addUnlessTemporary)
}

func (s *sorter) add(o *bucket.Object) error {
	s.objects, s.bytes = append(s.objects, o), s.bytes+objectBytes+len(o.Name)
	if s.bytes < s.runBytes {
		return nil
	}
	return s.endRun()
}

func (s *sorter) endRun() error {
	file, err := os.CreateTemp(s.tempDir, "cistern-sort-")
	if err != nil {
		return err
	}
	s.runs = append(s.runs, file)
	_ = os.Remove(file.Name()) // The file then disappears when the process ends.
	slices.SortFunc(s.objects, func(a, b *bucket.Object) int { return strings.Compare(a.Name, b.Name) })
	run := NewWriter(file, Info{})
	for _, o := range s.objects {
		err = run.Add(o)
		if err != nil {
			return err
		}
	}
	clear(s.objects)
	s.objects, s.bytes = s.objects[:0], 0
	_, err = run.Finish()
	return err
}

func (s *sorter) close() {
	for _, file := range s.runs {
		_ = file.Close()
	}
}

// head is a run, and its least object that has not been taken.
type head struct {
	*Cursor
	object *bucket.Object
}

// insertHead keeps heads in the order of their objects' names, and leaves out a run that has ended.
func insertHead(heads []head, h head) []head {
	if h.object == nil {
		return heads
	}
	i, _ := slices.BinarySearchFunc(heads, h.object.Name, func(other head, name string) int { return strings.Compare(other.object.Name, name) })
	return slices.Insert(heads, i, h)
}

func (s *sorter) merge(ctx context.Context, visit func(*bucket.Object) error) error {
	var heads []head
	for _, file := range s.runs {
		first, err := openRun(ctx, file)
		if err != nil {
			return err
		}
		heads = insertHead(heads, first)
	}
	for len(heads) > 0 {
		least := heads[0]
		err := visit(least.object)
		if err == nil {
			least.object, err = least.Next(ctx)
		}
		if err != nil {
			return err
		}
		heads = insertHead(slices.Delete(heads, 0, 1), least)
	}
	return nil
}

func openRun(ctx context.Context, file *os.File) (first head, err error) {
	local, err := Local(file)
	if err != nil {
		return first, err
	}
	run, err := Open(ctx, local)
	if err != nil {
		return first, err
	}
	first.Cursor = run.Scan()
	first.object, err = first.Next(ctx)
	return first, err
}
