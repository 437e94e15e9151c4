// Package rescue keeps the content of files that could not be stored, with a record of where each belongs.
//
// It has no lock of its own. A file that a mount may still commit carries that mount's flock.
package rescue

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/privatedir"
)

const (
	filesDir   = "rescued"
	recordsDir = "rescue-records"
	// recordBytes is the block that a record takes.
	recordBytes = 4096
)

// Errors of Open.
var (
	ErrUnknown = errors.New("no such rescued file")
	// ErrInUse is for a file that its mount still has open, and may yet commit.
	ErrInUse = errors.New("a running mount, or another cistern rescue, still has this file open")
)

// Record says where a rescued file belongs.
type Record struct {
	Endpoint string           `json:"endpoint,omitempty"` // "" is the store's own
	Bucket   string           `json:"bucket"`
	Object   string           `json:"object"`
	Replaces bucket.VersionID `json:"generation"` // that the file was to replace; 0 if it was new
	// AppendableSize is the size that Replaces had, if it could still grow.
	AppendableSize *int64 `json:"unfinalized_size,omitempty"`
	// Offset is where the content starts. The file is a hole before it.
	Offset int64 `json:"offset"`
	// StartLost means that some bytes before Offset were only in an upload that was never finished.
	// Otherwise they are those of Replaces.
	StartLost bool      `json:"start_lost"`
	Time      time.Time `json:"time"`
	Reason    string    `json:"reason"`
	// Incomplete marks what a crash has left. Its writer may not have finished it.
	Incomplete bool `json:"incomplete,omitempty"`
}

// File is a rescued file. If no Record was kept, that has only a time.
type File struct {
	Name  string `json:"name"`
	Path  string `json:"path"`
	Size  int64  `json:"size"`
	InUse bool   `json:"in_use"`
	// Changes is set only for a write-back queue, whose Object is the directory that its mount showed.
	Changes int `json:"changes,omitempty"`
	Record
}

// Dir is a --temp-dir.
type Dir string

// Path returns where the rescued file called name lies.
func (d Dir) Path(name string) string {
	return filepath.Join(privatedir.Path(string(d), filesDir), name)
}

func (d Dir) recordPath(name string) string {
	return filepath.Join(privatedir.Path(string(d), recordsDir), name+".json")
}

// Link gives the file at path a second name, which recalls the object's, and returns that.
func (d Dir) Link(path, object string) (name string, err error) {
	dir, err := privatedir.Open(string(d), filesDir)
	if err != nil {
		return "", err
	}
	defer dir.Close()
	name = fileName(time.Now(), rand.Text(), object)
	err = unix.Linkat(unix.AT_FDCWD, path, int(dir.Fd()), name, 0)
	if err != nil {
		return "", &os.PathError{Op: "link into", Path: dir.Name(), Err: err}
	}
	return name, nil
}

// Keep rescues a file of some size, and returns its name. It links the file at path, or without one copies content from r.Offset on.
func (d Dir) Keep(r Record, size int64, path string, content io.ReaderAt) (name string, err error) {
	if path != "" {
		name, err = d.Link(path, r.Object)
	} else {
		name, err = d.copy(r, size, content)
	}
	if err != nil {
		return "", err
	}
	return name, d.Describe(name, r)
}

