package namespace

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/fs/dirops"
)

// parcel is a file of the model whose directory anybody may rename. Its name is its own, so it is known wherever it is.
type parcel struct {
	data         string
	acknowledged bool
	removed      bool // perhaps
}

// raced are the errors of a call that began with a path which another actor has changed.
var raced = slices.Concat(conflicts, []error{bucket.ErrNotFound, bucket.ErrExists, bucket.ErrNotEmpty})

// move does one thing among directories that others are making, renaming and removing.
func (a *actor) move() {
	dir, other := "yard/"+pick(a.random, "x", "y", "z"), "yard/"+pick(a.random, "x", "y", "z")
	switch choice := a.random.IntN(10); {
	case choice == 0:
		a.ended("mkdir "+dir, a.on.mkdir(dir), raced...)
	case choice == 1:
		a.ended("rmdir "+dir, a.on.remove(dir), raced...)
	case choice <= 4 && dir != other:
		excuses := raced
		if a.yardShared {
			excuses = slices.Concat(raced, []error{dirops.ErrMovedInPart})
		}
		a.ended("rename "+dir+" to "+other, a.on.rename(dir, other), excuses...)
	case choice <= 6:
		a.newParcel(dir, other)
	default:
		a.useParcel(dir, other)
	}
}

// whileMoved are the errors of a call on an open file. This mount's own renames must cause none.
func (a *actor) whileMoved() []error {
	if a.yardShared {
		return conflicts
	}
	return a.afterFaults()
}

func (a *actor) newParcel(dir, other string) {
	name, p := fmt.Sprint("p", a.random.Uint64()), &parcel{data: a.newData(a.random)}
	a.locked(func() { a.parcels[name] = p })
	f, err := a.on.tryOpen(dir+"/"+name, exclusive)
	a.ended("create "+dir+"/"+name, err, raced...)
	if err != nil {
		return
	}
	half := len(p.data) / 2
	err = f.append(p.data[:half])
	a.pause()
	if a.random.IntN(2) == 0 {
		err = errors.Join(err, f.sync())
	}
	if a.random.IntN(3) == 0 && dir != other {
		a.ended("move the open "+name, a.on.rename(dir+"/"+name, other+"/"+name), raced...)
	}
	a.pause()
	err = errors.Join(err, f.append(p.data[half:]), f.close())
	a.ended("write "+name, err, a.whileMoved()...)
	if err == nil && a.random.IntN(2) == 0 {
		err = a.rewriteParcel(dir+"/"+name, p.data)
	}
	a.locked(func() { p.acknowledged = err == nil })
}

// rewriteParcel makes the mount download the file's start, while that may be moving.
func (a *actor) rewriteParcel(name, data string) error {
	f, err := a.on.openSlowly(name, os.O_RDWR, a.pause)
	a.ended("open "+name+" to write", err, raced...)
	if err != nil {
		return nil
	}
	a.pause()
	half := len(data) / 2
	err = a.on.ns.Files.Truncate(f.ctx, f.node(), int64(half), f.process())
	if err == nil {
		err = f.append(data[half:])
	}
	err = errors.Join(err, f.close())
	a.ended("rewrite "+name, err, a.whileMoved()...)
	return err
}

func (a *actor) useParcel(dir, other string) {
	names, err := a.on.list(dir)
	a.ended("list "+dir, err, raced...)
	if len(names) == 0 {
		return
	}
	name := pick(a.random, names...)
	var p *parcel
	var whole bool
	a.locked(func() { p, whole = a.parcels[name], a.parcels[name].acknowledged })
	f, err := a.on.openSlowly(dir+"/"+name, os.O_RDONLY, a.pause)
	a.ended("open "+dir+"/"+name, err, raced...)
	if err != nil {
		return
	}
	switch choice := a.random.IntN(3); {
	case choice == 0:
		a.locked(func() { p.removed = true })
		a.ended("unlink "+name, a.on.remove(dir+"/"+name), raced...)
	case choice == 1 && dir != other:
		a.ended("move "+name+" to "+other, a.on.rename(dir+"/"+name, other+"/"+name), raced...)
	}
	got, err := f.readInPieces(min(len(p.data)/2+1, mib), a.pause)
	a.ended("read "+name, errors.Join(err, f.close()), a.whileMoved()...)
	// A cache may show the other mount's first half for a while.
	if !strings.HasPrefix(p.data, got) || got != p.data && whole && err == nil && !a.yardShared {
		a.Errorf("%s: %s gave %d wrong bytes, in place of %d", a.name, name, len(got), len(p.data))
	}
}

func (m *model) checkParcels() {
	b, found := m.world.bucket, map[string]bool{}
	for _, object := range slices.DeleteFunc(b.Names(), isTemporary) {
		if name := path.Base(object); m.parcels[name] != nil {
			data := string(b.Data(object))
			m.want(strings.HasPrefix(m.parcels[name].data, data), "%s holds wrong bytes", object)
			found[name] = found[name] || data == m.parcels[name].data
		}
	}
	for name, p := range m.parcels {
		m.want(found[name] || p.removed || !p.acknowledged, "the acknowledged file %s is lost; the bucket has %q", name, b.Names())
	}
}
