package diskcache

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestPinsHoldForOtherProcessesAndAfterARestart(t *testing.T) {
	const size = 2 << 20
	for _, epoch := range []bool{false, true} {
		c := start(t, Options{Dir: t.TempDir(), Limit: 6 * size, Epoch: epoch})
		other := beside(t, c)
		kept := []item{newItem("large", size), newItem("small", 1000), newItem("unchecked", size).segmented()}
		flood := func(c *Cache, round int) {
			for i := range 12 {
				_ = store(c, newItem(fmt.Sprint(round, "/", i), size)) // the epoch policy may refuse it
			}
		}
		flood(other, 0)
		check(t, c.AddPins(Pins{"a/large": kept[0].Key, "a/small": kept[1].Key, "b": kept[2].Key}, noShare))
		mustStore(t, c, kept...)
		flood(other, 1)
		c = restart(t, c)
		flood(c, 2)
		wantCached(t, c, kept...)
		wantEqual(t, "the pins", c.Stats().Pinned, Pinned{3, 2*size + 1000})

		removed, err := other.RemovePins(func(name string) bool { return strings.HasPrefix(name, "a/") })
		check(t, err)
		wantEqual(t, "the removed pins", removed, Pinned{2, size + 1000})
		wantEqual(t, "the pin of a/large", c.IsPinned(kept[0].Key), false)
		wantEqual(t, "the pin of b", c.IsPinned(kept[2].Key), true)
	}
}

func TestPinsThatCannotFitAreRefusedWithTheSizes(t *testing.T) {
	c := start(t, Options{Dir: t.TempDir(), Limit: 16 << 20})
	check(t, c.AddPins(Pins{"a": NewKey("a", 6<<20, 0, ByStoreSum)}, noShare))
	check(t, c.AddPins(Pins{"a": NewKey("a, replaced", 10<<20, 0, ByStoreSum)}, noShare))
	err := c.AddPins(Pins{"b": NewKey("b", 7<<20, 0, ByStoreSum)}, noShare)
	wantErr(t, err, ErrNoRoom)
	for _, size := range []string{"7.0 MiB", "10 MiB", "16 MiB"} {
		if !strings.Contains(err.Error(), size) {
			t.Errorf("%q lacks %s", err, size)
		}
	}
	wantEqual(t, "the pins", c.Stats().Pinned, Pinned{1, 10 << 20})
}

func TestDamagedPinsAreNoneAndClearRemovesThem(t *testing.T) {
	c := startRoomy(t)
	pins, path := Pins{"a": NewKey("a", 100, 0, ByStoreSum)}, filepath.Join(c.root(), pinsName)
	check(t, c.AddPins(pins, noShare))
	flipByte(t, path, 12)
	wantEqual(t, "damaged pins", beside(t, c).Stats().Pinned, Pinned{})
	check(t, c.AddPins(pins, noShare))
	report, err := Clear(t.Context(), c.opts.Dir)
	check(t, err)
	wantEqual(t, "the pins that were found", report.PinnedFiles, 1)
	_, err = os.Stat(path)
	wantErr(t, err, os.ErrNotExist)
}

func TestPinsThatDifferOnlyInTheirNotesReplaceEachOther(t *testing.T) {
	c := startRoomy(t)
	check(t, c.AddPins(Pins{"link" + PinNoteMark + "old": NewKey("old", 100, 0, ByStoreSum), "link2": NewKey("other", 1, 0, ByStoreSum)}, noShare))
	check(t, c.AddPins(Pins{"link" + PinNoteMark + "new": NewKey("new", 200, 0, ByStoreSum)}, noShare))
	pins, err := c.ListPins(func(string) bool { return true })
	check(t, err)
	wantEqual(t, "the pins", [2]Pin(pins), [2]Pin{{Name: "link" + PinNoteMark + "new", Size: 200}, {Name: "link2", Size: 1}})
}

var noShare = Share{Owns: func(string) bool { return false }}

func TestOwnerCannotPinPastItsShare(t *testing.T) {
	c := startRoomy(t)
	shareOf := func(owner string) Share {
		return Share{Owns: func(name string) bool { return strings.HasPrefix(name, owner) }, Bytes: 4 << 20}
	}
	check(t, c.AddPins(Pins{"a/1": NewKey("1", 3<<20, 0, ByStoreSum)}, shareOf("a/")))
	err := c.AddPins(Pins{"a/2": NewKey("2", 2<<20, 0, ByStoreSum)}, shareOf("a/"))
	if !errors.Is(err, ErrNoRoom) || !strings.Contains(err.Error(), "its share is 4.0 MiB") {
		t.Errorf("a pin past the share gave %v", err)
	}
	check(t, c.AddPins(Pins{"b/2": NewKey("2", 2<<20, 0, ByStoreSum)}, shareOf("b/")))
}

func TestShareOfTheDiskStaysFree(t *testing.T) {
	dir := t.TempDir()
	var disk unix.Statfs_t
	check(t, unix.Statfs(dir, &disk))
	c := start(t, Options{Dir: dir, Limit: roomy, MinFreePercent: int64(disk.Bavail*100/disk.Blocks) + 2})
	if c.Fits(1) {
		t.Errorf("the cache has room for %d bytes", c.Room())
	}
}
