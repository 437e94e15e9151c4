package privatedir

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// lock keeps the user's other processes from making a home. Another user could hold any lock that has a known name,
// so each process adds a private file and then locks all such files in order. Of two processes, the later one to list
// them finds the file of the other.
func lock(home string) (unlock func(), err error) {
	prefix := home + "-lock."
	own := prefix + rand.Text()
	err = createOwn(own)
	if err != nil {
		return nil, err
	}
	var held []int
	paths, _ := startingWith(prefix) // without a listing only the usual name is used, and that needs no lock
	for _, path := range paths {
		fd, ok := openPrivate(path)
		if !ok {
			continue
		}
		held = append(held, fd)
		for errors.Is(unix.Flock(fd, unix.LOCK_EX), unix.EINTR) {
			continue
		}
	}
	return func() {
		for _, fd := range held {
			_ = unix.Flock(fd, unix.LOCK_UN) // a child between fork and exec shares the descriptor
			_ = unix.Close(fd)
		}
		_ = unix.Unlink(own)
	}, nil
}

// createOwn fails on a file system that gives new files to another user, where no home could be recognised.
func createOwn(path string) error {
	shared := filepath.Dir(path)
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return &os.PathError{Op: "write in", Path: shared, Err: err}
	}
	var st unix.Stat_t
	err = errors.Join(unix.Fstat(fd, &st), unix.Close(fd))
	if err == nil && int(st.Uid) != os.Geteuid() {
		err = fmt.Errorf("what is made in %s belongs to user %d instead of user %d", shared, st.Uid, os.Geteuid())
	}
	if err != nil {
		_ = unix.Unlink(path)
	}
	return err
}

// openPrivate opens a regular file that no other user can open, and so lock.
func openPrivate(path string) (fd int, ok bool) {
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, false
	}
	var st unix.Stat_t
	err = unix.Fstat(fd, &st)
	if err != nil || st.Mode != unix.S_IFREG|0o600 || int(st.Uid) != os.Geteuid() || st.Nlink > 1 {
		_ = unix.Close(fd)
		return 0, false
	}
	return fd, true
}
