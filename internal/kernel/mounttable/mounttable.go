// Package mounttable finds, and removes, the FUSE mounts of this machine. It sends them no request,
// so it works on one that is dead or waiting for its bucket.
package mounttable

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// maxSymlinks is Linux's limit for one path.
const maxSymlinks = 40

// Entry is one mount.
type Entry struct {
	Dir    string
	Root   string // the directory of the file system that shows at Dir; not "/" in a bind mount
	Type   string
	Device string // MAJOR:MINOR
	Owner  int    // of a FUSE mount
}

// IsFUSE reports whether a program serves the mount.
func (e Entry) IsFUSE() bool { return e.Type == "fuse" || strings.HasPrefix(e.Type, "fuse.") }

// Table holds the topmost mount of each mount point.
type Table map[string]Entry

// Read returns the mounts that this process sees.
func Read() (Table, error) {
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return nil, fmt.Errorf("cannot read the mount table; mount /proc: %w", err)
	}
	t := Table{}
	for _, m := range mounts {
		e := Entry{Dir: m.Mountpoint, Root: m.Root, Type: m.FSType, Device: fmt.Sprintf("%d:%d", m.Major, m.Minor)}
		for option := range strings.SplitSeq(m.VFSOptions, ",") {
			if id, ok := strings.CutPrefix(option, "user_id="); ok {
				e.Owner, _ = strconv.Atoi(id)
			}
		}
		t[e.Dir] = e
	}
	return t, nil
}

// RootOf returns a directory at which the root of a FUSE device shows, or "".
func (t Table) RootOf(device string) string {
	for _, dir := range slices.Sorted(maps.Keys(t)) {
		if e := t[dir]; e.IsFUSE() && e.Device == device && e.Root == "/" {
			return dir
		}
	}
	return ""
}

// Count returns at how many mount points a device shows.
func (t Table) Count(device string) (n int) {
	for _, e := range t {
		if e.Device == device {
			n++
		}
	}
	return n
}

// Place is a path, and the mount that it lies in.
type Place struct {
	Mount Entry
	Path  string // absolute
}

// Inside returns the path from the root of the mount's file system, without a leading slash.
func (p Place) Inside() string {
	return strings.TrimPrefix(path.Join(p.Mount.Root, strings.TrimPrefix(p.Path, p.Mount.Dir)), "/")
}

// Locate follows symlinks until name enters a FUSE mount, and takes the rest as it is written.
func (t Table) Locate(name string) (Place, error) {
	at, _, err := t.follow(name, func(string) bool { return false })
	return Place{Mount: t.holder(at), Path: at}, err
}

// Enter follows name until it enters the file system of a FUSE device. It returns the rest as it is written, from the root of that.
func (t Table) Enter(name, device string) (inside string, enters bool) {
	arrived := func(dir string) bool { return t[dir].IsFUSE() && t[dir].Device == device }
	at, rest, err := t.follow(name, arrived)
	return t[at].Root + "/" + rest, err == nil && arrived(at)
}

// follow walks name until its end, or until it has arrived.
func (t Table) follow(name string, arrived func(dir string) bool) (at, rest string, err error) {
	rest = name
	if !path.IsAbs(name) {
		dir, err := unix.Getwd()
		if err != nil {
			return "/", "", fmt.Errorf("cannot find the working directory: %w", err)
		}
		rest = dir + "/" + name
	}
	at = "/"
	for links := 0; rest != "" && !arrived(at); {
		var part string
		part, rest, _ = strings.Cut(rest, "/")
		next := path.Join(at, part)
		if len(next) <= len(at) || t.holder(next).IsFUSE() {
			at = next
			continue
		}
		target, err := os.Readlink(next)
		switch {
		case errors.Is(err, unix.EINVAL):
			at = next
			continue
		case err != nil:
			return "/", "", fmt.Errorf("%s: %w", name, errors.Unwrap(err))
		case links == maxSymlinks:
			return "/", "", fmt.Errorf("%s: %w", name, unix.ELOOP)
		case path.IsAbs(target):
			at = "/"
		}
		links, rest = links+1, target+"/"+rest
	}
	return at, rest, nil
}

func (t Table) holder(name string) Entry {
	for ; name != "/"; name = path.Dir(name) {
		if e, ok := t[name]; ok {
			return e
		}
	}
	return t["/"]
}

// Unmount removes the mount at dir, through fusermount3 if need be. A lazy unmount hides a mount
// that is in use, and ends it when its last file is closed. Any other gives unix.EBUSY for it.
func Unmount(dir string, lazy bool) error {
	flags, args := unix.UMOUNT_NOFOLLOW, "-u"
	if lazy {
		flags, args = flags|unix.MNT_DETACH, "-uz"
	}
	if err := unix.Unmount(dir, flags); !errors.Is(err, unix.EPERM) {
		return err
	}
	helper, err := Helper()
	if err != nil {
		return err
	}
	out, err := exec.Command(helper, args, "--", dir).CombinedOutput()
	if err != nil && len(out) > 0 {
		return errors.New(strings.TrimSpace(string(out)))
	}
	return err
}

// Helper returns the program through which users other than root mount.
func Helper() (string, error) {
	for _, name := range []string{"fusermount3", "/bin/fusermount3", "fusermount", "/bin/fusermount"} {
		if found, err := exec.LookPath(name); err == nil {
			return found, nil
		}
	}
	return "", errors.New("only root can mount without fusermount3; install the fuse3 package")
}
