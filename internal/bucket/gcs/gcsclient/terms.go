package gcsclient

import (
	"context"

	"github.com/cistern-fs/cistern/internal/bucket/gcs"
)

func (h *handle) Terms(ctx context.Context) (gcs.Terms, error) {
	r, err := h.api.Buckets.Get(h.name).Context(ctx).Do(h.callOptions...)
	if err == nil && r == nil {
		err = errEmptyReply
	}
	if err != nil {
		return gcs.Terms{}, h.failed(ctx, "describe", "", err)
	}
	return gcs.Terms{
		StorageClass: r.StorageClass,
		Autoclass:    r.Autoclass != nil && r.Autoclass.Enabled,
		SoftDelete:   r.SoftDeletePolicy != nil && r.SoftDeletePolicy.RetentionDurationSeconds > 0,
		Retention:    r.RetentionPolicy != nil && r.RetentionPolicy.RetentionPeriod > 0 || r.DefaultEventBasedHold,
	}, nil
}
