package gcsclient

import (
	"context"
	"net/http"
	"path"
	"slices"
	"time"

	raw "google.golang.org/api/storage/v1"
	"google.golang.org/grpc/codes"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
)

func (h *httpProtocol) layout(ctx context.Context, prefix string) (gcs.Layout, error) {
	r, err := call[raw.BucketStorageLayout](ctx, h, http.MethodGet, "/storageLayout", params{"prefix": prefix}, nil)
	if err != nil {
		return gcs.Layout{}, err
	}
	hierarchical := r.HierarchicalNamespace != nil && r.HierarchicalNamespace.Enabled
	return gcs.Layout{Hierarchical: hierarchical, Zonal: r.LocationType == zonalLocation}, nil
}

func (h *httpProtocol) retains(ctx context.Context) (bool, error) {
	r, err := call[raw.Bucket](ctx, h, http.MethodGet, "", nil, nil)
	return err == nil && (r.RetentionPolicy != nil && r.RetentionPolicy.RetentionPeriod > 0 || r.DefaultEventBasedHold), err
}

func (h *httpProtocol) hasPermission(ctx context.Context, permission string) (bool, error) {
	r, err := call[raw.TestIamPermissionsResponse](ctx, h, http.MethodGet, "/iam/testPermissions", params{"permissions": permission}, nil)
	return err == nil && slices.Contains(r.Permissions, permission), err
}

func (h *httpProtocol) statFolder(ctx context.Context, name string) (time.Time, error) {
	folder, err := call[raw.Folder](ctx, h, http.MethodGet, pathOf("folders", name), nil, nil)
	if err != nil {
		return time.Time{}, err
	}
	return parseTime(folder.CreateTime), nil
}

func (h *httpProtocol) listFolders(ctx context.Context, q bucket.Query, created map[string]time.Time) (next string, err error) {
	reply, err := call[raw.Folders](ctx, h, http.MethodGet, "/folders", params{
		"prefix": q.Prefix, "delimiter": "/", "startOffset": q.From, "endOffset": q.Before, "pageSize": decimal(q.Limit), "pageToken": q.PageToken,
	}, nil)
	if err != nil {
		return "", err
	}
	for _, folder := range reply.Items {
		created[folder.Name] = parseTime(folder.CreateTime)
	}
	return reply.NextPageToken, nil
}

// conflictMeans gives the status 409 the meaning that it has in one call about a folder.
func conflictMeans(class, err error) error {
	if hasStatus(err, http.StatusConflict) {
		return bucket.Errorf(class, "%v", class)
	}
	return err
}

func (h *httpProtocol) createFolder(ctx context.Context, name string) error {
	_, err := call[raw.Folder](ctx, h, http.MethodPost, "/folders", params{"recursive": "true"}, &raw.Folder{Name: name})
	return conflictMeans(bucket.ErrExists, err)
}

func (h *httpProtocol) deleteFolder(ctx context.Context, name string) error {
	return conflictMeans(bucket.ErrNotEmpty, h.remove(ctx, h.withQuery(h.bucketURL+pathOf("folders", name), nil)))
}

func (h *httpProtocol) renameFolder(ctx context.Context, from, to string) (operation, error) {
	op, err := h.operation(ctx, http.MethodPost, pathOf("folders", from, "renameTo", "folders", to))
	return op, conflictMeans(bucket.ErrExists, err)
}

func (h *httpProtocol) poll(ctx context.Context, name string) (operation, error) {
	return h.operation(ctx, http.MethodGet, pathOf("operations", path.Base(name)))
}

// operation makes a call whose reply is an operation.
func (h *httpProtocol) operation(ctx context.Context, method, path string) (operation, error) {
	op, err := call[raw.GoogleLongrunningOperation](ctx, h, method, path, nil, nil)
	switch {
	case err != nil:
		return operation{}, err
	case op.Error == nil:
		return operation{name: op.Name, done: op.Done}, nil
	}
	return operation{name: op.Name, done: op.Done, code: codes.Code(op.Error.Code), message: op.Error.Message}, nil
}
