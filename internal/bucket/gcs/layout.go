package gcs

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	getPermission = "storage.objects.get"
	// probeName is looked up only to see whether the lookup is allowed.
	probeName = ".cistern-probe"
)

func (h *handle) Layout(ctx context.Context, prefix string) (bucket.Layout, error) {
	layout, err := h.fetchLayout(ctx, prefix)
	if err == nil {
		h.hierarchical.Store(layout.Hierarchical)
		return layout, nil
	}
	if unanswered(ctx, err) {
		return bucket.Layout{}, err
	}
	// The call needs the right to list, and an emulator may not know it and say so with any status.
	// A bucket that can be read all the same is taken to be flat.
	return bucket.Layout{}, h.checkReadable(ctx, prefix)
}

// unanswered reports whether err says nothing about the bucket or the caller's rights.
func unanswered(ctx context.Context, err error) bool {
	return err != nil && (errors.Is(err, bucket.ErrUnavailable) || ctx.Err() != nil)
}

func (h *handle) fetchLayout(ctx context.Context, prefix string) (bucket.Layout, error) {
	call := h.api.Buckets.GetStorageLayout(h.name).Context(ctx)
	if prefix != "" {
		call.Prefix(prefix)
	}
	r, err := call.Do(h.callOptions...)
	if err == nil && r == nil {
		err = errEmptyReply
	}
	if err != nil {
		return bucket.Layout{}, h.failed(ctx, "open", prefix, err)
	}
	hierarchical := r.HierarchicalNamespace != nil && r.HierarchicalNamespace.Enabled
	return bucket.Layout{Hierarchical: hierarchical, Zonal: r.LocationType == "zone"}, nil
}

// checkReadable returns nil if the bucket exists and the caller may list or get objects under prefix.
func (h *handle) checkReadable(ctx context.Context, prefix string) error {
	_, listErr := h.List(ctx, bucket.Query{Prefix: prefix, Limit: 1})
	if errors.Is(listErr, bucket.ErrNotFound) {
		return failf(bucket.ErrNotFound, "the bucket %q does not exist; check its name", h.name)
	}
	if !errors.Is(listErr, bucket.ErrPermission) {
		return listErr
	}
	allowed, err := h.mayGet(ctx, prefix)
	if allowed || err != nil {
		return err
	}
	return listErr
}

// mayGet asks in two ways. The service refuses a lookup of a missing object to a caller who may not
// list, while a test of permissions misses a right that is held under prefix only.
func (h *handle) mayGet(ctx context.Context, prefix string) (bool, error) {
	_, err := h.Stat(ctx, cmp.Or(prefix, probeName))
	if unanswered(ctx, err) {
		return false, err
	}
	if err == nil || errors.Is(err, bucket.ErrNotFound) {
		return true, nil
	}
	held, err := h.api.Buckets.TestIamPermissions(h.name, []string{getPermission}).Context(ctx).Do(h.callOptions...)
	err = h.failed(ctx, "open", prefix, err)
	if unanswered(ctx, err) {
		return false, err
	}
	return held != nil && slices.Contains(held.Permissions, getPermission), nil
}
