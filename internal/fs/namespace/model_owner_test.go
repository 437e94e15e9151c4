package namespace

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
)

// owner is an actor of the model with a tree that nobody else changes, so that it knows every byte.
type owner struct {
	*actor
	top   string
	dir   string // where it works now
	moves int
	// anyPassedThrough excuses a refused writer, since the mount cannot know whether that file is still mapped.
	anyPassedThrough bool
	files            map[string]string
}

func newOwner(w *world, top string) *owner {
	o := &owner{top: top + "/", dir: top + "/0/", files: map[string]string{top + "/0/a": "first"}}
	w.put(o.dir+"a", "first")
	return o
}

func (o *owner) stored() map[string]string {
	files := map[string]string{}
	for _, name := range slices.DeleteFunc(o.world.bucket.Names(), isTemporary) {
		if strings.HasPrefix(name, o.top) && !strings.HasSuffix(name, "/") {
			files[name] = string(o.world.bucket.Data(name))
		}
	}
	return files
}

func (o *owner) matchesBucket() bool { return maps.Equal(o.stored(), o.files) }

// change makes one call. If that succeeds the bucket must show it, and otherwise it must show all or none of it for each file.
func (o *owner) change() {
	o.pause()
	before, oldDir := maps.Clone(o.files), o.dir
	what, err := o.call()
	o.ended(what, err)
	stored := o.stored()
	if err == nil {
		if !maps.Equal(stored, o.files) {
			o.Errorf("%s: after %s the bucket holds %s, want %s", o.name, what, sizes(stored), sizes(o.files))
		}
		return
	}
	whole := maps.Equal(stored, before) || maps.Equal(stored, o.files)
	atomicMove := o.on.remote.Capabilities().AtomicMove
	if !atomicMove && strings.HasPrefix(what, "rename ") { // The copy may have been made, and its source not deleted.
		both := maps.Clone(before)
		maps.Copy(both, o.files)
		whole = whole || maps.Equal(stored, both)
	}
	if o.dir != oldDir {
		movedInPart := maps.Clone(stored)
		for name, data := range before {
			if rest, under := strings.CutPrefix(name, oldDir); !atomicMove && under && stored[name] == data && stored[o.dir+rest] == data {
				delete(movedInPart, name)
			}
		}
		whole = slices.Equal(slices.Sorted(maps.Values(movedInPart)), slices.Sorted(maps.Values(before)))
		o.dir = oldDir
	}
	if !whole {
		o.Errorf("%s: after the failure of %s the bucket holds %s, and held %s", o.name, what, sizes(stored), sizes(before))
	}
	// The mount cannot know what has landed either, so it is told to look.
	o.files = stored
	o.on.ns.Invalidate(o.on.ctx, o.top)
	o.moves++
	o.dir = fmt.Sprintf("%s%d/", o.top, o.moves)
	o.files[o.dir+"a"] = "again"
	o.put(o.dir+"a", "again")
	o.on.ns.Invalidate(o.on.ctx, o.dir)
}

func sizes(files map[string]string) (text string) {
	for _, name := range slices.Sorted(maps.Keys(files)) {
		text += fmt.Sprintf("%s:%d ", name, len(files[name]))
	}
	return "[" + text + "]"
}

// call sets o.files to what they are if it succeeds.
func (o *owner) call() (what string, err error) {
	name, other := o.dir+pick(o.random, "a", "b", "c"), o.dir+pick(o.random, "a", "b", "c")
	old, exists := o.files[name]
	data := o.newData(o.random)
	switch choice := o.random.IntN(10); {
	case choice == 0:
		return o.renameDir()
	case choice == 1:
		return "list " + o.dir, o.checkListing()
	case choice == 2 && !exists:
		return "look for " + name, o.checkAbsent(name)
	case choice == 2:
		o.files[name] = old + data
		return "append to " + name, o.write(name, appending, data)
	case !exists || choice == 3:
		o.files[name] = data
		return "write " + name, o.write(name, overwrite, data)
	case choice == 4 && name != other:
		delete(o.files, name)
		o.files[other] = old
		return "rename " + name + " to " + other, o.whileOpen(name, old, func() error { return o.on.rename(name, other) })
	case choice == 5:
		delete(o.files, name)
		return "unlink " + name, o.whileOpen(name, old, func() error { return o.on.remove(name) })
	case choice <= 7:
		return "edit " + name, o.edit(name, old, data[:8])
	}
	return "read " + name, o.whileOpen(name, old, func() error { return nil })
}

