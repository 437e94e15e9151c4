package bucket

import "fmt"

// ErrNotApplied is an ErrUnavailable whose attempt is known to have changed nothing: the service
// throttled it, or it had no valid token. It is for package retry, which does not pass it on.
var ErrNotApplied = fmt.Errorf("%w", ErrUnavailable)
