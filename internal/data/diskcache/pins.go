package diskcache

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

const (
	pinsName  = "pins"
	pinsMagic = "CISTPIN1"
	// pinsByte is the byte of the ledger whose lock guards a change of the pins.
	pinsByte    = 2
	pinsTimeout = 30 * time.Second
	pinsPoll    = 10 * time.Millisecond
)

// Pins maps the names that users know content by to the keys that are never evicted.
type Pins map[string]Key

// PinNoteMark may follow a pin's name, and starts a note. Pins that differ only in their notes replace each other.
const PinNoteMark = "\x00\x00"

func withoutNote(name string) string {
	name, _, _ = strings.Cut(name, PinNoteMark)
	return name
}

// Pinned is the sum of some pins.
type Pinned struct{ Files, Bytes int64 }

// keys has each key once, under however many names it is pinned.
func (p Pins) keys() map[Key]bool {
	keys := make(map[Key]bool, len(p))
	for _, k := range p {
		keys[k] = true
	}
	return keys
}

func (p Pins) sum() (total Pinned) {
	for k := range p.keys() {
		total.Files, total.Bytes = total.Files+1, total.Bytes+k.size
	}
	return total
}

func (p Pins) encode() []byte {
	raw := []byte(pinsMagic)
	for _, name := range slices.Sorted(maps.Keys(p)) {
		k := p[name]
		sizeAndForm := uint64(k.size) << 1
		if k.check != ByBlock {
			sizeAndForm |= 1
		}
		raw = binary.LittleEndian.AppendUint64(append(raw, k.id[:]...), sizeAndForm)
		raw = append(binary.LittleEndian.AppendUint16(raw, uint16(len(name))), name...)
	}
	return binary.LittleEndian.AppendUint32(raw, checksum.Of(raw))
}

// eachPin visits the pins of a file, and none of one that is damaged.
func eachPin(raw []byte, visit func(name []byte, k Key)) {
	const fixed = len(id{}) + 8 + 2
	end := len(raw) - 4
	if end < len(pinsMagic) || string(raw[:len(pinsMagic)]) != pinsMagic || checksum.Of(raw[:end]) != binary.LittleEndian.Uint32(raw[end:]) {
		return
	}
	for rest := raw[len(pinsMagic):end]; len(rest) >= fixed; {
		sizeAndForm, length := binary.LittleEndian.Uint64(rest[len(id{}):]), fixed+int(binary.LittleEndian.Uint16(rest[fixed-2:]))
		if length > len(rest) || sizeAndForm>>1 > maxSize {
			return
		}
		k := Key{id: id(rest), size: int64(sizeAndForm >> 1)}
		if sizeAndForm&1 == 0 {
			k.check = ByBlock
		}
		visit(rest[fixed:length], k)
		rest = rest[length:]
	}
}

// pinSet is the pins as eviction needs them. It never changes.
type pinSet struct {
	Pinned
	ids  []uint64 // the first halves of the entries' IDs, in order
	file unix.Stat_t
}

func (s *pinSet) has(n name) bool {
	_, found := slices.BinarySearch(s.ids, binary.LittleEndian.Uint64(n.id[:]))
	return found
}

// pins is this process's copy of the pins.
type pins struct {
	changing sync.Mutex // the file lock does not exclude this process's own goroutines; taken before mu

	mu   sync.Mutex
	last pinSet
}

func (c *Cache) openInHome(name string, flags int) (file *os.File, err error) {
	err = withFd(c.home.Load().dir, func(dir int) error {
		fd, err := unix.Openat(dir, name, flags|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0o600)
		if err == nil {
			file = os.NewFile(uintptr(fd), name)
		}
		return err
	})
	return file, err
}

func (c *Cache) readPins(visit func(name []byte, k Key)) error {
	file, err := c.openInHome(pinsName, unix.O_RDONLY)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err != nil {
		return err
	}
	defer file.Close()
	raw, err := io.ReadAll(file)
	eachPin(raw, visit)
	return err
}

// currentPins reads the pins again if any process has changed them.
func (c *Cache) currentPins() pinSet {
	var now unix.Stat_t
	_ = withFd(c.home.Load().dir, func(dir int) error { return unix.Fstatat(dir, pinsName, &now, unix.AT_SYMLINK_NOFOLLOW) })
	c.pins.mu.Lock()
	defer c.pins.mu.Unlock()
	if last := &c.pins.last; last.file.Ino == now.Ino && last.file.Ctim == now.Ctim && last.file.Size == now.Size {
		return *last
	}
	set, seen := pinSet{file: now}, map[Key]bool{}
	err := c.readPins(func(_ []byte, k Key) {
		if seen[k] {
			return
		}
		seen[k] = true
		set.Files, set.Bytes = set.Files+1, set.Bytes+k.size
		set.ids = append(set.ids, binary.LittleEndian.Uint64(k.id[:]))
		for i := int64(0); k.check == ByBlock && i < k.segments(); i++ {
			segment := k.segment(i)
			set.ids = append(set.ids, binary.LittleEndian.Uint64(segment.id[:]))
		}
	})
	if err == nil {
		slices.Sort(set.ids)
		c.pins.last = set
	}
	return c.pins.last
}

