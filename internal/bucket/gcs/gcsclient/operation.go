package gcsclient

import (
	"context"
	"errors"
	"time"

	"github.com/googleapis/gax-go/v2"
	"google.golang.org/grpc/codes"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	firstPoll   = 20 * time.Millisecond
	slowestPoll = time.Second
	pollTimeout = 5 * time.Second
	// maxFailedPolls is how many polls in a row may fail before a rename's outcome is unknown.
	maxFailedPolls = 10
)

// operation is a long-running change, such as the rename of a folder.
type operation struct {
	name    string
	done    bool
	code    codes.Code
	message string
}

func (op operation) empty() bool { return op.name == "" && !op.done }

// await polls op until it is done. It repeats failed polls itself, since the operation goes
// on regardless and a caller could only ask for a second one.
func (h *handle) await(ctx context.Context, op operation) error {
	if op.empty() {
		return errEmptyReply
	}
	pause := gax.Backoff{Initial: firstPoll, Max: slowestPoll}
	for failures := 0; !op.done; {
		if failures == 0 {
			bucket.ReportProgress(ctx)
		}
		err := gax.Sleep(ctx, pause.Pause())
		if err != nil {
			return err
		}
		latest, err := h.poll(ctx, op.name)
		if err == nil {
			op, failures = latest, 0
			continue
		}
		failures++
		if failures == maxFailedPolls || !errors.Is(err, bucket.ErrUnavailable) {
			return err
		}
	}
	if op.code == codes.OK {
		return nil
	}
	class := classOf(op.code)
	if errors.Is(class, bucket.ErrNotApplied) {
		class = bucket.ErrUnavailable
	}
	return bucket.Errorf(class, "%v (%s)", class, op.message)
}

func (h *handle) poll(ctx context.Context, name string) (operation, error) {
	limited, cancel := context.WithTimeout(ctx, pollTimeout)
	defer cancel()
	op, err := h.via.poll(limited, name)
	if err == nil && op.empty() {
		err = errEmptyReply
	}
	err = classify(ctx, err)
	if errors.Is(err, bucket.ErrNotApplied) { // That is true of the poll, but not of the rename.
		err = bucket.Errorf(bucket.ErrUnavailable, "%v", err)
	}
	return op, err
}
