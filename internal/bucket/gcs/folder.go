package gcs

import (
	"context"
	"errors"
	"net/http"
	"path"
	"time"

	"github.com/googleapis/gax-go/v2"
	raw "google.golang.org/api/storage/v1"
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

func (h *handle) StatFolder(ctx context.Context, name string) error {
	if checkName(name) != nil {
		return h.describe("stat folder", name, bucket.ErrNotFound)
	}
	_, err := h.api.Folders.Get(h.name, name).Context(ctx).Do(h.callOptions...)
	return h.failed(ctx, "stat folder", name, err)
}

// CreateFolder also creates missing parents, as writing an object does.
func (h *handle) CreateFolder(ctx context.Context, name string) error {
	err := checkName(name)
	if err == nil {
		_, err = h.api.Folders.Insert(h.name, &raw.Folder{Name: name}).Recursive(true).Context(ctx).Do(h.callOptions...)
	}
	if hasStatus(err, http.StatusConflict) {
		return h.describe("create folder", name, bucket.ErrExists)
	}
	return h.failed(ctx, "create folder", name, err)
}

func (h *handle) DeleteFolder(ctx context.Context, name string) error {
	err := checkName(name)
	if err == nil {
		err = h.api.Folders.Delete(h.name, name).Context(ctx).Do(h.callOptions...)
	}
	// The request has no precondition but that the folder be empty.
	if hasStatus(err, http.StatusConflict) || hasStatus(err, http.StatusPreconditionFailed) {
		return h.describe("delete folder", name, bucket.ErrNotEmpty)
	}
	return h.failed(ctx, "delete folder", name, err)
}

func (h *handle) RenameFolder(ctx context.Context, from, to string) error {
	if err := errors.Join(checkName(from), checkName(to)); err != nil {
		return h.failed(ctx, "rename folder", from, err)
	}
	op, err := h.api.Folders.Rename(h.name, from, to).Context(ctx).Do(h.callOptions...)
	if hasStatus(err, http.StatusConflict) {
		return h.describe("rename folder to", to, bucket.ErrExists)
	}
	if err == nil {
		err = h.await(ctx, op)
	}
	return h.failed(ctx, "rename folder", from, err)
}

// await polls op until it is done. It rides out failed polls itself, since the operation goes
// on regardless and a caller could only ask for a second one.
func (h *handle) await(ctx context.Context, op *raw.GoogleLongrunningOperation) error {
	if op == nil || op.Name == "" && !op.Done {
		return errEmptyReply
	}
	pause := gax.Backoff{Initial: firstPoll, Max: slowestPoll}
	for id, failures := path.Base(op.Name), 0; !op.Done; {
		if err := gax.Sleep(ctx, pause.Pause()); err != nil {
			return err
		}
		latest, err := h.poll(ctx, id)
		if err == nil {
			op, failures = latest, 0
		} else if failures++; failures == maxFailedPolls || !errors.Is(err, bucket.ErrUnavailable) {
			return err
		}
	}
	if op.Error == nil {
		return nil
	}
	class := operationClass(codes.Code(op.Error.Code))
	return failf(class, "%v (%s)", class, op.Error.Message)
}

func (h *handle) poll(ctx context.Context, id string) (*raw.GoogleLongrunningOperation, error) {
	limited, cancel := context.WithTimeout(ctx, pollTimeout)
	defer cancel()
	op, err := h.api.Operations.Get(h.name, id).Context(limited).Do(h.callOptions...)
	if err == nil && op == nil {
		err = errEmptyReply
	}
	err = classify(ctx, err)
	if errors.Is(err, bucket.ErrNotApplied) { // true of the poll, but not of the rename
		return nil, failf(bucket.ErrUnavailable, "%v", err)
	}
	return op, err
}

func operationClass(code codes.Code) error {
	switch code {
	case codes.NotFound:
		return bucket.ErrNotFound
	case codes.AlreadyExists:
		return bucket.ErrExists
	case codes.PermissionDenied:
		return bucket.ErrPermission
	case codes.Aborted, codes.DeadlineExceeded, codes.Internal, codes.ResourceExhausted, codes.Unavailable:
		return bucket.ErrUnavailable
	default:
		return bucket.ErrInvalid
	}
}
