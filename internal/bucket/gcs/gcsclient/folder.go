package gcsclient

import (
	"context"
	"errors"
	"net/http"
	"path"
	"time"

	raw "google.golang.org/api/storage/v1"
	"google.golang.org/grpc/codes"

	"github.com/cistern-fs/cistern/internal/bucket"
)

func (h *handle) StatFolder(ctx context.Context, name string) (time.Time, error) {
	if checkName(name) != nil {
		return time.Time{}, h.describe("stat folder", name, bucket.ErrNotFound)
	}
	folder, err := h.api.Folders.Get(h.name, name).Context(ctx).Do(h.callOptions...)
	if err != nil {
		return time.Time{}, h.failed(ctx, "stat folder", name, err)
	}
	return createTime(folder), nil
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
		err = await(ctx, fromOperation(op), h.poll)
	}
	return h.failed(ctx, "rename folder", from, err)
}

func (h *handle) poll(ctx context.Context, name string) (operation, error) {
	op, err := h.api.Operations.Get(h.name, path.Base(name)).Context(ctx).Do(h.callOptions...)
	return fromOperation(op), err
}

func fromOperation(op *raw.GoogleLongrunningOperation) operation {
	switch {
	case op == nil:
		return operation{}
	case op.Error == nil:
		return operation{name: op.Name, done: op.Done}
	}
	return operation{name: op.Name, done: op.Done, code: codes.Code(op.Error.Code), message: op.Error.Message}
}
