package logging

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"

	"gopkg.in/natefinch/lumberjack.v2"
)

// fileMode keeps the names of objects from other users. Rotation gives each new file the mode of the last.
const fileMode = 0o600

// openFile opens the file itself because lumberjack waits for the first line,
// and slog drops the errors of writes.
func openFile(o Options) (io.WriteCloser, error) {
	f, err := openUnlessPlanted(o.File)
	if err != nil {
		return nil, err
	}
	path, ok := rotatable(f)
	if !ok {
		return f, nil
	}
	closeToOthers(f)
	closeBackupsToOthers(path)
	if err := f.Close(); err != nil {
		return nil, err
	}
	return &lumberjack.Logger{Filename: path, MaxSize: o.MaxSizeMB, MaxBackups: o.Backups, Compress: o.Compress}, nil
}

// openUnlessPlanted refuses what another user has put in a directory such as /tmp, since they could read or redirect the log.
func openUnlessPlanted(path string) (*os.File, error) {
	const flags = os.O_WRONLY | os.O_CREATE | os.O_APPEND
	f, err := os.OpenFile(path, flags|os.O_EXCL, fileMode)
	if !errors.Is(err, fs.ErrExist) {
		return f, err
	}
	entry, err := os.Lstat(path)
	if err != nil {
		return nil, err
	}
	dir, err := os.Stat(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	const public = fs.ModeSticky | 0o002
	if user := owner(entry); dir.Mode()&public == public && user != os.Geteuid() && user != 0 && user != owner(dir) {
		return nil, fmt.Errorf("%s belongs to user %d, in a directory that anyone may write to", path, user)
	}
	return os.OpenFile(path, flags, fileMode)
}

func owner(info fs.FileInfo) int { return int(info.Sys().(*syscall.Stat_t).Uid) }

// rotatable returns the real path of f if it is a regular file. Rotation
// renames, which must never happen to a pipe, a device or the link /dev/stdout.
func rotatable(f *os.File) (path string, ok bool) {
	info, err := f.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return "", false
	}
	path, err = filepath.EvalSymlinks(f.Name())
	return path, err == nil
}

// closeToOthers makes the user's own file private if everyone may use it. One that is open only
// to its group, or has another owner, was set up that way for a log collector.
func closeToOthers(f *os.File) {
	info, err := f.Stat()
	if err == nil && info.Mode().IsRegular() && owner(info) == os.Geteuid() && info.Mode()&0o007 != 0 {
		_ = f.Chmod(fileMode) // some file systems have no modes
	}
}

// closeBackupsToOthers covers the files that were rotated while the log was open to everyone.
func closeBackupsToOthers(path string) {
	dir, ext := filepath.Dir(path), filepath.Ext(path)
	entries, _ := os.ReadDir(dir)
	for _, e := range entries {
		rest, ok := strings.CutPrefix(e.Name(), strings.TrimSuffix(filepath.Base(path), ext))
		stamp := backupStamp.FindString(rest)
		if !ok || stamp == "" || rest != stamp+ext && rest != stamp+ext+".gz" {
			continue
		}
		f, err := os.OpenFile(filepath.Join(dir, e.Name()), os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
		if err == nil {
			closeToOthers(f)
			_ = f.Close()
		}
	}
}

// backupStamp is what lumberjack puts before the extension of a rotated file.
var backupStamp = regexp.MustCompile(`^-\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d\.\d{3}`)
