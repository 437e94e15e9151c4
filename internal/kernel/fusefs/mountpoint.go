package fusefs

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
	"github.com/cistern-fs/cistern/internal/kernel/proc"
)

const (
	device           = "/dev/fuse"
	descriptorPrefix = "/dev/fd/"
	// answerTimeout is how long a mount may take to show whether it lives.
	answerTimeout = 2 * time.Second
)

// MountPoint is a directory that is ready to be mounted on, or a descriptor that another process has mounted.
type MountPoint struct {
	path     string
	byParent bool
	fd       int    // if byParent
	device   string // MAJOR:MINOR if byParent, and the kernel tells
}

func (p MountPoint) String() string { return p.path }

// Prepare checks that name can be mounted on, and clears a dead mount from it.
func Prepare(name string, log *slog.Logger) (MountPoint, error) {
	if number, ok := strings.CutPrefix(name, descriptorPrefix); ok {
		fd, err := strconv.Atoi(number)
		if err != nil || !isDevice(fd) {
			return MountPoint{}, fmt.Errorf("%s is not an open descriptor of %s; pass one that has been mounted, or name a directory", name, device)
		}
		return MountPoint{path: name, byParent: true, fd: fd, device: proc.FUSEDevice(fd)}, nil
	}
	if err := unix.Access(device, unix.R_OK|unix.W_OK); errors.Is(err, unix.ENOENT) {
		return MountPoint{}, fmt.Errorf("%[1]s is missing; run modprobe fuse, or start the container with --device %[1]s", device)
	} else if errors.Is(err, unix.EACCES) {
		return MountPoint{}, fmt.Errorf("this user may not open %s; give it mode 0666, as the fuse3 package does, or mount as root", device)
	}
	dir, err := vacate(name, log)
	if err != nil {
		return MountPoint{}, err
	}
	if info, err := os.Stat(dir); err != nil {
		return MountPoint{}, fmt.Errorf("cannot mount on %s (%w); name a directory that exists", name, errors.Unwrap(err))
	} else if !info.IsDir() {
		return MountPoint{}, fmt.Errorf("the mount point %s is not a directory; name one that is", name)
	}
	return MountPoint{path: dir}, nil
}

// MountedByParent returns the descriptor that name stands for, or nil if name is a directory.
func MountedByParent(name string) (*os.File, error) {
	if !strings.HasPrefix(name, descriptorPrefix) {
		return nil, nil
	}
	point, err := Prepare(name, nil)
	if err != nil {
		return nil, err
	}
	unix.CloseOnExec(point.fd)
	return os.NewFile(uintptr(point.fd), name), nil
}

// Adopt closes a file that has been mounted, and returns a name for it that Prepare takes.
func Adopt(mounted *os.File) (string, error) {
	defer mounted.Close()
	fd, err := unix.FcntlInt(mounted.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	return descriptorPrefix + strconv.Itoa(fd), err
}

// vacate returns name without its symlinks, once no FUSE mount is there.
func vacate(name string, log *slog.Logger) (string, error) {
	for {
		table, err := mounttable.Read()
		if err != nil {
			return "", err
		}
		place, err := table.Locate(name)
		if errors.Is(err, unix.ENOENT) {
			return "", fmt.Errorf("the mount point %s does not exist; create it with mkdir", name)
		} else if err != nil {
			return "", fmt.Errorf("cannot mount on %w", err)
		}
		if !place.IsFUSEMountPoint() {
			return place.Path, nil
		}
		if !isDead(place.Path) {
			return "", fmt.Errorf("the mount point %s is busy with a %s mount; unmount that first, or choose another directory", name, place.Mount.Type)
		}
		if err := mounttable.Unmount(place.Path, true); err != nil {
			return "", fmt.Errorf("cannot clear the dead mount on %s; run umount on it as root: %w", name, err)
		}
		log.Warn("cleared a mount whose process had died", "dir", place.Path)
	}
}

// LiveMountAt returns the FUSE mount on the directory name, unless there is none or its process has died.
func LiveMountAt(name string) (entry mounttable.Entry, found bool) {
	table, _ := mounttable.Read() // without it, no mount is found
	place, err := table.Locate(name)
	return place.Mount, err == nil && place.IsFUSEMountPoint() && !isDead(place.Path)
}

// isDead uses statfs, which the kernel never answers from a cache.
func isDead(dir string) bool {
	answer := make(chan error, 1)
	go func() { answer <- unix.Statfs(dir, new(unix.Statfs_t)) }()
	select {
	case err := <-answer:
		return errors.Is(err, unix.ENOTCONN) || errors.Is(err, unix.ECONNABORTED)
	case <-time.After(answerTimeout):
		return false
	}
}

// MountedReadOnly reports whether another process is known to have made the mount read-only.
func (p MountPoint) MountedReadOnly() bool {
	return p.byParent && p.device != "" && mounttable.IsReadOnly(p.device)
}

// Reentry returns a function for a path that leaves the mount, as a symlink's target may. It is given that path,
// either absolute or starting with the ".." of the mount's root, and returns the rest of it if it leads back in.
func (p MountPoint) Reentry() func(outside string) (inside string, returns bool) {
	table, _ := mounttable.Read() // without it, no path leads back
	root, device := p.path, p.deviceNumber()
	if p.byParent {
		root = table.RootOf(device)
	}
	return func(outside string) (string, bool) {
		if above, relative := strings.CutPrefix(outside, ".."); relative {
			outside = path.Dir(root) + above
		}
		return table.Enter(outside, device)
	}
}

// deviceNumber returns MAJOR:MINOR of the mount, or "" if the kernel does not tell.
func (p MountPoint) deviceNumber() string {
	if p.byParent {
		return p.device
	}
	table, _ := mounttable.Read()
	return table[p.path].Device
}
