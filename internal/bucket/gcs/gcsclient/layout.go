package gcsclient

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
)

const (
	zonalLocation = "zone"
	getPermission = "storage.objects.get"
	// probeName is looked up only to see whether the lookup is allowed.
	probeName = ".cistern-probe"
)

// bucketInfo is what is known of a bucket, whichever protocol reaches it.
type bucketInfo struct {
	name                string
	managedFolders      bool
	hierarchical, zonal atomic.Bool // learnt by Layout
}

func (b *bucketInfo) learn(layout gcs.Layout) {
	b.hierarchical.Store(layout.Hierarchical)
	b.zonal.Store(layout.Zonal)
}

// listsFolders reports whether a shallow listing is to ask for empty folders.
func (b *bucketInfo) listsFolders() bool { return b.managedFolders || b.hierarchical.Load() }

// version drops the checksum of an unfinalized object, which may be that of fewer bytes. Other
// buckets may leave the time of finalization out, so its absence counts only in a zonal one.
func (b *bucketInfo) version(generation, size int64, crc objectCRC, finalized bool) bucket.Version {
	v := bucket.Version{VersionID: bucket.VersionID(generation), Size: size}
	switch {
	case !finalized && b.zonal.Load():
		v.Appendable = true
	case crc.known:
		v.Checksum, v.ChecksumKind = crc.sum, bucket.CRC32C
	default: // as in a listing of objects under a customer-managed key
		v.ChecksumKind = bucket.Withheld
	}
	return v
}

func (h *handle) Layout(ctx context.Context, prefix string) (gcs.Layout, error) {
	layout, err := h.via.layout(ctx, prefix)
	if err == nil {
		h.learn(layout)
		return layout, nil
	}
	err = h.failed(ctx, "open", prefix, err)
	if unanswered(ctx, err) {
		return gcs.Layout{}, err
	}
	// The call needs the right to list, and an emulator may not know it and say so with any status.
	// A bucket that can be read all the same is taken to be flat.
	return gcs.Layout{}, h.checkReadable(ctx, prefix)
}

// unanswered reports whether err says nothing about the bucket or the caller's rights.
func unanswered(ctx context.Context, err error) bool {
	return err != nil && (errors.Is(err, bucket.ErrUnavailable) || ctx.Err() != nil)
}

// checkReadable returns nil if the bucket exists and the caller may list or get objects under prefix.
func (h *handle) checkReadable(ctx context.Context, prefix string) error {
	_, listErr := h.List(ctx, bucket.Query{Prefix: prefix, Limit: 1})
	if errors.Is(listErr, bucket.ErrNotFound) {
		return bucket.Errorf(bucket.ErrNotFound, "the bucket %q does not exist; check its name", h.name)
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
	held, err := h.via.hasPermission(ctx, getPermission)
	err = h.failed(ctx, "open", prefix, err)
	if unanswered(ctx, err) {
		return false, err
	}
	return held, nil
}
