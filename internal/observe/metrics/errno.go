package metrics

import (
	"slices"
	"syscall"
)

// categories groups the errors that a file system can return as gcsfuse's dashboards expect.
// The commonest comes first, and the last takes whatever is not listed, such as ESTALE.
var categories = [...]struct {
	label  string
	errnos []syscall.Errno
}{
	{"NO_FILE_OR_DIR", []syscall.Errno{syscall.ENOENT}},
	{"NOT_IMPLEMENTED", []syscall.Errno{syscall.ENOSYS}},
	{"FILE_EXISTS", []syscall.Errno{syscall.EEXIST}},
	{"DIR_NOT_EMPTY", []syscall.Errno{syscall.ENOTEMPTY}},
	{"NOT_A_DIR", []syscall.Errno{syscall.ENOTDIR}},
	{"IO_ERROR", []syscall.Errno{syscall.EIO}},
	{"INVALID_ARGUMENT", []syscall.Errno{syscall.EINVAL}},
	{"INTERRUPT_ERROR", []syscall.Errno{syscall.EINTR, syscall.ECANCELED}},
	{"PERM_ERROR", []syscall.Errno{syscall.EACCES, syscall.EPERM, syscall.EROFS, syscall.ETXTBSY}},
	{"FILE_DIR_ERROR", []syscall.Errno{syscall.EISDIR, syscall.EBADF, syscall.EFBIG}},
	{"DEVICE_ERROR", []syscall.Errno{syscall.EXDEV, syscall.ENODEV, syscall.ENXIO, syscall.EPROTO}},
	{"INVALID_OPERATION", []syscall.Errno{syscall.ENOTSUP, syscall.ENOTTY, syscall.ERANGE, syscall.E2BIG, syscall.ESPIPE}},
	{"TOO_MANY_OPEN_FILES", []syscall.Errno{syscall.EMFILE, syscall.ENFILE}},
	{"PROCESS_RESOURCE_MGMT_ERROR", []syscall.Errno{
		syscall.ENOSPC, syscall.EDQUOT, syscall.ENAMETOOLONG, syscall.EAGAIN, syscall.EBUSY, syscall.ENOMEM,
		syscall.ELOOP, syscall.EMLINK, syscall.ENOLCK, syscall.EDEADLK,
	}},
	{"NETWORK_ERROR", []syscall.Errno{
		syscall.ETIMEDOUT, syscall.ENOTCONN, syscall.EPIPE, syscall.EBADMSG, syscall.ECONNREFUSED, syscall.ECONNRESET,
		syscall.ECONNABORTED, syscall.EHOSTDOWN, syscall.EHOSTUNREACH, syscall.ENETDOWN, syscall.ENETUNREACH,
	}},
	{"MISC_ERROR", nil},
}

// categoryOf returns an index into categories.
func categoryOf(errno syscall.Errno) int {
	for i := range categories {
		if slices.Contains(categories[i].errnos, errno) {
			return i
		}
	}
	return len(categories) - 1
}
