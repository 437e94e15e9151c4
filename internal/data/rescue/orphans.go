package rescue

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/data/privatedir"
)

const (
	// SpoolDir holds the files that mounts are writing. Each carries its mount's flock.
	SpoolDir  = "spool"
	labelsDir = "spool-labels"
	// OrphanAge outlasts the moments in which a living mount's spool file has no lock: after its creation, and during an upgrade.
	OrphanAge = time.Minute

	crashReason = "its mount's process ended before it was stored"
)

// Label says where a spool file belongs, for as long as that holds changes which the bucket lacks.
type Label struct {
	Record
	// HandedOver means that the file is about to lose its lock, and that the mount's next server will take it.
	HandedOver bool `json:"handed_over,omitempty"`
	// Linked means that a write-back queue may have a link to the file, for what it held at an earlier commit.
	Linked bool `json:"linked,omitempty"`
}

func (d Dir) spoolPath(spool string) string {
	return filepath.Join(privatedir.Path(string(d), SpoolDir), spool)
}

func (d Dir) labelPath(spool string) string {
	return filepath.Join(privatedir.Path(string(d), labelsDir), spool)
}

// SetLabel requires the spool file's lock. It writes over the last label in one call, so a kill leaves either of them whole.
func (d Dir) SetLabel(spool string, l Label) error {
	text, err := json.Marshal(l)
	if err != nil {
		return err
	}
	path := d.labelPath(spool)
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if errors.Is(err, fs.ErrNotExist) {
		_ = os.Mkdir(filepath.Dir(path), 0o700) // beside SpoolDir, whose parent has been found to be private
		file, err = os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	}
	if err != nil {
		return err
	}
	_, err = file.Write(text)
	return errors.Join(err, file.Close())
}

// RemoveLabel is for a spool file that has nothing worth keeping.
func (d Dir) RemoveLabel(spool string) { _ = unix.Unlink(d.labelPath(spool)) }

// label returns an empty one if the file is there and says nothing, as it may after a power cut.
func (d Dir) label(spool string) (l Label, found bool) {
	file, err := os.Open(d.labelPath(spool))
	if err != nil {
		return Label{}, !errors.Is(err, fs.ErrNotExist)
	}
	defer file.Close()
	err = json.NewDecoder(file).Decode(&l) // which ignores what is left of a longer label
	if err != nil {
		return Label{}, true
	}
	return l, true
}

// Recover rescues the spool files that dead mounts have left with changes, and removes their others. A file that
// may belong to a living mount, although it has no lock, is left alone unless it is older than minAge.
func (d Dir) Recover(minAge time.Duration) (rescued []File, failure error) {
	spools, err := os.ReadDir(d.spoolPath(""))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	// Another user must not be able to plant a file that this one would upload.
	dir, err := privatedir.Open(string(d), SpoolDir)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	for _, spool := range spools {
		f, err := d.recoverOne(spool.Name(), minAge)
		if f != nil {
			rescued = append(rescued, *f)
		}
		if !errors.Is(err, fs.ErrNotExist) { // its mount has just finished with it
			failure = errors.Join(failure, err)
		}
	}
	d.removeStrayLabels()
	return rescued, failure
}

// recoverOne returns nil unless it has rescued the file.
func (d Dir) recoverOne(spool string, minAge time.Duration) (*File, error) {
	// Even a try for the lock could make a living mount fail to take it.
	if !d.mayBeOrphan(spool, minAge) {
		return nil, nil
	}
	content, err := os.OpenFile(d.spoolPath(spool), os.O_RDWR|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	defer content.Close()
	locked := unix.Flock(int(content.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil
	if !locked || !d.mayBeOrphan(spool, minAge) { // it may have been handed over since
		return nil, nil
	}
	var st unix.Stat_t
	err = unix.Fstat(int(content.Fd()), &st)
	if err != nil {
		return nil, err
	}
	l, labelled := d.label(spool)
	if alreadyRescued := st.Nlink > 1 && !l.Linked; !labelled || alreadyRescued || st.Size <= l.Offset {
		return nil, os.Remove(content.Name())
	}
	l.Time, l.Reason, l.Incomplete = time.Unix(st.Mtim.Unix()).UTC(), crashReason, true
	return d.adopt(spool, l.Record, st.Size)
}

// mayBeOrphan reports whether a spool file that has no lock would be a dead mount's.
func (d Dir) mayBeOrphan(spool string, minAge time.Duration) bool {
	info, err := os.Lstat(d.spoolPath(spool))
	if err != nil || !info.Mode().IsRegular() {
		return false
	}
	l, labelled := d.label(spool)
	return labelled && !l.HandedOver || minAge == 0 || time.Since(info.ModTime()) > minAge
}

// adopt writes the record first, so that the file is never listed without its mark as incomplete.
func (d Dir) adopt(spool string, r Record, size int64) (*File, error) {
	dir, err := privatedir.Open(string(d), filesDir)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	name := fileName(r.Time, spool, r.Object)
	err = d.Describe(name, r)
	if err == nil {
		err = os.Rename(d.spoolPath(spool), d.Path(name))
	}
	if err != nil {
		return nil, err
	}
	return &File{Name: name, Path: d.Path(name), Size: size, Record: r}, nil
}

// removeStrayLabels is safe beside living mounts, since a label is made after its file.
func (d Dir) removeStrayLabels() {
	labels, _ := os.ReadDir(d.labelPath(""))
	for _, l := range labels {
		_, err := os.Lstat(d.spoolPath(l.Name()))
		if errors.Is(err, fs.ErrNotExist) {
			d.RemoveLabel(l.Name())
		}
	}
}
