package bucket

import (
	"errors"
	"fmt"
)

// A store classifies each failure by wrapping one of these.
var (
	ErrNotFound     = errors.New("not found")
	ErrPermission   = errors.New("permission denied")
	ErrPrecondition = errors.New("changed by another client")
	ErrChecksum     = errors.New("checksum mismatch")
	ErrInvalid      = errors.New("refused by the service")
	ErrExists       = errors.New("already exists")
	ErrNotEmpty     = errors.New("folder not empty")
	// ErrUnavailable is a failure that a later attempt may not meet.
	ErrUnavailable = errors.New("service unavailable")
	// ErrNotApplied is an ErrUnavailable whose attempt is known to have changed nothing: the service
	// throttled it, or it had no valid token. It is for package request, which does not pass it on.
	ErrNotApplied = fmt.Errorf("%w", ErrUnavailable)
	// ErrTryPlain comes with the refusal of an upload that had a base or parallel parts. One without them may be allowed.
	ErrTryPlain = errors.New("making the object from parts")
)

// Error is a failure of one of those classes, with a text of its own. It keeps no cause, since a cause
// may hold a secret, or be mistaken for an error of the caller's context.
type Error struct {
	Class error
	Text  string
}

// Errorf returns an *Error.
func Errorf(class error, format string, args ...any) error {
	return &Error{class, fmt.Sprintf(format, args...)}
}

func (e *Error) Error() string { return e.Text }
func (e *Error) Unwrap() error { return e.Class }

// Unless returns err, or nil if err is one of the harmless ones.
func Unless(err error, harmless ...error) error {
	if IsAny(err, harmless...) {
		return nil
	}
	return err
}

// IsAny reports whether err is one of kinds.
func IsAny(err error, kinds ...error) bool {
	for _, kind := range kinds {
		if errors.Is(err, kind) {
			return true
		}
	}
	return false
}