func (o *owner) renameDir() (what string, err error) {
	o.moves++
	from, to := o.dir, fmt.Sprintf("%s%d/", o.top, o.moves)
	for name, data := range maps.Clone(o.files) {
		if rest, under := strings.CutPrefix(name, from); under {
			delete(o.files, name)
			o.files[to+rest] = data
		}
	}
	o.dir = to
	return "rename " + from, o.on.rename(strings.TrimSuffix(from, "/"), strings.TrimSuffix(to, "/"))
}

func (o *owner) checkListing() error {
	var want []string
	for _, name := range slices.Sorted(maps.Keys(o.files)) {
		if rest, under := strings.CutPrefix(name, o.dir); under {
			want = append(want, rest)
		}
	}
	got, err := o.on.list(o.dir)
	slices.Sort(got)
	if err == nil && !slices.Equal(got, want) {
		return fmt.Errorf("got %q, want %q", got, want)
	}
	return err
}

func (o *owner) checkAbsent(name string) error {
	_, err := o.on.tryStat(name)
	if err == nil {
		return errors.New("it is still there")
	}
	return bucket.Unless(err, bucket.ErrNotFound)
}

// whileOpen wants a descriptor to give the same bytes after a change to its name.
func (o *owner) whileOpen(name, want string, change func() error) error {
	f, err := o.on.openSlowly(name, os.O_RDONLY, o.pause)
	if err != nil {
		return err
	}
	changeErr := change()
	got, err := f.readInPieces(mib, o.pause)
	o.ended("read the open "+name, err, o.afterFaults()...)
	if got != want && (err == nil || !strings.HasPrefix(want, got)) {
		o.Errorf("%s: %s gave %d wrong bytes, in place of %d", o.name, name, len(got), len(want))
	}
	return errors.Join(changeErr, f.close())
}

// edit cuts a file short, writes over its middle, and reads it back before the commit, while a reader has it open.
func (o *owner) edit(name, old, data string) error {
	size := len(old) - o.random.IntN(len(old)/2+1)
	at := o.random.IntN(size + 1)
	want := old[:at] + data + old[min(at+len(data), size):size]
	held, err := o.on.openSlowly(name, os.O_RDONLY, o.pause)
	if err != nil {
		return err
	}
	defer func() { _ = held.close() }()
	passedThrough := o.random.IntN(4) == 0 && held.passThrough() != 0
	o.anyPassedThrough = o.anyPassedThrough || passedThrough
	f, err := o.on.openSlowly(name, os.O_RDWR, o.pause)
	switch {
	case passedThrough && err == nil:
		o.Errorf("%s: %s has got a writer whom its reader cannot see", o.name, name)
	case o.anyPassedThrough && err != nil:
		return bucket.Unless(err, openfile.ErrPassedThrough)
	case err != nil:
		return err
	case f.id != held.id && o.afterFaults() == nil:
		o.Errorf("%s: %s has two nodes, so its locks do not hold", o.name, name)
	}
	err = o.on.ns.Files.Truncate(f.ctx, f.node(), int64(size), f.process())
	if err == nil {
		o.files[name] = old[:size]
		o.pause()
		err = f.writeAt(data, int64(at))
	}
	var got string
	if err == nil {
		o.files[name] = want
		got, err = pick(o.random, f, held).readInPieces(mib, o.pause)
	}
	if err == nil && got != want {
		o.Errorf("%s: %s gave %d wrong bytes before its commit, in place of %d", o.name, name, len(got), len(want))
	}
	return errors.Join(err, f.close())
}