func (d Dir) copy(r Record, size int64, content io.ReaderAt) (name string, err error) {
	dir, err := privatedir.Open(string(d), filesDir)
	if err != nil {
		return "", err
	}
	defer dir.Close()
	name = fileName(time.Now(), rand.Text(), r.Object)
	file, err := os.OpenFile(d.Path(name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return "", err
	}
	_, err = io.Copy(io.NewOffsetWriter(file, r.Offset), io.NewSectionReader(content, r.Offset, size-r.Offset))
	err = errors.Join(err, file.Truncate(size), file.Sync(), file.Close())
	if err != nil {
		_ = os.Remove(file.Name())
	}
	return name, err
}

func fileName(at time.Time, random, object string) string {
	return fmt.Sprintf("%s-%.6s-%.100s", at.UTC().Format("20060102T150405Z"), random, strings.Map(plain, path.Base(object)))
}

func plain(r rune) rune {
	if r >= 'a' && r <= 'z' || r >= 'A' && r <= 'Z' || r >= '0' && r <= '9' || r == '.' || r == '-' {
		return r
	}
	return '_'
}

// Describe writes or replaces a file's record.
func (d Dir) Describe(name string, r Record) error {
	dir, err := privatedir.Open(string(d), recordsDir)
	if err != nil {
		return err
	}
	defer dir.Close()
	text, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return renameio.WriteFile(d.recordPath(name), text, 0o600)
}

// List returns the rescued files, oldest first.
func (d Dir) List() ([]File, error) {
	files := []File{}
	entries, err := os.ReadDir(d.Path(""))
	if errors.Is(err, fs.ErrNotExist) {
		_, err = os.Stat(string(d))
	}
	if err != nil {
		return nil, err
	}
	for _, e := range entries {
		f, content, err := d.Open(e.Name())
		switch {
		case err == nil:
			_ = content.Close()
		case errors.Is(err, ErrUnknown): // it has just been removed, or is not a regular file
			continue
		case !errors.Is(err, ErrInUse):
			return nil, err
		}
		files = append(files, f)
	}
	return files, nil
}

// Usage returns the disk space of the rescued files, apart from those that are still spool files too.
func (d Dir) Usage() (bytes int64) {
	entries, _ := os.ReadDir(d.Path(""))
	for _, e := range entries {
		bytes += d.UsageOf(e.Name())
	}
	return bytes
}

// UsageOf is Usage for one file.
func (d Dir) UsageOf(name string) int64 {
	var st unix.Stat_t
	err := unix.Lstat(d.Path(name), &st)
	if err != nil || st.Nlink > 1 {
		return 0
	}
	return st.Blocks*512 + recordBytes
}

// Open returns a rescued file with its content, locked, for the caller to close. With ErrInUse it
// returns only the description.
func (d Dir) Open(name string) (File, *os.File, error) {
	unknown := fmt.Errorf("%w in %s; cistern rescue list shows them", ErrUnknown, d)
	info, err := os.Lstat(d.Path(name))
	if errors.Is(err, fs.ErrPermission) {
		return File{}, nil, err
	}
	if err != nil || name != filepath.Base(name) || !info.Mode().IsRegular() {
		return File{}, nil, unknown
	}
	// Another user must not be able to plant a file that this one would upload.
	dir, err := privatedir.Open(string(d), filesDir)
	if err != nil {
		return File{}, nil, err
	}
	defer dir.Close()
	content, err := os.OpenFile(d.Path(name), os.O_RDWR, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return File{}, nil, unknown
	}
	if err != nil {
		return File{}, nil, err
	}
	lockErr := unix.Flock(int(content.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	// Only after the lock: until then its mount may have changed or removed it.
	f, err := d.stat(name)
	f.InUse = errors.Is(lockErr, unix.EWOULDBLOCK)
	switch {
	case err != nil:
		err = unknown
	case f.InUse:
		err = ErrInUse
	default:
		return f, content, nil
	}
	_ = content.Close()
	return f, nil, err
}

func (d Dir) stat(name string) (File, error) {
	f := File{Name: name, Path: d.Path(name)}
	info, err := os.Lstat(f.Path)
	if err != nil {
		return File{}, err
	}
	f.Size = info.Size()
	text, _ := os.ReadFile(d.recordPath(name))
	err = json.Unmarshal(text, &f.Record)
	if err != nil {
		f.Record = Record{Time: info.ModTime().UTC()}
	}
	return f, nil
}

// Drop deletes a file that no mount is using.
func (d Dir) Drop(name string) error {
	_, content, err := d.Open(name)
	if err != nil {
		return err
	}
	defer content.Close()
	return d.Remove(name)
}

// Remove deletes a file and its record.
func (d Dir) Remove(name string) error {
	err := os.Remove(d.Path(name))
	if err == nil {
		_ = os.Remove(d.recordPath(name))
	}
	return err
}
