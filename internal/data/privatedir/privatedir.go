// Package privatedir gives each user a directory of their own inside one that anyone may share.
//
// That home is called cistern-UID. If someone else has taken the name, it is cistern-UID.RANDOM.
package privatedir

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Path returns where the calling user's directory called sub lies under shared. It never leads into
// a directory that another user has made, or could make before the path is used.
func Path(shared, sub string) string {
	home, found := findHome(shared)
	switch {
	case found:
	case usualNameIsSafe(shared):
		home = usualHome(shared)
	default:
		home = newSubstitute(shared)
	}
	return filepath.Join(home, sub)
}

// usualNameIsSafe reports whether the name is free, in a directory where others cannot take it.
func usualNameIsSafe(shared string) bool {
	var st unix.Stat_t
	taken := unix.Lstat(usualHome(shared), &st) == nil
	return !taken && (unix.Stat(shared, &st) != nil || st.Mode&(unix.S_IWGRP|unix.S_IWOTH) == 0)
}

// Open opens the directory called sub in the user's home, making what is missing. It refuses one that is a symlink,
// belongs to someone else or is open to all others: they could read or plant files there.
// One that is open only to its group is made private again, since Kubernetes opens every directory
// of a volume to the pod's fsGroup each time the pod starts.
func Open(shared, sub string) (*os.File, error) {
	if err := os.MkdirAll(shared, 0o755); err != nil {
		return nil, err
	}
	home, err := ensureHome(shared)
	if err != nil {
		return nil, err
	}
	own, err := openOwn(unix.AT_FDCWD, home, home)
	if err != nil {
		return nil, err
	}
	defer own.Close()
	return openOwn(int(own.Fd()), sub, filepath.Join(home, sub))
}

func openOwn(parent int, name, path string) (*os.File, error) {
	// O_PATH opens a symlink or another user's directory too, so that the refusal can say which it is.
	const flags = unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC
	fd, err := unix.Openat(parent, name, flags, 0)
	if errors.Is(err, unix.ENOENT) { // only then, since even a mkdir that fails waits for a frozen disk
		err = unix.Mkdirat(parent, name, 0o700)
		if err != nil && !errors.Is(err, unix.EEXIST) {
			return nil, &os.PathError{Op: "mkdir", Path: path, Err: err}
		}
		fd, err = unix.Openat(parent, name, flags, 0)
	}
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	err = ensurePrivate(fd, path)
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), path), nil
}

func ensurePrivate(fd int, path string) error {
	var st unix.Stat_t
	err := unix.Fstat(fd, &st)
	switch {
	case err != nil:
		return &os.PathError{Op: "stat", Path: path, Err: err}
	case st.Mode&unix.S_IFMT != unix.S_IFDIR:
		return fmt.Errorf("%s is a symlink or a file where a private directory must be", path)
	case int(st.Uid) != os.Geteuid():
		return fmt.Errorf("%s belongs to user %d instead of user %d", path, st.Uid, os.Geteuid())
	case st.Mode&unix.S_IRWXO != 0:
		return fmt.Errorf("%s has mode %04o but must have 0700", path, st.Mode&0o777)
	case st.Mode&unix.S_IRWXG != 0:
		return closeToGroup(fd, path)
	}
	return nil
}

// closeToGroup changes the directory that was checked, whatever its path leads to by now.
// Fchmod refuses an O_PATH descriptor, so it names "." under it.
func closeToGroup(fd int, path string) error {
	err := unix.Fchmodat(fd, ".", 0o700, 0)
	if err != nil {
		return &os.PathError{Op: "chmod", Path: path, Err: err}
	}
	return nil
}