func (c *Cache) pinned(n name) bool {
	set := c.currentPins()
	return set.has(n)
}

// IsPinned reports whether k has a pin.
func (c *Cache) IsPinned(k Key) bool { return c.pinned(k.name(whole)) }

// Pin is one pin, with the size of its file.
type Pin struct {
	Name string
	Size int64
}

// ListPins returns the pins that match, in the order of their names.
func (c *Cache) ListPins(matches func(name string) bool) (pins []Pin, err error) {
	err = c.readPins(func(raw []byte, k Key) {
		if name := string(raw); matches(name) {
			pins = append(pins, Pin{Name: name, Size: k.size})
		}
	})
	return pins, err
}

// Share is the most that the pins of one owner may take.
type Share struct {
	Owns  func(name string) bool
	Bytes int64
}

func (c *Cache) footprint(pins Pins) (bytes int64) {
	for k := range pins.keys() {
		bytes += c.allocation(k.size) + entryOverhead
	}
	return bytes
}

// AddPins replaces any pins of the same names. It adds none unless the owner's fit in their share, and all together in the cache.
func (c *Cache) AddPins(added Pins, share Share) error {
	replaced := make(map[string]bool, len(added))
	for name := range added {
		if len(name) > math.MaxUint16 {
			return fmt.Errorf("the path %.80q is too long to pin", name)
		}
		replaced[withoutNote(name)] = true
	}
	return c.changePins(func(all Pins) error {
		maps.DeleteFunc(all, func(name string, _ Key) bool { return replaced[withoutNote(name)] })
		maps.Copy(all, added)
		owned := maps.Clone(all)
		maps.DeleteFunc(owned, func(name string, _ Key) bool { return !share.Owns(name) })
		if needed := c.footprint(owned); needed > share.Bytes {
			return fmt.Errorf("%w for these pins: with the owner's others they take %s, and its share is %s; unpin something, or raise --file-cache-max-pinned-mb",
				ErrNoRoom, humanize.IBytes(uint64(needed)), humanize.IBytes(uint64(share.Bytes)))
		}
		if c.Fits(c.footprint(all)) {
			return nil
		}
		_, capacity := c.space()
		wanted := added.sum().Bytes
		return fmt.Errorf("%w to pin %s beside the %s that other pins hold: pins can take %s of its %s; unpin something, or raise --file-cache-max-size-mb",
			ErrNoRoom, humanize.IBytes(uint64(wanted)), humanize.IBytes(uint64(all.sum().Bytes-wanted)), humanize.IBytes(uint64(usable(capacity))), humanize.IBytes(uint64(capacity)))
	})
}

// RemovePins leaves the entries, which can then be evicted like any other.
func (c *Cache) RemovePins(matches func(name string) bool) (removed Pinned, err error) {
	err = c.changePins(func(all Pins) error {
		before := all.sum()
		maps.DeleteFunc(all, func(name string, _ Key) bool { return matches(name) })
		after := all.sum()
		removed = Pinned{before.Files - after.Files, before.Bytes - after.Bytes}
		return nil
	})
	return removed, err
}

func (c *Cache) changePins(change func(Pins) error) error {
	h, err := c.liveHome()
	if err != nil {
		return err
	}
	c.pins.changing.Lock()
	defer c.pins.changing.Unlock()
	err = lockPins(h.ledger.file)
	if err != nil {
		return err
	}
	defer setLock(h.ledger.file, unix.F_UNLCK, pinsByte, 1) //nolint:errcheck // it fails only once the file is closed
	all := Pins{}
	err = c.readPins(func(name []byte, k Key) { all[string(name)] = k })
	if err == nil {
		err = change(all)
	}
	if err != nil {
		return err
	}
	defer c.requestScan() // for the ledger, and for the entries that can be evicted now
	return c.writePins(h, all)
}

func lockPins(ledger *os.File) error {
	for since := time.Now(); ; time.Sleep(pinsPoll) {
		err := setLock(ledger, unix.F_WRLCK, pinsByte, 1)
		if !errors.Is(err, ErrBusy) {
			return err
		}
		if time.Since(since) > pinsTimeout {
			return errors.New("another process, which may be stopped, is changing the cache's pins")
		}
	}
}

func (c *Cache) writePins(h *home, all Pins) error {
	const draft = pinsName + ".new"
	file, err := c.openInHome(draft, unix.O_WRONLY|unix.O_CREAT|unix.O_TRUNC)
	if err != nil {
		return err
	}
	_, err = file.Write(all.encode())
	err = errors.Join(err, file.Sync(), file.Close())
	return withFd(h.dir, func(dir int) error {
		if err != nil {
			_ = unix.Unlinkat(dir, draft, 0)
			return err
		}
		return unix.Renameat(dir, draft, dir, pinsName)
	})
}
