// Package privatedir gives each user a directory of their own inside one that anyone may share.
package privatedir

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Path returns where the calling user's directory called sub lies under shared.
func Path(shared, sub string) string {
	return filepath.Join(shared, fmt.Sprintf("cistern-%d", os.Geteuid()), sub)
}

// Open opens Path(shared, sub), making what is missing. It refuses a directory that is a symlink,
// belongs to someone else or is open to others: they could read or plant files there.
func Open(shared, sub string) (*os.File, error) {
	if err := os.MkdirAll(shared, 0o755); err != nil {
		return nil, err
	}
	path := Path(shared, sub)
	own, err := openOwn(unix.AT_FDCWD, filepath.Dir(path), filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	defer own.Close()
	return openOwn(int(own.Fd()), sub, path)
}

func openOwn(parent int, name, path string) (*os.File, error) {
	if err := unix.Mkdirat(parent, name, 0o700); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, &os.PathError{Op: "mkdir", Path: path, Err: err}
	}
	var st unix.Stat_t
	// O_PATH opens a symlink or another user's directory too, so that the refusal can say which it is.
	fd, err := unix.Openat(parent, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	dir := os.NewFile(uintptr(fd), path)
	switch err = unix.Fstat(fd, &st); {
	case err != nil:
		err = &os.PathError{Op: "stat", Path: path, Err: err}
	case st.Mode&unix.S_IFMT != unix.S_IFDIR:
		err = fmt.Errorf("%s is a symlink or a file where a private directory must be", path)
	case int(st.Uid) != os.Geteuid():
		err = fmt.Errorf("%s belongs to user %d instead of user %d", path, st.Uid, os.Geteuid())
	case st.Mode&0o077 != 0:
		err = fmt.Errorf("%s has mode %04o but must have 0700", path, st.Mode&0o777)
	default:
		return dir, nil
	}
	_ = dir.Close()
	return nil, err
}
