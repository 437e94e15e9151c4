package writeback

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sort"
	"strconv"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// diskBlock is what a file is taken to be allocated in.
const diskBlock = 4096

// segment is the bytes of an object from Off to End. They lie in a data file, at their own offsets plus Shift.
type segment struct {
	File  int64 `json:"file"`
	Off   int64 `json:"off,omitempty"`
	End   int64 `json:"end"`
	Shift int64 `json:"shift,omitempty"`
}

func (s segment) length() int64 { return s.End - s.Off }

// joinSegments returns the segments of first and then those of second.
func joinSegments(first, second []segment) []segment {
	all := slices.Clone(first)
	for _, s := range second {
		if last := len(all) - 1; last >= 0 && all[last].File == s.File && all[last].Shift == s.Shift {
			all[last].End = s.End
		} else {
			all = append(all, s)
		}
	}
	return all
}

// dataFiles counts the uses of the files that hold content. Its methods require Queue.mu, except path.
type dataFiles struct {
	dir   string
	byID  map[int64]dataFile
	last  int64
	pack  int64 // the file to which small objects are being added
	bytes atomic.Int64
	// replaying keeps files from being removed while the log is read, since a later entry may name them again.
	replaying bool
}

type dataFile struct {
	refs     int32
	own      bool // it is no pack and no link to a spool file, so the queue may add to its object
	off, end int64
}

func (f dataFile) footprint() int64 { return (f.end - f.off + diskBlock - 1) / diskBlock * diskBlock }

func newDataFiles(dir string) dataFiles { return dataFiles{dir: dir, byID: map[int64]dataFile{}} }

func (d *dataFiles) path(id int64) string { return filepath.Join(d.dir, strconv.FormatInt(id, 10)) }

// reserve holds a place for some bytes: at the end of the last of after if that can take them, and otherwise in a new file.
func (d *dataFiles) reserve(after []segment, off, end int64, linked bool) segment {
	s := segment{File: d.last + 1, Off: off, End: end}
	if len(after) > 0 {
		last := after[len(after)-1].File
		if f := d.byID[last]; f.own && f.end == off {
			s.File = last
		}
	}
	d.hold([]segment{s})
	f := d.byID[s.File]
	f.own = !linked
	d.byID[s.File] = f
	return s
}

// reservePacked holds a place for a whole small object, in a file that it shares with others. Making and removing
// a file for each would take more time than all else that the queue does with it.
func (d *dataFiles) reservePacked(size int64) segment {
	if f, exists := d.byID[d.pack]; !exists || f.end+size > maxCopied {
		d.pack = d.last + 1
	}
	s := segment{File: d.pack, End: size, Shift: d.byID[d.pack].end}
	d.hold([]segment{s})
	return s
}

func (d *dataFiles) hold(segments []segment) {
	for _, s := range segments {
		f, known := d.byID[s.File]
		before := f.footprint()
		if !known {
			f.off = s.Shift + s.Off
		}
		f.refs++
		f.off, f.end = min(f.off, s.Shift+s.Off), max(f.end, s.Shift+s.End)
		d.byID[s.File], d.last = f, max(d.last, s.File)
		d.bytes.Add(f.footprint() - before)
	}
}

func (d *dataFiles) release(segments []segment) {
	for _, s := range segments {
		f := d.byID[s.File]
		f.refs--
		if f.refs > 0 {
			d.byID[s.File] = f
			continue
		}
		delete(d.byID, s.File)
		d.bytes.Add(-f.footprint())
		if !d.replaying {
			d.unlink(s.File, f.footprint())
		}
	}
}

// unlink leaves a large file to another goroutine, since freeing it can take seconds.
func (d *dataFiles) unlink(id, size int64) {
	path := d.path(id)
	if size <= maxCopied {
		_ = unix.Unlink(path)
		return
	}
	file, _ := os.Open(path)
	_ = unix.Unlink(path)
	go func() { _ = file.Close() }() // a nil file gives only an error
}

// removeUnused removes what a crash has left.
func (d *dataFiles) removeUnused() error {
	entries, err := os.ReadDir(d.dir)
	for _, e := range entries {
		id, _ := strconv.ParseInt(e.Name(), 10, 64)
		if _, used := d.byID[id]; !used {
			err = errors.Join(err, os.Remove(filepath.Join(d.dir, e.Name())))
		}
	}
	return err
}

// localContent reads segments at their own offsets. It keeps one file open, and is safe for concurrent use.
type localContent struct {
	files    *dataFiles
	segments []segment

	mu   sync.RWMutex
	id   int64
	file *os.File
}

// errDamaged is for content that a power loss, or somebody's hand, has cut short or changed.
var errDamaged = errors.New("its content in --temp-dir is damaged or incomplete")

func (c *localContent) ReadAt(p []byte, off int64) (n int, err error) {
	for n < len(p) && err == nil {
		at := off + int64(n)
		i := sort.Search(len(c.segments), func(i int) bool { return c.segments[i].End > at })
		if i == len(c.segments) || at < c.segments[i].Off {
			return n, io.EOF
		}
		part := p[n:][:min(int64(len(p)-n), c.segments[i].End-at)]
		err = c.readFile(c.segments[i].File, part, c.segments[i].Shift+at)
		if err == nil {
			n += len(part)
		}
	}
	if errors.Is(err, io.EOF) || errors.Is(err, fs.ErrNotExist) {
		err = errDamaged
	}
	return n, err
}

func (c *localContent) readFile(id int64, p []byte, off int64) (err error) {
	c.mu.RLock()
	if c.file != nil && c.id == id {
		defer c.mu.RUnlock()
		_, err = c.file.ReadAt(p, off)
		return err
	}
	c.mu.RUnlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	_ = c.file.Close() // a nil file gives only an error
	c.id = id
	c.file, err = os.OpenFile(c.files.path(id), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err == nil {
		_, err = c.file.ReadAt(p, off)
	}
	return err
}

func (c *localContent) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	_ = c.file.Close() // a nil file gives only an error
	c.file = nil
}
