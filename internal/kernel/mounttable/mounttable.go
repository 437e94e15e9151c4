// Package mounttable finds, and removes, the FUSE mounts of this machine. It sends them no request,
// so it works on one that is dead or waiting for its bucket.
package mounttable

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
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
		e := Entry{Dir: m.Mountpoint, Root: m.Root, Type: m.FSType, Device: deviceOf(m)}
		for option := range strings.SplitSeq(m.VFSOptions, ",") {
			if id, ok := strings.CutPrefix(option, "user_id="); ok {
				e.Owner, _ = strconv.Atoi(id)
			}
		}
		t[e.Dir] = e
	}
	return t, nil
}

func deviceOf(m *mountinfo.Info) string { return fmt.Sprintf("%d:%d", m.Major, m.Minor) }

// IsReadOnly looks for the file system whose device is MAJOR:MINOR in the mount table of every process
// that can be seen. It reports false if that is writable, or is in none of them.
func IsReadOnly(device string) bool {
	others, _ := filepath.Glob("/proc/[0-9]*")
	seen := map[string]bool{}
	for _, process := range append([]string{"/proc/self"}, others...) {
		namespace, err := os.Readlink(process + "/ns/mnt") // another user's process hides this, but not its table
		if err == nil && seen[namespace] {
			continue
		}
		seen[namespace] = true
		text, _ := os.ReadFile(process + "/mountinfo")
		found, _ := mountinfo.GetMountsFromReader(bytes.NewReader(text), func(m *mountinfo.Info) (skip, stop bool) {
			return deviceOf(m) != device, deviceOf(m) == device
		})
		if len(found) > 0 {
			// These are the options of the file system. A read-only bind mount says nothing of the others.
			return slices.Contains(strings.Split(found[0].VFSOptions, ","), "ro")
		}
	}
	return false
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

// IsFUSEMountPoint reports whether the place is the very directory on which a FUSE file system is mounted.
func (p Place) IsFUSEMountPoint() bool { return p.Mount.Dir == p.Path && p.Mount.IsFUSE() }

// Locate follows symlinks until name enters a FUSE mount, and takes the rest as it is written.
func (t Table) Locate(name string) (Place, error) {
	at, _, err := t.follow(name, func(string) bool { return false })
	return Place{Mount: t.mountOf(at), Path: at}, err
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
		if len(next) <= len(at) || t.mountOf(next).IsFUSE() {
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

func (t Table) mountOf(name string) Entry {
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
