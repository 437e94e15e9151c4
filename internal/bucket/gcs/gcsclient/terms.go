package gcsclient

import (
	"context"

	"github.com/cistern-fs/cistern/internal/bucket"
)

func (h *handle) Terms(ctx context.Context) (bucket.Terms, error) {
	r, err := h.api.Buckets.Get(h.name).Context(ctx).Do(h.callOptions...)
	if err == nil && r == nil {
		err = errEmptyReply
	}
	if err != nil {
		return bucket.Terms{}, h.failed(ctx, "describe", "", err)
	}
	return bucket.Terms{
		StorageClass: r.StorageClass,
		Autoclass:    r.Autoclass != nil && r.Autoclass.Enabled,
		SoftDelete:   r.SoftDeletePolicy != nil && r.SoftDeletePolicy.RetentionDurationSeconds > 0,
		Retention:    r.RetentionPolicy != nil && r.RetentionPolicy.RetentionPeriod > 0 || r.DefaultEventBasedHold,
	}, nil
}
