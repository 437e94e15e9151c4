// Package rescue keeps the content of files that could not be stored, with a record of where each belongs.
//
// It has no lock of its own. A file that a mount may still commit carries that mount's flock.
package rescue

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/privatedir"
)

const (
	filesDir   = "rescued"
	recordsDir = "rescue-records"
)

// ErrInUse is for a file that its mount still has open, and may yet commit.
var ErrInUse = errors.New("a running mount still has this file open")

// Record says where a rescued file belongs.
type Record struct {
	Bucket     string `json:"bucket"`
	Object     string `json:"object"`
	Generation int64  `json:"generation"` // that the file was to replace; 0 if it was new
	// Offset is where the content starts. The file is a hole before it.
	Offset int64     `json:"offset"`
	Time   time.Time `json:"time"`
	Reason string    `json:"reason"`
}

// File is a rescued file. Its Record is empty if none was kept.
type File struct {
	Name  string `json:"name"`
	Path  string `json:"path"`
	Size  int64  `json:"size"`
	InUse bool   `json:"in_use"`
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

// Link gives the file at source a second name, which recalls the object's, and returns that.
func (d Dir) Link(source, object string) (name string, err error) {
	dir, err := privatedir.Open(string(d), filesDir)
	if err != nil {
		return "", err
	}
	defer dir.Close()
	name = fmt.Sprintf("%s-%.6s-%.100s", time.Now().UTC().Format("20060102T150405Z"), rand.Text(), strings.Map(plain, path.Base(object)))
	err = unix.Linkat(unix.AT_FDCWD, source, int(dir.Fd()), name, 0)
	if err != nil {
		return "", &os.PathError{Op: "link into", Path: dir.Name(), Err: err}
	}
	return name, nil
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
	entries, err := os.ReadDir(d.Path(""))
	if errors.Is(err, fs.ErrNotExist) {
		_, err = os.Stat(string(d))
	}
	files := []File{}
	for _, e := range entries {
		f, content, err := d.Open(e.Name())
		if err == nil {
			_ = content.Close()
		}
		if err == nil || errors.Is(err, ErrInUse) {
			files = append(files, f)
		}
	}
	return files, err
}

// Open returns a rescued file with its content, locked, for the caller to close. With ErrInUse it
// returns only the description.
func (d Dir) Open(name string) (File, *os.File, error) {
	f := File{Name: name, Path: d.Path(name)}
	info, err := os.Lstat(f.Path)
	if err != nil || name != filepath.Base(name) || !info.Mode().IsRegular() {
		return f, nil, fmt.Errorf("%s holds no rescued file called %q; cistern rescue list shows them", d, name)
	}
	// Another user must not be able to plant a file that this one would upload.
	dir, err := privatedir.Open(string(d), filesDir)
	if err != nil {
		return f, nil, err
	}
	defer dir.Close()
	f.Size = info.Size()
	text, _ := os.ReadFile(d.recordPath(name))
	err = json.Unmarshal(text, &f.Record)
	if err != nil {
		f.Record = Record{Time: info.ModTime().UTC()}
	}
	content, err := os.Open(f.Path)
	if err != nil {
		return f, nil, err
	}
	err = unix.Flock(int(content.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		_ = content.Close()
		f.InUse = true
		return f, nil, fmt.Errorf("%s: %w", name, ErrInUse)
	}
	return f, content, nil
}

// Remove deletes a file and its record.
func (d Dir) Remove(name string) error {
	err := os.Remove(d.Path(name))
	if err == nil {
		_ = os.Remove(d.recordPath(name))
	}
	return err
}
