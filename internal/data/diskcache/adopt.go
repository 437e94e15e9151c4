package diskcache

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

// Adoption makes a file that holds an object's content its entry, without a copy.
type Adoption struct {
	entry *entry
	file  *os.File
	slots []byte
}

// PrepareAdoption reads all of the file at path. It gives errors.ErrUnsupported if that has to be copied
// instead, as on another file system, and ErrCorrupt for the wrong content. The caller closes the result.
func (o *Object) PrepareAdoption(ctx context.Context, path string) (*Adoption, error) {
	file, err := os.OpenFile(path, os.O_RDWR|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	a := &Adoption{entry: o.one, file: file}
	own, ownErr := fstat(file)
	home, homeErr := fstat(o.cache.home.Load().dir)
	if o.one == nil || ownErr != nil || homeErr != nil || own.Dev != home.Dev || own.Size != o.key.size {
		err = errors.ErrUnsupported
	} else {
		err = a.sumBlocks(ctx)
	}
	if err != nil {
		a.Close()
		return nil, err
	}
	return a, nil
}

func (a *Adoption) sumBlocks(ctx context.Context) error {
	n, scratch := a.entry.name, scratchBlocks.Get().(*[BlockSize]byte)
	defer scratchBlocks.Put(scratch)
	var whole uint32
	for block := range n.blocks() {
		data := scratch[:n.blockLength(block)]
		_, err := a.file.ReadAt(data, block*BlockSize)
		if err != nil || ctx.Err() != nil {
			return errors.Join(err, ctx.Err())
		}
		sum := checksum.Of(data)
		slot := encodeSlot(block, sum)
		a.slots, whole = append(a.slots, slot[:]...), checksum.Join(whole, sum, int64(len(data)))
	}
	if a.entry.isWrong(whole) {
		return ErrCorrupt
	}
	return nil
}

// Complete links the file into the cache as a partial entry that is ready for its seal. Nobody may write to the file again.
func (a *Adoption) Complete() error {
	c, n := a.entry.cache, a.entry.name
	err := writeAll(a.file, n.slotOffset(0), a.slots)
	st, statErr := fstat(a.file)
	if err = errors.Join(err, statErr); err != nil {
		return err
	}
	if !c.admits(n, n.size) {
		return c.report(ErrNoRoom)
	}
	c.remove(n) // what readers have brought in meanwhile
	err = c.makeShard(n)
	if err == nil {
		err = c.grow(growth{entry: n, bytes: cost(&st), lock: unix.F_WRLCK, apply: func() (effect, error) {
			err := c.call("link", func() error {
				return c.inShard(n.shard(), func(dir int) error { return unix.Linkat(unix.AT_FDCWD, a.file.Name(), dir, n.String(), 0) })
			})
			if err != nil {
				return unchanged, err
			}
			return grewBy(cost(&st)), nil
		}})
	}
	if err != nil {
		return err
	}
	a.markChecked()
	return nil
}

// markChecked spares the seal a second read.
func (a *Adoption) markChecked() {
	h := a.entry.current()
	if h == nil || h.sealed.Load() {
		return
	}
	_, opened := a.entry.cache.names(h.name, h.file)
	_, linked := a.entry.cache.names(h.name, a.file)
	for block := int64(0); opened && linked && block < h.name.blocks(); block++ {
		crc, _ := decodeSlot(block, [slotSize]byte(a.slots[block*slotSize:]))
		h.found(block, crc)
		h.markChecked(block)
	}
}

// Close leaves the entry, if there is one.
func (a *Adoption) Close() { _ = a.file.Close() }
