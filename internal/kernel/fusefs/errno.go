package fusefs

import (
	"context"
	"errors"
	"log/slog"
	"syscall"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/dirops"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/fs/writeback"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

// refusal is an errno that this package chose. One from a socket or a disk is not passed on.
type refusal syscall.Errno

func (r refusal) Error() string { return syscall.Errno(r).Error() }

// errnos is searched in order. Whatever it lacks is EIO.
var errnos = []struct {
	err   error
	errno syscall.Errno
}{
	{nodes.ErrStale, syscall.ESTALE},
	{bucket.ErrPrecondition, syscall.ESTALE},
	{upload.ErrNoSpace, syscall.ENOSPC},
	{writeback.ErrFull, syscall.ENOSPC},
	{upload.ErrTooLarge, syscall.EFBIG},
	{bucket.ErrNotFound, syscall.ENOENT},
	{bucket.ErrPermission, syscall.EACCES},
	{bucket.ErrExists, syscall.EEXIST},
	{bucket.ErrNotEmpty, syscall.ENOTEMPTY},
	{bucket.ErrInvalid, syscall.EINVAL},
	{format.ErrNameTooLong, syscall.ENAMETOOLONG},
	{format.ErrBadName, syscall.EINVAL},
	{dirops.ErrCannotMove, syscall.EXDEV},
	{openfile.ErrBusy, syscall.EBUSY},
	{openfile.ErrRemovedFileOpen, syscall.EBUSY},
	{openfile.ErrPassedThrough, syscall.ETXTBSY},
	{openfile.ErrNotOpen, syscall.EBADF},
	{namespace.ErrBucketRoot, syscall.EPERM},
	{namespace.ErrNoAttribute, syscall.ENODATA},
	{namespace.ErrTooMuch, syscall.ENOSPC},
	{upload.ErrTooMany, syscall.EMFILE},
	{upload.ErrSpool, syscall.EIO},
	{openfile.ErrLost, syscall.EIO},
	{errors.ErrUnsupported, syscall.ENOTSUP},
	{bucket.ErrUnavailable, syscall.EIO},
	{context.Canceled, syscall.EINTR},
}

func errnoOf(err error) syscall.Errno {
	if err == nil {
		return 0
	}
	if r, ok := errors.AsType[refusal](err); ok {
		return syscall.Errno(r)
	}
	for _, e := range errnos {
		if errors.Is(err, e.err) {
			return e.errno
		}
	}
	return syscall.EIO
}

// levelOf logs the failures whose errno does not tell the user their cause.
func levelOf(errno syscall.Errno) slog.Level {
	switch errno {
	case syscall.EIO, syscall.ENOSPC, syscall.EMFILE:
		return slog.LevelError
	case syscall.EACCES, syscall.EBUSY, syscall.ETXTBSY:
		return slog.LevelWarn
	case syscall.ESTALE, syscall.EXDEV, syscall.EINVAL:
		return slog.LevelInfo
	default:
		return logging.LevelTrace
	}
}
